"""Layers and tensor operations that several models share.

These are a linear layer that is fast on a CPU, feature standardization, padding, and a small logistic regression. The
linear layer calls a private operator of torch, which is why its version is bounded.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, override

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

# With AVX-512, oneDNN is up to twice as fast on AMD processors as torch's default, MKL. With AVX2 it is slower. On
# Intel processors it is no faster, and compiles a kernel for each new shape.
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL
)
_MIN_ONEDNN_MULTIPLICATIONS = 2**23  # below this, oneDNN's startup time exceeds its gain

_RUNNING_STATISTICS_MOMENTUM = 0.1


def apply_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `F.linear`, with oneDNN for the large float32 products where that is faster.

    Args:
        inputs: Of shape (..., in_features).
        weight: Of shape (out_features, in_features).
        bias: Of shape (out_features,).

    Returns:
        The outputs, of shape (..., out_features).
    """
    uses_mkl = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    if not (uses_mkl and is_large and PREFERS_ONEDNN):
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    # oneDNN misreads a strided bias, and is a hundred times slower on a strided weight.
    bias = None if bias is None else bias.contiguous()
    outputs = _OneDnnLinearFunction.apply(rows, weight.contiguous(), bias)
    return outputs.reshape(*inputs.shape[:-1], -1)


class _OneDnnLinearFunction(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    @override
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = ctx.needs_input_grad
        return (
            apply_linear(gradient, weight.T) if needs_input_gradient else None,
            gradient.T @ inputs if needs_weight_gradient else None,  # MKL needs no transposed copy, so it is as fast
            gradient.sum(0) if needs_bias_gradient else None,
        )


class _OneDnnLinear(nn.Linear):
    @override
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return apply_linear(inputs, self.weight, self.bias)


def patch_linear_layers(network: nn.Module) -> nn.Module:
    """Make a network's linear layers use `apply_linear`, and make all of its buffers persistent.

    Args:
        network: Another library's network, which becomes a submodule of a model. It is modified in place.

    Returns:
        The same network.
    """
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _OneDnnLinear
        # `from_pretrained` would leave a non-persistent buffer uninitialized.
        module._non_persistent_buffers_set.clear()
    return network


def _compute_mean_and_scale(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = torch.var_mean(features, 0, correction=0)
    std = (variance + 1e-12).sqrt()
    return mean, std + 0.1 * std.mean() + 1e-6  # the offset keeps nearly constant features from being amplified


class Standardizer(nn.Module):
    """Centers and scales features by their statistics in the training data.

    Args:
        width: The number of features.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: torch.Tensor) -> None:
        """Set the mean and the scale of each feature.

        Args:
            features: The training features, of shape (N, width).
        """
        mean, scale = _compute_mean_and_scale(features)
        self.mean.copy_(mean)
        self.scale.copy_(scale)

    def set_shared_scale(self, width: int) -> None:
        """Replace the fitted scales with one scale for all features.

        Args:
            width: The outputs get the expected norm of this many standardized features.
        """
        self.scale.fill_((self.scale.square().sum() / width).sqrt())

    def standardize_by_batch(self, features: torch.Tensor) -> torch.Tensor:
        """Standardize trainable features by the batch's statistics, and update the running ones that `forward` uses.

        Args:
            features: Of shape (N, width).

        Returns:
            The standardized features, of shape (N, width).
        """
        mean, scale = _compute_mean_and_scale(features.float())
        self.mean.lerp_(mean.detach(), _RUNNING_STATISTICS_MOMENTUM)
        self.scale.lerp_(scale.detach(), _RUNNING_STATISTICS_MOMENTUM)
        return (features - mean) / scale

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Standardize features by the stored statistics.

        Args:
            features: Of shape (..., width).

        Returns:
            The standardized features, of the same shape, in the module's dtype.
        """
        return (features - self.mean).div_(self.scale).to(self.mean.dtype)


def pad_sequences(rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
    """Stack integer sequences of different lengths.

    Args:
        rows: N sequences.
        value: The value that pads each sequence on the right.

    Returns:
        A tensor of shape (N, max_length), with at least one column.
    """
    lengths = np.fromiter(map(len, rows), int, len(rows))
    padded_rows = np.full((len(rows), lengths.max(initial=1)), value)
    is_present = np.arange(padded_rows.shape[1]) < lengths[:, None]
    padded_rows[is_present] = np.fromiter(chain.from_iterable(rows), int)
    return torch.from_numpy(padded_rows)


def fit_logistic_regression(features: torch.Tensor, labels: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
    """Fit a logistic regression without an intercept, under a Gaussian prior of unit variance.

    Args:
        features: Of shape (N, F).
        labels: Zeros and ones, of shape (N,).
        prior: The mean of the prior on the weights, of shape (F,).

    Returns:
        The weights, of shape (F,), with the dtype and device of `prior`.
    """
    features, labels, prior_mean = features.cpu().double(), labels.cpu().double(), prior.cpu().double()
    weights = prior_mean.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(features @ weights, labels, reduction="sum")
        loss = loss + (weights - prior_mean).square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach().to(prior)

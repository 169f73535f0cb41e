"""Fully connected layers in 8 bits, for x86 processors."""

import torch
from torch import nn
from transformers.activations import GELUTanh

from .latentlang_common_linear import linear

# Without VNNI instructions, sums of pairs of products overflow 16 bits unless the weights keep to 7.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT = 126  # which leaves room for the rounding of a scale in bf16
_ZERO = 128
_FEW_OUTPUTS = 16
_DIGITS, _BASE = 3, 2 * _LARGEST_WEIGHT  # which together are nearly as exact as float32
_MANY_ROWS = 2**14  # oneDNN takes a while to start on each new shape
_FLOATS_IN_CACHE = 2**20


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _Weights:
    """Whole numbers, with a scale for each output."""

    def __init__(self, rounded: torch.Tensor, scales: torch.Tensor) -> None:
        self.packed = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None)
        self.scales, self.zeros = scales, torch.zeros(len(scales), dtype=torch.long)

    def times(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The `inputs` are bytes, in which `_ZERO` stands for 0."""
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, _ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, dtype, "none", [], ""
        )


class Int8Linear(nn.Module):
    """Each token has a scale of its own. With one scale for all, a few huge tokens round the rest to nothing."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        scales = weight.abs().amax(1).clamp(min=1e-12) / _LARGEST_WEIGHT
        self.weights = _Weights((weight / scales[:, None]).round(), scales)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens, dtype = inputs.reshape(-1, inputs.shape[-1]), inputs.dtype
        largest = torch.maximum(tokens.amax(1, keepdim=True), -tokens.amin(1, keepdim=True))
        steps = largest.clamp_(min=1e-12) / _LARGEST_INPUT
        rounded = torch.div(tokens, steps).round_().add_(_ZERO).to(torch.uint8)
        products = self.weights.times(rounded, dtype)
        return torch.addcmul(self.bias.to(dtype), products, steps, out=products).view(*inputs.shape[:-1], -1)


def quantize(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Linear):
            network.set_submodule(name, Int8Linear(module))
        elif isinstance(module, GELUTanh):  # the exact one is four times as fast, and differs far less than 8 bits do
            network.set_submodule(name, nn.GELU())


def linear_of_int8(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`linear(inputs.float(), weight)` for (N, M, D). With few outputs, most of that is turning bytes into floats.

    So each weight is written as a few digits of 7 bits, and the products are of whole numbers.
    """
    is_worth_it = 0 < len(weight) <= _FEW_OUTPUTS and inputs.shape[:2].numel() >= _MANY_ROWS
    if not (is_worth_it and has_int8(inputs.device)) or weight.requires_grad:
        at_once = max(1, _FLOATS_IN_CACHE // inputs.shape[1:].numel())
        return torch.cat([linear(part.float(), weight) for part in inputs.split(at_once)])
    unit = weight.abs().amax(1).clamp(min=1e-20) / _LARGEST_WEIGHT
    rest, digits, scales = weight / unit[:, None], [], []
    for place in range(_DIGITS):
        digits.append(rest.round())
        scales.append(unit / _BASE**place)
        rest = (rest - digits[-1]) * _BASE
    unsigned = (inputs.view(torch.uint8) ^ _ZERO).flatten(0, 1)
    products = _Weights(torch.cat(digits), torch.cat(scales)).times(unsigned, torch.float32)
    add_digits = torch.eye(len(weight)).repeat(1, _DIGITS)  # far faster than a sum over so short an axis
    return (add_digits @ products.T).T.unflatten(0, inputs.shape[:2])

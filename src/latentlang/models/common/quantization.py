"""int8 matrix products on x86 processors: for the blocks of a frozen encoder, and for stored int8 features.

They call two private operators of torch, which is why its version is bounded.
"""

from functools import lru_cache
from typing import Any, override

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import GELUTanh

from .layers import apply_linear

# Without VNNI instructions, sums of pairs of products overflow 16 bits unless the weights are limited to 7 bits.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 126
_INPUT_ZERO_POINT = 128
# In float32, the sum of this and a small number is rounded to an integer, which is then the sum's lowest byte.
_ROUNDING_OFFSET = 1.5 * 2**23
_DIGIT_COUNT = 3  # so many 7-bit digits of a weight are nearly as precise as float32
_DIGIT_BASE = 2 * _MAX_QUANTIZED_WEIGHT
_MAX_INTEGER_PRODUCT_OUTPUTS = 16
_MIN_INTEGER_PRODUCT_INPUTS = 2**22  # oneDNN has a startup cost for each new shape
_CPU_CACHE_FLOAT_COUNT = 2**19


def has_int8(device: torch.device) -> bool:
    """Check that a device can run the int8 layers.

    Args:
        device: The device that runs the network.

    Returns:
        Whether it is an x86 processor with AVX.
    """
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _PackedInt8Weight:
    """An integer weight matrix (out_features, in_features) in oneDNN's layout, with a scale for each output."""

    def __init__(self, integer_weight: torch.Tensor, scales: torch.Tensor) -> None:
        self.packed_weight = torch.ops.onednn.qlinear_prepack(integer_weight.to(torch.int8), None)
        self.scales = scales
        self.zero_points = torch.zeros(len(scales), dtype=torch.long)

    def compute_product(self, inputs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # `inputs` are uint8 (N, in_features), in which `_INPUT_ZERO_POINT` represents 0.
        weight_arguments = (self.packed_weight, self.scales, self.zero_points)
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, _INPUT_ZERO_POINT, *weight_arguments, None, 1.0, 0, dtype, "none", [], ""
        )


class _Int8Linear(nn.Module):
    """Linear layers that share their input, with concatenated outputs.

    Each token is quantized with its own scale. With one scale for all, outliers would round the rest to 0.
    """

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([layer.weight.detach() for layer in layers])
        scales = weight.abs().amax(1).clamp(min=1e-12) / _MAX_QUANTIZED_WEIGHT
        self.quantized_weight = _PackedInt8Weight((weight / scales[:, None]).round(), scales)
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach() for layer in layers]
        self.bias = torch.cat(biases)
        # A vector, since torch vectorizes no operation that has two scalar operands.
        self.input_offsets = torch.full([weight.shape[1]], _ROUNDING_OFFSET + _INPUT_ZERO_POINT)

    @override
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        max_magnitudes = torch.maximum(tokens.amax(1, keepdim=True), -tokens.amin(1, keepdim=True))
        token_scales = max_magnitudes.clamp_(min=1e-12) / _MAX_QUANTIZED_INPUT
        rounded_tokens = torch.addcdiv(self.input_offsets, tokens, token_scales)
        quantized_tokens = rounded_tokens.view(torch.int32).to(torch.uint8)
        products = self.quantized_weight.compute_product(quantized_tokens, inputs.dtype)
        outputs = torch.addcmul(self.bias.to(inputs.dtype), products, token_scales, out=products)
        return outputs.view(*inputs.shape[:-1], -1)


class _Int8Attention(nn.Module):
    """The unmasked self-attention of SigLIP's and CLIP's vision towers, which quantizes its input only once."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.head_count = attention.num_heads
        self.qkv_proj = _Int8Linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out_proj = _Int8Linear(attention.out_proj)

    @override
    def forward(self, hidden_states: torch.Tensor, **_kwargs: Any) -> tuple[torch.Tensor, None]:
        projections = self.qkv_proj(hidden_states).unflatten(2, (3, self.head_count, -1))
        queries, keys, values = projections.permute(2, 0, 3, 1, 4)  # each (images, heads, tokens, head_size)
        attention_output = F.scaled_dot_product_attention(queries, keys, values)
        return self.out_proj(attention_output.transpose(1, 2).flatten(2)), None


def quantize_network(network: nn.Module) -> None:
    """Replace a vision encoder's linear layers with int8 layers, for inference on a device that `has_int8`.

    Args:
        network: A float32 network on the CPU. It is modified in place.
    """
    for name, module in list(network.named_children()):
        if isinstance(module, nn.Linear):
            network.set_submodule(name, _Int8Linear(module))
        elif isinstance(module, GELUTanh):
            # The exact GELU is four times as fast, and the difference is far below the quantization error.
            network.set_submodule(name, nn.GELU())
        elif type(module).__name__ in ("SiglipAttention", "CLIPAttention"):
            network.set_submodule(name, _Int8Attention(module))
        else:
            quantize_network(module)


def apply_linear_to_int8(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Compute `F.linear(inputs.float(), weight)` without converting all the inputs.

    With few outputs, the conversion would take most of the time. So each weight is decomposed into 7-bit digits, and
    the products are computed in integers.

    Args:
        inputs: int8, of shape (N, M, in_features).
        weight: float32, of shape (out_features, in_features).

    Returns:
        The float32 outputs, of shape (N, M, out_features).
    """
    has_few_outputs = 0 < len(weight) <= _MAX_INTEGER_PRODUCT_OUTPUTS
    has_many_inputs = inputs.numel() >= _MIN_INTEGER_PRODUCT_INPUTS
    if not (has_few_outputs and has_many_inputs and has_int8(inputs.device)) or weight.requires_grad:
        weight = weight.contiguous()
        batch_size = max(1, _CPU_CACHE_FLOAT_COUNT // inputs.shape[1:].numel())
        return torch.cat([apply_linear(batch.float(), weight) for batch in inputs.split(batch_size)])

    unsigned_inputs = (inputs.view(torch.uint8) ^ _INPUT_ZERO_POINT).flatten(0, 1)
    products = _pack_digits(weight.numpy().tobytes(), weight.shape).compute_product(unsigned_inputs, torch.float32)
    # A product with this matrix adds up the digits, far faster than `sum` does over so short an axis.
    digit_sum_matrix = torch.eye(len(weight)).repeat(1, _DIGIT_COUNT)
    return (digit_sum_matrix @ products.T).T.unflatten(0, inputs.shape[:2])


@lru_cache(32)  # a search applies the same weights to every batch, and packing takes as long as one product
def _pack_digits(float32_bytes: bytes, shape: torch.Size) -> _PackedInt8Weight:
    """Return `_DIGIT_COUNT` integer matrices, concatenated along the outputs, whose scaled sum is the given weight."""
    weight = torch.frombuffer(bytearray(float32_bytes), dtype=torch.float32).view(shape)
    scales = weight.abs().amax(1).clamp(min=1e-20) / _MAX_QUANTIZED_WEIGHT
    remainder = weight / scales[:, None]
    digits, digit_scales = [], []
    for digit_index in range(_DIGIT_COUNT):
        digits.append(remainder.round())
        digit_scales.append(scales / _DIGIT_BASE**digit_index)
        remainder = (remainder - digits[-1]) * _DIGIT_BASE
    return _PackedInt8Weight(torch.cat(digits), torch.cat(digit_scales))

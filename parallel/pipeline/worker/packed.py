"""The linear layer for quantised weights.

It multiplies in fp8 or int8 through comfy-kitchen where that is installed and the card can. Each token then has a scale
of its own, so a shard gives what the whole would. Elsewhere it dequantises for each call.
"""

import importlib.util
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..files.formats import StoredWeight

_FP8 = torch.float8_e4m3fn
_FP8_LARGEST = 448.0
_FIRST_CAPABILITY = {torch.int8: (7, 5), _FP8: (8, 9)}
_ALIGNMENT = 16  # of both sides of the weight


@cache
def fast_types(device: torch.device) -> frozenset[torch.dtype]:
    """The 8-bit types in which the device can multiply."""
    if device.type != "cuda" or not torch.cuda.is_available() or not importlib.util.find_spec("comfy_kitchen"):
        return frozenset()
    capability = torch.cuda.get_device_capability(device)
    return frozenset(dtype for dtype, first in _FIRST_CAPABILITY.items() if capability >= first)


class PackedLinear(nn.Module):
    """A linear layer whose weight stays as stored. Its parameters are ordinary, so every placement moves them."""

    def __init__(self, stored: StoredWeight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias = bias
        self.compute_dtype = dtype
        self.kind = stored.kind
        self.shape = stored.shape
        self.parts = {name: (tensor.dtype, tensor.shape) for name, tensor in stored.tensors.items()}
        for name, tensor in stored.tensors.items():
            # Not every kind of copy takes fp8.
            plain = torch.atleast_1d(tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)
            self.register_parameter(f"packed_{name}", nn.Parameter(plain, requires_grad=False))

    @property
    def weight(self) -> Tensor:
        """Empty: some models read `weight.dtype` to cast their input."""
        return torch.empty(0, dtype=self.compute_dtype, device=self.get_parameter("packed_data").device)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.parts.items()
        tensors = {name: getattr(self, f"packed_{name}").view(dtype).view(shape) for name, (dtype, shape) in parts}
        data = tensors["data"]
        scale = tensors.get("scale")
        by_rows = self.kind == "plain" and (scale is None or scale.numel() in (1, len(data)))
        aligned = all(side % _ALIGNMENT == 0 for side in self.shape)
        if not (by_rows and aligned and x.numel() and data.dtype in fast_types(x.device)):
            return F.linear(x, StoredWeight(self.kind, self.shape, tensors).dequantize(x.dtype), self.bias)
        scale = x.new_ones(1, dtype=torch.float32) if scale is None else scale.float().flatten()
        return (_fp8_linear if data.dtype == _FP8 else _int8_linear)(x, data, scale, self.bias)


def _int8_linear(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    return comfy_kitchen.int8_linear(x.contiguous(), data, scale, bias, x.dtype)


def _fp8_linear(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """The product takes one scale for a whole tensor, so those of the rows are applied around it."""
    import comfy_kitchen
    from comfy_kitchen.scaled_mm_v2 import scaled_mm_v2

    rows = x.reshape(-1, x.shape[-1])
    largest = rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    unit = x.new_full((), 1 / _FP8_LARGEST, dtype=torch.float32)  # keeps the sums within fp16's range
    packed = comfy_kitchen.quantize_per_tensor_fp8(rows / largest, unit)
    out = scaled_mm_v2(packed, data.t(), unit, unit, out_dtype=x.dtype)
    out = out.mul_(scale * _FP8_LARGEST).mul_(largest)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], -1)

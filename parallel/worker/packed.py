"""The linear layer for quantised weights. It dequantises for each call, and multiplies in the model's dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..files.formats import Stored


class PackedLinear(nn.Module):
    """A linear layer whose weight stays as stored. Its parameters are ordinary, so every placement moves them."""

    def __init__(self, stored: Stored, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias, self.compute_dtype = bias, dtype
        self.kind, self.shape = stored.kind, stored.shape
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
        return F.linear(x, Stored(self.kind, self.shape, tensors).dequantize(x.dtype), self.bias)

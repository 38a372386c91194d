"""Quantised weights as plain tensors plus scales.

Where activations are quantised, each token gets a scale of its own, so a file's input scales are not needed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from ...common.checkpoint import Checkpoint
from ...common.errors import InputError

_NF4_BLOCK = 64


@dataclass(frozen=True)
class StoredWeight:
    """One weight as a file holds it. `tensors` has its `data` and any scales."""

    kind: str  # plain (with or without a scale) or nf4
    shape: tuple[int, ...]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredWeight":
        return cls("plain", tuple(tensor.shape), {"data": tensor})

    @property
    def wide(self) -> bool:
        """Whether this is an ordinary tensor of 16 bits or more."""
        data = self.tensors["data"]
        return len(self.tensors) == 1 and data.is_floating_point() and data.element_size() > 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        data = self.tensors["data"]
        scale = self.tensors.get("scale")
        if self.kind == "nf4":
            bnb = _bitsandbytes()
            state = bnb.QuantState(scale, torch.Size(self.shape), None, _NF4_BLOCK, "nf4", dtype)
            return bnb.dequantize_4bit(data, state).reshape(self.shape).to(dtype)
        weight = data.to(dtype, copy=scale is not None)
        if scale is not None:
            rows = len(weight) if scale.numel() > 1 else 1
            weight.view(rows, scale.numel() // rows, -1).mul_(scale.reshape(rows, -1, 1))
        return weight


def _bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise InputError("quantize is nf4, which needs bitsandbytes. Run: pip install bitsandbytes") from None
    return bitsandbytes.functional


def quantize(weight: Tensor, method: str) -> StoredWeight:
    """`fp8` and `int8` have a scale for each row."""
    shape = tuple(weight.shape)
    if method == "nf4":
        data, state = _bitsandbytes().quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
        return StoredWeight("nf4", shape, {"data": data, "scale": state.absmax})
    scale = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / (127 if method == "int8" else 448)
    data = (weight / scale).round().to(torch.int8) if method == "int8" else (weight / scale).to(torch.float8_e4m3fn)
    return StoredWeight("plain", shape, {"data": data, "scale": scale})


def quantized_bytes(shape: Sequence[int], method: str) -> int:
    count = math.prod(shape)
    if method == "nf4":
        return count // 2 + 4 * count // _NF4_BLOCK
    return count + 4 * shape[0]


def read_weights(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """The checkpoint's weights, each joined with its `weight_scale`."""
    weights = {}
    for key, data in checkpoint.tensors.items():
        if key.endswith(".weight"):
            try:
                weights[key] = _layer(data, checkpoint.tensors.get(f"{key}_scale"))
            except ValueError as error:
                raise InputError(f"{checkpoint.name} cannot be used: in {key}, {error}.") from None
        elif not key.endswith((".weight_scale", ".input_scale")):
            weights[key] = StoredWeight.of(data)
    return weights


def _layer(data: Tensor, scale: Tensor | None) -> StoredWeight:
    if not data.is_floating_point():
        raise ValueError(f"a {data.dtype} weight is in an unknown format (bitsandbytes files are not read)")
    if scale is None:
        return StoredWeight.of(data)
    by_row = scale.shape[:1] == data.shape[:1] and data.numel() % max(1, scale.numel()) == 0
    if scale.numel() != 1 and not by_row:
        raise ValueError(f"a scale of shape {list(scale.shape)} does not fit a weight of {list(data.shape)}")
    return StoredWeight("plain", tuple(data.shape), {"data": data, "scale": scale})

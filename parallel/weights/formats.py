"""Quantised weights as plain tensors plus scales, and the linear layer that keeps them so.

A layer dequantises its weight for each call and multiplies in the model's dtype, so activations are never
quantised and a file's input scales are not needed. comfy-kitchen, diffusers and bitsandbytes do the arithmetic.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .checkpoint import Checkpoint

PLAIN_FP8 = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_SIDES = {
    "weight_scale": "scale",
    "scale_weight": "scale",
    "weight_scale_2": "global_scale",
    "pre_quant_scale": "column_scale",
}
_UNUSED = ("input_scale", "scale_input", "comfy_quant", "scaled_fp8")
_NEEDS = {
    "float8_e4m3fn": {"scale"},
    "float8_e5m2": {"scale"},
    "int8_tensorwise": {"scale"},
    "mxfp8": {"scale"},
    "nvfp4": {"scale", "global_scale"},
}
_SWIZZLED = {"nvfp4": 16, "mxfp8": 32}  # values to a scale; the scales are stored in tiles of 128 rows
_NF4_BLOCK = 64


@dataclass(frozen=True)
class Stored:
    """One weight as a file holds it. `tensors` has its `data` and any scales."""

    kind: str  # plain (with or without a scale), convrot, nvfp4, mxfp8, gguf or nf4
    shape: tuple[int, ...]
    tensors: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls("plain", tuple(tensor.shape), {"data": tensor})

    @property
    def wide(self) -> bool:
        """Whether this is an ordinary tensor of 16 bits or more."""
        data = self.tensors["data"]
        return len(self.tensors) == 1 and data.is_floating_point() and data.element_size() > 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def rows(self, spans: Sequence[range]) -> "Stored":
        """Those rows, in that order, with their scales. One span gives views."""
        if list(spans) == [range(self.shape[0])]:
            return self
        if self.kind in _SWIZZLED and any(span.start % 128 or span.stop % 128 for span in spans):
            raise InputError(f"a fused {self.kind} layer can be split only at multiples of 128 rows")

        def take(name: str, tensor: Tensor) -> Tensor:
            if name == "column_scale" or tensor.numel() == 1:
                return tensor
            parts = [tensor[span.start : span.stop] for span in spans]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        tensors = {name: take(name, tensor) for name, tensor in self.tensors.items()}
        return replace(self, shape=(sum(map(len, spans)), *self.shape[1:]), tensors=tensors)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        data, scale = self.tensors["data"], self.tensors.get("scale")
        if self.kind == "plain":
            weight = data.to(dtype, copy=scale is not None)
            if scale is not None:
                rows = len(weight) if scale.numel() > 1 else 1
                weight.view(rows, scale.numel() // rows, -1).mul_(scale.reshape(rows, -1, 1))
        elif self.kind == "gguf":
            import gguf
            from diffusers.quantizers.gguf.utils import dequantize_functions

            ggml = gguf.GGMLQuantizationType[self.options["ggml"]]
            values, size = gguf.GGML_QUANT_SIZES[ggml]
            weight = dequantize_functions[ggml](data.reshape(-1, size), values, size).reshape(self.shape)
        elif self.kind == "nf4":
            bnb = _bitsandbytes()
            state = bnb.QuantState(scale, torch.Size(self.shape), None, _NF4_BLOCK, "nf4", dtype)
            weight = bnb.dequantize_4bit(data, state).reshape(self.shape)
        else:
            weight = self._from_kitchen(data, self.tensors["scale"], dtype)[: self.shape[0], : self.shape[1]]
        weight = weight.to(dtype)
        return weight * self.tensors["column_scale"].to(dtype) if "column_scale" in self.tensors else weight

    def _from_kitchen(self, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        comfy_kitchen = _kitchen()
        from comfy_kitchen.tensor import TensorWiseINT8Layout as Int8

        if self.kind == "nvfp4":
            whole = self.tensors["global_scale"].float()
            return comfy_kitchen.dequantize_nvfp4(data, whole, scale.view(torch.float8_e4m3fn), dtype)
        if self.kind == "mxfp8":
            return comfy_kitchen.dequantize_mxfp8(data, scale.view(torch.float8_e8m0fnu), dtype)
        rotation = {"convrot": True, "convrot_groupsize": self.options["group"]}
        return Int8.dequantize(data, Int8.Params(scale=scale, orig_dtype=dtype, orig_shape=self.shape, **rotation))


@cache
def _kitchen() -> Any:
    """Without the backends that ComfyUI turns off."""
    import comfy_kitchen

    comfy_kitchen.registry.disable("triton")
    if int((torch.version.cuda or "0").split(".")[0]) < 13:
        comfy_kitchen.registry.disable("cuda")
    return comfy_kitchen


def _bitsandbytes() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise InputError("quantize is nf4, which needs bitsandbytes. Run: pip install bitsandbytes") from None
    return bitsandbytes.functional


def quantize(weight: Tensor, method: str) -> Stored:
    """`fp8` has a scale for each row. The names in PLAIN_FP8 are bare casts, as ComfyUI's weight_dtype is."""
    shape = tuple(weight.shape)
    if method in PLAIN_FP8:
        return Stored.of(weight.to(PLAIN_FP8[method]))
    if method == "nf4":
        data, state = _bitsandbytes().quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
        return Stored("nf4", shape, {"data": data, "scale": state.absmax})
    scale = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return Stored("plain", shape, {"data": (weight / scale).to(torch.float8_e4m3fn), "scale": scale})


def quantized_bytes(shape: Sequence[int], method: str) -> int:
    count = math.prod(shape)
    if method == "nf4":
        return count // 2 + 4 * count // _NF4_BLOCK
    return count + (0 if method in PLAIN_FP8 else 4 * shape[0])


def read_weights(checkpoint: Checkpoint, prefix: str = "") -> dict[str, Stored]:
    """The weights under `prefix`, without it, each joined with its scales."""
    tensors = {key.removeprefix(prefix): value for key, value in checkpoint.tensors.items() if key.startswith(prefix)}
    key = "its header"
    try:
        listed = json.loads(checkpoint.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        declared = {name.removeprefix("model.diffusion_model."): entry for name, entry in listed.items()}
        weights = {}
        for key, data in tensors.items():
            layer, _, leaf = key.rpartition(".")
            if ggml := checkpoint.ggml.get(prefix + key):
                weights[key] = _ggml(data, *ggml)
            elif leaf == "weight":
                entry = declared.get(layer, {})
                if f"{layer}.comfy_quant" in tensors:
                    entry = json.loads(tensors[f"{layer}.comfy_quant"].numpy().tobytes())
                sides = {new: tensors[f"{layer}.{old}"] for old, new in _SIDES.items() if f"{layer}.{old}" in tensors}
                weights[key] = _layer({"data": data} | sides, {"format": entry} if isinstance(entry, str) else entry)
            elif leaf not in _SIDES and leaf not in _UNUSED:
                weights[key] = Stored.of(data)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{checkpoint.name} cannot be used: in {key}, {error}.") from None
    return weights


def _ggml(data: Tensor, kind: str, shape: tuple[int, ...]) -> Stored:
    if kind not in "Q2_K Q3_K Q4_K Q5_K Q6_K Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS".split():  # noqa: SIM905
        raise ValueError(f"the GGUF type {kind} is unknown. Use a Q2_K to Q8_0 or IQ4 file")
    return Stored("gguf", shape, {"data": data}, {"ggml": kind})


def _layer(tensors: dict[str, Tensor], entry: dict[str, Any]) -> Stored:
    data, kind = tensors["data"], entry.get("format")
    if kind is not None and kind not in _NEEDS:
        raise ValueError(f"the format {kind!r} is unknown. Known formats are {', '.join(_NEEDS)} and GGUF")
    if missing := _NEEDS.get(kind or "", set()) - tensors.keys():
        raise ValueError(f"the {kind} weight has no {missing.pop()}")
    if kind in ("float8_e4m3fn", "float8_e5m2", "mxfp8") and data.dtype == torch.uint8:
        data = tensors["data"] = data.view(torch.float8_e5m2 if kind == "float8_e5m2" else torch.float8_e4m3fn)
    if kind in _SWIZZLED:
        return Stored(kind, (data.shape[0], data.shape[1] * (2 if kind == "nvfp4" else 1)), tensors)
    if not data.is_floating_point() and (data.dtype != torch.int8 or "scale" not in tensors):
        raise ValueError(f"a {data.dtype} weight is in an unknown format (bitsandbytes files are not read)")
    scale = tensors.get("scale", torch.empty(1))
    if scale.numel() != 1 and (scale.shape[0] != data.shape[0] or data.numel() % max(1, scale.numel())):
        raise ValueError(f"a scale of shape {list(scale.shape)} does not fit a weight of {list(data.shape)}")
    options = entry.get("params", {}) | entry
    if options.get("convrot"):
        return Stored("convrot", tuple(data.shape), tensors, {"group": int(options.get("convrot_groupsize", 256))})
    return Stored("plain", tuple(data.shape), tensors)


class PackedLinear(nn.Module):
    """A linear layer whose weight stays as stored. Its parameters are ordinary, so FSDP and offloading move them."""

    def __init__(self, stored: Stored, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias, self.compute_dtype = bias, dtype
        self.kind, self.shape, self.options = stored.kind, stored.shape, stored.options
        self.parts = {name: (tensor.dtype, tensor.shape) for name, tensor in stored.tensors.items()}
        for name, tensor in stored.tensors.items():
            # Gloo sends no fp8, and FSDP shards no scalar.
            plain = torch.atleast_1d(tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)
            self.register_parameter(f"packed_{name}", nn.Parameter(plain, requires_grad=False))

    @property
    def weight(self) -> Tensor:
        """Empty: some models read `weight.dtype` to cast their input."""
        return torch.empty(0, dtype=self.compute_dtype, device=self.get_parameter("packed_data").device)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.parts.items()
        tensors = {name: getattr(self, f"packed_{name}").view(dtype).view(shape) for name, (dtype, shape) in parts}
        return F.linear(x, Stored(self.kind, self.shape, tensors, self.options).dequantize(x.dtype), self.bias)

"""Turns the patches that ComfyUI's LoRA loaders have parsed into the engine's, still as factors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...parallel.weights.lora import layer_patches
from ...parallel.weights.patches import Patch
from .guard import refusal

_ORIGIN = "A file in a LoRA loader"
# The order of each adapter's weights, in the names that `layer_patches` knows.
_WEIGHTS = {
    "lora": ("up", "down", "alpha", "mid", "dora_scale", "reshape"),
    "lokr": ("w1", "w2", "alpha", "w1_a", "w1_b", "w2_a", "w2_b", "t2", "dora_scale"),
    "loha": ("hada_w1_a", "hada_w1_b", "alpha", "hada_w2_a", "hada_w2_b", "t1", "t2", "dora_scale"),
}


def convert(patches: Mapping[str, list[Any]], keys: Mapping[str, Tensor]) -> list[Patch]:
    return [_convert(key, len(keys[key]), *entry) for key, entries in patches.items() for entry in entries]


def _convert(key: str, rows: int, strength: float, patch: Any, base: float, offset: Any, function: Any) -> Patch:
    if base != 1 or isinstance(patch, list):
        raise refusal("Model merging", "Merge and save the model first")
    kind = getattr(patch, "name", None) or ("diff" if len(patch) == 1 else patch[0])
    if kind == "diff":
        parts = {"diff": patch[0] if len(patch) == 1 else patch[1][0]}
    elif kind in _WEIGHTS:
        parts = {name: found for name, found in zip(_WEIGHTS[kind], patch.weights, strict=False) if found is not None}
    else:
        raise refusal(f"A weight patch of the kind {kind}, on {key},", "Merge it into the model")
    if special := parts.keys() & {"mid", "reshape", "t1", "t2"}:
        raise refusal(f"A LoRA with a {min(special)} tensor, on {key},", "Merge it into the model")
    (converted,) = layer_patches(_ORIGIN, key, parts, parts.get("alpha"), strength)
    moves: list[tuple[int, int, int]] = []
    if offset is not None and offset[0] == 0 and offset[2] == converted.shape[0]:
        moves = [(0, offset[1], offset[2])]
    elif getattr(function, "__name__", "") == "swap_scale_shift" and converted.shape[0] == rows:
        moves = [(0, rows // 2, rows // 2), (rows // 2, 0, rows // 2)]
    elif offset is not None or function is not None:
        raise refusal(f"A LoRA that does not fit {key}", "Check that it was made for this model")
    return replace(converted, target=key, moves=moves)

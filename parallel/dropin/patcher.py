"""The types of ComfyUI's ModelPatcher, which has none of its own."""

from typing import Any, TypeAlias

from ..common.aliases import Positionals

Patcher: TypeAlias = Any
WeightPatch = Positionals  # a strength, a LoRA or the like, and how to apply it
WeightPatches = dict[str, list[WeightPatch]]  # by the weight's key

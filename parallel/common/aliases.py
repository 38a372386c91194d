"""Names for the collections that ComfyUI, diffusers and JSON files hand us without types. No torch."""

from collections.abc import Callable
from typing import Any, TypeAlias

Config = dict[str, Any]  # read from a JSON file
Keywords = dict[str, Any]  # of a call that we pass on or build, such as a model's forward
Positionals = tuple[Any, ...]  # of such a call
Function = Callable[..., Any]  # a forward or a patch, whose signature is its author's
Options = dict[str, Any]  # ComfyUI's model_options or transformer_options
Patcher: TypeAlias = Any  # ComfyUI's ModelPatcher, which has no types
WeightPatches = dict[str, list[Positionals]]  # by a weight's key: each a strength, a LoRA or the like, and its use

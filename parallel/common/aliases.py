"""Names for the collections that ComfyUI, diffusers and JSON files hand us without types. No torch."""

from collections.abc import Callable
from typing import Any

Config = dict[str, Any]  # read from a JSON file
Keywords = dict[str, Any]  # of a call that we pass on or build, such as a model's forward
Positionals = tuple[Any, ...]  # of such a call
Function = Callable[..., Any]  # a forward or a patch, whose signature is its author's
Options = dict[str, Any]  # ComfyUI's model_options or transformer_options

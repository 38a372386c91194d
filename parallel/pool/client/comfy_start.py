"""Reads how the ComfyUI around this process was started. Nothing of ComfyUI is imported."""

import sys
from pathlib import Path

from ..messages import ComfyStart


def find_comfy_start() -> ComfyStart | None:
    module = sys.modules.get("comfy.cli_args")
    if module is None or module.__file__ is None:
        return None
    given = vars(module.args).items()
    level_of = getattr(module, "get_console_log_level", None)
    return ComfyStart(
        root=str(Path(module.__file__).parents[1]),
        arguments={name: value for name, value in given if type(value) in (bool, int, float, str, type(None))},
        fast=tuple(feature.value for feature in module.args.fast),
        dynamic=getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False),
        log_level=level_of(module.args.verbose) if level_of else "INFO",
    )

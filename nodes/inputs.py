"""Shorthand for input declarations, each of which has a tooltip."""

from collections.abc import Mapping, Sequence

Option = bool | float | str
Input = tuple[str | list[str], dict[str, Option]]
Inputs = dict[str, Mapping[str, Input | str]]  # what INPUT_TYPES gives
CATEGORY = "Lockstep"


def socket(kind: str, tooltip: str) -> Input:
    return kind, {"tooltip": tooltip}


def choice(options: Sequence[str], tooltip: str, **more: Option) -> Input:
    return list(options), {"tooltip": tooltip} | more


def value(default: Option, tooltip: str, **more: Option) -> Input:
    kind = {bool: "BOOLEAN", int: "INT", float: "FLOAT", str: "STRING"}[type(default)]
    return kind, {"default": default, "tooltip": tooltip} | more


def number(default: float, low: float, high: float, tooltip: str, **more: Option) -> Input:
    limits: dict[str, Option] = {"min": low, "max": high, "step": 1 if isinstance(default, int) else 0.05}
    return value(default, tooltip, **limits | more)


PARALLEL = socket("LOCKSTEP_PARALLEL", "Devices and layout. Without it, every GPU that can help is used.")
PIPELINE = socket("LOCKSTEP_PIPELINE", "From Lockstep Load Pipeline or Lockstep Load LoRA.")

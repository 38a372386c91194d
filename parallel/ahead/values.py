"""What may cross from a helper to ComfyUI, and how both tell whether it is still right."""

import json
import os
import sys
from typing import Any

from .messages import Stamps

_PLAIN = (type(None), bool, int, float, str, bytes)


def is_plain(value: Any, with_tensors: bool = True) -> bool:
    """Whether it arrives as it was sent. A subclass would lose its class, and a tensor its card."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return all(is_plain(item, with_tensors) for item in (value.items() if kind is dict else value))
    torch = sys.modules["torch"]
    if kind is torch.Tensor:
        return with_tensors and value.device.type == "cpu" and value.layout is torch.strided and not vars(value)
    return kind in _PLAIN


def runs_in_turn(kind: Any) -> bool:
    """Whether a class of nodes says that it does more than compute."""
    return bool(getattr(kind, "OUTPUT_NODE", False) or getattr(kind, "API_NODE", False))


def fingerprint(is_changed: Any) -> str | None:
    """Of what a node's IS_CHANGED gave. None if ComfyUI would never cache the node."""
    try:
        return json.dumps(is_changed, allow_nan=False, sort_keys=True, default=bytes.hex)
    except (TypeError, ValueError):
        return None


def stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def changed_file(stamps: Stamps) -> str:
    """The path of one that is no longer as it was, if any."""
    return next((path for path, then in stamps.items() if stamp(path) != then), "")

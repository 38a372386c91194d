"""Lockstep's own small JSON files. One that is damaged is set aside, so that nothing overwrites it."""

import contextlib
import json
from pathlib import Path
from typing import Any

_LONGEST_NUMBER = 100  # digits


def parse(text: bytes, limit: int) -> Any:
    """Raises ValueError."""
    if len(text) > limit:
        raise ValueError(f"it is larger than the limit of {limit // 1024} KB")
    try:
        return json.loads(
            text, parse_int=lambda digits: int(digits) if len(digits) < _LONGEST_NUMBER else float(digits)
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read(path: Path, limit: int) -> Any:
    """Raises OSError or ValueError."""
    with path.open("rb") as file:
        return parse(file.read(limit + 1), limit)


def set_aside(path: Path) -> str:
    """Renames a damaged file. Gives a sentence with its new name, or "" if that failed."""
    target = path.with_name(f"{path.name}.damaged")
    with contextlib.suppress(OSError):
        return f"It is kept as {path.replace(target).name}."
    return ""

"""Turns what a library raises over a model's files into a refusal that names them.

Use it only around work that exchanges no tensors, so that one rank may stop without the others.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import InputError, LockstepError

_MACHINE_FAULT = re.compile("out of memory|can't allocate memory|CUDA|cuDNN|CUBLAS|HIP error")


@contextmanager
def blame(*paths: Path) -> Iterator[None]:
    """Each path is a file, or a component's folder. A fault of the machine stays a fault."""
    try:
        yield
    except (LockstepError, MemoryError):
        raise
    except Exception as error:  # the libraries raise every kind
        if _MACHINE_FAULT.search(str(error)):
            raise
        for path in paths:
            for file in path.glob("*.json"):
                _check_plain(file)
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        raise InputError(
            f"{' or '.join(map(_describe, paths))} is damaged, or belongs to another model ({cause})."
        ) from None


def _check_plain(file: Path) -> None:
    """diffusers and transformers read plain UTF-8 alone, and seldom say which file is not."""
    try:
        json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file} is not valid JSON in plain UTF-8 ({error}). Save it as UTF-8 without a BOM, or download it again."
        ) from None


def _describe(path: Path) -> str:
    names = sorted(file.name for file in path.glob("*") if "-of-" not in file.name)
    return f"{path} ({', '.join(names)})" if names else str(path)

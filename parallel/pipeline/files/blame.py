"""Turns what a library raises over a model's files into a refusal that names them.

Use it only around work that exchanges no tensors, so that one rank may stop without the others.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import InputError, LockstepError

log = logging.getLogger(__name__)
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
        fault = f"{' or '.join(map(_describe, paths))} is damaged, or belongs to another model"
        raise misfit(fault, f"{type(error).__name__}: {' '.join(str(error).split())[:2000]}") from None


def misfit(fault: str, evidence: str) -> InputError:
    """The error for files that are not the model's own. The evidence helps few users, so it goes to the log."""
    log.info("%s: %s", fault, evidence)
    return InputError(f"{fault}. Replace that with the model's own, from its page. The log has the details.")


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

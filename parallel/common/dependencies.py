"""Checks the installed packages against requirements.txt, without importing any of them."""

import re
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .errors import InputError

_TORCH = "torch>=2.8"  # not in requirements.txt, so that installing never replaces the user's build


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


@cache
def check_dependencies() -> None:
    """Raises one line that has the command to run."""
    found, wrong = [], []
    for line in [_TORCH, *(Path(__file__).parents[2] / "requirements.txt").read_text().split()]:
        name, _, bounds = line.partition(">=")
        low, _, high = bounds.partition(",<")
        try:
            installed = version(name)
        except PackageNotFoundError:
            installed = ""
        if not _numbers(low) <= _numbers(installed) < _numbers(high or "9999"):
            found.append(f"{name} is {installed or 'missing'}")
            wrong.append(f'"{line}"')
    if wrong:
        python = subprocess.list2cmdline([sys.executable])
        raise InputError(f"Lockstep cannot run: {', '.join(found)}. Run: {python} -m pip install {' '.join(wrong)}")

"""Checks the installed packages that a route needs, without importing any of them.

requirements.txt leaves the versions of diffusers and transformers open, so that installing replaces none that another
pack has chosen, and leaves torch out.
"""

import logging
import re
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from .errors import InputError

log = logging.getLogger(__name__)

DROP_IN = ("torch>=2.8", "safetensors>=0.6", "cloudpickle>=3.0", "psutil>=5.9")
GGUF = ("gguf>=0.17", "diffusers>=0.43")
PIPELINE = (
    *DROP_IN,
    *("diffusers>=0.43", "transformers>=5.0", "accelerate>=1.10", "einops>=0.8", "ftfy>=6.0"),
    *("av>=16", "pydantic>=2.8", "sentencepiece>=0.2", "tqdm>=4.60"),
)
_NEWEST_TESTED = {"diffusers": "0.44", "transformers": "5"}


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


@cache
def _installed(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return ""


def check_dependencies(requirements: tuple[str, ...] = PIPELINE) -> None:
    """Raises one line that has the command to run."""
    found = []
    wrong = []
    for line in requirements:
        name, _, lowest = line.partition(">=")
        if _numbers(_installed(name)) < _numbers(lowest):
            found.append(f"{name} is {_installed(name) or 'missing'}")
            wrong.append(f'"{line}"')
    if wrong:
        python = subprocess.list2cmdline([sys.executable])
        raise InputError(f"Lockstep cannot run: {', '.join(found)}. Run: {python} -m pip install {' '.join(wrong)}")


def warn_of_untested_versions() -> None:
    """For the pipeline route."""
    for name, tested in _NEWEST_TESTED.items():
        if _numbers(_installed(name))[: len(_numbers(tested))] > _numbers(tested):
            log.warning("%s is %s, and Lockstep was tested with %s. Check the result.", name, _installed(name), tested)

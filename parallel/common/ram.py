"""The RAM that this process may use. In a container that is the cgroup's limit, though the system reports all."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller that a line of the first names, which is none in version 2: the files of the limit and of the use,
# and how the names of the statistics begin.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Ram(NamedTuple):
    total: int  # bytes
    available: int


def ram() -> Ram:
    machine = psutil.virtual_memory()
    limits = [Ram(machine.total, machine.available), *_limits()]
    return Ram(min(limit.total for limit in limits), min(limit.available for limit in limits))


def _limits() -> Iterator[Ram]:
    """Of this process's cgroup and of each one above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in _FILES else ():
            with suppress(OSError, ValueError, KeyError):  # it is not mounted there, or its limit is "max"
                yield _limit_of(_GROUPS / controller / group, *_FILES[controller])


def _limit_of(group: Path, limit_file: str, use_file: str, prefix: str) -> Ram:
    """The cache of files counts as available, as it does for the machine."""
    limit = int((group / limit_file).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
    return Ram(limit, max(0, limit - int((group / use_file).read_text()) + cached))

"""What the operator sets, out of any graph's reach: the pool's address, scratch folder and deadlines."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path

from .errors import InputError


@dataclass(frozen=True)
class Cluster:
    host: str
    port: int
    secret: str


def read_cluster(environment: Mapping[str, str]) -> Cluster:
    host, _, port = environment.get("LOCKSTEP_ADDRESS", "").strip().rpartition(":")
    secret = environment.get("LOCKSTEP_SECRET", "").strip()
    if host in ("", "0.0.0.0") or not port.isdecimal() or not 0 < int(port) < 2**16 or len(secret) < 16:
        raise InputError(
            "Ranks on other machines need two environment variables on every machine: LOCKSTEP_ADDRESS, as host:port "
            "of the machine that runs the graph, and a LOCKSTEP_SECRET of 16 characters or more."
        )
    return Cluster(host, int(port), secret)


def scratch_folder(name: str) -> Path:
    """For files that a machine's ranks map together. It exists only while they load; TMPDIR moves it."""
    return Path(tempfile.gettempdir()) / f"lockstep-{name}"


@dataclass(frozen=True)
class Deadlines:
    """Seconds that a phase may go without progress on any rank. A block loaded or run is progress."""

    start: float = 300
    link: float = 60
    load: float = 900
    encode: float = 900
    sample: float = 300
    compile: float = 1800
    decode: float = 900
    silence: float = 120  # without a sign of life from a rank
    deadlock: float = 5  # in which every rank waits for another, beyond the time that their exchange needs
    grace: float = 30  # for the ranks to stop after a cancel


def read_deadlines(environment: Mapping[str, str]) -> Deadlines:
    text = environment.get("LOCKSTEP_DEADLINE_SCALE", "1")
    try:
        scale = float(text)
    except ValueError:
        scale = 0
    if not 0 < scale < math.inf:
        raise InputError(f"LOCKSTEP_DEADLINE_SCALE is {text!r}. It must be a number above 0, such as 4.")
    return Deadlines(*(scale * seconds for seconds in astuple(Deadlines())))

"""The ways in which a pool's ranks can be linked, and which of them are worth trying on these cards."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...common.cards import driver_version, have_peer_to_peer
from ...common.errors import InputError
from ..messages import About


@dataclass(frozen=True)
class Transport:
    name: str
    backend: str
    environment: dict[str, str]
    cost: str = ""


# NCCL's kernels need whole multiprocessors, so they must go first to overlap anything. NCCL_SHM_USE_CUDA_MEMCPY would
# be faster without peer-to-peer, but it can hang. Shared memory serves such cards. A buffer that NCCL made at run time
# would find the card full of weights.
_NCCL_SETTINGS = {"TORCH_NCCL_HIGH_PRIORITY": "1", "NCCL_RUNTIME_CONNECT": "0"}
NCCL = Transport("NCCL", "nccl", _NCCL_SETTINGS)
NCCL_NO_P2P = Transport(
    "NCCL without peer-to-peer",
    "nccl",
    _NCCL_SETTINGS | {"NCCL_P2P_DISABLE": "1"},
    "Exchanges go through host memory, which can halve the link's speed.",
)
SHARED = Transport("shared memory", "shared", {})
GLOO = Transport("gloo", "gloo", {}, "Exchanges go through the CPU, which is several times slower than NCCL.")
_NEEDS = {
    "auto": "a torch that has torch.distributed, for these ranks cannot share memory",
    "gloo": "a torch that has torch.distributed",
    "nccl": "two or more ranks, each on a GPU of its own, and a torch that has NCCL, which Windows lacks",
    "shared": "all ranks in one machine, on Linux or Windows",
}


class FailedTransports:
    """Remembers where peer-to-peer has hung, which takes a minute to find out. A new driver or torch tries again."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, nothing is remembered."""
        self._folder = folder

    def _file(self, ranks: Sequence[About]) -> Path | None:
        machine = sorted(rank.card for rank in ranks), ranks[0].versions["torch"], driver_version()
        return self._folder and self._folder / f"no-peer-to-peer-{hashlib.sha256(repr(machine).encode()).hexdigest()}"

    def note(self, transport: Transport, ranks: Sequence[About]) -> None:
        if transport is NCCL and (file := self._file(ranks)):
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()

    def has(self, ranks: Sequence[About]) -> bool:
        file = self._file(ranks)
        return bool(file and file.exists())


def transports(ranks: Sequence[About], one_machine: bool, wanted: str, failed: FailedTransports) -> list[Transport]:
    """Those that could work, the likeliest first."""
    backends = set.intersection(*(set(rank.backends) for rank in ranks))
    cards = [rank.card for rank in ranks]
    possible = [NCCL, NCCL_NO_P2P] if "nccl" in backends and len(set(cards)) == len(cards) > 1 else []
    if one_machine and (sys.platform in ("linux", "win32") or len(ranks) == 1):
        if possible and wanted == "auto" and (not have_peer_to_peer(cards) or failed.has(ranks)):
            possible = [SHARED, NCCL_NO_P2P]
        else:
            possible.insert(min(1, len(possible)), SHARED)
    if "gloo" in backends:
        possible.append(GLOO)
    chosen = [transport for transport in possible if wanted in ("auto", transport.backend)]
    if not chosen:
        advice = "" if wanted == "auto" else " Choose auto."
        raise InputError(f"transport is {wanted}, which needs {_NEEDS[wanted]}.{advice}")
    return chosen

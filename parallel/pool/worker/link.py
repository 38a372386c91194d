"""A worker's side of start-up: joins a link, checks that exchanges carry the right values, and measures."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch

from ...common.work import LinkSpeed
from ...context.exchange import Group, Groups
from ...context.links import Link, segment
from ...context.links.shared import SharedLink
from ..messages import Connect, Rendezvous

_PROBES = segment.SLOTS + 4  # shared memory is slow until each slot has been used once
_PROBE_BYTES = 4 * 2**20


def distributed_backends(device: torch.device) -> tuple[str, ...]:
    if not torch.distributed.is_available():  # as in AMD's torch for Windows
        return ()
    return ("nccl", "gloo") if device.type == "cuda" and torch.distributed.is_nccl_available() else ("gloo",)


class Joiner:
    """Holds one link at a time, so that one which has only been tried keeps no memory."""

    def __init__(self, rank: int, device: torch.device, address: str) -> None:
        self._rank = rank
        self._device = device
        self._address = address
        self._store: Any = None  # torch.distributed's, on rank 0
        self._link: Link | None = None

    def open(self, backend: str, size: int) -> Rendezvous:
        if size == 1:
            return Rendezvous("")
        if backend == "shared":
            return Rendezvous(segment.create(size))
        from ...context.links.distributed import open_store

        self._store = open_store(self._address, size)
        return Rendezvous(self._address, self._store.port)

    def join(self, call: Connect) -> Link | None:
        if self._link:
            self._link.close()
        if len(call.hosts) > 1:
            self._link = self._shared(call) if call.backend == "shared" else self._distributed(call)
        return self._link

    def _shared(self, call: Connect) -> Link:
        name = call.rendezvous.address
        size = len(call.hosts)
        link = SharedLink(name, self._rank, size, self._device, float(os.environ.get("LOCKSTEP_LINK_RATE", 0)))
        Groups(self._rank, size, link).everyone().any(False)  # until all have mapped it
        if self._rank == 0:
            segment.forget(name)
        return link

    def _distributed(self, call: Connect) -> Link:
        from ...context.links.distributed import DistributedLink, join_store

        size = len(call.hosts)
        os.environ.update(call.environment)
        store = self._store or join_store(call.rendezvous.address, call.rendezvous.port, size)
        self._store = None  # it ends with the link
        return DistributedLink(store, self._rank, size, call.backend, self._address)


def best_seconds(run: Callable[[], torch.Tensor], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)  # whatever else is running at start-up only ever adds to a time


def measure_flops(device: torch.device) -> float:
    side, dtype = (4096, torch.float16) if device.type == "cuda" else (512, torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / best_seconds(lambda: matrix @ matrix, device, 9)


def measure_upload(device: torch.device) -> float:
    """From RAM that is not pinned, as a mapped file is not."""
    if device.type != "cuda":
        return 1e15
    weights = torch.ones(16 * _PROBE_BYTES, dtype=torch.uint8)
    return weights.nbytes / best_seconds(lambda: weights.to(device), device, 5)


def check_link(group: Group, device: torch.device) -> LinkSpeed:
    """Raises if any value arrives changed."""
    if group.size == 1:
        return LinkSpeed(1e15, 0.0)
    count = _PROBE_BYTES * (8 if device.type == "cuda" else 1) // 4 // group.size

    def pattern(source: int, target: int) -> torch.Tensor:
        return torch.arange(count, device=device, dtype=torch.int32) * 31 + (source * group.size + target)

    members = range(group.size)
    sizes = [count] * group.size
    ones = [1] * group.size
    probe = torch.cat([pattern(group.index, member) for member in members])
    if not torch.equal(group.exchange(probe, sizes, sizes)(), torch.cat([pattern(m, group.index) for m in members])):
        raise RuntimeError("values changed on their way between ranks")
    latency = best_seconds(lambda: group.exchange(probe[: group.size], ones, ones)(), device, 15)
    seconds = best_seconds(lambda: group.exchange(probe, sizes, sizes)(), device, _PROBES)
    return LinkSpeed(4 * count * (group.size - 1) / max(seconds - latency, seconds / 2), latency)

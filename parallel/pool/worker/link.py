"""A worker's side of start-up: joins a link, checks that exchanges carry the right values, and measures."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ...common.work import LinkSpeed
from ...context.exchange import Group
from ...context.links import segment
from ...context.links.distributed import DistributedLink
from ...context.links.shared import SharedLink
from ..messages import Connect, Rendezvous

_TIMEOUT = timedelta(days=1)  # deadlines are the supervisor's
_PROBES = segment.SLOTS + 4  # shared memory is slow until each slot has been used once
_PROBE_BYTES = 4 * 2**20


class Joiner:
    """Makes each kind of link once. torch.distributed can have only one backend in a process."""

    def __init__(self, rank: int, device: torch.device, address: str) -> None:
        self._rank = rank
        self._device = device
        self._address = address
        self._store: dist.TCPStore | None = None
        self._links: dict[str, SharedLink | DistributedLink] = {}

    def open(self, backend: str, size: int) -> Rendezvous:
        if size == 1 or backend in self._links:
            return Rendezvous("")
        if backend == "shared":
            return Rendezvous(segment.create(size))
        self._store = _open_store(self._address, size)
        return Rendezvous(self._address, self._store.port)

    def join(self, call: Connect) -> SharedLink | DistributedLink | None:
        size = len(call.hosts)
        rendezvous = call.rendezvous
        if size == 1 or call.backend in self._links:
            return self._links.get(call.backend)
        if call.backend == "shared":
            rate = float(os.environ.get("LOCKSTEP_LINK_RATE", 0))
            self._links[call.backend] = SharedLink(rendezvous.address, self._rank, size, self._device, rate)
        else:
            os.environ.update(call.environment)
            self._store = self._store or dist.TCPStore(rendezvous.address, rendezvous.port, size, use_libuv=False)
            _start_distributed(self._store, self._rank, size, call.backend, self._address)
            self._links[call.backend] = DistributedLink()
        return self._links[call.backend]


def _open_store(address: str, size: int) -> dist.TCPStore:
    """The rendezvous store, listening on that address alone."""
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        size,
        is_master=True,
        wait_for_workers=False,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def _start_distributed(store: dist.TCPStore, rank: int, size: int, backend: str, address: str) -> None:
    """torch's own sockets use the interface that the control channel does: loopback, for a local pool."""
    interfaces = psutil.net_if_addrs().items()
    name = next(name for name, entries in interfaces if any(entry.address == address for entry in entries))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if address.startswith("127.") or variable not in os.environ:
            os.environ[variable] = name
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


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

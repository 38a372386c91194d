"""A worker's side of start-up: joins torch.distributed, checks that exchanges carry the right values, and measures."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ..common.work import Link
from ..context.exchange import Group

_TIMEOUT = timedelta(days=1)  # deadlines are the supervisor's
_PROBE_BYTES = 4 * 2**20


def open_store(address: str, size: int) -> dist.TCPStore:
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


def join(store: dist.TCPStore, rank: int, size: int, backend: str, address: str) -> None:
    """torch's own sockets use the interface that the control channel does: loopback, for a local pool."""
    interfaces = psutil.net_if_addrs().items()
    name = next(name for name, entries in interfaces if any(entry.address == address for entry in entries))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if address.startswith("127.") or variable not in os.environ:
            os.environ[variable] = name
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


def _best_seconds(run: Callable[[], torch.Tensor], device: torch.device, repeats: int) -> float:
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
    return 2 * side**3 / _best_seconds(lambda: matrix @ matrix, device, 9)


def check_link(group: Group, device: torch.device) -> Link:
    """Raises if any value arrives changed."""
    if group.size == 1:
        return Link(1e15, 0.0)
    count = _PROBE_BYTES * (8 if device.type == "cuda" else 1) // 4 // group.size

    def pattern(source: int, target: int) -> torch.Tensor:
        return torch.arange(count, device=device, dtype=torch.int32) * 31 + (source * group.size + target)

    members, sizes, ones = range(group.size), [count] * group.size, [1] * group.size
    probe = torch.cat([pattern(group.index, member) for member in members])
    if not torch.equal(group.exchange(probe, sizes, sizes)(), torch.cat([pattern(m, group.index) for m in members])):
        raise RuntimeError("values changed on their way between ranks")
    latency = _best_seconds(lambda: group.exchange(probe[: group.size], ones, ones)(), device, 15)
    seconds = _best_seconds(lambda: group.exchange(probe, sizes, sizes)(), device, 5)
    return Link(4 * count * (group.size - 1) / max(seconds - latency, seconds / 2), latency)

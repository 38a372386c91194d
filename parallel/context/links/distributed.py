"""The link through torch.distributed: NCCL between GPUs, and gloo for all else. Some builds of torch lack it."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from . import Arrival

_TIMEOUT = timedelta(days=1)  # deadlines are the supervisor's
_NCCL_GROUP_BYTES = 512 * 2**20  # with room to spare


@dataclass(frozen=True)
class _DistributedCarrier:
    group: dist.ProcessGroup
    through_host: bool  # gloo cannot send CUDA tensors

    def start(self, source: Tensor, send: Sequence[int], receive: Sequence[int]) -> Arrival:
        device = source.device
        same_to_all = source.ndim == 2
        gathers = same_to_all and not self.through_host and len(set(receive)) == 1  # then no copies need be made
        source = source[0] if gathers else source.contiguous().view(-1)  # a reshape may keep a stride of 0
        source = source.cpu() if self.through_host else source
        arrived = source.new_empty(sum(receive))
        if gathers:
            work = self.group._allgather_base(arrived, source)
        else:
            work = self.group.alltoall_base(arrived, source, list(receive), list(send))

        def wait() -> Tensor:
            work.wait()
            return arrived.to(device) if self.through_host else arrived

        return wait

    def largest(self, values: Sequence[int], patience: timedelta | None) -> list[int]:
        found = torch.tensor(values, dtype=torch.int64)
        self.group.allreduce(found, dist.ReduceOp.MAX).wait(patience or timedelta(0))  # to torch, 0 is no limit
        return found.tolist()


def open_store(address: str, size: int) -> dist.TCPStore:
    """On one rank: the store at which all meet. It listens on that address alone."""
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


def join_store(address: str, port: int, size: int) -> dist.TCPStore:
    return dist.TCPStore(address, port, size, use_libuv=False)


class DistributedLink:
    """A process can have only one at a time."""

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str, address: str) -> None:
        """torch's own sockets use the interface that has `address`: loopback, for a local pool."""
        interfaces = psutil.net_if_addrs().items()
        name = next(name for name, entries in interfaces if any(entry.address == address for entry in entries))
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if address.startswith("127.") or variable not in os.environ:
                os.environ[variable] = name
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        self._backend = backend
        self._carriers: dict[tuple[tuple[int, ...], str], _DistributedCarrier | None] = {}
        self.group_bytes = _NCCL_GROUP_BYTES if backend == "nccl" else 0

    def carrier(self, ranks: tuple[int, ...], on_host: bool) -> _DistributedCarrier | None:
        backend = "gloo" if on_host else self._backend
        if (ranks, backend) not in self._carriers:
            self._carriers[ranks, backend] = _new_carrier(ranks, backend)
        return self._carriers[ranks, backend]

    def close(self) -> None:
        self._carriers.clear()
        dist.destroy_process_group()


def _new_carrier(ranks: tuple[int, ...], backend: str) -> _DistributedCarrier | None:
    group = dist.new_group(list(ranks), backend=backend)
    if isinstance(group, int):  # which torch gives in place of a group that this rank is not in
        return None
    carrier = _DistributedCarrier(group, backend == "gloo")
    if backend == "nccl":  # it makes its buffers at a first use, and cannot evict weights for them
        ones = [1] * len(ranks)
        values = torch.zeros(len(ranks), device="cuda")
        carrier.start(values, ones, ones)()
        carrier.start(values[:1].expand(len(ranks), 1), ones, ones)()
    return carrier

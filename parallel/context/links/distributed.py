"""The link through torch.distributed: NCCL between GPUs, and gloo for all else. The default group must be up."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from . import Arrival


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


class DistributedLink:
    def __init__(self) -> None:
        # torch gives a number in place of a group that this rank is not in.
        self._groups: dict[tuple[tuple[int, ...], str], dist.ProcessGroup | int] = {}

    def carrier(self, ranks: tuple[int, ...], on_host: bool) -> _DistributedCarrier | None:
        backend = "gloo" if on_host and dist.get_backend() == "nccl" else dist.get_backend()
        if (ranks, backend) not in self._groups:
            self._groups[ranks, backend] = dist.new_group(list(ranks), backend=backend)
        group = self._groups[ranks, backend]
        return None if isinstance(group, int) else _DistributedCarrier(group, backend == "gloo")

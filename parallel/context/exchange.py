"""Process groups, and the only tensor collective that attention and sampling use: an uneven all-to-all.

Callers work out every size from lengths that they already know, so no size is ever sent. Gloo cannot send CUDA
tensors, so under it they go through the host. A failure is a LinkError.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common.errors import LinkError
from ..common.layout import Layout


@dataclass
class Traffic:
    """What this rank has sent to other ranks."""

    exchanges: int = 0
    bytes: int = 0
    waiting: bool = False  # tells the supervisor that this rank is not the one that stalls


@contextmanager
def _waiting(traffic: Traffic) -> Iterator[None]:
    traffic.waiting = True
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error)) from error
    finally:
        traffic.waiting = False


@dataclass(frozen=True)
class Group:
    size: int
    index: int  # this rank's place in the group
    traffic: Traffic
    handle: Any = None
    through_host: bool = False

    def exchange(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Callable[[], Tensor]:
        """Starts sending `send[i]` elements of `flat` to member i. Calling the result waits for what arrives."""
        self.traffic.exchanges += 1
        self.traffic.bytes += (sum(send) - send[self.index]) * flat.element_size()
        source = flat.cpu() if self.through_host else flat
        arrived, device = source.new_empty(sum(receive)), flat.device
        work = self.handle.alltoall_base(arrived, source, list(receive), list(send))

        def wait() -> Tensor:
            with _waiting(self.traffic):
                work.wait()
            return arrived.to(device)

        return wait

    def gather(self, part: Tensor, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
        """Every member's part, joined along `dim`. `sizes` are the parts' lengths there, if they differ."""
        if self.size == 1:
            return part
        sizes = sizes or [part.shape[dim]] * self.size
        rows = part.movedim(dim, 0)
        row = rows.shape[1:].numel()
        flat = rows[: sizes[self.index]].flatten()
        whole = self.exchange(flat.repeat(self.size), [len(flat)] * self.size, [size * row for size in sizes])()
        return whole.view(sum(sizes), *rows.shape[1:]).movedim(0, dim).contiguous()

    def any(self, flag: bool) -> bool:
        """Whether any member's flag is set. For groups on the host, where it costs no device sync."""
        return bool(self.largest([flag])[0])

    def largest(self, values: Sequence[int], patience: timedelta | None = None) -> list[int]:
        """The largest of each value among the members. For groups on the host."""
        if self.size == 1:
            return list(values)
        found = torch.tensor(values, dtype=torch.int64)
        work = self.handle.allreduce(found, dist.ReduceOp.MAX)
        with _waiting(self.traffic):
            work.wait(patience or timedelta(0))  # to torch, 0 means no limit
        return found.tolist()


@dataclass(frozen=True)
class Team:
    """One rank's place in a layout."""

    layout: Layout
    shares: list[float]  # of each shard, in the order of `context`
    context: Group  # the ranks that share one branch's tokens
    ulysses: Group
    ring: Group
    cfg: Group
    host: Group  # all of the layout's ranks, on gloo

    def my_branches(self, count: int) -> list[int]:
        """A group that is one short repeats the last, for sharded weights need all ranks in every forward."""
        return [min(first + self.cfg.index, count - 1) for first in range(0, count, self.cfg.size)]


class Groups:
    """Makes and keeps this rank's process groups. Every rank of the pool must ask for the same, in the same order."""

    def __init__(self) -> None:
        self.traffic = Traffic()
        self._handles: dict[tuple[tuple[int, ...], str], Any] = {}

    def mine(self, groups: Sequence[tuple[int, ...]], backend: str | None = None) -> Group:
        """The one of `groups` that this rank is in, or a group of itself alone."""
        backend = backend or dist.get_backend()
        found = Group(1, 0, self.traffic)
        for ranks in (ranks for ranks in groups if len(ranks) > 1):
            if (ranks, backend) not in self._handles:
                self._handles[ranks, backend] = dist.new_group(list(ranks), backend=backend)
            if dist.get_rank() in ranks:
                handle = self._handles[ranks, backend]
                found = Group(len(ranks), ranks.index(dist.get_rank()), self.traffic, handle, backend == "gloo")
        return found

    def team(self, layout: Layout) -> Team | None:
        """None if the layout leaves this rank out."""
        contexts = layout.groups("ring", "ulysses")
        context = self.mine(contexts)
        ulysses, ring, cfg = (self.mine(layout.groups(axis)) for axis in ("ulysses", "ring", "cfg"))
        host = self.mine([layout.ranks], "gloo")
        if dist.get_rank() not in layout.ranks:
            return None
        return Team(layout, layout.shares_of(contexts[cfg.index]), context, ulysses, ring, cfg, host)

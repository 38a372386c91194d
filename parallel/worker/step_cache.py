"""The lossy first-block cache: when the first block's effect has hardly changed, the other blocks' effect is reused.

The change is summed over all shards of a branch, so its ranks decide alike, and as one rank would. Reading the sum
is a sync with the device, once a forward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..context.exchange import Group

Streams = Sequence[Tensor]


@dataclass
class StepCache:
    """For one branch of one stage."""

    threshold: float
    main: int  # the stream that is watched
    skipped: int = 0
    copy: bool = False  # whether this rank only holds a copy of a stream too short to cut, which must not count
    _effect: Tensor | None = None  # of the first block, when the others last ran
    _rest: Streams = ()  # of the other blocks
    _first: Streams = ()
    _skipping: bool = False

    def block(self, run: Callable[[], Streams], given: Streams, first: bool, last: bool, group: Group) -> Streams:
        if first:
            self._first = run()
            self._decide(self._first[self.main] - given[self.main], group)
            return self._first
        if self._skipping:
            return [x + rest for x, rest in zip(self._first, self._rest, strict=True)] if last else given
        out = run()
        if last:
            self._rest = [x - start for x, start in zip(out, self._first, strict=True)]
        return out

    def _decide(self, effect: Tensor, group: Group) -> None:
        self._skipping = False
        if self._effect is not None:
            sums = torch.stack([x.abs().sum(dtype=torch.float32) for x in (effect - self._effect, self._effect)])
            if self.copy:
                sums.zero_()
            change, size = group.gather(sums[None]).sum(0).tolist()
            self._skipping = change < self.threshold * size
        if self._skipping:
            self.skipped += 1
        else:
            self._effect = effect

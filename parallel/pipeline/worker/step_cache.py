"""The step cache for a family's streams, of which each rank has its own tokens as plain tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...common.aliases import Positionals
from ...context.exchange import Team
from ...context.step_cache import StepCache


class ShardedCache(StepCache):
    """It is given a block's streams as its arguments."""

    def __init__(self, threshold: float, main: int) -> None:
        super().__init__(threshold)
        self.main = main  # the stream that is watched
        self.copy = False  # whether this rank only holds a copy of a stream too short to cut, which must not count

    def run_for_effect(
        self, run: Callable[[], Sequence[Tensor]], arguments: Positionals
    ) -> tuple[Sequence[Tensor], Tensor]:
        outputs = run()
        return outputs, outputs[self.main] - arguments[self.main]

    def is_small(self, change: Tensor, effect: Tensor, team: Team) -> bool:
        sums = torch.stack([x.abs().sum(dtype=torch.float32) for x in (change, effect)])
        if self.copy:
            sums.zero_()
        changed, size = team.context.gather(sums[None]).sum(0).tolist()
        return changed < self.threshold * size

"""A model of how long a step takes, and the choice of layout by it. No torch.

A step is the blocks' matrix products and attention, divided among the ranks by their measured speed, plus whatever
part of each attention's exchange is not hidden behind that attention.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..common.layout import Layout, check_degrees, degrees
from ..common.specs import Parallel
from ..common.work import Link, Shape, Work

_CHUNKS = (1, 2, 3, 4, 6, 8)
# With its norms and activations, a block reaches this part of the speed of a bare matrix product.
_EFFICIENCY = 0.75
# Ranks are left out only for a gain that someone would notice.
_WORTH_FEWER_RANKS = 0.9
_WORTH_SECONDS_A_STEP = 0.05
# Ulysses merges nothing, so its rounding is closest to one GPU's. It wins a near tie.
_RING_SECONDS_A_STEP, _RING_SHARE = 0.003, 0.01
# Packing and unpacking for Ulysses, or merging a hop of the ring, costs about this many operations for each element.
_PASSES = 400


@dataclass(frozen=True)
class Hardware:
    flops: tuple[float, ...]  # each rank's matrix operations a second
    hosts: tuple[str, ...]
    near: Link  # inside one machine
    far: Link  # across all of them

    def link(self, groups: Sequence[Sequence[int]]) -> Link:
        return self.far if self.crosses(groups) else self.near

    def crosses(self, groups: Sequence[Sequence[int]]) -> bool:
        return any(self._machines(group) > 1 for group in groups)

    def _machines(self, group: Sequence[int]) -> int:
        return len({self.hosts[rank] for rank in group})


@dataclass(frozen=True)
class Costs:
    """Estimates the time of one model's steps on one pool."""

    shape: Shape
    itemsize: int
    hardware: Hardware

    def step_seconds(self, layout: Layout, work: Work) -> float:
        forwards = math.ceil(work.branches / layout.cfg)
        return forwards * self.shape.blocks * self._block_seconds(layout, work)

    def job_seconds(self, layouts: Sequence[Layout], works: Sequence[Work]) -> float:
        return sum(work.steps * self.step_seconds(layout, work) for layout, work in zip(layouts, works, strict=True))

    def _block_seconds(self, layout: Layout, work: Work) -> float:
        shape, speed = self.shape, _EFFICIENCY * self._slowest_branch_flops(layout)
        values = work.batch * work.tokens * shape.width
        matrices = 2 * shape.matrices * shape.width * values / speed
        imbalance = math.ceil(shape.heads / layout.ulysses) * layout.ulysses / shape.heads
        attention = 4 * work.tokens * values / speed * imbalance
        beside = matrices * shape.beside / shape.matrices
        waiting = self._waiting_seconds(layout, values * self.itemsize, attention, beside)
        return matrices + attention + waiting + self._handling_seconds(layout, _PASSES * values / speed)

    def _slowest_branch_flops(self, layout: Layout) -> float:
        totals = []
        for group in layout.groups("ring", "ulysses"):
            totals.append(sum(self.hardware.flops[rank] for rank in group))
        return min(totals)

    def _waiting_seconds(self, layout: Layout, size: float, attention: float, beside: float) -> float:
        """The part of a block's exchanges that neither its attention nor the work `beside` that can hide."""
        ring_bytes = 2 * (layout.ring - 1) * size / (layout.ring * layout.ulysses)
        ulysses_bytes = layout.attention_bytes(size) - ring_bytes
        ring = ring_bytes / self.hardware.link(layout.groups("ring")).bandwidth
        ulysses = ulysses_bytes / self.hardware.link(layout.groups("ulysses")).bandwidth
        # The first group of heads must arrive before anything starts, and the last block of keys before the last part.
        hidden = attention * (1 - 1 / (layout.chunks * layout.ring))
        one_group = ulysses / layout.chunks
        last_output = one_group / 4
        return max(last_output, one_group - beside, ulysses + ring - hidden - beside)

    def _handling_seconds(self, layout: Layout, copying: float) -> float:
        """Starting the exchanges, and packing or merging what they carry."""
        seconds = 0.0
        if layout.ulysses > 1:
            seconds += 2 * layout.chunks * self.hardware.link(layout.groups("ulysses")).latency + copying
        hop = layout.chunks * self.hardware.link(layout.groups("ring")).latency + copying
        return seconds + (layout.ring - 1) * hop


def choose_layouts(parallel: Parallel, works: Sequence[Work], costs: Costs, fewer: bool) -> list[Layout]:
    """A layout for each stage: the fastest that the config allows. With `fewer`, slow ranks may be left out."""
    everyone = len(costs.hardware.flops)
    check_degrees(parallel, everyone, max(work.branches for work in works))
    on_all = _best_on(everyone, parallel, works, costs)
    automatic = parallel.ulysses == parallel.ring == 0 and parallel.cfg_parallel == "auto"
    if not (fewer and automatic and everyone > 1):
        return on_all
    smaller = [_best_on(count, parallel, works, costs) for count in range(everyone - 1, 0, -1)]
    on_fewer = min(smaller, key=lambda layouts: costs.job_seconds(layouts, works))
    seconds, steps = costs.job_seconds(on_all, works), sum(work.steps for work in works)
    worth_it = min(_WORTH_FEWER_RANKS * seconds, seconds - _WORTH_SECONDS_A_STEP * steps)
    return on_fewer if costs.job_seconds(on_fewer, works) < worth_it else on_all


def _best_on(count: int, parallel: Parallel, works: Sequence[Work], costs: Costs) -> list[Layout]:
    """On the fastest `count` ranks."""
    flops, steps = costs.hardware.flops, sum(work.steps for work in works)
    fastest_first = sorted(range(len(flops)), key=lambda rank: -flops[rank])
    ranks = tuple(sorted(fastest_first[:count]))
    shares = tuple(flops[rank] / max(flops) for rank in ranks)
    choices = degrees(parallel, count, max(work.branches for work in works))
    bases = [Layout(ranks, cfg, ring, ulysses, shares) for cfg, ring, ulysses in choices]
    within_machines = [base for base in bases if not costs.hardware.crosses(base.groups("ulysses"))]

    def handicapped_seconds(layouts: list[Layout]) -> float:
        seconds = costs.job_seconds(layouts, works)
        return seconds + (layouts[0].ring - 1) * max(_RING_SECONDS_A_STEP * steps, _RING_SHARE * seconds)

    candidates = []
    for base in within_machines or bases:
        candidates.append([_for_stage(base, work, costs) for work in works])
    return min(candidates, key=handicapped_seconds)


def _for_stage(base: Layout, work: Work, costs: Costs) -> Layout:
    """With the CFG ranks that the stage can use, and the best number of groups of heads."""
    layout = base.fold(work.branches)
    if costs.hardware.crosses(layout.groups("ulysses")):
        layout = base.fold(work.branches, into="ring")
    most = max(1, costs.shape.heads / layout.ulysses)
    choices = [replace(layout, chunks=chunks) for chunks in _CHUNKS if chunks <= most]
    return min(choices, key=lambda choice: costs.step_seconds(choice, work))

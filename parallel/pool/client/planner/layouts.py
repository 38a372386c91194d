"""Lists the layouts that a config allows, and chooses the fastest by the cost model. No torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....common.layout import Layout, check_degrees, degrees
from ....common.specs import Parallel
from ....common.work import Work
from .cost import Costs
from .timings import Timings

_CHUNKS = (1, 2, 3, 4, 6, 8)
# The exchange's buffers shrink with the groups of heads. In fewer groups, they would be a block's peak in memory.
_LARGE_STREAM = 64 * 2**20
_CHUNKS_OF_A_LARGE_STREAM = 6
_WORTH_SECONDS_A_STEP = 0.02  # ranks are left out only for a gain that someone could notice
# Ulysses merges nothing, so its rounding is closest to one GPU's. It wins a near tie.
_RING_SECONDS_A_STEP = 0.003
_RING_SHARE = 0.01


def is_automatic(parallel: Parallel) -> bool:
    """Whether the config leaves the layout, and so the number of ranks at work, to Lockstep."""
    return parallel.ulysses == parallel.ring == 0 and parallel.cfg_parallel == "auto"


def choose_layouts(
    parallel: Parallel, works: Sequence[Work], costs: Costs, fewer: bool, whole_batch: bool = False
) -> list[Layout]:
    """A layout for each stage: the fastest that the config allows. With `fewer`, slow ranks may be left out."""
    choices = weigh_layouts(parallel, works, costs, fewer)
    allowed = [choice for choice in choices if choice[0].batch == 1 or not whole_batch]
    wanted = costs.wanted(works[0])
    return next((choice for choice in allowed if str(choice[0]) == wanted), allowed[0])


def weigh_layouts(parallel: Parallel, works: Sequence[Work], costs: Costs, fewer: bool) -> list[list[Layout]]:
    """All choices, the fastest first."""
    everyone = len(costs.hardware.able)
    check_degrees(parallel, everyone, max(work.branches for work in works))
    choices: list[list[Layout]] = []
    for count in range(everyone, 0, -1) if fewer and is_automatic(parallel) else [everyone]:
        choices += _layouts_on(count, parallel, works, costs)
    # The model's own choice always gets a turn, even where a config has had another layout timed first.
    untimed = replace(costs, timings=Timings())
    favourite = min(choices, key=lambda choice: _handicapped_seconds(choice, works, untimed))
    return sorted(choices, key=lambda choice: _handicapped_seconds(choice, works, costs, trusted=choice is favourite))


def _handicapped_seconds(layouts: list[Layout], works: Sequence[Work], costs: Costs, trusted: bool = False) -> float:
    seconds = costs.job_seconds(layouts, works, trusted)
    first = layouts[0]
    if costs.is_timed(first, works[0]):
        return seconds
    steps = sum(work.steps for work in works)
    seconds += (first.ring - 1) * max(_RING_SECONDS_A_STEP * steps, _RING_SHARE * seconds)
    return seconds + (_WORTH_SECONDS_A_STEP * steps if len(first.ranks) < len(costs.hardware.able) else 0)


def _layouts_on(count: int, parallel: Parallel, works: Sequence[Work], costs: Costs) -> list[list[Layout]]:
    """The choices on the fastest `count` ranks, each with a layout for every stage."""
    bases = list(_bases(count, parallel, works, costs.hardware.flops))
    if not costs.shape.merges and not parallel.ring:
        bases = [base for base in bases if base.ring == 1 or (base.gather and base.ulysses == 1)] or bases
    within_machines = [base for base in bases if not costs.hardware.crosses(base.groups("ulysses"))]
    return [[_for_stage(base, parallel, work, costs) for work in works] for base in within_machines or bases]


def _bases(count: int, parallel: Parallel, works: Sequence[Work], flops: Sequence[float]) -> Iterator[Layout]:
    fastest_first = sorted(range(len(flops)), key=lambda rank: -flops[rank])
    ranks = tuple(sorted(fastest_first[:count]))
    shares = tuple(flops[rank] / max(flops) for rank in ranks)
    branches = max(work.branches for work in works)
    # The step cache decides for a whole batch.
    most_parts = 1 if parallel.step_cache or parallel.cfg_parallel == "off" else min(work.batch for work in works)
    for batch in (parts for parts in range(1, most_parts + 1) if count % parts == 0):
        for cfg, ring, ulysses in degrees(parallel, count // batch, branches):
            if batch > 1 and cfg == 1 and branches > 1 and parallel.cfg_parallel == "on":
                continue
            base = Layout(ranks, cfg, ring, ulysses, shares, batch=batch, narrow=parallel.wire == "8-bit")
            yield base
            if ring > 1 and not (parallel.ring or parallel.ulysses):
                yield replace(base, gather=True)


def _for_stage(base: Layout, parallel: Parallel, work: Work, costs: Costs) -> Layout:
    """With the CFG ranks that the stage can use, and the best number of groups of heads."""
    layout = base.fold(work.branches)
    if costs.hardware.crosses(layout.groups("ulysses")):
        layout = base.fold(work.branches, into="ring")
    most = max(1, costs.shape.heads / (1 if layout.gather else layout.ulysses))
    stream = work.tokens * work.batch * costs.shape.width * costs.itemsize
    fewest = _CHUNKS_OF_A_LARGE_STREAM if stream > _LARGE_STREAM and most >= _CHUNKS_OF_A_LARGE_STREAM else 1
    choices = [replace(layout, chunks=chunks) for chunks in _CHUNKS if fewest <= chunks <= most]
    if costs.shape.context and not (parallel.ring or parallel.ulysses):
        choices += [replace(choice, share_context=True) for choice in choices]
    return min(choices, key=lambda choice: costs.step_seconds(choice, work))

"""Times a few steps of one sampler on one card and in each sensible layout.

The contenders take turns, round after round, so that whatever else loads the machine falls on all of them alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ...common.errors import InputError
from ...common.layout import ONE_RANK
from ...common.report import Report
from ...common.specs import Parallel
from .engine import Engine
from .verdict import Comparison, Contender, JobTimes

STEPS = 3
STOCK = "stock ComfyUI"
MOST_LAYOUTS = 6
_ROUNDS = 2  # and one more if they leave a doubt
Progress = Callable[[str], None]  # hears what is about to be timed


@dataclass(frozen=True)
class TimedRun:
    """One run of a few steps."""

    step: float  # seconds
    parts: JobTimes
    weights: int  # bytes on the fullest card
    latents: Sequence[Tensor]
    size: str


def open_to_all_layouts(parallel: Parallel) -> Parallel:
    return replace(parallel, ulysses=0, ring=0, cfg_parallel="auto", step_cache=0)


def fullest(engine: Engine) -> int:
    return max((memory.held for memory in engine.memory), default=0)


def compare(
    engine: Engine,
    on_ranks: Callable[[], TimedRun],
    stock: Callable[[], TimedRun] | None,
    progress: Progress,
    most: int,
) -> Comparison:
    """Times one card and the `most` likeliest layouts. Without `stock`, one rank stands for one card."""
    engine.unload()  # so that the workers' memory is this model's alone
    with engine.timings.measuring() as timings:
        progress("warming up")
        size = on_ranks().size
        warm_up = engine.report
        pool = engine.pool
        assert warm_up
        if not (pool and warm_up.choices) or warm_up.fallback:
            reason = warm_up.fallback or warm_up.one_card or "its sampler does not reach the workers"
            raise InputError(f"There is nothing to measure. This job runs on one card, because {reason.rstrip('.')}.")

        names = [name for name in warm_up.choices if name != ONE_RANK][:most]
        if ONE_RANK in warm_up.choices:
            names.insert(0, ONE_RANK)
        turns = {name: partial(_in_layout, engine, on_ranks, name) for name in names}
        if stock:
            turns = {STOCK: partial(_alone, stock, warm_up)} | turns

        laps: dict[str, list[TimedRun]] = {name: [] for name in turns}
        cards: dict[str, list[str]] = {}
        for number in range(1, _ROUNDS + 2):
            for name in list(laps):
                progress(f"{name}, round {number}")
                lap, cards[name] = turns[name]()
                laps[name].append(lap)
                if not cards[name]:
                    del laps[name]
            if not laps:
                raise InputError("There is nothing to measure, for this job takes none of Lockstep's layouts.")
            expected = next(iter(laps.values()))[0]
            contenders = [_contender(name, cards[name], laps[name], expected) for name in laps]
            comparison = Comparison(warm_up.name, size, pool, contenders, timings)
            if number >= _ROUNDS and not comparison.doubt:
                break
    return comparison


def _alone(stock: Callable[[], TimedRun], warm_up: Report) -> tuple[TimedRun, list[str]]:
    return stock(), warm_up.cards[:1]


def _in_layout(engine: Engine, on_ranks: Callable[[], TimedRun], name: str) -> tuple[TimedRun, list[str]]:
    """Also gives the cards that it used. There are none if a patch has ruled the layout out, and another has run."""
    engine.timings.trial = name
    lap = on_ranks()
    report = engine.report
    assert report
    if report.fallback or not report.stages or str(report.stages[0].layout) != name:
        return lap, []
    return lap, [report.cards[rank] for rank in report.stages[0].layout.ranks]


def _contender(name: str, cards: list[str], laps: Sequence[TimedRun], expected: TimedRun) -> Contender:
    pairs = zip(laps[0].latents, expected.latents, strict=True)
    difference = max(float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
    best_parts = JobTimes(*map(min, zip(*(lap.parts for lap in laps), strict=True)))
    return Contender(name, cards, [lap.step for lap in laps], best_parts, laps[-1].weights, difference)

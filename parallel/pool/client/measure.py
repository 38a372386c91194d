"""Times a few steps of one sampler on one card and in each sensible layout.

The contenders take turns, round after round, so that whatever else loads the machine falls on all of them alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...common.errors import InputError, Trouble
from ...common.layout import ONE_RANK
from ...common.report import Report, in_words
from ...common.specs import Parallel
from .engine import Engine
from .verdict import STOCK, Comparison, Contender, JobTimes

STEPS = 3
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


class _Lap(NamedTuple):
    run: TimedRun
    cards: list[str]  # that it has used
    way: str  # in words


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
    own: str = "",
) -> Comparison:
    """Times one card and the `most` likeliest layouts. Without `stock`, one rank stands for one card.

    `own` is ComfyUI's device, if the settings let ComfyUI run a job itself.
    """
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

        # A job for one card is then left to ComfyUI, so one worker is no way that a job could take.
        speeds = dict(zip(pool.supervisor.devices, pool.hardware.flops, strict=True))
        may_take_stock = len(pool.ranks) > 1 and speeds.get(own) == max(speeds.values())
        names = [name for name in warm_up.choices if name != ONE_RANK][:most]
        if ONE_RANK in warm_up.choices and not may_take_stock:
            names.insert(0, ONE_RANK)
        turns = {name: partial(_in_layout, engine, on_ranks, name) for name in names}
        if stock:
            turns = {STOCK: partial(_alone, stock, warm_up)} | turns

        laps: dict[str, list[_Lap]] = {name: [] for name in turns}
        left_out: dict[str, str] = {}
        for number in range(1, _ROUNDS + 2):
            for name in list(laps):
                progress(f"{name}, round {number}")
                try:
                    laps[name].append(turns[name]())
                except Trouble as trouble:
                    left_out[name] = str(trouble)
                    del laps[name]
            if not laps.keys() - {STOCK}:
                raise InputError("There is nothing to measure, for this job takes none of Lockstep's layouts.")
            expected = next(iter(laps.values()))[0].run
            contenders = [_contender(name, laps[name], expected) for name in laps]
            comparison = Comparison(warm_up.name, size, pool, contenders, timings, may_take_stock, left_out)
            if number >= _ROUNDS and not comparison.doubt:
                break
    return comparison


def _alone(stock: Callable[[], TimedRun], warm_up: Report) -> _Lap:
    return _Lap(stock(), warm_up.cards[:1], "ComfyUI does all the work, as it does without Lockstep.")


def _in_layout(engine: Engine, on_ranks: Callable[[], TimedRun], name: str) -> _Lap:
    """Raises Trouble if the run took another way."""
    engine.timings.trial = name
    run = on_ranks()
    report = engine.report
    assert report
    if report.fallback or not report.stages or str(report.stages[0].layout) != name:
        raise Trouble(report.fallback or "this model, or a patch on it, rules that way out")
    layout = report.stages[0].layout
    cards = [report.cards[rank] for rank in layout.ranks]
    return _Lap(run, cards, in_words(layout, cards))


def _contender(name: str, laps: Sequence[_Lap], expected: TimedRun) -> Contender:
    runs = [lap.run for lap in laps]
    pairs = zip(runs[0].latents, expected.latents, strict=True)
    difference = max(float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
    best_parts = JobTimes(*map(min, zip(*(run.parts for run in runs), strict=True)))
    steps = [run.step for run in runs]
    return Contender(name, laps[0].cards, steps, best_parts, runs[-1].weights, difference, laps[0].way)

"""Times a few steps of one sampler on one card and in each sensible layout.

The contenders take turns, round after round, so that whatever else loads the machine falls on all of them alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ..common.errors import InputError
from ..common.layout import ONE_RANK
from ..common.loose import Keywords
from ..common.report import Report, Result
from ..common.specs import Parallel, Pipeline
from .engine import Engine
from .generate import generate
from .verdict import Comparison, Contender, Parts

STEPS = 3
STOCK = "stock ComfyUI"
MOST_LAYOUTS = 6
_ROUNDS = 2  # and one more if they leave a doubt
Progress = Callable[[str], None]  # hears what is about to be timed


@dataclass(frozen=True)
class Lap:
    """One run of a few steps."""

    step: float  # seconds
    parts: Parts
    weights: int  # bytes on the fullest card
    latents: Sequence[Tensor]
    size: str


def open_to_all_layouts(parallel: Parallel) -> Parallel:
    return replace(parallel, ulysses=0, ring=0, cfg_parallel="auto", step_cache=0)


def fullest(engine: Engine) -> int:
    return max((memory.held for memory in engine.memory), default=0)


def compare(
    engine: Engine, on_ranks: Callable[[], Lap], stock: Callable[[], Lap] | None, progress: Progress, most: int
) -> Comparison:
    """Of one card and the `most` likeliest layouts. Without `stock`, one rank stands for one card."""
    engine.unload()  # so that the workers' memory is this model's alone
    with engine.timings.measuring() as timings:
        progress("warming up")
        size = on_ranks().size
        warm_up, pool = engine.report, engine.pool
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

        laps: dict[str, list[Lap]] = {name: [] for name in turns}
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


def _alone(stock: Callable[[], Lap], warm_up: Report) -> tuple[Lap, list[str]]:
    return stock(), warm_up.cards[:1]


def _in_layout(engine: Engine, on_ranks: Callable[[], Lap], name: str) -> tuple[Lap, list[str]]:
    """Also gives the cards that it used. There are none if a patch has ruled the layout out, and another has run."""
    engine.timings.trial = name
    lap = on_ranks()
    report = engine.report
    assert report
    if report.fallback or not report.stages or str(report.stages[0].layout) != name:
        return lap, []
    return lap, [report.cards[rank] for rank in report.stages[0].layout.ranks]


def _contender(name: str, cards: list[str], laps: Sequence[Lap], expected: Lap) -> Contender:
    pairs = zip(laps[0].latents, expected.latents, strict=True)
    difference = max(float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
    best_parts = Parts(*map(min, zip(*(lap.parts for lap in laps), strict=True)))
    return Contender(name, cards, [lap.step for lap in laps], best_parts, laps[-1].weights, difference)


def measure_pipeline(
    pipeline: Pipeline, settings: Keywords, engine: Engine, progress: Progress, most: int = MOST_LAYOUTS
) -> tuple[Comparison, Result]:
    """Also gives the last result. `settings` are those of `generate`."""
    pipeline = replace(pipeline, parallel=open_to_all_layouts(pipeline.parallel))
    results: list[Result] = []
    left_out = 0.0  # of the job's steps
    if not settings.get("distilled"):  # whose schedule is fixed
        denoise = max(0.1, settings.get("denoise", 1))
        left_out = settings.get("steps", STEPS) * denoise - STEPS
        settings = settings | {"steps": round(STEPS / denoise)}

    def run() -> Lap:
        result = generate(pipeline, engine=engine, **settings)
        results[:] = [result]
        seconds, stages = result.report.seconds, result.report.stages
        step = stages[0].step_seconds
        sampling = sum(seconds[stage.name] for stage in stages) + left_out * step
        count, height, width, _ = result.images.shape
        size = f"{width} × {height}" + (f", {count} {'frames' if result.fps else 'images'}" if count > 1 else "")
        return Lap(step, Parts(seconds["load"], sampling, seconds["decode"]), fullest(engine), [result.latents], size)

    return compare(engine, run, None, progress, most), results[0]

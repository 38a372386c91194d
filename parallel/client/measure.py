"""Times a few steps of one job on one card and in each sensible layout, and writes the table. `auto` learns from it."""

import platform
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..common.layout import ONE_RANK
from ..common.loose import Keywords
from ..common.report import Result
from ..common.specs import Parallel, Pipeline
from .engine import Engine
from .generate import generate

STEPS = 4
_MOST_LAYOUTS = 6
Progress = Callable[[str], None]  # hears what is about to be timed


@dataclass(frozen=True)
class Trial:
    name: str
    seconds: float  # of a step
    weights: int  # bytes on the fullest card
    result: Sequence[Tensor]  # the latents


def open_to_all_layouts(parallel: Parallel) -> Parallel:
    return replace(parallel, ulysses=0, ring=0, cfg_parallel="auto", step_cache=0)


def try_layouts(engine: Engine, run: Callable[[], tuple[float, Sequence[Tensor]]], progress: Progress) -> list[Trial]:
    """`run` samples a few steps on the engine, and gives the seconds of one and the latents.

    The first run warms the workers up, and lists the layouts.
    """
    trials: dict[str, Trial] = {}
    progress("warming up")
    with engine.timings.measuring():
        run()
    assert engine.report
    choices = engine.report.choices
    choices = [choice for place, choice in enumerate(choices) if place < _MOST_LAYOUTS or choice == ONE_RANK]
    with engine.timings.measuring():
        for number, choice in enumerate(choices, 1):
            progress(f"{choice}, layout {number} of {len(choices)}")
            engine.timings.trial = choice
            seconds, result = run()
            if stages := engine.report.stages:  # a patch may rule a layout out, and another then runs
                name, weights = str(stages[0].layout), max(memory.held for memory in engine.memory)
                trials.setdefault(name, Trial(name, seconds, weights, result))
    return sorted(trials.values(), key=lambda trial: trial.name != ONE_RANK)


def measure_pipeline(pipeline: Pipeline, settings: Keywords, engine: Engine, progress: Progress) -> tuple[str, Result]:
    """The table against one rank, and the last result. `settings` are those of `generate`."""
    pipeline, results = replace(pipeline, parallel=open_to_all_layouts(pipeline.parallel)), list[Result]()
    if not settings.get("distilled"):  # whose schedule is fixed
        settings = settings | {"steps": round(STEPS / max(0.1, settings.get("denoise", 1)))}

    def run() -> tuple[float, Sequence[Tensor]]:
        results[:] = [generate(pipeline, engine=engine, **settings)]
        return results[0].report.stages[0].step_seconds, [results[0].latents]

    trials = try_layouts(engine, run, progress)
    images = results[0].images
    size = f"{images.shape[2]} × {images.shape[1]} × {len(images)}"
    return table(engine, size, trials[0], trials), results[0]


def table(engine: Engine, size: str, baseline: Trial, trials: Sequence[Trial]) -> str:
    """In Markdown."""
    pool, report = engine.pool, engine.report
    assert report
    if not (pool and trials):
        return " ".join(["Lockstep cannot spread this job, so there is nothing to compare.", *report.notes])
    cards = ", ".join(f"{count} × {name}" for name, count in Counter(rank.name for rank in pool.ranks).items())
    rate = f", {pool.hardware.far.bandwidth / 1e9:.1f} GB/s" if len(pool.ranks) > 1 else ""
    job = f"{cards} | {pool.transport.name}{rate} | {report.model.replace('|', '/')} | {size}"
    lines = [
        "| Cards | Link | Model | Size | Layout | Seconds a step | Speed-up | Memory | Difference from one card |",
        "|---" * 9 + "|",
    ]
    for trial in [baseline, *(trial for trial in trials if trial is not baseline)]:
        pairs = zip(trial.result, baseline.result, strict=True)
        difference = max(float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
        figures = f"{trial.seconds:.3f} | {baseline.seconds / trial.seconds:.2f}× | {trial.weights / 2**30:.2f} GB"
        lines.append(f"| {job} | {_title(trial)} | {figures} | {difference:.1e} |")
    versions, fastest = pool.ranks[0].versions, min(trials, key=lambda trial: trial.seconds)
    lines += ["", f"Lockstep {versions['lockstep']}, torch {versions['torch']}, {platform.system()}."]
    lines[-1] += f" Memory is the weights on the fullest card. Lockstep's fastest layout here is {_title(fastest)}."
    return "\n".join(lines)


def _title(trial: Trial) -> str:
    return "one rank" if trial.name == ONE_RANK else trial.name

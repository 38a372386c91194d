"""Times a job of the pipeline route on one rank and in each sensible layout."""

from dataclasses import replace

from ...common.aliases import Keywords
from ...common.report import Result
from ...common.specs import Pipeline
from ...pool.client.engine import Engine
from ...pool.client.measure import MOST_LAYOUTS, STEPS, Progress, TimedRun, compare, fullest, open_to_all_layouts
from ...pool.client.verdict import Comparison, JobTimes
from .generate import generate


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

    def run() -> TimedRun:
        result = generate(pipeline, engine=engine, **settings)
        results[:] = [result]
        seconds = result.report.seconds
        stages = result.report.stages
        step = stages[0].step_seconds
        sampling = sum(seconds[stage.name] for stage in stages) + left_out * step
        count, height, width, _ = result.images.shape
        size = f"{width} × {height}" + (f", {count} {'frames' if result.fps else 'images'}" if count > 1 else "")
        return TimedRun(
            step, JobTimes(seconds["load"], sampling, seconds["decode"]), fullest(engine), [result.latents], size
        )

    return compare(engine, run, None, progress, most), results[0]

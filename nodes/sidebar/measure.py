"""Measure: runs the last finished job's samplers and VAE nodes once more, on one card and on all, and adds up the job.

The slowest sampler is tried in every sensible layout, and any other in the likeliest alone. Nothing is saved.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...parallel.common.aliases import Config, Function, Keywords
from ...parallel.common.errors import InputError, WorkerKilled
from ...parallel.common.report import Report, Result, name_cards
from ...parallel.common.specs import Parallel, Pipeline
from ...parallel.common.swapping import wrapped
from ...parallel.pool.client.comfyui import prompts
from ...parallel.pool.client.comfyui.graph import GraphNode
from ...parallel.pool.client.comfyui.jobs import JOBS
from ...parallel.pool.client.comfyui.prompts import UserJob
from ...parallel.pool.client.engine import ENGINE
from ...parallel.pool.client.planner.layouts import is_automatic
from ...parallel.pool.client.verdict import STOCK, Comparison, JobTimes, Table, as_markdown, sum_times
from ...parallel.pool.seams import Feature, Seam, leaning_on
from .controls import Controls
from .summary import place_of_settings
from .tasks import ButtonTask, RunNode

if TYPE_CHECKING:
    from comfy.samplers import CFGGuider
    from torch import Tensor

_WORDS = ("text", "prompt", "negative", "filename_prefix")  # inputs that hardly change a job's time
PART_NAMES = ("Loading", "Sampling", "VAE", "The rest")


@dataclass(frozen=True)
class Measurement:
    comparison: Comparison  # of the slowest sampler
    alone: JobTimes  # the whole job with the baseline
    together: JobTimes  # and with the challenger
    kind_of_job: Config
    node: str  # of that sampler
    parallel: Parallel | None
    place: str  # of its settings
    job: str  # the id of the one that was measured
    job_ended: float

    def whole_job(self) -> list[tuple[str, JobTimes]]:
        baseline = self.comparison.baseline
        challenger = self.comparison.challenger
        return [(name_cards(baseline.cards), self.alone), (name_cards(challenger.cards), self.together)]

    @property
    def outlook(self) -> str:
        """What the next job of this kind will do about the verdict."""
        comparison = self.comparison
        if comparison.doubt:
            return "Jobs run as they did before."
        if self.parallel and not is_automatic(self.parallel):
            return f"Jobs follow this only while ulysses and ring are 0 and cfg_parallel is auto, in {self.place}."
        if comparison.choice is not comparison.winner:
            return f"These settings or cards need a worker, so jobs of this size now take {comparison.choice.label}."
        return "Jobs of this model and size now run that way."

    def remark_on(self, job: UserJob) -> str:
        """A sentence with the verdict, if the job differs from the measured one only in its seeds and words."""
        comparison = self.comparison
        reports = [run.report for run in JOBS.of(job.id) if run.node == self.node]
        if comparison.doubt or len(comparison.baseline.cards) > 1 or _kind_of(job) != self.kind_of_job:
            return ""
        if not reports or reports[0].parallel != self.parallel or reports[0].fallback:
            return ""
        winner = comparison.winner
        if winner.name != (str(reports[0].stages[0].layout) if reports[0].stages else STOCK):
            return "Measure has found a faster way."
        gain = comparison.speedup(winner)
        return f"Measure found its sampling {gain:.2f}× as fast as on one." if len(winner.cards) > 1 else ""

    def table(self) -> Table:
        """Of the whole job."""
        rows = [[name, *(f"{part:.2f} s" for part in (*parts, sum(parts)))] for name, parts in self.whole_job()]
        return [["Whole job", *PART_NAMES, "Total"], *rows]

    def markdown(self) -> str:
        return f"{self.comparison.markdown()}\n\n{as_markdown(self.table())}"


def _kind_of(job: UserJob) -> Config:
    return {
        name: {key: value for key, value in node["inputs"].items() if "seed" not in key and key not in _WORDS}
        for name, node in job.graph.items()
    }


async def measure(task: ButtonTask, controls: Controls) -> Measurement:
    """Raises Cancelled, or another LockstepError that says why there is no result."""
    await task.wait_for_earlier_jobs()
    finished = (job for job in prompts.latest_first() if job.outcome == "done")
    job = next((job for job in finished if any(run.report.kind == "sampler" for run in JOBS.of(job.id))), None)
    if job is None:
        first = "Queue your graph" if controls.settings.enabled else "Turn on Use all GPUs, queue your graph"
        raise InputError(
            f"ComfyUI's history has no finished job that Lockstep has sampled. {first}, and then press Measure."
        )
    timer = _Timer(job, task)
    await task.in_the_queue(job.graph, timer.nodes, timer.visit)
    return timer.result()


def _has_effects(place: GraphNode) -> bool:
    return getattr(place.kind, "OUTPUT_NODE", False) or getattr(place.kind, "API_NODE", False)


def _harmless(places: Sequence[GraphNode]) -> list[str]:
    """The nodes that can be run again without also saving a file or calling a paid service again."""
    repeated = {place.node for place in places}

    def runs_again(place: GraphNode) -> bool:
        return any(other.node in repeated for other in [place, *place.upstream()])

    def does_harm(place: GraphNode) -> bool:
        return any(_has_effects(other) and runs_again(other) for other in [place, *place.upstream()])

    return [place.node for place in places if not does_harm(place)]


class _Timer:
    """Times a job's samplers and VAE nodes, by running each in ComfyUI's place."""

    def __init__(self, job: UserJob, task: ButtonTask) -> None:
        self._job = job
        self._task = task
        self._reports: dict[str, list[Report]] = {}  # of the job, by node
        for run in JOBS.of(job.id):
            self._reports.setdefault(run.node, []).append(run.report)
        self._samplers = {
            node: report for node, reports in self._reports.items() for report in reports if report.kind == "sampler"
        }
        self._slowest = max(self._samplers, key=lambda node: _sampling_seconds(self._samplers[node]))
        timed = [place for place in job.uncached() if place.node in self._samplers or place.source("vae")]
        harmless = _harmless(timed)
        self.nodes = harmless if self._slowest in harmless else [self._slowest]
        self._waiting = set(self.nodes)
        self._comparisons: dict[str, Comparison] = {}
        self._alone: list[JobTimes] = []
        self._together: list[JobTimes] = []
        self._earlier_loss = ENGINE.loss
        self._rest = job.seconds  # less the time that the job spent on what is timed here

    async def visit(self, node: str, run: RunNode, inputs: Keywords) -> Any:
        try:
            outputs = await (self._sampler if node in self._samplers else self._vae)(node, run, inputs)
        finally:
            self._check_workers()
        self._waiting.discard(node)
        if not self._waiting and self._slowest in self._comparisons:  # here, so that the very next job has them
            self._comparisons[self._slowest].teach(ENGINE.timings)
        return outputs

    def _check_workers(self) -> None:
        """The start of new workers would spoil the times that remain."""
        loss = ENGINE.loss
        if loss and loss is not self._earlier_loss and isinstance(loss.error, WorkerKilled):
            raise WorkerKilled(f"{loss.error} Measure again.")

    def result(self) -> Measurement:
        if self._slowest not in self._comparisons:
            raise InputError(f"“{self._job.place(self._slowest).title}” samples in a way that Measure cannot time.")
        rest = JobTimes(rest=max(0, self._rest))
        return Measurement(
            comparison=self._comparisons[self._slowest],
            alone=sum_times([*self._alone, rest]),
            together=sum_times([*self._together, rest]),
            kind_of_job=_kind_of(self._job),
            node=self._slowest,
            parallel=self._samplers[self._slowest].parallel,
            place=place_of_settings(self._job, self._samplers[self._slowest]),
            job=self._job.id,
            job_ended=self._job.ended,
        )

    async def _sampler(self, node: str, run: RunNode, inputs: Keywords) -> Any:
        """A node that samples several times is timed in the first, which then stands for each."""
        from ...parallel.pool.client.measure import MOST_LAYOUTS

        report = self._samplers[node]
        most = MOST_LAYOUTS if node == self._slowest else 1
        if report.fallback and node != self._slowest:  # it stays a part of the rest
            most = 0

        def tell(doing: str) -> None:
            self._check_workers()
            self._task.tell(f"{report.name}, {doing}")

        is_pipeline = any(isinstance(value, Pipeline) for value in inputs.get("pipeline", ()))
        timing = self._timing_pipeline if is_pipeline else self._timing_model
        with timing(node, tell, most):
            outputs = await run(inputs)
        for done in self._reports[node] if node in self._comparisons else ():
            if done.kind == "sampler":  # the pipeline route's text encoder is not timed again
                self._rest -= done.total - done.seconds.get("encode", 0)
        return outputs

    def _timing_model(self, node: str, tell: Callable[[str], None], most: int) -> AbstractContextManager[None]:
        with leaning_on(Feature.MEASURE):
            from ...parallel.dropin.client.measuring import measure_sampler

        def sample(stock: Function, guider: "CFGGuider", *args: Any, **kwargs: Any) -> "Tensor":
            method: Function = stock.__get__(guider)
            arguments = dict(inspect.signature(method).bind(*args, **kwargs).arguments)
            latent = arguments["latent_image"]
            if most and node not in self._comparisons:
                parallel = self._samplers[node].parallel or Parallel()
                self._comparisons[node], latent = measure_sampler(guider, method, arguments, parallel, tell, most)
            self._count(node)
            return latent

        return Seam.SAMPLE.wrapped(sample)

    def _timing_pipeline(self, node: str, tell: Callable[[str], None], most: int) -> AbstractContextManager[None]:
        from ...parallel.pipeline.client import generate as route
        from ...parallel.pipeline.client.measuring import measure_pipeline

        def generate(stock: Function, pipeline: Pipeline, **settings: Any) -> Result:
            self._comparisons[node], result = measure_pipeline(pipeline, settings, ENGINE, tell, most)
            self._count(node)
            return result

        return wrapped(route, "generate", generate)

    def _count(self, node: str) -> None:
        if comparison := self._comparisons.get(node):
            self._alone.append(comparison.baseline.parts)
            self._together.append(comparison.challenger.parts)

    async def _vae(self, node: str, run: RunNode, inputs: Keywords) -> Any:
        with leaning_on(Feature.MEASURE):
            from ...parallel.dropin.client.measuring import measure_vae
        self._task.tell(self._job.place(node).title)
        shared = [report for report in self._reports.get(node, ()) if not (report.fallback or report.one_card)]
        parallel = shared[0].parallel if shared else None
        alone, together, outputs = await measure_vae(lambda vaes: run(inputs | {"vae": vaes}), inputs["vae"], parallel)
        self._alone.append(JobTimes(vae=alone))
        self._together.append(JobTimes(vae=together))
        self._rest -= sum(report.total for report in shared) if shared else alone
        return outputs


def _sampling_seconds(report: Report) -> float:
    return report.total - report.seconds.get("start", 0) - report.seconds.get("load", 0)

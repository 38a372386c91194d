"""Measure: queues the last job's slowest sampler once more, and times it in the place of its run.

Going through ComfyUI's queue gives the sampler its own model and inputs without our keeping them, and lets it be
cancelled like any job.
"""

import asyncio
import copy
import inspect
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..parallel.client.engine import ENGINE
from ..parallel.common.errors import InputError
from ..parallel.common.loose import Config, Function
from ..parallel.common.report import Result
from ..parallel.common.specs import Pipeline
from ..parallel.common.swapping import wrapped
from ..parallel.dropin.seams import Feature, Seam, leaning_on
from .graph import running_node
from .jobs import JOBS, NodeRun

if TYPE_CHECKING:
    from comfy.samplers import CFGGuider
    from server import PromptServer
    from torch import Tensor

_CANCELLED = "Measure was cancelled."


class Measurement:
    """One at a time."""

    def __init__(self) -> None:
        self.progress = ""  # empty unless one is under way
        self._prompt_id, self._text = "", ""

    async def run(self, server: "PromptServer") -> str:
        if self.progress:
            raise InputError("Measure is running already.")
        samplers = [run for run in JOBS.last_sampled() if run.report.kind == "sampler" and run.report.outcome == "done"]
        if not samplers:
            raise InputError("No job has run yet. Turn on Use all GPUs, queue your graph, and then press Measure.")
        target = max(samplers, key=lambda run: run.report.total - run.report.seconds.get("start", 0))
        self._prompt_id, self._text, queue = str(uuid.uuid4()), "", server.prompt_queue
        JOBS.unlisted = self._prompt_id
        prompt = copy.deepcopy(target.place.prompt)
        prompt[target.place.node]["inputs"]["lockstep_measure"] = self._prompt_id  # no node reads it, but caches do
        self._tell("waiting in the queue")
        try:
            with self._taking_over(target):
                server.number += 1
                extra = {"create_time": int(time.time() * 1000)}
                queue.put((-server.number, self._prompt_id, prompt, extra, [target.place.node], {}))
                while any(item[1] == self._prompt_id for items in queue.get_current_queue_volatile() for item in items):
                    await asyncio.sleep(0.1)
        finally:
            self._tell("")
        entry: Config = queue.get_history(self._prompt_id).get(self._prompt_id, {})
        queue.delete_history_item(self._prompt_id)
        if not entry:  # it was taken out of the queue
            return _CANCELLED
        event, details = entry["status"]["messages"][-1]
        if event == "execution_error":
            return f"Measure failed: {details['exception_message'].strip()}"
        if event == "execution_interrupted":
            return _CANCELLED
        return self._text or f"“{target.place.title}” does not sample in a way that Measure can time."

    def cancel(self, server: "PromptServer") -> None:
        import comfy.model_management

        queue = server.prompt_queue
        with queue.mutex:
            queue.delete_queue_item(lambda item: item[1] == self._prompt_id)
            if any(item[1] == self._prompt_id for item in queue.currently_running.values()):
                comfy.model_management.interrupt_current_processing()

    def _tell(self, progress: str) -> None:
        self.progress = progress
        ENGINE.changed()

    @contextmanager
    def _taking_over(self, target: NodeRun) -> Iterator[None]:
        from ..parallel.client import generate as route
        from ..parallel.client.measure import measure_pipeline

        with leaning_on(Feature.MEASURE):
            from .dropin.measuring import measure_sampler
        parallel = target.report.parallel

        def is_due() -> bool:
            place = running_node()
            return bool(place and (place.prompt_id, place.node) == (self._prompt_id, target.place.node))

        def sample(stock_sample: Function, guider: "CFGGuider", *args: Any, **kwargs: Any) -> "Tensor":
            if not (is_due() and parallel):
                return stock_sample(guider, *args, **kwargs)
            method: Function = stock_sample.__get__(guider)
            arguments = dict(inspect.signature(method).bind(*args, **kwargs).arguments)
            self._text = self._text or measure_sampler(guider, method, arguments, parallel, self._tell)
            return arguments["latent_image"]

        def generate(stock_generate: Function, pipeline: Pipeline, **settings: Any) -> Result:
            if not is_due():
                return stock_generate(pipeline, **settings)
            self._text, result = measure_pipeline(pipeline, settings, ENGINE, self._tell)
            return result

        with Seam.SAMPLE.wrapped(sample), wrapped(route, "generate", generate):
            yield


MEASUREMENT = Measurement()

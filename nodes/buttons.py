"""The sidebar's buttons: which are waiting or at work, and what they have had to say."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..parallel.client.devices import why_one_card
from ..parallel.client.engine import ENGINE
from ..parallel.common.dependencies import DROP_IN, check_dependencies
from ..parallel.common.errors import Cancelled, InputError, LockstepError
from ..parallel.common.loose import Keywords
from ..parallel.common.messages import ImportComfyUI
from ..parallel.common.report import Report
from ..parallel.common.specs import Parallel
from . import host, prompts
from .controls import Controls
from .errands import Errand, RunNode
from .jobs import JOBS
from .measure import Measurement, measure
from .settings import Settings

log = logging.getLogger(__name__)
ACTIONS = ("measure", "check", "start", "unload", "stop", "cancel")
_ANY_NODE = {"class_type": "LockstepLoadPipeline", "inputs": {"model": "demo", "dtype": "auto"}}  # it loads nothing


class Checked(NamedTuple):
    text: str
    parallel: Parallel
    time: float


class _Message(NamedTuple):
    """It lasts until a job ends, a setting changes or a button is pressed, for any of those may remove its cause."""

    text: str
    last_job: str
    settings: Settings


class Buttons:
    def __init__(self, controls: Controls) -> None:
        self.errands: dict[str, Errand] = {}  # by action
        self.measurement: Measurement | None = None
        self._controls = controls
        self._checked: Checked | None = None
        self._message: _Message | None = None
        self._work: dict[str, Callable[[Errand], Awaitable[str]]] = {
            "measure": self._measure,
            "check": self._check,
            "start": self._start,
            "unload": self._unload,
        }

    @property
    def message(self) -> str:
        message = self._message
        if message and message.last_job == prompts.last_ended() and message.settings is self._controls.settings:
            return message.text
        return ""

    @property
    def checked(self) -> Checked | None:
        """The last report of Check, while the settings are those that it tested."""
        checked = self._checked
        return checked if checked and checked.parallel == self._controls.settings.parallel else None

    async def press(self, action: str, client: str = "") -> str:
        """Gives the result's text once the work has ended, or says why there is none."""
        label = action.capitalize()
        if action in self.errands:
            return f"{label} has been pressed already."
        self._message = None
        if action in ("stop", "cancel"):
            await self._end(stop_workers=action == "stop")
            return ""
        errand = self.errands[action] = Errand(client)
        ENGINE.changed()
        try:
            return await self._work[action](errand)
        except Exception as error:
            if not isinstance(error, LockstepError):
                log.exception("%s has failed.", label)
            if errand.cancelled() or isinstance(error, Cancelled):
                text = f"{label} was cancelled."
            else:
                text = str(error) if isinstance(error, InputError) else f"{label} failed: {error}"
            self._message = _Message(text, prompts.last_ended(), self._controls.settings)
            return text
        finally:
            del self.errands[action]
            ENGINE.changed()

    async def _end(self, stop_workers: bool) -> None:
        for errand in self.errands.values():
            errand.cancel()
        if stop_workers:
            job = prompts.running()
            JOBS.stopped = job.id if job else ""
            await asyncio.to_thread(ENGINE.stop)
        ENGINE.changed()

    async def _measure(self, errand: Errand) -> str:
        self.measurement = await measure(errand)
        return self.measurement.markdown()

    async def _check(self, errand: Errand) -> str:
        async def visit(node: str, run: RunNode, inputs: Keywords) -> Any:
            from . import check

            errand.tell("comparing the workers' result with one card's")
            parallel = self._controls.settings.parallel
            with host.job(DROP_IN) as watcher:
                text = check.run(parallel, watcher)
            errand.tell("finishing")  # a report of workers that Stop has ended is not one to keep
            self._checked = Checked(text, parallel, time.time())
            return await run(inputs)

        await errand.in_the_queue({"check": _ANY_NODE}, ["check"], visit)
        assert self._checked
        return self._checked.text

    async def _start(self, errand: Errand) -> str:
        def start() -> None:
            check_dependencies(DROP_IN)
            parallel = self._controls.settings.parallel
            if reason := why_one_card(parallel, host.own_device()):
                raise InputError(f"No workers are needed. Jobs run on one GPU, because {reason}.")
            ENGINE.start_ahead(parallel)
            try:
                ENGINE.wait_for_start(errand)
            except Cancelled:
                ENGINE.give_up_starting()
                raise
            report = Report(kind="start")
            with ENGINE.job(report):
                pool = ENGINE.pool_for(parallel, errand, report)
                ENGINE.advance("start")
                for trouble in filter(None, pool.supervisor.call(ImportComfyUI(), errand)):
                    raise LockstepError(f"The workers cannot run ComfyUI's models, because {trouble}.")
                ENGINE.survey(pool, errand)

        await errand.after_the_queue("starting the workers", start)
        return ""

    async def _unload(self, errand: Errand) -> str:
        await errand.after_the_queue("freeing the workers' weights", ENGINE.unload)
        return ""

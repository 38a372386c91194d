"""The sidebar's buttons: which are waiting or at work, and what they have had to say."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ...parallel.common.aliases import Keywords
from ...parallel.common.dependencies import DROP_IN, check_dependencies
from ...parallel.common.errors import Cancelled, InputError, LockstepError
from ...parallel.common.report import Report
from ...parallel.common.specs import Parallel
from ...parallel.pool.client.comfyui import host, other_cards, prompts
from ...parallel.pool.client.comfyui.jobs import JOBS
from ...parallel.pool.client.devices import why_one_card
from ...parallel.pool.client.engine import ENGINE
from .controls import Controls
from .measure import Measurement, measure
from .settings import Settings
from .tasks import ButtonTask, RunNode

log = logging.getLogger(__name__)
ACTIONS = ("measure", "check", "start", "unload", "stop", "cancel")
_ANY_NODE = {"class_type": "LockstepParallelConfig", "inputs": {}}


class Checked(NamedTuple):
    text: str
    parallel: Parallel
    time: float


class _ButtonMessage(NamedTuple):
    """Why a button failed. It is shown until a job ends, a setting changes or a button is pressed."""

    text: str
    last_job: str
    settings: Settings


class Buttons:
    def __init__(self, controls: Controls) -> None:
        self.tasks: dict[str, ButtonTask] = {}  # by action
        self.measurement: Measurement | None = None
        self._controls = controls
        self._checked: Checked | None = None
        self._message: _ButtonMessage | None = None
        self._work: dict[str, Callable[[ButtonTask], Awaitable[str]]] = {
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
        if action in self.tasks:
            return f"{label} has been pressed already."
        self._message = None
        if action in ("stop", "cancel"):
            await self._end(stop_workers=action == "stop")
            return ""
        task = ButtonTask(client)
        self.tasks[action] = task
        ENGINE.changed()
        try:
            return await self._work[action](task)
        except Exception as error:
            if not isinstance(error, LockstepError):
                log.exception("%s has failed.", label)
            if task.cancelled() or isinstance(error, Cancelled):
                text = f"{label} was cancelled."
            else:
                text = str(error) if isinstance(error, InputError) else f"{label} failed: {error}"
            self._message = _ButtonMessage(text, prompts.last_ended(), self._controls.settings)
            return text
        finally:
            del self.tasks[action]
            ENGINE.changed()

    async def _end(self, stop_workers: bool) -> None:
        for task in self.tasks.values():
            task.cancel()
        if stop_workers:
            job = prompts.running()
            JOBS.stopped = job.id if job else ""
            await asyncio.to_thread(other_cards.now().stop)
            await asyncio.to_thread(ENGINE.stop)
        ENGINE.changed()

    async def _measure(self, task: ButtonTask) -> str:
        self.measurement = await measure(task, self._controls)
        return self.measurement.markdown()

    async def _check(self, task: ButtonTask) -> str:
        async def visit(node: str, run: RunNode, inputs: Keywords) -> Any:
            from ...parallel.dropin.client import check

            task.tell("comparing the workers' result with one card's")
            parallel = self._controls.settings.parallel
            with host.job(DROP_IN) as watcher:
                text = check.run(parallel, watcher)
            task.tell("finishing")  # a report of workers that Stop has ended is not one to keep
            self._checked = Checked(text, parallel, time.time())
            return await run(inputs)

        await task.in_the_queue({"check": _ANY_NODE}, ["check"], visit)
        assert self._checked
        return self._checked.text

    async def _start(self, task: ButtonTask) -> str:
        from ...parallel.dropin.messages import ImportComfyUI

        def start() -> None:
            check_dependencies(DROP_IN)
            parallel = self._controls.settings.parallel
            if reason := why_one_card(parallel, host.own_device()):
                raise InputError(f"No workers are needed. Jobs run on one GPU, because {reason}.")
            ENGINE.start_ahead(parallel, ImportComfyUI())
            try:
                ENGINE.wait_for_start(task)
            except Cancelled:
                ENGINE.give_up_starting()
                raise
            report = Report(kind="start")
            with ENGINE.job(report):
                pool = ENGINE.pool_for(parallel, task, report)
                ENGINE.advance("start")
                for trouble in filter(None, pool.supervisor.call(ImportComfyUI(), task)):
                    raise LockstepError(f"The workers cannot run ComfyUI's models, because {trouble}.")
                ENGINE.survey(pool, task)

        await task.after_the_queue("starting the workers", start)
        return ""

    async def _unload(self, task: ButtonTask) -> str:
        await task.after_the_queue("freeing the workers' weights", ENGINE.unload)
        other_cards.now().unload()
        return ""

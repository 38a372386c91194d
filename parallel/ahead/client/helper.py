"""One helper's process as ComfyUI sees it, and a job that it has been given. No method waits unless it says so."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ...common.errors import Cancelled, InputError
from ...common.settings import read_deadlines
from ...common.watcher import Watcher
from ...pool.client.engine import ENGINE, Progress
from ...pool.client.process import COMMAND
from ...pool.client.supervisor import Supervisor
from ..messages import FreeCard, StartComfyUI, Worked
from .cards import Place
from .queued import QueuedJob
from .times import is_loaded

log = logging.getLogger(__name__)
_COMMAND = (*COMMAND[:-1], str(Path(__file__).parents[1] / "helper" / "entry.py"))


def workers_hold_models() -> bool:
    return any(rank.held or rank.models for rank in ENGINE.memory)


def _bytes_in(value: Any) -> int:
    if isinstance(value, list | tuple | dict):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else len(value) if isinstance(value, str | bytes) else 0


class Assignment(Watcher):
    """A job on a helper, and then its results until the job's turn."""

    def __init__(self, job: QueuedJob, place: Place, is_warm: bool) -> None:
        self.job = job
        self.place = place
        self.is_warm = is_warm
        self.began = time.monotonic()
        self.ended = threading.Event()
        self.step = Progress()  # its phase is the running node
        self.picture: tuple[Tensor, str] | None = None  # the last preview, and the format to show it in
        self.worked: Worked | None = None
        self.trouble = ""  # why it has ended without results. It completes "because"
        self.is_judged = False  # whether that has been counted against jobs of its form
        self.seconds = 0.0
        self.size = 0  # bytes of the results
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def cancelled(self) -> bool:
        return self._is_cancelled

    def progress(self, phase: str, done: int, total: int) -> None:
        self.step = Progress(phase, done, total)

    def preview(self, latents: Tensor, latent_format: str) -> None:
        self.picture = latents, latent_format


class Helper(Watcher):
    """It does one thing at a time, each in a thread, and calls `when_idle` after each."""

    def __init__(self, place: Place, start: StartComfyUI, when_idle: Callable[[], None]) -> None:
        self.place = place
        self.packs = frozenset(start.packs)
        self.doing = ""  # starting, working or freeing
        self.assignment: Assignment | None = None  # while it is working
        self.loaded: dict[str, int] = {}  # its last job's files, which it has in RAM
        self.uses_card = False  # whether it may have a model there
        self.failed_start = ""
        self.idle_since = time.monotonic()
        self._when_idle = when_idle
        self._supervisor: Supervisor | None = None
        self._has_ended = False
        self._do("starting", lambda: self._start(start))

    @property
    def has_ended(self) -> bool:
        return self._has_ended or bool(self._supervisor and self._supervisor.closed)

    def cancelled(self) -> bool:
        return self._has_ended

    def take(self, job: QueuedJob) -> Assignment:
        call = job.as_call()
        assignment = self.assignment = Assignment(job, self.place, self.uses_card and is_loaded(job, self.loaded))
        self.uses_card = True

        def work() -> None:
            assert self._supervisor
            try:
                _wait_for_workers_to_leave(assignment)
                (worked,) = self._supervisor.call(call, assignment)
                assignment.size = _bytes_in([worked.outputs, worked.previews])
                assignment.worked = worked
                self.loaded = job.files
            except Exception as error:
                if not assignment.cancelled():
                    assignment.trouble = str(error) if isinstance(error, InputError) else self._failure(error)
            finally:
                assignment.seconds = time.monotonic() - assignment.began
                assignment.ended.set()
            self._supervisor.alive()  # which waits until a cancel has taken effect

        self._do("working", work)
        return assignment

    def free(self, with_cache: bool) -> None:
        def free() -> None:
            assert self._supervisor
            self._supervisor.call(FreeCard(with_cache), self)
            self.uses_card = False
            if with_cache:
                self.loaded = {}

        self._do("freeing", free)

    def leave_card(self) -> None:
        """Gives up its job, and waits until its card is free. Nobody else may give it work meanwhile."""
        if assignment := self.assignment:
            assignment.cancel()
        if self.uses_card:
            self._thread.join()
        if self.uses_card and not self.has_ended:
            self.free(with_cache=False)
            self._thread.join()

    def end(self) -> None:
        """Kills the process. One that is still connecting is killed by its own thread."""
        self._has_ended = True
        if assignment := self.assignment:
            assignment.cancel()
        if self._supervisor:
            self._supervisor.close()

    def _do(self, doing: str, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                task()
            except Exception as error:
                log.debug("The helper on %s has ended while %s: %r", self.place.label, doing, error)
                self._has_ended = True
            if self.has_ended:
                self.end()
            self.assignment = None
            self.idle_since = time.monotonic()
            self.doing = ""
            self._when_idle()

        self.doing = doing
        self._thread = threading.Thread(target=run, name="Lockstep's helper", daemon=True)
        self._thread.start()

    def _start(self, start: StartComfyUI) -> None:
        usual = read_deadlines(os.environ)
        try:
            deadlines = replace(usual, sample=usual.silence, load=usual.silence)
            self._supervisor = Supervisor([self.place.device], _COMMAND, deadlines, self)
            with suppress(Cancelled):
                self._supervisor.call(start, self)
        except Exception as error:
            self.failed_start = "" if self._has_ended else self._failure(error)
            raise

    def _failure(self, error: Exception) -> str:
        """The supervisor's first words name a rank of the pool."""
        cause = (str(error).partition(": ")[2] or str(error)).partition(". Its last output")[0]
        return f"the helper on {self.place.label} has failed: {cause.rstrip('.')}"


def _wait_for_workers_to_leave(assignment: Assignment) -> None:
    """While ComfyUI runs a sampler that it has kept for itself, only its own thread can unload them."""
    while workers_hold_models() and ENGINE.state == "working" and not assignment.cancelled():
        time.sleep(0.01)
    if workers_hold_models() and not assignment.cancelled():
        ENGINE.unload()
    assignment.began = time.monotonic()

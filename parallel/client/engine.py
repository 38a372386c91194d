"""Owns the pool: starts it for a job's devices, keeps it warm, replaces it after a fault, and tells listeners."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ..common.errors import Cancelled, LockstepError, WorkerError
from ..common.messages import Call, End, Free, Memory, Status, Unload
from ..common.report import Report
from ..common.settings import Deadlines, read_deadlines
from ..common.specs import Parallel
from ..common.watcher import Watcher
from .devices import resolve_devices
from .process import COMMAND
from .startup import Pool, start_pool
from .timings import Timings

log = logging.getLogger(__name__)

_TELL_SECONDS = 0.2
_RETRY_SECONDS = 600


class _Notes(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self.report = report

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.report.notes:
            self.report.notes.append(record.getMessage())


class Progress(NamedTuple):
    phase: str = ""
    done: int = 0
    total: int = 0  # 0 if it is not known


class _FailedStart(NamedTuple):
    wanted: tuple[tuple[str, ...], str]  # the devices and the transport
    error: str
    until: float


class _OrStopped(Watcher):
    """Also cancels when the engine is told to stop."""

    def __init__(self, watcher: Watcher, stopping: threading.Event) -> None:
        self._watcher, self._stopping = watcher, stopping

    def cancelled(self) -> bool:
        return self._stopping.is_set() or self._watcher.cancelled()


class Engine:
    """Runs one job at a time. It starts no process until a job needs one. Others only read its attributes."""

    def __init__(self, command: Sequence[str] = COMMAND, deadlines: Deadlines | None = None) -> None:
        self.command, self.deadlines = command, deadlines
        self.pool: Pool | None = None
        self.memory: list[Memory] = []  # each rank's, at the last survey
        self.report: Report | None = None  # of the running job, or of the last
        self.progress = Progress()  # of the running job
        self.error = ""
        self.listeners: list[Callable[[], None]] = []
        self._activity = ""
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._job_thread: int | None = None
        self._failed_start: _FailedStart | None = None
        self._told = 0.0  # when the listeners last heard of progress
        atexit.register(self.stop)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def state(self) -> str:
        return self._activity or ("idle" if self.pool and not self.pool.supervisor.closed else "stopped")

    @property
    def stopping(self) -> bool:
        """Whether Stop has been pressed during the present job."""
        return self._stopping.is_set() and self.busy_here

    @property
    def busy_here(self) -> bool:
        """Whether this thread is inside a job."""
        return self._job_thread == threading.get_ident()

    @cached_property
    def timings(self) -> Timings:
        return Timings.of_user()

    def changed(self) -> None:
        for listener in self.listeners:
            try:
                listener()
            except Exception:  # telling of a job must not lose it
                log.info("A listener has failed.", exc_info=True)

    def advance(self, phase: str, done: int = 0, total: int = 0) -> None:
        """Listeners hear of each new phase, and of its steps a few times a second."""
        before, self.progress = self.progress, Progress(phase, done, total)
        if before.phase != phase or time.monotonic() - self._told > _TELL_SECONDS:
            self._told = time.monotonic()
            self.changed()

    @contextlib.contextmanager
    def job(self, report: Report) -> Iterator[None]:
        """Holds the engine for a job, and keeps the job's warnings, time and outcome in its report."""
        logger, notes = logging.getLogger(__name__.rsplit(".", 2)[0]), _Notes(report)
        with self._lock:
            self._stopping.clear()
            self.report, self.error, self._activity, self._job_thread = report, "", "working", threading.get_ident()
            report.began = time.time()
            self.advance("prepare")
            logger.addHandler(notes)
            try:
                yield
                report.outcome = "done"
            except BaseException as error:
                self._gave_up(report, error)
                raise
            finally:
                logger.removeHandler(notes)
                report.total = time.time() - report.began
                self._activity, self._job_thread, self.progress = "", None, Progress()
                self.timings.save()
                self.changed()

    def _gave_up(self, report: Report, error: BaseException) -> None:
        # ComfyUI's cancel is an exception of its own.
        cancelled = isinstance(error, Cancelled | KeyboardInterrupt) or "Interrupt" in type(error).__name__
        report.outcome, self.error = ("cancelled", "") if cancelled else ("failed", str(error) or repr(error))
        report.add(self.progress.phase, max(0, time.time() - report.began - sum(report.seconds.values())))
        if self.listeners:  # they learn what the ranks hold once those have stopped, which the caller need not wait for
            threading.Thread(target=self.tidy, daemon=True).start()

    def pool_for(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        devices, pool = resolve_devices(parallel), self.pool
        suits = pool and pool.supervisor.devices == list(devices) and pool.asked_for == parallel.transport
        if not (pool and suits and pool.supervisor.alive()):
            pool = self._start(devices, parallel, watcher, report)
        report.cards = ["cpu" if rank.device == "cpu" else rank.card for rank in pool.ranks]
        return pool

    def _start(self, devices: tuple[str, ...], parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        if watcher.cancelled():
            raise Cancelled
        self._close()
        pool = None
        self._activity, start = "starting", time.perf_counter()
        self.advance("start")
        deadlines = self.deadlines or read_deadlines(os.environ)
        try:
            pool = start_pool(devices, parallel.transport, self.command, deadlines, _OrStopped(watcher, self._stopping))
            self.pool, self._failed_start = pool, None
        except Cancelled:
            if not self._stopping.is_set():
                raise
        finally:
            self._activity = "working"
        if pool is None or self._stopping.is_set():
            self._close()
            raise WorkerError("The workers were stopped while they were starting. Queue the job again to start them.")
        report.add("start", time.perf_counter() - start)
        log.info("Lockstep started %d rank(s) on %s.", len(devices), pool.transport.name)
        self.advance("load")
        return pool

    def pool_unless_failing(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        """For a job that can do without. It does not wait for a start that has just failed in the same way."""
        wanted, failed = (resolve_devices(parallel), parallel.transport), self._failed_start
        if failed and failed.wanted == wanted and time.monotonic() < failed.until:
            raise WorkerError(f"They did not start a short while ago. To try again now, press Start. {failed.error}")
        try:
            return self.pool_for(parallel, watcher, report)
        except WorkerError as error:
            if not self.stopping:
                self._failed_start = _FailedStart(wanted, str(error), time.monotonic() + _RETRY_SECONDS)
            raise

    def show(self, report: Report) -> None:
        """Makes this the report that listeners see, and tells them that it has changed."""
        self.report = report
        self.changed()

    def warn(self, report: Report, text: str) -> None:
        """Logs a warning once in a job, and shows that job's report."""
        if text not in report.notes:
            log.warning("%s", text)
            self.show(report)

    def survey(self, pool: Pool, watcher: Watcher) -> list[Memory]:
        self.memory = pool.supervisor.call(Status(), watcher)
        self.changed()
        return self.memory

    def unload(self) -> None:
        """Frees the workers' weights once the running job has ended. The next job loads what it needs."""
        self._free(Unload())

    def free(self, device: str, size: float) -> None:
        """Takes about that many bytes of weights off one device. The other devices keep theirs."""
        devices = self.pool.supervisor.devices if self.pool else []
        if ranks := [rank for rank, name in enumerate(devices) if name == device]:
            self._free(Free(size / len(ranks)), ranks)

    def tidy(self) -> None:
        """Frees what the last job worked in, and leaves the weights."""
        self._free(End())

    def _free(self, call: Call[None], ranks: Sequence[int] | None = None) -> None:
        with self._lock, contextlib.suppress(LockstepError):  # a broken pool has closed, and so holds nothing
            if (pool := self.pool) and pool.supervisor.alive():
                pool.supervisor.call(call, Watcher(), ranks)
                self.survey(pool, Watcher())
            else:
                self._close()  # one dead worker leaves the others of no use
        self.changed()

    def stop(self) -> None:
        """Ends the workers at once, also if they are starting. A job that is running fails."""
        self._stopping.set()
        self._close()

    def _close(self) -> None:
        pool, self.pool, self.memory = self.pool, None, []
        if pool:
            pool.supervisor.close()
            self.changed()


ENGINE = Engine()

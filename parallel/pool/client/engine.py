"""Owns the pool: starts it for a job's devices, keeps it warm, replaces it after a fault, and tells listeners."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from ...common.errors import Cancelled, LockstepError, WorkerError, WorkerKilled
from ...common.package import PACKAGE
from ...common.report import Report
from ...common.settings import Deadlines, read_deadlines
from ...common.specs import Parallel
from ...common.watcher import Watcher
from ..messages import Call, DeviceMemory, EndJob, Free, Status, Unload
from .devices import resolve_devices
from .early_start import START_SECONDS, EarlyStart, Wanted
from .planner.timings import Timings
from .process import COMMAND
from .startup import Pool, start_pool
from .transports import FailedTransports

log = logging.getLogger(__name__)

_TELL_SECONDS = 0.2
_RETRY_SECONDS = 600
_MOST_RESTARTS = 3  # within that time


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
    wanted: Wanted
    error: str
    until: float


class Loss(NamedTuple):
    """A pool has ended without being told to."""

    error: WorkerError
    time: float


@dataclass(eq=False)
class _StoppableWatcher(Watcher):
    """Also cancels when the engine is told to stop."""

    watcher: Watcher
    stopping: threading.Event

    def cancelled(self) -> bool:
        return self.stopping.is_set() or self.watcher.cancelled()


def _wanted_by(parallel: Parallel) -> Wanted:
    return resolve_devices(parallel), parallel.transport


class Engine:
    """Runs one job at a time. It starts no process until it is asked to. Others only read its attributes."""

    def __init__(self, command: Sequence[str] = COMMAND, deadlines: Deadlines | None = None) -> None:
        self.command = command
        self.deadlines = deadlines
        self.pool: Pool | None = None
        self.memory: list[DeviceMemory] = []  # each rank's, at the last survey
        self.report: Report | None = None  # of the running job, or of the last
        self.progress = Progress()  # of the running job
        self.error = ""
        self.loss: Loss | None = None  # the last since Stop
        self.listeners: list[Callable[[], None]] = []
        self._activity = ""
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._job_thread: int | None = None
        self._failed_start: _FailedStart | None = None
        self._early_start: EarlyStart | None = None  # the last start in the background
        self._kept_ready: tuple[Wanted, Call] | None = None  # the pool that is wanted ahead of jobs, and its warm-up
        self._restarts: list[float] = []  # their times
        self._told = 0.0  # when the listeners last heard of progress
        atexit.register(self.stop)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def state(self) -> str:
        if self._starting:
            return "starting"
        return self._activity or ("idle" if self.pool and not self.pool.supervisor.closed else "stopped")

    @property
    def devices(self) -> list[str]:
        """Each rank's. The list is empty while there is no pool."""
        pool = self.pool
        return pool.supervisor.devices if pool else []

    @property
    def _starting(self) -> EarlyStart | None:
        return self._early_start if self._early_start and self._early_start.is_running else None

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
        before = self.progress
        self.progress = Progress(phase, done, total)
        if before.phase != phase or time.monotonic() - self._told > _TELL_SECONDS:
            self._told = time.monotonic()
            self.changed()

    @contextlib.contextmanager
    def job(self, report: Report) -> Iterator[None]:
        """Holds the engine for a job, and keeps the job's warnings, time and outcome in its report."""
        logger = logging.getLogger(PACKAGE)
        notes = _Notes(report)
        with self._lock:
            self._stopping.clear()
            self.report = report
            self.error = ""
            self._activity = "working"
            self._job_thread = threading.get_ident()
            report.began = time.time()
            self.advance("prepare")
            logger.addHandler(notes)
            try:
                yield
                report.outcome = "done"
            except BaseException as error:
                self._record_failure(report, error)
                raise
            finally:
                logger.removeHandler(notes)
                report.total = time.time() - report.began
                self._activity = ""
                self._job_thread = None
                self.progress = Progress()
                self.timings.save()
                self.changed()

    def _record_failure(self, report: Report, error: BaseException) -> None:
        # ComfyUI's cancel is an exception of its own.
        cancelled = isinstance(error, Cancelled | KeyboardInterrupt) or "Interrupt" in type(error).__name__
        report.outcome = "cancelled" if cancelled else "failed"
        self.error = "" if cancelled else str(error) or repr(error)
        report.add(self.progress.phase, max(0, time.time() - report.began - sum(report.seconds.values())))
        if self.listeners:  # they learn what the ranks hold once those have stopped, which the caller need not wait for
            threading.Thread(target=self.tidy, daemon=True).start()

    def running_pool(self, parallel: Parallel) -> Pool | None:
        """The pool, if it is one that the config could use at once."""
        pool = self.pool
        if pool is None or pool.supervisor.closed:
            return None
        return pool if (tuple(pool.supervisor.devices), pool.asked_for) == _wanted_by(parallel) else None

    def seconds_to_wait(self, parallel: Parallel) -> float:
        """About how long `pool_unless_failing` would take."""
        ahead = self._starting
        if ahead and ahead.wanted == _wanted_by(parallel):
            return ahead.seconds_left
        return 0 if self.running_pool(parallel) or self._failure(parallel) else START_SECONDS

    def start_ahead(self, parallel: Parallel, warm_up: Call) -> None:
        """Starts workers and sends them `warm_up`, but returns at once. It takes no pool from another thread's job.

        Until `give_up_starting`, workers that are lost are then started again.
        """
        wanted = _wanted_by(parallel)
        self._kept_ready = wanted, warm_up
        before = self._starting
        is_under_way = before and before.wanted == wanted and not before.cancelled()
        if is_under_way or self.running_pool(parallel) or not self._lock.acquire(blocking=False):
            return
        try:
            self.error = ""
            self._begin(wanted, warm_up)
        finally:
            self._lock.release()
        self.changed()

    def _begin(self, wanted: Wanted, warm_up: Call) -> None:
        if before := self._starting:
            before.cancel()
        ahead = EarlyStart(wanted, partial(self._start_in_background, before, self.pool, warm_up))
        self._early_start = ahead
        self.pool = None
        self.memory = []
        if self._kept_ready is None:  # Stop takes no lock, and has come in between
            ahead.cancel()
        ahead.begin()

    def _start_in_background(
        self, before: EarlyStart | None, old: Pool | None, warm_up: Call, ahead: EarlyStart
    ) -> None:
        """Nobody else sees the pool until it is ready, so this needs no lock."""
        try:
            if before:
                before.wait(Watcher())
                self._close()
            if old:
                old.supervisor.close()
            self._adopt(self._warm_pool(ahead, warm_up))
        except Cancelled:
            pass
        except Exception as error:
            log.info("Lockstep's workers did not start: %s", error)
            ahead.error = str(error)
            self.error = f"The workers did not start. {error}"
            self._failed_start = _FailedStart(ahead.wanted, str(error), time.monotonic() + _RETRY_SECONDS)
        finally:
            ahead.is_running = False
            self.changed()

    def _warm_pool(self, ahead: EarlyStart, warm_up: Call) -> Pool:
        while True:
            try:
                with contextlib.ExitStack() as unless_ready:
                    pool = self._new_pool(ahead.wanted, ahead)
                    unless_ready.callback(pool.supervisor.close)
                    pool.supervisor.call(warm_up, ahead)  # a job hears of any trouble when it asks again
                    self.memory = pool.supervisor.call(Status(), ahead)
                    unless_ready.pop_all()
                return pool
            except WorkerKilled as error:
                self._note_loss(error)
                if not self._may_restart():
                    raise

    def _adopt(self, pool: Pool) -> None:
        def watch() -> None:
            pool.supervisor.wait_for_end()
            with self._lock:
                if self.pool is pool:
                    self._replace_if_lost()

        self.pool = pool
        threading.Thread(target=watch, name="Lockstep's watch", daemon=True).start()

    def _replace_if_lost(self) -> None:
        """One dead worker leaves the others of no use. Call it with the lock."""
        pool = self.pool
        if pool is None or pool.supervisor.alive() or self.pool is not pool:  # Stop may have come in between
            return
        self._note_loss(pool.supervisor.fault())
        if (kept_ready := self._kept_ready) and self._may_restart():
            self._begin(*kept_ready)
            self.changed()
        else:
            self._close()

    def _note_loss(self, error: WorkerError) -> None:
        self.loss = Loss(error, time.time())
        log.info("Lockstep has lost its workers. %s", error)

    def _may_restart(self) -> bool:
        """Counts one more restart, unless there have been so many that it would hardly help."""
        now = time.monotonic()
        self._restarts = [then for then in self._restarts if now - then < _RETRY_SECONDS]
        if len(self._restarts) >= _MOST_RESTARTS:
            return False
        self._restarts.append(now)
        return True

    def give_up_starting(self) -> None:
        self._kept_ready = None
        if self._early_start:
            self._early_start.cancel()

    def wait_for_start(self, watcher: Watcher) -> None:
        """Waits for a start in the background, if there is one. Raises WorkerError if it fails."""
        if ahead := self._starting:
            ahead.wait(watcher)
            if ahead.error:
                raise WorkerError(ahead.error)

    def pool_for(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        self._replace_if_lost()
        pool = None if self._starting else self.running_pool(parallel)
        if pool is None or not pool.supervisor.alive():
            pool = self._start(parallel, watcher, report)
        report.cards = ["cpu" if rank.device == "cpu" else rank.card for rank in pool.ranks]
        return pool

    def _start(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        if watcher.cancelled():
            raise Cancelled
        wanted = _wanted_by(parallel)
        if self._early_start and self._early_start.wanted != wanted:
            self._early_start.cancel()
        pool = None
        self._activity = "starting"
        start = time.perf_counter()
        self.advance("start")
        watcher = _StoppableWatcher(watcher, self._stopping)
        try:
            self.wait_for_start(watcher)
            pool = self.running_pool(parallel)
            if pool is None:
                self._close()
                pool = self._new_pool(wanted, watcher)
                self._adopt(pool)
        except Cancelled:
            if not self._stopping.is_set():
                raise
        finally:
            self._activity = "working"
        if pool is None or self._stopping.is_set():
            self._close()
            raise WorkerError("The workers were stopped while they were starting. Queue the job again to start them.")
        report.add("start", time.perf_counter() - start)
        self.advance("load")
        return pool

    def _new_pool(self, wanted: Wanted, watcher: Watcher) -> Pool:
        failed = FailedTransports(self.timings.path and self.timings.path.parent)
        pool = start_pool(*wanted, self.command, self.deadlines or read_deadlines(os.environ), watcher, failed)
        self._failed_start = None
        log.info("Lockstep started %d worker(s), linked by %s.", len(pool.ranks), pool.transport.name)
        return pool

    def _failure(self, parallel: Parallel) -> str:
        """Why a start of the same pool has just failed, if one has."""
        failed = self._failed_start
        is_recent = failed and failed.wanted == _wanted_by(parallel) and time.monotonic() < failed.until
        return failed.error if failed and is_recent and not self._starting else ""

    def pool_unless_failing(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        """Like `pool_for`, but raises at once if the same pool failed to start a short while ago."""
        if failure := self._failure(parallel):
            raise WorkerError(f"They did not start a short while ago. To try again now, press Start. {failure}")
        try:
            return self.pool_for(parallel, watcher, report)
        except WorkerError as error:
            if not self.stopping and not (isinstance(error, WorkerKilled) and self._may_restart()):
                self._failed_start = _FailedStart(_wanted_by(parallel), str(error), time.monotonic() + _RETRY_SECONDS)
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

    def survey(self, pool: Pool, watcher: Watcher) -> list[DeviceMemory]:
        self.memory = pool.supervisor.call(Status(), watcher)
        self.changed()
        return self.memory

    def unload(self) -> None:
        """Frees the workers' weights once the running job has ended. The next job loads what it needs."""
        self._free(Unload())

    def free(self, device: str, size: float) -> None:
        """Takes about that many bytes of weights off one device. The other devices keep theirs."""
        if ranks := [rank for rank, name in enumerate(self.devices) if name == device]:
            self._free(Free(size / len(ranks)), ranks)

    def tidy(self) -> None:
        """Frees what the last job worked in, and leaves the weights."""
        self._free(EndJob())

    def _free(self, call: Call[None], ranks: Sequence[int] | None = None) -> None:
        with self._lock, contextlib.suppress(LockstepError):  # a broken pool has closed, and so holds nothing
            pool = self.pool
            if pool and pool.supervisor.alive():
                pool.supervisor.call(call, Watcher(), ranks)
                self.survey(pool, Watcher())
            self._replace_if_lost()
        self.changed()

    def stop(self) -> None:
        """Ends the workers at once, also if they are starting. A job that is running fails."""
        self._stopping.set()
        self.give_up_starting()
        if self._early_start:
            self._early_start.wait(Watcher())
        self._close()
        self.loss = None
        self._restarts = []

    def _close(self) -> None:
        pool = self.pool
        self.pool = None
        self.memory = []
        if pool:
            pool.supervisor.close()
            self.changed()


ENGINE = Engine()

"""Owns the pool: starts it for a job's devices, keeps it warm, replaces it after a fault, and tells listeners."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import Cancelled, InputError, LockstepError
from ..common.messages import Call, End, Free, Memory, Status, Unload
from ..common.report import Report
from ..common.settings import Deadlines, read_deadlines
from ..common.specs import Parallel, parse_devices
from ..common.watcher import Watcher
from .process import COMMAND
from .startup import Pool, start_pool

log = logging.getLogger(__name__)


def resolve_devices(parallel: Parallel) -> tuple[str, ...]:
    import torch

    devices, count = parse_devices(parallel.devices), torch.cuda.device_count()
    for device in devices:
        if device.startswith("cuda:") and int(device[5:]) >= count:
            fix = f"The nearest is cuda:{count - 1}" if count else "Use auto, or cpu,cpu"
            raise InputError(f"devices names {device}, but this machine shows {count} GPU(s). {fix}.")
    if not devices and not count:
        log.info("No GPU is visible, so Lockstep runs on CPU ranks.")
        return ("cpu",) * min(2, os.cpu_count() or 1)
    return devices or tuple(f"cuda:{index}" for index in range(count))


class _Notes(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self.report = report

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.report.notes:
            self.report.notes.append(record.getMessage())


class Engine:
    """Runs one job at a time. It starts no process until a job needs one. Others only read its attributes."""

    def __init__(self, command: Sequence[str] = COMMAND, deadlines: Deadlines | None = None) -> None:
        self.command, self.deadlines = command, deadlines
        self.pool: Pool | None = None
        self.memory: list[Memory] = []  # each rank's, at the last survey
        self.report: Report | None = None
        self.error = ""
        self.listeners: list[Callable[[], None]] = []
        self._activity = ""
        self._lock = threading.RLock()
        atexit.register(self.stop)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def state(self) -> str:
        return self._activity or ("idle" if self.pool and not self.pool.supervisor.closed else "stopped")

    def changed(self) -> None:
        for listener in self.listeners:
            listener()

    @contextlib.contextmanager
    def job(self, report: Report) -> Iterator[None]:
        """Holds the engine for a job, and gathers the job's warnings into its report."""
        logger, notes = logging.getLogger(__name__.rsplit(".", 2)[0]), _Notes(report)
        with self._lock:
            logger.addHandler(notes)
            try:
                yield
                self.error = ""
            except BaseException as error:
                if isinstance(error, LockstepError) and not isinstance(error, Cancelled):
                    self.error = str(error)
                raise
            finally:
                logger.removeHandler(notes)
                self._activity = ""
                self.changed()

    def pool_for(self, parallel: Parallel, watcher: Watcher, report: Report) -> Pool:
        devices, pool = resolve_devices(parallel), self.pool
        suits = pool and pool.supervisor.devices == list(devices) and pool.asked_for == parallel.transport
        if not (self.pool and suits and self.pool.supervisor.alive()):
            self.stop()
            self._activity, start = "starting", time.perf_counter()
            self.changed()
            deadlines = self.deadlines or read_deadlines(os.environ)
            self.pool = start_pool(devices, parallel.transport, self.command, deadlines, watcher)
            report.add("start", time.perf_counter() - start)
            log.info("Lockstep started %d rank(s) on %s.", len(devices), self.pool.transport.name)
        self._activity = "working"
        self.changed()
        return self.pool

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
            if self.pool and self.pool.supervisor.alive():
                self.pool.supervisor.call(call, Watcher(), ranks)
                self.survey(self.pool, Watcher())
        self.changed()

    def stop(self) -> None:
        """Ends the workers at once. A job that is running fails."""
        pool, self.pool, self.memory = self.pool, None, []
        if pool:
            pool.supervisor.close()
            self.changed()


ENGINE = Engine()

"""Starts a pool in a thread of its own, so that jobs which can do without it run meanwhile."""

import threading
import time
from collections.abc import Callable

from ...common.errors import Cancelled
from ...common.watcher import Watcher

Wanted = tuple[tuple[str, ...], str]  # a pool's devices and its transport

USUAL_FLOPS = {"cuda": 1e14, "cpu": 1e11}  # of a device that no pool has measured
START_SECONDS = 20
_LEAST_SECONDS = 3  # that are left of a start, however long it has taken
_CLEAR_GAIN = 0.9


def is_worth_waiting(seconds_alone: float, ranks: int, wait: float) -> bool:
    return wait + seconds_alone / ranks < _CLEAR_GAIN * seconds_alone


class EarlyStart(Watcher):
    """One start. `work` gets this as its watcher."""

    def __init__(self, wanted: Wanted, work: Callable[["EarlyStart"], None]) -> None:
        self.wanted = wanted
        self.is_running = True  # until `work` says otherwise
        self.error = ""
        self._is_cancelled = False
        self._began = time.monotonic()
        self._thread = threading.Thread(target=work, args=(self,), name="Lockstep's start", daemon=True)

    def begin(self) -> None:
        self._thread.start()

    @property
    def seconds_left(self) -> float:
        """A guess at how long the start will still take."""
        return max(_LEAST_SECONDS, START_SECONDS - (time.monotonic() - self._began))

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True

    def wait(self, watcher: Watcher) -> None:
        """A cancel of `watcher` ends the wait, and the start goes on."""
        while self._thread.is_alive():
            if watcher.cancelled():
                raise Cancelled
            self._thread.join(0.05)

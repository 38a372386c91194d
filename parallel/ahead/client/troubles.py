"""Keeps Lockstep from trying again and again what fails on helpers: the jobs of one workflow, or a start."""

import logging
import time
from collections.abc import Hashable
from typing import NamedTuple

log = logging.getLogger(__name__)

_TRIES = 2  # in a row
_PAUSE_SECONDS = 600  # before one more


class _Streak(NamedTuple):
    length: int
    reason: str
    time: float


class Troubles:
    """Each reason completes "because"."""

    def __init__(self) -> None:
        self._streaks: dict[Hashable, _Streak] = {}

    def add(self, what: Hashable, reason: str) -> None:
        before = self._streaks.get(what)
        self._streaks[what] = _Streak(before.length + 1 if before else 1, reason, time.monotonic())
        log.info("Lockstep could not work ahead, because %s. No job is lost.", reason)

    def forget(self, what: Hashable) -> None:
        self._streaks.pop(what, None)

    def clear(self) -> None:
        self._streaks.clear()

    def against(self, what: Hashable) -> str:
        """Why it should not be tried now. Empty if it may be."""
        streak = self._streaks.get(what)
        is_paused = streak and streak.length >= _TRIES and time.monotonic() - streak.time < _PAUSE_SECONDS
        return streak.reason if streak and is_paused else ""

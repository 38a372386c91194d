"""What steps have really taken, kept from one start to the next, for the planner to correct its estimates by."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ....common import saved

log = logging.getLogger(__name__)

_MAX_CASES = 500
_MAX_BYTES = 2**22
_TINY = 1e-9
_VERDICT = "fastest: "  # before a case, it names one whose only layout is the winner of a measurement
_SHORTEST = 0.05  # seconds. Shorter steps say more of the noise than of the layout


class Timing(NamedTuple):
    seconds: float  # of a step
    slowness: float  # of the ranks' own work, against the estimate


Cases = dict[str, dict[str, Timing]]  # by case, and then by layout


def _read(path: Path) -> Cases:
    cases = {}
    for case, layouts in saved.read(path, _MAX_BYTES).items():
        cases[case] = {name: Timing(*map(float, timing)) for name, timing in layouts.items()}
        if not all(_TINY < figure < 1 / _TINY for timing in cases[case].values() for figure in timing):
            raise ValueError("it holds a time that no step can have taken")
    return cases


class Timings:
    """A case is a model and a size on some cards. Noise only ever adds to a time, so the best one is kept."""

    def __init__(self, path: Path | None = None) -> None:
        """Without a path, only a measurement teaches it, and that lasts as long as the process."""
        self.path = path
        self._changed = False
        self.trial: str | None = None  # while measuring, the layout to take where it is allowed. Empty is any
        self._measured: Cases = {}
        self._cases: Cases = {}  # the most recently changed last
        try:
            self._cases = _read(path) if path and path.exists() else {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            assert path
            log.warning(
                "%s cannot be read (%s), so Lockstep times its steps afresh. %s", path, error, saved.set_aside(path)
            )

    @classmethod
    def of_user(cls) -> "Timings":
        setting = os.environ.get("LOCKSTEP_TIMINGS", "").strip()
        if setting.lower() == "off":
            return cls()
        return cls(Path(setting or "~/.cache/lockstep/timings.json").expanduser())

    def of(self, case: str) -> dict[str, Timing]:
        """By layout."""
        return self._cases.get(case, {})

    def wanted(self, case: str) -> str:
        """The layout to take where it is allowed: the one on trial, or else a measurement's winner. Empty is any."""
        if self.trial is None:
            return next(iter(self.of(_VERDICT + case)), "")
        self._measured.setdefault(case, {})
        return self.trial

    @contextmanager
    def measuring(self) -> Iterator[Cases]:
        """Every step then counts, but only in the cases that this gives. Nothing else changes until `adopt`."""
        self.trial = ""
        self._measured = {}
        try:
            yield self._measured
        finally:
            self.trial = None

    def adopt(self, measured: Cases, winner: str) -> None:
        """A finished measurement takes the place of all that was known of its cases."""
        for case, layouts in measured.items():
            self._keep(case, layouts)
            self._keep(_VERDICT + case, {winner: Timing(1, 1)})
        self.save()

    def learn(self, case: str, layout: str, timing: Timing) -> None:
        if self.trial is not None:
            layouts = self._measured.setdefault(case, {})
            layouts[layout] = min(timing, layouts.get(layout, timing))
        elif self.path and timing.seconds >= _SHORTEST and timing <= self.of(case).get(layout, timing):
            self._keep(case, self.of(case) | {layout: timing})

    def _keep(self, case: str, layouts: dict[str, Timing]) -> None:
        self._cases.pop(case, None)
        self._cases[case] = layouts
        self._changed = True
        for oldest in list(self._cases)[:-_MAX_CASES]:
            del self._cases[oldest]

    def save(self) -> None:
        if not (self.path and self._changed):
            return
        self._changed = False
        draft = self.path.with_suffix(f".{os.getpid()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._cases))
            draft.replace(self.path)
        except OSError as error:
            log.info("Lockstep's timings cannot be saved to %s: %s", self.path, error)

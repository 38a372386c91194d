"""What steps have really taken, kept from one start to the next, for the planner to correct its estimates by."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..common import saved

log = logging.getLogger(__name__)

_MAX_CASES = 500
_MAX_BYTES = 2**22
_TINY = 1e-9
_SHORTEST = 0.05  # seconds. Shorter steps say more of the noise than of the layout


class Timing(NamedTuple):
    seconds: float  # of a step
    slowness: float  # of the ranks' own work, against the estimate


def _read(path: Path) -> dict[str, dict[str, Timing]]:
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
        self.path, self._changed = path, False
        self.trial: str | None = None  # while measuring, the layout to take where it is allowed. Empty is any
        self._measured: set[str] = set()  # the cases of this measurement
        self._cases: dict[str, dict[str, Timing]] = {}  # the most recently changed last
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

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Every step then counts, and what was known of its case before is forgotten."""
        self.trial, self._measured = "", set()
        try:
            yield
        finally:
            self.trial = None

    def learn(self, case: str, layout: str, timing: Timing) -> None:
        if self.trial is not None and case not in self._measured:
            self._measured.add(case)
            self._cases.pop(case, None)
        counts = self.trial is not None or (self.path and timing.seconds >= _SHORTEST)
        if not counts or timing > self.of(case).get(layout, timing):
            return
        self._cases[case], self._changed = self._cases.pop(case, {}) | {layout: timing}, True
        for oldest in list(self._cases)[:-_MAX_CASES]:
            del self._cases[oldest]

    def save(self) -> None:
        if not (self.path and self._changed):
            return
        self._changed, draft = False, self.path.with_suffix(f".{os.getpid()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._cases))
            draft.replace(self.path)
        except OSError as error:
            log.info("Lockstep's timings cannot be saved to %s: %s", self.path, error)

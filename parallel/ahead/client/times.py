"""How long jobs have taken in each way since ComfyUI started, and from that how long a waiting one will take."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence

from .choice import Estimate
from .queued import QueuedJob

# The ways to run a job. Each helper's name is another.
ALONE = "alone"
SPLIT = "split"
REST = "rest"
_ROUGH = "rough"  # any of them, with loading, for each unit of a job's bulk

_RECENT = 5
_MAX_CASES = 2000
_USUAL_EFFICIENCY = 0.8  # of a split that has not been timed
_LOAD_RATE = 2e9  # bytes a second
_FEW = 0.2  # of a job's bytes, such as a new LoRA's


def new_bytes(job: QueuedJob, loaded: Mapping[str, int]) -> int:
    return sum(size for name, size in job.files.items() if name not in loaded)


def load_seconds(job: QueuedJob, loaded: Mapping[str, int]) -> float:
    return new_bytes(job, loaded) / _LOAD_RATE


def is_loaded(job: QueuedJob, loaded: Mapping[str, int]) -> bool:
    return new_bytes(job, loaded) <= _FEW * sum(job.files.values())


class Times:
    def __init__(self) -> None:
        self._seen: dict[Hashable, list[float]] = {}  # the most recently changed last

    def _add(self, case: Hashable, figure: float) -> None:
        self._seen[case] = [*self._seen.pop(case, ()), figure][-_RECENT:]
        if len(self._seen) > _MAX_CASES:
            del self._seen[next(iter(self._seen))]

    def _usual(self, case: Hashable) -> float | None:
        return statistics.median_high(self._seen[case]) if case in self._seen else None

    def learn(self, job: QueuedJob, way: str, seconds: float, is_warm: bool = True) -> None:
        """A time that includes loading says nothing of which way is faster."""
        seconds = max(seconds, 1e-3)
        if way != REST:
            self._add((job.form, _ROUGH), seconds / job.bulk)
        if is_warm:
            self._add((job.form, job.size, way), seconds)
            if way != ALONE and (alone := self._usual((job.form, job.size, ALONE))):
                self._add((job.form, way), seconds / alone)  # for jobs of other sizes

    def estimate(self, job: QueuedJob, helpers: Sequence[str], can_go: bool, unknown: float) -> Estimate:
        """`unknown` is the guess for a form that has never run."""
        ratios = {ALONE: 1.0, **dict.fromkeys(helpers, 1.0), SPLIT: 1.0}
        if job.has_sampler:
            ratios[SPLIT] /= _USUAL_EFFICIENCY * (1 + len(helpers))
        ratios = {way: self._usual((job.form, way)) or ratio for way, ratio in ratios.items()}
        known = {way: usual for way in ratios if (usual := self._usual((job.form, job.size, way)))}
        rough = job.bulk * (self._usual((job.form, _ROUGH)) or 0) or unknown
        alone = next((seconds / ratios[way] for way, seconds in known.items()), rough)
        seconds = {way: known.get(way, alone * ratio) for way, ratio in ratios.items()}
        rest = self._usual((job.form, job.size, REST)) or 0.0
        if known.keys().isdisjoint([ALONE, SPLIT]):  # a helper's time is without the rest
            seconds[ALONE] += rest
            seconds[SPLIT] += rest
        on_helpers = tuple(seconds[name] if can_go else math.inf for name in helpers)
        return Estimate(seconds[ALONE], seconds[SPLIT], on_helpers, rest)

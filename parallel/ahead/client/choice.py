"""Which waiting job a helper should take, if any, so that the queue ends soonest. All figures are seconds.

ComfyUI goes through the queue in order, and stands still at a job that a helper has not finished. So a helper leaves
the next few jobs to ComfyUI, and takes a later one. An estimate may then be far off without costing any time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

HORIZON = 12  # jobs that are looked at
LEAD = 2  # jobs that a helper likes to leave to ComfyUI
_CANDIDATES = 6
_AS_GOOD = 1.02


@dataclass(frozen=True)
class Estimate:
    alone: float  # on ComfyUI's card
    split: float  # with all cards at its disposal
    helpers: tuple[float, ...]  # on each helper. Infinite if it cannot go there
    rest: float = 0.0  # that ComfyUI still needs after a helper


def _dealt(jobs: Sequence[Estimate], own: float, helpers: Sequence[float]) -> float:
    """When all are done if each, from the longest on, goes to the card that ends it first."""
    clocks = list(helpers)
    for job in sorted(jobs, key=lambda job: -job.alone):
        end, helper = min((clock + job.helpers[helper], helper) for helper, clock in enumerate(clocks))
        if max(end, own + job.rest) < own + job.alone:
            clocks[helper] = end
            own += job.rest
        else:
            own += job.alone
    return max(own, *clocks)


def _end_if_taken(taken: int, helper: int, jobs: Sequence[Estimate], own: float, helpers: Sequence[float]) -> float:
    """The last few jobs may be split again."""
    clocks = list(helpers)
    clocks[helper] += jobs[taken].helpers[helper]
    standing = max(0, clocks[helper] - own - sum(job.alone for job in jobs[:taken]))
    own += standing + jobs[taken].rest
    ends = range(max(taken + 1, len(jobs) - len(helpers)), len(jobs) + 1)
    return min(
        _dealt([*jobs[:taken], *jobs[taken + 1 : end]], own, clocks) + sum(job.split for job in jobs[end:])
        for end in ends
    )


def choose(helper: int, jobs: Sequence[Estimate], own: float, helpers: Sequence[float], splitting: float) -> int | None:
    """The place among `jobs` of the one for that helper. None if it is better to run them one at a time.

    `own` and `helpers` say when ComfyUI's card and each helper could begin another job. `splitting` says when all cards
    together could, if this helper took none.
    """
    possible = [place for place, job in enumerate(jobs) if job.helpers[helper] < math.inf][:_CANDIDATES]
    ends = {place: _end_if_taken(place, helper, jobs, own, helpers) for place in possible}
    soonest = min(ends.values(), default=math.inf)
    if soonest * _AS_GOOD >= splitting + sum(job.split for job in jobs):
        return None
    best = [place for place, end in ends.items() if end <= soonest * _AS_GOOD]
    return next((place for place in best if place >= LEAD), best[-1])

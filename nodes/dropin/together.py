"""Makes a step's guidance branches reach the pool together, so that they can run on different ranks.

ComfyUI runs them one after another. Here, when the first calls the model, the second is started from inside that
call, and so on; the last sends them all, and each gets its result as the calls return. No thread is needed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...parallel.common.messages import Branch
from .sending import Output


@dataclass
class _Slot:
    branch: Branch
    output: Output | None = None


class Gatherer:
    """For one step."""

    def __init__(self, send: Callable[[Sequence[Branch]], list[Output]]) -> None:
        self._send = send
        self._jobs: deque[Callable[[], None]] = deque()
        self._waiting: list[_Slot] = []

    def run(self, jobs: Iterable[Callable[[], None]]) -> None:
        """Runs jobs that may each `call`."""
        self._jobs.extend(jobs)
        while self._jobs:
            self._jobs.popleft()()

    def call(self, branch: Branch) -> Output:
        slot = _Slot(branch)
        self._waiting.append(slot)
        while self._jobs and slot.output is None:
            self._jobs.popleft()()
        if slot.output is None:
            slots, self._waiting = self._waiting, []
            for waiting, output in zip(slots, self._send([waiting.branch for waiting in slots]), strict=True):
                waiting.output = output
        assert slot.output is not None
        return slot.output

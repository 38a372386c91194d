"""Makes a step's conditions reach the pool together, so that they can run on different ranks.

ComfyUI runs conditions one after another. Here, when the first reaches the proxy, the second is started from inside
that call, and so on; the last sends them all, and each gets its result as the calls return. No thread is needed.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any


class Gatherer:
    def __init__(self, predict: Callable[[list[Any]], list[Any]]) -> None:
        self._predict = predict
        self._jobs: deque[Callable[[], None]] = deque()
        self._waiting: list[dict[str, Any]] = []

    def run(self, jobs: Iterable[Callable[[], None]]) -> None:
        """Runs jobs that may each `call`."""
        self._jobs.extend(jobs)
        try:
            while self._jobs:
                self._jobs.popleft()()
        except BaseException:
            self._jobs.clear()
            self._waiting.clear()
            raise

    def call(self, arguments: Any) -> Any:
        slot = {"arguments": arguments}
        self._waiting.append(slot)
        while self._jobs and "result" not in slot:
            self._jobs.popleft()()
        if "result" not in slot:
            slots, self._waiting = self._waiting, []
            for waiting, result in zip(slots, self._predict([s["arguments"] for s in slots]), strict=True):
                waiting["result"] = result
        return slot["result"]


def run_together(executor: Any, model: Any, conds: list[Any], *rest: Any) -> list[Any]:
    """A wrapper for ComfyUI's calc_cond_batch."""
    outputs: list[Any] = [None] * len(conds)

    def run(index: int) -> None:
        outputs[index] = executor(model, [cond if i == index else None for i, cond in enumerate(conds)], *rest)[index]

    model.diffusion_model.gatherer.run(partial(run, index) for index in range(len(conds)))
    return outputs

"""Times phases without holding the device up: CUDA events on a GPU, read once the results are on the host anyway."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._phases: list[tuple[str, Any, Any]] = []

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._phases.append((name, start, self._now()))

    def seconds(self) -> dict[str, float]:
        if not self._cuda:
            return {name: stop - start for name, start, stop in self._phases}
        self._phases[-1][2].synchronize()
        return {name: start.elapsed_time(stop) / 1000 for name, start, stop in self._phases}

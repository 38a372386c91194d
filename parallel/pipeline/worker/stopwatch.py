"""Times phases without holding the device up: CUDA events on a GPU, read once the results are on the host anyway."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._readings: dict[str, Callable[[], float]] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._cuda:
            start = torch.cuda.Event(enable_timing=True)
            stop = torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            stop.record()
            self._readings[name] = partial(_seconds_between, start, stop)
        else:
            began = time.perf_counter()
            yield
            self._readings[name] = partial(float, time.perf_counter() - began)

    def seconds(self) -> dict[str, float]:
        return {name: read() for name, read in self._readings.items()}


def _seconds_between(start: torch.cuda.Event, stop: torch.cuda.Event) -> float:
    stop.synchronize()
    return start.elapsed_time(stop) / 1000

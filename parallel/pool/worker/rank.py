"""What all of a worker's calls share: its number, device, groups and routes."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...common.errors import Cancelled
from ...common.report import Counts
from ...context.exchange import Groups
from .connection import Connection
from .route import Route

Tree = TypeVar("Tree")
_SLOWER = 16  # times the link's measured time, for several exchanges may be under way on a busy link


class Rank:
    def __init__(self, connection: Connection, number: int) -> None:
        self.connection = connection
        self.number = number
        self.groups = Groups()
        self._started = time.perf_counter()
        self.routes: list[Route] = []
        on_card = connection.remote and torch.cuda.is_available()
        found = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if on_card else "cpu"
        self.device = torch.device(os.environ.get("LOCKSTEP_DEVICE", found))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        connection.waiting = lambda: self.groups.traffic.waiting
        connection.stuck = self._stuck
        self.bandwidth = math.inf  # of the link, in bytes a second, once that has been measured
        self._card_was_busy = 0.0  # when

    @property
    def nbytes(self) -> int:
        """Held on the device by all routes."""
        return sum(route.nbytes for route in self.routes)

    def _stuck(self) -> float:
        """For the heartbeat's thread. A rank also waits while its own card works through what has been queued."""
        traffic = self.groups.traffic
        now = time.perf_counter()
        if not traffic.waiting:
            return 0.0
        with contextlib.suppress(RuntimeError):  # the rank's own thread meets the card's error too, and reports it
            if self.device.type == "cuda" and not torch.cuda.default_stream(self.device).query():
                self._card_was_busy = now
        needed = _SLOWER * traffic.largest / self.bandwidth
        return max(0.0, now - max(traffic.since, self._card_was_busy) - needed)

    def check(self) -> None:
        """Marks progress, and stops on a cancel. Only for calls without collectives."""
        self.connection.tick()
        if self.connection.cancelled():
            raise Cancelled

    def free(self, size: float, spare: Route | None = None) -> None:
        """Takes that many bytes of weights off the device, from any route but `spare`."""
        for route in self.routes:
            if size <= 0 or route is spare:
                continue
            if before := route.nbytes:
                route.free(size)
                size -= before - route.nbytes

    def here(self, tree: Tree) -> Tree:
        """The same lists, tuples and dicts, with their tensors on this rank's device."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def start_counting(self) -> None:
        traffic = self.groups.traffic
        traffic.exchanges = 0
        traffic.bytes = 0
        traffic.waited = 0.0
        traffic.largest = 0
        self._started = time.perf_counter()

    def counts(self, forwards: int, tokens: int) -> Counts:
        """For the report, of the present call."""
        traffic = self.groups.traffic
        busy = time.perf_counter() - self._started - traffic.waited
        return Counts(tokens, forwards, traffic.exchanges, bytes_sent=traffic.bytes, busy_seconds=busy)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Pauses the garbage collector, which slows large imports by a fifth. Later collections skip them."""
        gc.disable()
        try:
            yield
            if not any(route.models for route in self.routes):  # a frozen model could never be freed
                gc.freeze()
        finally:
            gc.enable()

"""The ways in which bytes get from one rank to another. exchange.py is all that the rest of the code sees of them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

from torch import Tensor

Arrival = Callable[[], Tensor]  # waits for an exchange, and gives what has arrived


class Carrier(Protocol):
    """Serves one group of ranks. Its methods are those of `Group`, and they raise RuntimeError on a failure."""

    def start(self, source: Tensor, send: Sequence[int], receive: Sequence[int]) -> Arrival: ...

    def largest(self, values: Sequence[int], patience: timedelta | None) -> list[int]: ...


class Link(Protocol):
    group_bytes: int  # of the card's memory, which the carrier of a new group takes

    def carrier(self, ranks: tuple[int, ...], on_host: bool) -> Carrier | None:
        """None if this rank is not among `ranks`. Every rank of the pool must ask for the same, in the same order."""

    def close(self) -> None:
        """Frees its memory. No exchange may be under way."""

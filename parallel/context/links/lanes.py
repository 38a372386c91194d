"""The two ends of a lane, through which one rank's messages reach another in order, piece by piece. Nothing blocks."""

import time
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from .copying import Event, HostCopier
from .segment import DUE, PUBLISHED, RELEASED, SLOTS, TOTALS, Segment


@dataclass
class Transfer:
    """One rank's side of one exchange."""

    ready: Event  # when its tensors may be touched
    open: int = 0  # messages that have not yet been sent, or queued for arrival, in full
    arrived: Event = None  # of the last piece that was taken


@dataclass
class Message:
    """A run of a flat tensor's bytes."""

    transfer: Transfer
    flat: Tensor
    start: int
    size: int
    moved: int = 0


class _LaneEnd:
    def __init__(self, segment: Segment, sender: int, receiver: int, copier: HostCopier) -> None:
        self.words, self._first_slot = segment.lane(sender, receiver)
        self.waiting: deque[Message] = deque()
        self._slot_size = segment.slot_size
        self._copier = copier
        self._pieces = 0
        # Each message here keeps its tensor alive. The flag marks its last piece.
        self._copying: deque[tuple[Event, Message, bool]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._copying)

    def _next_piece(self, message: Message) -> tuple[int, int, int]:
        """Its offset in the tensor, its size and its slot's offset. The message counts it as moved."""
        start = message.start + message.moved
        size = min(self._slot_size, message.size - message.moved)
        slot = self._first_slot + self._pieces % SLOTS * self._slot_size
        message.moved += size
        self._pieces += 1
        if message.moved == message.size:
            self.waiting.popleft()
        return start, size, slot

    def _a_copy_has_ended(self) -> bool:
        if not self._copying:
            return False
        event = self._copying[0][0]
        return event is None or event.query()


class Sender(_LaneEnd):
    rate = 0.0  # bytes a second to slow the lane down to, for benchmarks
    _due = 0  # nanoseconds

    def advance(self) -> None:
        words = self.words
        while self.waiting and self._pieces - words[RELEASED] < SLOTS:
            message = self.waiting[0]
            number = self._pieces % SLOTS
            start, size, slot = self._next_piece(message)
            if self.rate:
                self._due = max(self._due, time.monotonic_ns()) + int(1e9 * size / self.rate)
            words[TOTALS + number] = message.size
            words[DUE + number] = self._due
            event = self._copier.put(message.flat, start, size, slot, message.transfer.ready)
            self._copying.append((event, message, message.moved == message.size))
            self._publish()
        self._publish()

    def _publish(self) -> None:
        while self._a_copy_has_ended():
            _, message, last = self._copying.popleft()
            self.words[PUBLISHED] += 1
            if last:
                message.transfer.open -= 1


class Receiver(_LaneEnd):
    def advance(self) -> None:
        words = self.words
        while self.waiting and self._pieces < words[PUBLISHED]:
            message = self.waiting[0]
            number = self._pieces % SLOTS
            if words[TOTALS + number] != message.size:
                raise RuntimeError(f"a rank sent {words[TOTALS + number]} bytes where {message.size} were expected")
            if words[DUE + number] > time.monotonic_ns():
                break
            transfer = message.transfer
            start, size, slot = self._next_piece(message)
            transfer.arrived = self._copier.take(message.flat, start, size, slot, transfer.ready)
            self._copying.append((transfer.arrived, message, False))
            if message.moved == message.size:
                transfer.open -= 1
            self._release()
        self._release()

    def _release(self) -> None:
        while self._a_copy_has_ended():
            self._copying.popleft()
            self.words[RELEASED] += 1

"""Copies pieces between a rank's tensors and the shared segment: at once on a CPU, and on side streams on a GPU."""

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor

from .segment import Segment

Event = torch.cuda.Event | None  # None for what has happened already
_PORTABLE = 1  # cudaHostRegisterPortable


class HostCopier:
    """Offsets and sizes are in bytes. `ready` is from `mark`, and a copy starts only after it."""

    def __init__(self, segment: Segment) -> None:
        self._address = segment.address

    def mark(self) -> Event:
        """The point that the rank's computation has been queued up to."""
        return None

    def put(self, source: Tensor, start: int, size: int, slot: int, ready: Event) -> Event:
        ctypes.memmove(self._address + slot, source.data_ptr() + start, size)
        return None

    def take(self, target: Tensor, start: int, size: int, slot: int, ready: Event) -> Event:
        ctypes.memmove(target.data_ptr() + start, self._address + slot, size)
        return None

    def compute_after(self, event: Event) -> None:
        """Makes the rank's computation wait for a copy."""

    def close(self) -> None:
        """Waits for its copies, and lets go of the segment."""


class CardCopier(HostCopier):
    """The card's copy engines move the pieces, in both directions at once, while its cores compute."""

    def __init__(self, segment: Segment, device: torch.device, lanes: Iterable[range]) -> None:
        """`lanes` are the parts of the segment that this rank uses."""
        super().__init__(segment)
        self._pinned = {segment.address + lane.start: len(lane) for lane in lanes}
        for address, size in self._pinned.items():
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
        self._memory = torch.frombuffer(segment.memory, dtype=torch.uint8)
        self._down = torch.cuda.Stream(device)
        self._up = torch.cuda.Stream(device)

    def mark(self) -> Event:
        event = torch.cuda.current_stream().record_event()
        event.query()  # Windows holds a stream's work back until something asks after it, and the copies wait for this
        return event

    def put(self, source: Tensor, start: int, size: int, slot: int, ready: Event) -> Event:
        return _copy(self._memory[slot : slot + size], _bytes(source, start, size), self._down, ready)

    def take(self, target: Tensor, start: int, size: int, slot: int, ready: Event) -> Event:
        return _copy(_bytes(target, start, size), self._memory[slot : slot + size], self._up, ready)

    def compute_after(self, event: Event) -> None:
        if event is not None:
            torch.cuda.current_stream().wait_event(event)

    def close(self) -> None:
        torch.cuda.synchronize()
        for address in self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))


def _bytes(flat: Tensor, start: int, size: int) -> Tensor:
    return flat.view(torch.uint8)[start : start + size]


def _copy(target: Tensor, source: Tensor, stream: torch.cuda.Stream, ready: Event) -> Event:
    with torch.inference_mode(), torch.cuda.stream(stream):  # the link's thread is in no mode of its own
        if ready is not None:
            stream.wait_event(ready)
        target.copy_(source, non_blocking=True)
        return stream.record_event()

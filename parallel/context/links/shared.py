"""The link through shared host memory, for ranks in one machine. It needs neither NCCL nor gloo.

Starting an exchange queues a message on each lane. Whoever waits for one moves all lanes along. A thread does so too
while the rank computes, on a GPU or when a message is larger than its lane. Deadlines are the supervisor's.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor

from . import Arrival
from .copying import CardCopier, HostCopier
from .lanes import Message, Receiver, Sender, Transfer
from .segment import MEETING_SIZE, MEETING_VALUES, MEETINGS, SLOTS, Segment

# Seconds. A core that has slept wakes late, so a rank spins at first; but not long if it must share its core.
_SPIN = 0.02
_SPIN_WHEN_CROWDED = 0.0005
_LONGEST_SLEEP = 0.001
_THREAD_SLEEP = 0.0001
_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


class SharedLink:
    group_bytes = 0

    def __init__(self, name: str, rank: int, ranks: int, device: torch.device, rate: float = 0) -> None:
        """`name` is from `segment.create`. A `rate` slows each lane down to that many bytes a second."""
        self.rank = rank
        self._device = device
        self._segment = Segment(name, ranks)
        peers = [peer for peer in range(ranks) if peer != rank]
        self.copier = self._make_copier(peers)
        self.senders = {peer: Sender(self._segment, rank, peer, self.copier) for peer in peers}
        self.receivers = {peer: Receiver(self._segment, peer, rank, self.copier) for peer in peers}
        for sender in self.senders.values():
            sender.rate = rate
        self._ends: list[Sender | Receiver] = [*self.senders.values(), *self.receivers.values()]
        self._spin = _SPIN if ranks <= (os.cpu_count() or 1) else _SPIN_WHEN_CROWDED
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._is_closed = False
        _sleep_precisely()
        threading.Thread(target=self._in_background, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self.copier.close()
            self._is_closed = True
            self._wanted.set()

    def _make_copier(self, peers: list[int]) -> HostCopier:
        segment = self._segment
        if self._device.type != "cuda":
            return HostCopier(segment)
        pairs = [(self.rank, peer) for peer in peers] + [(peer, self.rank) for peer in peers]
        starts = [segment.lane(*pair)[1] for pair in pairs]
        return CardCopier(segment, self._device, [range(start, start + SLOTS * segment.slot_size) for start in starts])

    def carrier(self, ranks: tuple[int, ...], on_host: bool) -> "_SharedCarrier | None":
        return _SharedCarrier(self, ranks) if self.rank in ranks else None

    def post(self, messages: Sequence[tuple[Sender | Receiver, Message]]) -> None:
        with self._lock:
            for end, message in messages:
                message.transfer.open += 1
                end.waiting.append(message)
            for sender in self.senders.values():
                sender.advance()
            if self._device.type == "cuda" or any(sender.busy for sender in self.senders.values()):
                self._wanted.set()

    def wait_until(self, condition: Callable[[], bool], patience: timedelta | None = None) -> None:
        start = time.perf_counter()
        while not condition():
            with self._lock:
                self._advance()
            if condition():
                return
            waited = time.perf_counter() - start
            if patience and waited > patience.total_seconds():
                raise RuntimeError("another rank did not come")
            if waited < self._spin:
                _give_way()
            else:
                time.sleep(min(waited / 50, _LONGEST_SLEEP))

    def _advance(self) -> None:
        for end in self._ends:
            end.advance()

    def _in_background(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while self._wanted.wait():
            with self._lock:
                if self._is_closed:
                    return
                try:
                    self._advance()
                except RuntimeError:  # the rank meets the same error when it waits, and reports it
                    self._wanted.clear()
                if not any(end.busy for end in self._ends):
                    self._wanted.clear()
            time.sleep(_THREAD_SLEEP)


@dataclass(frozen=True)
class _SharedCarrier:
    link: SharedLink
    ranks: tuple[int, ...]

    def start(self, source: Tensor, send: Sequence[int], receive: Sequence[int]) -> Arrival:
        link = self.link
        same_to_all = source.ndim == 2
        width = source.element_size()
        flat = (source[0] if same_to_all else source).contiguous()
        arrived = flat.new_empty(sum(receive))
        transfer = Transfer(link.copier.mark())
        messages = list[tuple[Sender | Receiver, Message]]()
        sent = received = 0
        for rank, sending, receiving in zip(self.ranks, send, receive, strict=True):
            if rank == link.rank:
                own = slice(received, received + receiving), slice(sent, sent + sending)
            else:
                if sending:
                    messages.append((link.senders[rank], Message(transfer, flat, sent * width, sending * width)))
                if receiving:
                    incoming = Message(transfer, arrived, received * width, receiving * width)
                    messages.append((link.receivers[rank], incoming))
            sent = 0 if same_to_all else sent + sending
            received += receiving
        link.post(messages)
        arrived[own[0]] = flat[own[1]]

        def wait() -> Tensor:
            link.wait_until(lambda: not transfer.open)
            link.copier.compute_after(transfer.arrived)
            return arrived

        return wait

    def largest(self, values: Sequence[int], patience: timedelta | None) -> list[int]:
        """No rank gets more than one meeting ahead of another, so two sets of words are enough."""
        link = self.link
        lanes = [(link.senders[rank].words, link.receivers[rank].words) for rank in self.ranks if rank != link.rank]
        for ours, _ in lanes:
            for place, value in enumerate(values, _first_value(ours[MEETINGS] + 1)):
                ours[place] = value
            ours[MEETINGS] += 1
        link.wait_until(lambda: all(theirs[MEETINGS] >= ours[MEETINGS] for ours, theirs in lanes), patience)
        heard = [theirs[_first_value(ours[MEETINGS]) :][: len(values)].tolist() for ours, theirs in lanes]
        return [max(column) for column in zip(values, *heard, strict=True)]


def _sleep_precisely() -> None:
    """Before Python 3.11, a sleep on Windows lasts until the system's next tick, of which there are 64 a second."""
    if sys.platform == "win32":
        ctypes.WinDLL("winmm").timeBeginPeriod(1)


def _first_value(meeting: int) -> int:
    return MEETING_VALUES + meeting % 2 * MEETING_SIZE

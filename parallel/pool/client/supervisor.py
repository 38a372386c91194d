"""Calls the workers and watches them. Every call ends in results, a refusal, a cancel or one clear error.

A refusal or a cancel returns at once, while a thread waits for the other ranks to stop; the pool stays warm if they
do so within the grace period. Every other fault closes the pool.
"""

import contextlib
import logging
import queue
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NoReturn

from ...common.errors import Cancelled, InputError, WorkerError
from ...common.settings import Deadlines, scratch_folder
from ...common.watcher import Watcher
from .. import messages
from ..messages import Call, Envelope, Failed, Gone, Notice, Phase, Reply
from ..protocol import encode
from .comfy_start import find_comfy_start
from .process import Inbox, assemble, stop

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.2
_ECHO_SECONDS = 1.0  # how long the first cause may trail its echoes on other ranks


class Supervisor:
    def __init__(self, devices: Sequence[str], command: Sequence[str], deadlines: Deadlines, watcher: Watcher) -> None:
        self.devices = list(devices)
        self.deadlines = deadlines
        self._inbox: Inbox = queue.SimpleQueue()
        self._call = 0
        self._closed = False
        self._fault: WorkerError | None = None  # that has closed the pool
        self._settling: threading.Thread | None = None
        self.peers = assemble(devices, command, self._inbox, deadlines.start, watcher.cancelled)
        name = secrets.token_hex(8)
        self.scratch = scratch_folder(name)
        for peer in self.peers:
            peer.send(encode(Envelope(0, messages.Welcome(peer.rank, name, find_comfy_start()))))

    def alive(self) -> bool:
        """Whether the pool can take a call, once the last one has settled."""
        if self._settling:
            self._settling.join()
        return not self.closed

    @property
    def closed(self) -> bool:
        return self._closed or any(peer.has_ended for peer in self.peers)

    def wait_for_end(self) -> None:
        while not any(peer.gone for peer in self.peers):
            time.sleep(_WATCH_SECONDS)

    def fault(self) -> WorkerError:
        """Why the pool has ended. Ask before closing it."""
        return self._fault or self._gone(next((peer.rank for peer in self.peers if peer.has_ended), 0), "idle")

    def close(self) -> None:
        self._closed = True
        stop(self.peers, [peer.process for peer in self.peers if peer.process])
        shutil.rmtree(self.scratch, ignore_errors=True)

    def call(self, call: Call[Reply], watcher: Watcher, ranks: Iterable[int] | None = None) -> list[Reply]:
        """Sends the call to those ranks, or to all, and gives their replies in that order."""
        self.alive()
        if watcher.cancelled():
            raise Cancelled
        self._call += 1
        called = list(range(len(self.peers)) if ranks is None else ranks)
        pending = set(called)
        self._send(call, pending)
        try:
            replies = self._collect(call, pending, watcher)
        except WorkerError as error:
            self._fault = type(error)(*error.args)  # without the traceback, which holds the job's tensors
            self.close()
            raise
        except BaseException:
            self._send(messages.Cancel(), pending)
            self._settling = threading.Thread(target=self._settle, args=(pending,), daemon=True)
            self._settling.start()
            raise
        return [replies[rank] for rank in called]

    def _send(self, body: Call | Notice, ranks: Iterable[int]) -> None:
        frames = encode(Envelope(self._call, body))
        for rank in ranks:
            self.peers[rank].send(frames)

    def _next(self, seconds: float) -> tuple[int, Call | Notice | None]:
        """A rank and what it says of the present call, or None if nothing of the kind comes."""
        with contextlib.suppress(queue.Empty):
            rank, envelope = self._inbox.get(timeout=max(0, seconds))
            if envelope.number == self._call or isinstance(envelope.body, Gone):
                return rank, envelope.body
        return -1, None

    def _collect(self, call: Call[Reply], pending: set[int], watcher: Watcher) -> dict[int, Reply]:
        """Takes each rank out of `pending` as its call ends."""
        replies: dict[int, Reply] = {}
        ticks = -1
        progressed = time.monotonic()
        while pending:
            rank, notice = self._next(0.05)
            match notice:
                case messages.Done():
                    pending.remove(rank)
                    replies[rank] = notice.reply
                    progressed = time.monotonic()
                case messages.Refused():
                    pending.remove(rank)
                    raise InputError(notice.text)
                case Failed() | Gone():
                    self._fail(rank, notice, call.phase)
                case messages.Advanced():
                    watcher.progress(notice.phase, notice.done, notice.total)
                case messages.Preview():
                    watcher.preview(notice.latents, notice.latent_format)
                case messages.Note():
                    log.warning("%s", notice.text)
            if watcher.cancelled():
                raise Cancelled
            if self._closed:
                raise WorkerError("The workers were stopped during this job.")
            total = sum(peer.ticks for peer in self.peers)
            if total != ticks:
                ticks = total
                progressed = time.monotonic()
            self._check_deadlines(pending, call.phase, progressed)
        return replies

    def _opening(self, rank: int, doing: str) -> str:
        peer = self.peers[rank]
        where = f"{self.devices[rank]} at {peer.host}" if peer.host else self.devices[rank]
        return f"Rank {rank} ({where}) failed while {doing}"

    def _error(self, rank: int, phase: Phase, cause: str) -> WorkerError:
        return WorkerError(f"{self._opening(rank, phase.value)}: {cause.rstrip('.')}.")

    def _gone(self, rank: int, doing: str) -> WorkerError:
        process = self.peers[rank].process
        opening = self._opening(rank, doing)
        return process.error(opening) if process else WorkerError(f"{opening}: its connection closed.")

    def _fail(self, rank: int, fault: Failed | Gone, phase: Phase) -> NoReturn:
        """Reports the first real cause. When a rank dies, the others' broken exchanges may be heard of first."""
        deadline = time.monotonic() + _ECHO_SECONDS
        while isinstance(fault, Failed) and time.monotonic() < deadline:
            other, later = self._next(deadline - time.monotonic())
            if isinstance(later, Gone) or (isinstance(later, Failed) and fault.echo and not later.echo):
                rank = other
                fault = later
        if self._closed:
            raise WorkerError("The workers were stopped during this job.")
        if isinstance(fault, Failed):
            raise self._error(rank, phase, fault.text)
        raise self._gone(rank, phase.value)

    def _check_deadlines(self, pending: set[int], phase: Phase, progressed: float) -> None:
        now = time.monotonic()
        limit = getattr(self.deadlines, phase.name.lower())
        quietest = min(self.peers, key=lambda peer: peer.heard)
        silent = now - quietest.heard
        stalled = now - progressed > limit
        if (silent > self.deadlines.silence and phase is not Phase.START) or (stalled and silent > limit / 2):
            raise self._error(quietest.rank, phase, f"it has not answered for {silent:.0f} s")
        if phase is not Phase.LINK and self._is_deadlocked(pending):
            raise self._error(min(pending), phase, "the ranks were all waiting for each other")
        if stalled:
            rank = min(pending, key=lambda rank: (self.peers[rank].waiting, self.peers[rank].ticks))
            raise self._error(rank, phase, f"it has made no progress for {limit:.0f} s")

    def _is_deadlocked(self, pending: set[int]) -> bool:
        return bool(pending) and all(self.peers[rank].stuck > self.deadlines.deadlock for rank in pending)

    def _settle(self, pending: set[int]) -> None:
        deadline = time.monotonic() + self.deadlines.grace
        while pending:
            rank, notice = self._next(0.05)
            if isinstance(notice, messages.Done | messages.Refused | messages.Aborted):
                pending.discard(rank)
            elif isinstance(notice, Failed | Gone) or time.monotonic() >= deadline or self._is_deadlocked(pending):
                self._fault = WorkerError("The workers did not come to rest after the last job, and were ended.")
                return self.close()

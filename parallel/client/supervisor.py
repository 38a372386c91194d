"""Calls the workers and watches them. Every call ends in results, a refusal, a cancel or one clear error.

A refusal or a cancel returns at once, while a thread waits for the other ranks to stop; the pool stays warm if they
do so within the grace period. Any other fault closes the pool.
"""

import contextlib
import logging
import queue
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from ..common.errors import Cancelled, InputError, WorkerError
from ..common.protocol import encode
from ..common.settings import Deadlines, scratch_folder
from ..common.watcher import Watcher
from .process import Inbox, assemble, stop

log = logging.getLogger(__name__)
_ECHO_SECONDS = 1.0  # how long the first cause may trail its echoes on other ranks
_DOING = {
    "start": "starting",
    "link": "checking the link",
    "load": "loading",
    "encode": "encoding",
    "sample": "sampling",
    "compile": "compiling or sampling",
    "decode": "decoding",
}


class Supervisor:
    def __init__(self, devices: Sequence[str], command: Sequence[str], deadlines: Deadlines, watcher: Watcher) -> None:
        self.devices, self.deadlines = list(devices), deadlines
        self._inbox: Inbox = queue.SimpleQueue()
        self._call, self._closed = 0, False
        self._settling: threading.Thread | None = None
        self.peers = assemble(devices, command, self._inbox, deadlines.start, watcher.cancelled)
        self.scratch = scratch_folder(name := secrets.token_hex(8))
        for peer in self.peers:
            peer.send(encode({"type": "welcome", "rank": peer.rank, "scratch": name}))

    def alive(self) -> bool:
        """Whether the pool can take a call, once the last one has settled."""
        if self._settling:
            self._settling.join()
        return not self.closed

    @property
    def closed(self) -> bool:
        return self._closed or any(peer.gone for peer in self.peers)

    def close(self) -> None:
        self._closed = True
        stop(self.peers, [peer.process for peer in self.peers if peer.process])
        shutil.rmtree(self.scratch, ignore_errors=True)

    def call(
        self, method: str, phase: str, watcher: Watcher, ranks: Iterable[int] | None = None, /, **arguments: Any
    ) -> list[Any]:
        """Runs a method of the workers' Service on those ranks, or on all, and gives each one's result."""
        self.alive()
        if watcher.cancelled():
            raise Cancelled
        self._call += 1
        frames = encode({"type": "call", "call": self._call, "method": method, "arguments": arguments})
        results: dict[int, Any] = dict.fromkeys(range(len(self.peers)) if ranks is None else ranks)
        pending = set(results)
        for rank in pending:
            self.peers[rank].send(frames)
        del frames
        try:
            self._collect(pending, results, phase, watcher)
        except WorkerError:
            self.close()
            raise
        except BaseException:
            for rank in pending:
                self.peers[rank].send(encode({"type": "cancel", "call": self._call}))
            self._settling = threading.Thread(target=self._settle, args=(pending,), daemon=True)
            self._settling.start()
            raise
        return list(results.values())

    def _next(self, seconds: float) -> tuple[int, dict[str, Any]]:
        with contextlib.suppress(queue.Empty):
            rank, message = self._inbox.get(timeout=max(0, seconds))
            if message.get("call", self._call) == self._call:
                return rank, message
        return -1, {"type": ""}

    def _collect(self, pending: set[int], results: dict[int, Any], phase: str, watcher: Watcher) -> None:
        ticks, progressed = -1, time.monotonic()
        while pending:
            rank, message = self._next(0.05)
            match message["type"]:
                case "result":
                    pending.remove(rank)
                    results[rank], progressed = message["value"], time.monotonic()
                case "refused":
                    pending.remove(rank)
                    raise InputError(message["text"])
                case "failed" | "gone":
                    self._fail(rank, message, phase)
                case "progress":
                    watcher.progress(message["phase"], message["done"], message["total"])
                case "preview":
                    watcher.preview(message["latents"], message["format"])
                case "note":
                    log.warning("%s", message["text"])
            if watcher.cancelled():
                raise Cancelled
            if self._closed:
                raise WorkerError("The pool was stopped.")
            if (total := sum(peer.ticks for peer in self.peers)) != ticks:
                ticks, progressed = total, time.monotonic()
            self._check_deadlines(pending, phase, progressed)

    def _error(self, rank: int, phase: str, cause: str) -> WorkerError:
        peer = self.peers[rank]
        where = f"{self.devices[rank]} at {peer.host}" if peer.host else self.devices[rank]
        return WorkerError(f"Rank {rank} ({where}) failed while {_DOING[phase]}: {cause.rstrip('.')}.")

    def _fail(self, rank: int, message: dict[str, Any], phase: str) -> NoReturn:
        """Reports the first real cause. When a rank dies, the others' broken exchanges may be heard of first."""
        deadline = time.monotonic() + _ECHO_SECONDS
        while message["type"] == "failed" and time.monotonic() < deadline:
            other, later = self._next(deadline - time.monotonic())
            if later["type"] == "gone" or (later["type"] == "failed" and message["echo"] and not later["echo"]):
                rank, message = other, later
        if self._closed:
            raise WorkerError("The pool was stopped.")
        if message["type"] == "failed":
            raise self._error(rank, phase, message["text"])
        process = self.peers[rank].process
        raise self._error(rank, phase, process.obituary() if process else "its connection closed")

    def _check_deadlines(self, pending: set[int], phase: str, progressed: float) -> None:
        now, limit = time.monotonic(), getattr(self.deadlines, phase)
        quietest = min(self.peers, key=lambda peer: peer.heard)
        silent, stalled = now - quietest.heard, now - progressed > limit
        if (silent > self.deadlines.silence and phase != "start") or (stalled and silent > limit / 2):
            raise self._error(quietest.rank, phase, f"it has not answered for {silent:.0f} s")
        if stalled:
            rank = min(pending, key=lambda rank: (self.peers[rank].waiting, self.peers[rank].ticks))
            raise self._error(rank, phase, f"it has made no progress for {limit:.0f} s")

    def _settle(self, pending: set[int]) -> None:
        deadline = time.monotonic() + self.deadlines.grace
        while pending:
            rank, message = self._next(deadline - time.monotonic())
            if message["type"] in ("result", "refused", "cancelled"):
                pending.discard(rank)
            elif message["type"] in ("failed", "gone") or time.monotonic() >= deadline:
                return self.close()

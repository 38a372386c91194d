"""A worker's end of the control channel. No torch is imported here.

A thread reads the channel throughout, so a cancel is heard in mid-call and the process ends as soon as the channel
closes. A worker on another machine then starts afresh and waits for the next pool.
"""

import logging
import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..common.protocol import Channel, Frames, decode, encode
from ..common.settings import scratch_folder

_BEAT_SECONDS = 0.25


class Connection(logging.Handler):
    def __init__(self, channel: Channel, remote: bool, scratch: str) -> None:
        super().__init__(logging.WARNING)
        self.channel, self.remote = channel, remote
        self.ticks, self.call = 0, 0
        self.scratch = scratch_folder(scratch)
        self.waiting: Callable[[], bool] = lambda: False  # whether this rank is waiting for another
        self._cancelled = -1
        self._calls: queue.SimpleQueue[Frames] = queue.SimpleQueue()

    def start(self) -> None:
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()

    def next_call(self) -> dict[str, Any]:
        message = decode(self._calls.get())
        self.call = message["call"]
        return message

    def send(self, kind: str, **fields: Any) -> None:
        frames = encode({"type": kind, "call": self.call} | fields)
        try:
            self.channel.send(frames)
        except OSError:
            self.leave()

    def emit(self, record: logging.LogRecord) -> None:
        """The engine's warnings are for the user."""
        self.send("note", text=record.getMessage())

    def tick(self) -> None:
        self.ticks += 1

    def cancelled(self) -> bool:
        return self._cancelled == self.call

    def discard(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def leave(self) -> NoReturn:
        self.discard()
        if self.remote:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        os._exit(0)

    def _listen(self) -> None:
        try:
            while True:
                frames = self.channel.receive()
                if frames[0].startswith(b'{"type": "cancel"'):
                    self._cancelled = decode(frames)["call"]
                else:
                    self._calls.put(frames)
                del frames
        except OSError:
            self.leave()

    def _beat(self) -> None:
        while True:
            self.send("beat", ticks=self.ticks, waiting=self.waiting())
            time.sleep(_BEAT_SECONDS)

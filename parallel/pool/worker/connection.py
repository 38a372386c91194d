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
import traceback
from collections.abc import Callable
from typing import NoReturn

from ...common.settings import scratch_folder
from ..messages import Beat, Call, Cancel, Envelope, Note, Notice
from ..protocol import Channel, ProtocolError, decode, encode

_BEAT_SECONDS = 0.25


class Connection(logging.Handler):
    def __init__(self, channel: Channel, remote: bool, scratch: str) -> None:
        super().__init__(logging.WARNING)
        self.channel = channel
        self.remote = remote
        self.ticks = 0
        self.scratch = scratch_folder(scratch)
        self.waiting: Callable[[], bool] = lambda: False  # whether this rank is waiting for another
        self.stuck: Callable[[], float] = lambda: 0.0
        self._call = 0
        self._cancelled = -1  # numbers of calls
        self._calls: queue.SimpleQueue[tuple[int, Call]] = queue.SimpleQueue()

    def start(self) -> None:
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()

    def next_call(self) -> Call:
        """Waits for it. What is sent from then on is about that call."""
        self._call, call = self._calls.get()
        return call

    def send(self, notice: Notice) -> None:
        frames = encode(Envelope(self._call, notice))
        try:
            self.channel.send(frames)
        except OSError:
            self.leave()

    def emit(self, record: logging.LogRecord) -> None:
        """The engine's warnings are for the user."""
        self.send(Note(record.getMessage()))

    def tick(self) -> None:
        self.ticks += 1

    def cancelled(self) -> bool:
        return self._cancelled == self._call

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
                self._hear(decode(self.channel.receive()))
        except OSError as error:
            if isinstance(error, ProtocolError):
                traceback.print_exc()
            self.leave()

    def _hear(self, envelope: Envelope) -> None:
        if isinstance(envelope.body, Cancel):
            self._cancelled = envelope.number
        elif isinstance(envelope.body, Call):
            self._calls.put((envelope.number, envelope.body))

    def _beat(self) -> None:
        while True:
            self.send(Beat(self.ticks, self.waiting(), self.stuck()))
            time.sleep(_BEAT_SECONDS)

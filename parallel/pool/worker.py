"""A worker process: joins the pool, then answers the supervisor's calls one at a time.

A thread reads the control channel throughout, so a cancel is heard in mid-call and the process ends as soon as the
channel closes. A worker on another machine then starts afresh and waits for the next pool.
"""

import gc
import logging
import os
import queue
import re
import shutil
import socket
import sys
import threading
import time
import traceback
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

from ..errors import Cancelled, InputError, LinkError
from .protocol import Channel, Frames, decode, encode
from .settings import read_cluster, scratch_folder

_BEAT_SECONDS = 0.25


class Worker(logging.Handler):
    def __init__(self, channel: Channel, remote: bool, scratch: str) -> None:
        super().__init__(logging.WARNING)
        self.channel, self.remote = channel, remote
        self.ticks, self.call = 0, 0
        self.scratch = scratch_folder(scratch)
        self.service: Any = None
        self._cancelled = -1
        self._calls: queue.SimpleQueue[Frames] = queue.SimpleQueue()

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

    def serve(self, rank: int) -> NoReturn:
        os.environ["DIFFUSERS_ATTN_BACKEND"] = "native"  # our own attention takes its call over, and picks the kernel
        # Through `kernels`, transformers and bitsandbytes would fetch code from the Hub unasked, and run it.
        os.environ["USE_HUB_KERNELS"] = "0"
        sys.modules["kernels"] = None  # type: ignore[assignment]
        gc.disable()  # until the libraries are imported, which it slows by a fifth
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()
        if rank == 0:
            logger = logging.getLogger(__name__.rsplit(".", 2)[0])
            logger.addHandler(self)
            logger.propagate = False
        while True:
            message = decode(self._calls.get())
            self.call = message["call"]
            try:
                if self.service is None:
                    from .service import Service

                    self.service = Service(self, rank)
                self.send("result", value=self.service.run(message["method"], message["arguments"]))
            except Cancelled:
                self.send("cancelled")
            except InputError as error:
                self.send("refused", text=str(error))
            except Exception as error:
                traceback.print_exc()
                self.send("failed", text=_describe(error), echo=isinstance(error, LinkError))
            del message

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
            self.send("beat", ticks=self.ticks, waiting=bool(self.service and self.service.groups.traffic.waiting))
            time.sleep(_BEAT_SECONDS)


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        wanted = re.search(r"allocate (\d[\d.]* \w+)", text)
        return (
            f"it ran out of memory when it needed {wanted[1] if wanted else 'some'} more. On Lockstep Parallel Config, "
            "set weights to shard or offload, lower memory_gb, or set decode to tiled; or use a smaller size or a "
            "quantised model"
        )
    return f"{type(error).__name__}: {text[:1000]}"


def _connect(address: tuple[str, int], secret: str, patient: bool) -> tuple[Channel, dict[str, Any]]:
    joining = {"type": "join", "remote": patient, "rank": int(os.environ.get("RANK", "0"))}
    while True:
        try:
            channel = Channel(socket.create_connection(address, timeout=10))
            channel.authenticate(secret, serving=False)
            channel.send(encode(joining))
            return channel, decode(channel.receive())
        except AuthenticationError:
            sys.exit(f"The pool at {address[0]}:{address[1]} has another LOCKSTEP_SECRET.")
        except OSError:
            if not patient:
                sys.exit("The supervisor has gone.")
            time.sleep(1)


def main() -> NoReturn:
    """A worker that the pool starts has LOCKSTEP_DEVICE. Any other joins from afar, on the GPU of its LOCAL_RANK."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger(__name__.rsplit(".", 2)[0]).setLevel(logging.INFO)
    remote, cluster = "LOCKSTEP_DEVICE" not in os.environ, read_cluster(os.environ)
    if remote:
        print(f"Waiting for a pool at {cluster.host}:{cluster.port}.", flush=True)
    channel, welcome = _connect((cluster.host, cluster.port), cluster.secret, remote)
    Worker(channel, remote, welcome["scratch"]).serve(welcome["rank"])

"""Starts the local workers, admits those of other machines, and gives each a Peer whose sending never blocks."""

import contextlib
import logging
import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing import AuthenticationError
from pathlib import Path
from typing import NamedTuple, TextIO

from ...common.errors import Cancelled, InputError, WorkerError, WorkerKilled
from ...common.heap import KEEP_FREED_MEMORY, trim_heap
from ...common.settings import Cluster, read_cluster
from ..messages import Beat, Envelope, Gone, Joining
from ..protocol import Channel, Frames, ProtocolError, decode
from .comfy_start import find_comfy_start
from .devices import environment_for

log = logging.getLogger(__name__)
_KILLED = (-9, -15)  # the exit codes after SIGKILL and SIGTERM
_GAP_SECONDS = 1.0  # four missed beats


def _interpreter_flags() -> list[str]:
    """This Python's own, such as the portable build's -s. Any that would ignore our variables is left out."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return ["-s" if flag == "-I" else flag for flag in flags if flag != "-E"]


COMMAND = (sys.executable, *_interpreter_flags(), str(Path(__file__).parents[1] / "worker" / "entry.py"))
Inbox = queue.SimpleQueue[tuple[int, Envelope]]  # with the rank that sent each


class Process:
    """A local worker, whose output goes to the log under its rank."""

    def __init__(self, command: Sequence[str], rank: int, environment: dict[str, str]) -> None:
        self._tail: deque[str] = deque(maxlen=3)
        self.popen = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        threading.Thread(target=self._relay, args=(rank, self.popen.stdout), daemon=True).start()

    def _relay(self, rank: int, output: TextIO) -> None:
        with output:
            for line in filter(None, map(str.rstrip, output)):
                self._tail.append(line)
                log.info("[rank %d] %s", rank, line)

    def error(self, opening: str) -> WorkerError:
        """Why it has ended, after those words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(1)
        code = self.popen.returncode
        if code in _KILLED:
            return WorkerKilled(f"{opening}: it was killed, most often by the system when RAM runs out.")
        output = " ".join(self._tail).rstrip(".") or "none"
        return WorkerError(f"{opening}: its process ended with code {code}. Its last output: {output}.")


class Peer:
    def __init__(self, rank: int, host: str, channel: Channel, process: Process | None, inbox: Inbox) -> None:
        self.rank = rank
        self.host = host
        self.channel = channel
        self.process = process
        self.heard = time.monotonic()
        self.ticks = 0
        self.waiting = False
        self.gone = False
        self._stuck = 0.0
        self._awake = self.heard  # when the last gap in its beats ended
        self._outbox: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(inbox,), daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        """Asks the process too, for its channel may close only a little later."""
        return self.gone or (self.process is not None and self.process.popen.poll() is not None)

    @property
    def stuck(self) -> float:
        """For how long it has waited in vain. A gap in its beats, as when it is swapped out, starts that anew."""
        now = time.monotonic()
        return 0.0 if now - self.heard > _GAP_SECONDS else min(self._stuck, now - self._awake)

    def send(self, frames: Frames) -> None:
        self._outbox.put(frames)

    def close(self) -> None:
        self._outbox.put(None)
        self.channel.close()

    def _read(self, inbox: Inbox) -> None:
        with contextlib.suppress(OSError):
            while True:
                envelope = decode(self.channel.receive())
                now = time.monotonic()
                if now - self.heard > _GAP_SECONDS:
                    self._awake = now
                self.heard = now
                if isinstance(envelope.body, Beat):
                    self.ticks = envelope.body.ticks
                    self.waiting = envelope.body.waiting
                    self._stuck = envelope.body.stuck
                else:
                    inbox.put((self.rank, envelope))
        self.gone = True
        inbox.put((self.rank, Envelope(0, Gone())))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while frames := self._outbox.get():
                self.channel.send(frames)
                del frames


class _NewWorker(NamedTuple):
    host: str  # empty for this one
    rank: int  # on that host
    channel: Channel


def stop(peers: Sequence[Peer], processes: Sequence[Process]) -> None:
    for process in processes:
        process.popen.kill()
    for peer in peers:  # only now, for on Windows closing may block while another thread sends
        peer.close()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.popen.wait(5)
    trim_heap()


def _environment(devices: Sequence[str], rank: int, cluster: Cluster) -> dict[str, str]:
    local = sum(device != "remote" for device in devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    comfyui = find_comfy_start()
    # Dynamic VRAM makes room when torch calls cudaMalloc, which expandable segments never do.
    expandable = sys.platform == "linux" and not (comfyui and comfyui.dynamic)
    allocator = "backend:native,expandable_segments:True" if expandable else "backend:native"
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // local)), "TRANSFORMERS_VERBOSITY": "error"}
    if devices[rank] == "cpu":
        defaults |= KEEP_FREED_MEMORY
    unheeded = ("PYTHON",) if sys.flags.ignore_environment else ()
    return (
        defaults
        | {name: value for name, value in os.environ.items() if not name.startswith(unheeded)}
        | environment_for(devices[rank])
        | {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(len(devices)),
            "LOCAL_WORLD_SIZE": str(local),
            "LOCKSTEP_ADDRESS": f"{cluster.host}:{cluster.port}",
            "LOCKSTEP_SECRET": cluster.secret,
            "LOCKSTEP_SIGNED": "1" if "remote" in devices else "",
            # ComfyUI asks for cudaMallocAsync, whose memory NCCL cannot share between GPUs.
            "PYTORCH_CUDA_ALLOC_CONF": allocator,
            "PYTORCH_ALLOC_CONF": allocator,
            "PYTHONHASHSEED": "0",  # so that a patch which walks through a set does so in one order on all ranks
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }
    )


def assemble(
    devices: Sequence[str], command: Sequence[str], inbox: Inbox, seconds: float, cancelled: Callable[[], bool]
) -> list[Peer]:
    """A peer for each device, in order. The listener is open only until all have joined."""
    cluster = read_cluster(os.environ) if "remote" in devices else Cluster("127.0.0.1", 0, secrets.token_hex(32))
    try:
        listener = socket.create_server((cluster.host, cluster.port))
    except OSError as error:
        raise InputError(f"The pool cannot listen at {cluster.host}:{cluster.port}: {error}.") from None
    cluster = Cluster(cluster.host, listener.getsockname()[1], cluster.secret)
    local = [device for device in devices if device != "remote"]
    deadline = time.monotonic() + seconds
    joined: list[_NewWorker] = []
    processes: list[Process] = []
    try:
        processes += (Process(command, rank, _environment(devices, rank, cluster)) for rank in range(len(local)))
        listener.settimeout(0.05)
        while True:
            here = sum(not worker.host for worker in joined)
            if here >= len(local) and len(joined) >= len(devices):
                break
            with contextlib.suppress(TimeoutError):
                arguments = (*listener.accept(), cluster.secret, "remote" in devices, joined)
                threading.Thread(target=_admit, args=arguments, daemon=True).start()
            if cancelled():
                raise Cancelled
            for rank, process in enumerate(processes):
                if process.popen.poll() is not None:
                    raise process.error(f"Rank {rank} ({devices[rank]}) did not start")
            if time.monotonic() > deadline:
                raise WorkerError(
                    f"After {seconds:.0f} s, {here} of {len(local)} local and {len(joined) - here} of "
                    f"{len(devices) - len(local)} remote workers had joined at {cluster.host}:{cluster.port}."
                )
    except BaseException:
        stop([], processes)
        for worker in joined:
            worker.channel.close()
        raise
    finally:
        listener.close()
    joined = sorted(joined, key=lambda worker: (worker.host, worker.rank))
    for worker in joined[len(devices) :]:
        worker.channel.close()
    return [
        Peer(rank, worker.host, worker.channel, processes[rank] if rank < len(local) else None, inbox)
        for rank, worker in enumerate(joined[: len(devices)])
    ]


def _admit(
    connection: socket.socket, address: tuple[str, int], secret: str, signed: bool, joined: list[_NewWorker]
) -> None:
    """A pool that other machines can reach takes only signed messages, from the first on and whoever sends them."""
    channel = Channel(connection)
    try:
        channel.authenticate(secret, serving=True)
        if signed:
            channel.sign_messages(secret, serving=True)
        join = decode(channel.receive()).body
        if not isinstance(join, Joining):
            raise ProtocolError(f"it began with a {type(join).__name__}")
        joined.append(_NewWorker(address[0] if join.remote else "", int(join.rank), channel))
    except (AuthenticationError, OSError) as error:
        log.info("Turned away a connection from %s: %s", address[0], error)
        channel.close()

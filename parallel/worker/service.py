"""Hands each call to its handler. Those for start-up and memory are here, and each route has its own.

messages.py says what each call is for.
"""

import gc
import os
import platform
from importlib.metadata import PackageNotFoundError, version

import psutil
import torch
import torch.distributed as dist

from ..common.cards import free_bytes
from ..common.errors import Cancelled, InputError
from ..common.messages import (
    About,
    Call,
    Compare,
    Connect,
    Discard,
    End,
    Free,
    Handler,
    Introduce,
    Memory,
    OpenVenue,
    Reply,
    Speeds,
    Status,
    Unload,
    Venue,
)
from ..context.exchange import Groups
from ..files.checkpoint import fingerprint
from ..version import VERSION
from . import link
from .comfyui.calls import DropinCalls
from .connection import Connection
from .pipeline_calls import PipelineCalls
from .rank import Rank


class Service:
    def __init__(self, connection: Connection, number: int) -> None:
        self.rank = Rank(connection, number)
        self.rank.routes += [PipelineCalls(self.rank), DropinCalls(self.rank)]
        self.address = connection.channel.socket.getsockname()[0]
        self._joiner = link.Joiner(number, self.rank.device, self.address)
        self._answers = dict(self.handlers())
        for route in self.rank.routes:
            self._answers.update(route.handlers())

    def handlers(self) -> list[Handler]:
        return [
            Introduce.answered_by(self.introduce),
            OpenVenue.answered_by(self.open_venue),
            Connect.answered_by(self.connect),
            Status.answered_by(self.status),
            Compare.answered_by(self.compare),
            Discard.answered_by(self.discard),
            End.answered_by(self.end),
            Free.answered_by(self.free),
            Unload.answered_by(self.unload),
        ]

    def answer(self, call: Call[Reply]) -> Reply:
        self.rank.start_counting()
        try:
            with torch.no_grad():
                return self._answers[type(call)](call)
        except (Cancelled, InputError):
            self.end(End())
            raise

    def introduce(self, call: Introduce) -> About:
        gc.freeze()  # later collections, which free models, then pass over torch
        gc.enable()
        device = self.rank.device
        versions = {package: _version(package) for package in ("torch", "diffusers", "transformers")}
        versions["lockstep"] = VERSION
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            name, card, nccl = properties.name, str(properties.uuid), dist.is_nccl_available()
            dtype = "bf16" if properties.major >= 8 else "fp16"
        else:
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            card, nccl, dtype = self.address, False, "fp32"
        return About(str(device), os.getpid(), versions, name, card, nccl, dtype)

    def open_venue(self, call: OpenVenue) -> Venue:
        return self._joiner.open(call.backend, call.size)

    def connect(self, call: Connect) -> Speeds:
        rank = self.rank
        rank.groups = Groups(rank.number, len(call.hosts), self._joiner.join(call))
        machines: dict[str, tuple[int, ...]] = {}
        for number, host in enumerate(call.hosts):
            machines[host] = (*machines.get(host, ()), number)
        near = far = link.check_link(rank.groups.everyone(), rank.device)
        if len(machines) > 1:
            near = link.check_link(rank.groups.mine(list(machines.values())), rank.device)
        rank.bandwidth = far.bandwidth
        return Speeds(link.measure_flops(rank.device), near, far, link.measure_upload(rank.device))

    def status(self, call: Status) -> Memory:
        device, routes = self.rank.device, self.rank.routes
        held = self.rank.nbytes
        if device.type == "cuda":
            free, total = free_bytes(device), torch.cuda.mem_get_info(device)[1]
            paged = max(0, held - torch.cuda.memory_allocated(device))  # dynamic VRAM's, which torch does not see
            ours = torch.cuda.memory_reserved(device) + paged
        else:
            host = psutil.virtual_memory()
            free, total, ours = host.available, host.total, held
        models = tuple(name for route in routes for name in route.models)
        return Memory(free, total, ours, held, models, sum(route.pinned for route in routes))

    def compare(self, call: Compare) -> None:
        for path, expected in call.fingerprints.items():
            if not os.path.isfile(path) or fingerprint(path) != expected:
                raise InputError(f"{path} is missing or different on {self.address}. Copy it there, to the same path.")

    def discard(self, call: Discard) -> None:
        self.rank.connection.discard()

    def end(self, call: End) -> None:
        for route in self.rank.routes:
            route.end()

    def free(self, call: Free) -> None:
        self.rank.free(call.size)

    def unload(self, call: Unload) -> None:
        self.end(End())
        for route in self.rank.routes:
            route.unload()


def _version(package: str) -> str:
    try:
        return version(package).split("+")[0]
    except PackageNotFoundError:
        return "missing"

"""Hands each call to its handler. Those for start-up and memory are here, and each route has its own."""

import gc
import importlib
import os
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from ...common.cards import free_bytes
from ...common.checkpoint import fingerprint
from ...common.errors import Cancelled, InputError
from ...common.package import PACKAGE, ROUTES
from ...common.ram import ram
from ...context.exchange import Groups
from ...version import VERSION
from .. import messages
from . import link
from .connection import Connection
from .rank import Rank


class Service:
    def __init__(self, connection: Connection, number: int) -> None:
        self.rank = Rank(connection, number)
        for name in ROUTES:
            self.rank.routes.append(importlib.import_module(f"{PACKAGE}.{name}.worker.calls").ROUTE(self.rank))
        self.address = connection.channel.socket.getsockname()[0]
        self._joiner = link.Joiner(number, self.rank.device, self.address)
        self._answers = dict(self.handlers())
        for route in self.rank.routes:
            self._answers.update(route.handlers())

    def handlers(self) -> list[messages.Handler]:
        return [
            messages.Introduce.answered_by(self.introduce),
            messages.OpenRendezvous.answered_by(self.open_rendezvous),
            messages.Connect.answered_by(self.connect),
            messages.Status.answered_by(self.status),
            messages.Compare.answered_by(self.compare),
            messages.Discard.answered_by(self.discard),
            messages.EndJob.answered_by(self.end),
            messages.Free.answered_by(self.free),
            messages.Unload.answered_by(self.unload),
        ]

    def answer(self, call: messages.Call[messages.Reply]) -> messages.Reply:
        self.rank.start_counting()
        try:
            with torch.no_grad():
                return self._answers[type(call)](call)
        except (Cancelled, InputError):
            self.end(messages.EndJob())
            raise

    def introduce(self, call: messages.Introduce) -> messages.About:
        gc.freeze()  # later collections, which free models, then pass over torch
        gc.enable()
        device = self.rank.device
        versions = {package: _version(package) for package in ("torch", "diffusers", "transformers")}
        versions["lockstep"] = VERSION
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            name = properties.name
            card = str(properties.uuid)
            dtype = "bf16" if properties.major >= 8 else "fp16"
        else:
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            card = self.address
            dtype = "fp32"
        return messages.About(str(device), os.getpid(), versions, name, card, link.distributed_backends(device), dtype)

    def open_rendezvous(self, call: messages.OpenRendezvous) -> messages.Rendezvous:
        return self._joiner.open(call.backend, call.size)

    def connect(self, call: messages.Connect) -> messages.Speeds:
        rank = self.rank
        rank.groups = Groups(rank.number, len(call.hosts), self._joiner.join(call))
        machines: dict[str, tuple[int, ...]] = {}
        for number, host in enumerate(call.hosts):
            machines[host] = (*machines.get(host, ()), number)
        far = link.check_link(rank.groups.everyone(), rank.device)
        near = far
        if len(machines) > 1:
            near = link.check_link(rank.groups.mine(list(machines.values())), rank.device)
        rank.bandwidth = far.bandwidth
        return messages.Speeds(link.measure_flops(rank.device), near, far, link.measure_upload(rank.device))

    def status(self, call: messages.Status) -> messages.DeviceMemory:
        device = self.rank.device
        routes = self.rank.routes
        held = self.rank.nbytes
        if device.type == "cuda":
            free = free_bytes(device)
            total = torch.cuda.mem_get_info(device)[1]
            paged = max(0, held - torch.cuda.memory_allocated(device))  # dynamic VRAM's, which torch does not see
            ours = torch.cuda.memory_reserved(device) + paged
        else:
            total, free = ram()
            ours = held
        models = tuple(name for route in routes for name in route.models)
        return messages.DeviceMemory(free, total, ours, held, models, sum(route.pinned for route in routes))

    def compare(self, call: messages.Compare) -> None:
        for path, expected in call.fingerprints.items():
            if not os.path.isfile(path) or fingerprint(path) != expected:
                raise InputError(f"{path} is missing or different on {self.address}. Copy it there, to the same path.")

    def discard(self, call: messages.Discard) -> None:
        self.rank.connection.discard()

    def end(self, call: messages.EndJob) -> None:
        for route in self.rank.routes:
            route.end()

    def free(self, call: messages.Free) -> None:
        self.rank.free(call.size)

    def unload(self, call: messages.Unload) -> None:
        self.end(messages.EndJob())
        for route in self.rank.routes:
            route.unload()


def _version(package: str) -> str:
    try:
        return version(package).split("+")[0]
    except PackageNotFoundError:
        return "missing"

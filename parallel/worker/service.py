"""The calls that a worker answers: start-up and memory here, and each route's in its own module.

Only `connect` and `stage` use collectives, so any other may be refused or cancelled on one rank alone.
"""

import gc
import importlib
import os
import platform
from importlib.metadata import version
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..common.errors import Cancelled, InputError
from ..common.specs import Model, Parallel
from ..files.checkpoint import fingerprint
from ..version import VERSION
from . import link
from .connection import Connection
from .pipeline_calls import PipelineCalls
from .rank import Rank


class Service:
    def __init__(self, connection: Connection, number: int) -> None:
        self.rank = Rank(connection, number)
        self.connection, self.device, self.groups = connection, self.rank.device, self.rank.groups
        self.residents, self.address = self.rank.residents, connection.channel.socket.getsockname()[0]
        self._store: Any = None
        self.end()

    def run(self, method: str, arguments: dict[str, Any]) -> Any:
        self.groups.traffic.exchanges = self.groups.traffic.bytes = 0
        try:
            with torch.no_grad():
                return next(getattr(x, method) for x in (self, *self._routes) if hasattr(x, method))(**arguments)
        except (Cancelled, InputError):
            self.end()
            raise

    def introduce(self) -> dict[str, Any]:
        import diffusers
        import transformers

        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        importlib.import_module("diffusers.pipelines.pipeline_utils")  # slow, so not left to a phase with a deadline
        gc.freeze()  # later collections, which free models, then pass over the libraries
        gc.enable()
        versions = {name: version(name).split("+")[0] for name in ("torch", "diffusers", "transformers")}
        about = {"device": str(self.device), "pid": os.getpid(), "versions": versions | {"lockstep": VERSION}}
        if self.device.type != "cuda":
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            return about | {"name": name, "card": self.address, "nccl": False, "dtype": "fp32"}
        card = torch.cuda.get_device_properties(self.device)
        dtype = "bf16" if card.major >= 8 else "fp16"
        return about | {"name": card.name, "card": str(card.uuid), "nccl": dist.is_nccl_available(), "dtype": dtype}

    def open_store(self, size: int) -> tuple[str, int]:
        self._store = link.open_store(self.address, size)
        return self.address, self._store.port

    def connect(self, store: list[Any], hosts: list[str], backend: str, environment: dict[str, str]) -> dict[str, Any]:
        os.environ.update(environment)
        self._store = self._store or dist.TCPStore(store[0], store[1], len(hosts), use_libuv=False)
        link.join(self._store, self.rank.number, len(hosts), backend, self.address)
        everyone = tuple(range(len(hosts)))
        machines = [tuple(rank for rank in everyone if hosts[rank] == host) for host in dict.fromkeys(hosts)]
        far = link.check_link(self.groups.mine([everyone]), self.device)
        near = link.check_link(self.groups.mine(machines), self.device) if len(machines) > 1 else far
        return {"flops": link.measure_flops(self.device), "near": near, "far": far}

    def status(self) -> dict[str, Any]:
        """`ours` is memory that is not free but that this rank could use again."""
        if self.device.type == "cuda":
            (free, total), ours = torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device)
        else:
            free, total, ours = psutil.virtual_memory().available, psutil.virtual_memory().total, self.residents.nbytes
        models = list(self.residents.denoisers)
        return {"free": free, "total": total, "ours": ours, "held": self.residents.nbytes, "models": models}

    def compare(self, files: dict[str, str]) -> None:
        for path, expected in files.items():
            if not os.path.isfile(path) or fingerprint(path) != expected:
                raise InputError(f"{path} is missing or different on {self.address}. Copy it there, to the same path.")

    def end(self) -> None:
        """Forgets the job, and keeps the weights."""
        self._routes = (PipelineCalls(self.rank),)
        self.residents.trim()

    def unload(self) -> None:
        self.end()
        self.residents.unload()

    def quantize(self, model: Model, folder: str) -> None:
        self.residents.write_quantized(model, self.connection.scratch / folder, self.rank.check)

    def discard(self) -> None:
        self.connection.discard()

    def load(self, model: Model, parallel: Parallel, quantized: str, **needs: Any) -> None:
        """`quantized` names a scratch folder."""

        def progress(done: int, total: int) -> None:
            self.rank.check()
            if self.rank.number == 0:
                self.connection.send("progress", phase="load", done=done, total=total)

        shared = self.connection.scratch / quantized if quantized else None
        self.residents.load(model, parallel, shared, progress, **needs)

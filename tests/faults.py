"""Workers that start in a moment, by a fork of a process that has done the imports, and that fail on request.

They are real processes that run the real worker. `Faults.arm` makes one of them misbehave once, at a chosen place.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

_PIPELINES = ("flux.pipeline_flux", "qwenimage.pipeline_qwenimage", "z_image.pipeline_z_image", "ltx2.pipeline_ltx2")
_PRELOAD = ["comfyui_lockstep.parallel.pool.worker.service", "diffusers.pipelines.chronoedit.pipeline_chronoedit"]
_PRELOAD += [f"diffusers.pipelines.{name}" for name in _PIPELINES]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")


def _places():
    from comfyui_lockstep.parallel.context import attention, exchange
    from comfyui_lockstep.parallel.pipeline.worker import calls, denoiser, placement, residents, streams
    from comfyui_lockstep.parallel.pool.worker import link, service

    return {
        "start": (service.Service, "introduce"),
        "link": (link, "check_link"),
        "encode": (residents.Residents, "open"),
        "load": (placement, "_install"),
        "sample": (streams.Streams, "attend"),
        "bind": (denoiser.Denoiser, "bind"),
        "decode": (calls, "decode_share"),
        "exchange": (exchange.Group, "exchange"),
        "attention": (attention.Attention, "sharded"),
    }


def _misbehave(fault, real, args, kwargs):
    import torch

    match fault:
        case "kill" | "stop":
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        case "raise":
            raise ValueError("a planted fault")
        case "oom":
            torch.empty(2**45)
        case "hang" | "pause":
            time.sleep(3600 if fault == "hang" else 1.5)
        case "wrong":
            args = (args[0], args[1] + 1, *args[2:])
        case "local":
            args[4]()
            return torch.nn.functional.scaled_dot_product_attention(*args[1:4]).transpose(1, 2)
    return real(*args, **kwargs)


def _child(environment, output, folder):
    from comfyui_lockstep.parallel.pool.worker.main import main

    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)

    def plant(place, owner, name):
        real, order = getattr(owner, name), Path(folder) / f"{place} {os.environ['RANK']}"

        def wrapped(*args, **kwargs):
            if not order.exists():
                return real(*args, **kwargs)
            fault, *later = json.loads(order.read_text())
            order.write_text(json.dumps(later)) if later else order.unlink()
            if fault:
                (Path(folder) / "fired").write_text(str(time.time()))
            return _misbehave(fault, real, args, kwargs)

        setattr(owner, name, wrapped)

    for place, target in _places().items():
        plant(place, *target)
    main()


class Faults:
    def __init__(self, folder):
        self.folder, self.context = folder, multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(_PRELOAD)

    def arm(self, place, rank, *faults):
        """One entry for each time that the rank comes to the place; None lets it pass."""
        (self.folder / "fired").unlink(missing_ok=True)
        (self.folder / f"{place} {rank}").write_text(json.dumps(faults))

    @property
    def fired(self):
        """When the last fault came, or None."""
        file = self.folder / "fired"
        return float(file.read_text() or 0) if file.exists() else None

    def starting(self):
        """Within this, new workers are forks."""
        names = {name: getattr(subprocess, name) for name in ("DEVNULL", "PIPE", "STDOUT", "TimeoutExpired")}
        stand_in = SimpleNamespace(**names, Popen=lambda command, env, **_: _Forked(self, env))
        return mock.patch("comfyui_lockstep.parallel.pool.client.process.subprocess", stand_in)


class _Forked:
    def __init__(self, faults, environment):
        reading, writing = faults.context.Pipe(duplex=False)
        self.process = faults.context.Process(target=_child, args=(environment, writing, str(faults.folder)))
        self.process.start()
        self.stdout = os.fdopen(os.dup(reading.fileno()))
        reading.close()
        writing.close()
        self.kill, self.wait = self.process.kill, self.process.join

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

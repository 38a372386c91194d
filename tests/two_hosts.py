"""Run by test_cluster.py inside the first of two network namespaces. Prints what happened as JSON."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import diffusers
import torch
from comfyui_lockstep import Engine, LockstepError, Parallel, Pipeline, Watcher, generate
from comfyui_lockstep.parallel.common.settings import Deadlines
from comfyui_lockstep.parallel.pipeline.files.folder import DEMO

other, folder = sys.argv[1], Path(sys.argv[2])
BIN, found = Path(sys.executable).parent, {}
there = ["ip", "netns", "exec", other]
for copy in ("changed", "original"):
    shutil.copytree(DEMO, folder / copy)
with open(folder / "changed/transformer/diffusion_pytorch_model.safetensors", "r+b") as file:
    file.seek(-2, os.SEEK_END)
    file.write(b"\1\1")

# On the other host, the folder "original" holds the changed copy.
mount = ["sh", "-c", 'mount --bind "$0/changed" "$0/original" && exec "$@"', folder]
torchrun = [
    BIN / "torchrun",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--no-python",
    BIN / "lockstep",
    "worker",
]
wrong = os.environ | {"LOCKSTEP_SECRET": "not the secret of this pool"}
stranger = subprocess.Popen([*there, BIN / "lockstep", "worker"], env=wrong, stdout=sys.stderr, stderr=subprocess.PIPE)


workers = []


def join_after_the_stranger():
    """The pool listens until its workers have joined, so the stranger is sure to reach it."""
    found["stranger"] = stranger.communicate()[1].decode()
    workers.append(subprocess.Popen([*there, *mount, *torchrun], stdout=sys.stderr))


class Cut(Watcher):
    def progress(self, phase, done, total):
        if phase == "sample" and "cut" not in found:
            subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
            found["cut"] = time.time()


joining = threading.Thread(target=join_after_the_stranger)
joining.start()
try:
    with Engine(deadlines=Deadlines(silence=8)) as engine:
        parallel = Parallel("cpu,cpu,remote,remote", cfg_parallel="off")
        stock = diffusers.FluxPipeline.from_pretrained(DEMO, dtype=torch.float32)
        size = {"width": 64, "height": 64, "num_inference_steps": 12, "max_sequence_length": 12, "output_type": "pt"}
        expected = stock("a red circle", generator=torch.Generator().manual_seed(0), **size).images.movedim(1, -1)
        result = generate(Pipeline("demo", parallel=parallel), "a red circle", engine=engine)
        layout, hosts = result.report.stages[0].layout, engine.pool.hardware.hosts
        found["difference"], found["forwards"] = (
            (result.images - expected).abs().max().item(),
            result.report.stages[0].forwards,
        )
        found["ulysses hosts"] = [len({hosts[rank] for rank in group}) for group in layout.groups("ulysses")]
        for name, model, more in (
            ("changed", folder / "original", {}),
            ("lost", "demo", {"steps": 1000, "watcher": Cut()}),
        ):
            try:
                generate(Pipeline(str(model), parallel=parallel), "a red circle", engine=engine, **more)
            except LockstepError as error:
                found[name] = [type(error).__name__, str(error), engine.state]
        found["cut"] = time.time() - found["cut"]
finally:
    stranger.kill()
    joining.join()
    workers[0].send_signal(signal.SIGTERM)
    workers[0].wait()
print(json.dumps(found))

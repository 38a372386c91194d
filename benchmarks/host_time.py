"""The time that Python takes to issue one FLUX forward, in stock ComfyUI and on one of two ranks.

    python benchmarks/host_time.py    (with ComfyUI's Python)

A GPU waits if this is longer than its own work. The model has FLUX.1's 19 + 38 blocks and 24 heads, but is so narrow
that its arithmetic takes next to no time. Exchanges go to torch's fake process group, which sends nothing.
"""

import importlib
import os
import statistics
import sys
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "COMFYUI_ARGUMENTS": "--use-pytorch-cross-attention"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

import comfyui  # noqa: F401
import torch
import torch.distributed as dist
from figures import ratio, ratios
from torch.testing._internal.distributed.fake_pg import FakeStore

ROUNDS = 21


def ours(module):
    return importlib.import_module(f"a pack.parallel.{module}")


def stock_and_split():
    """Two functions that each run a forward."""
    ours("worker.comfyui.kernels").install()
    import core_files
    from zoo.case import load, random

    config = core_files.FLUX | {"hidden_size": 144, "axes_dim": [2, 2, 2], "context_in_dim": 8, "vec_in_dim": 8}
    config["mlp_ratio"] = 0.5
    arguments = random(1, 16, 4, 4), torch.ones(1), random(1, 2, 8), random(1, 8), torch.ones(1)
    stock = load("Flux", config).model.diffusion_model

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    forward = ours("worker.comfyui.forward")
    groups = ours("context.exchange").Groups(0, 2, ours("context.links.distributed").DistributedLink())
    team = groups.team(ours("common.layout").Layout((0, 1), ulysses=2))
    meeting = ours("worker.comfyui.meeting").Meeting(team.host, torch.device("cpu"), lambda: False)
    opening = ours("common.messages").OpenModel("", "", None, False, True, "", {})
    held = ours("worker.comfyui.held").Held(opening, ((load, ("Flux", config)), torch.float32, None))
    runner, company = forward.Runner(held, torch.device("cpu"), lambda: None), forward.Company(team, meeting)

    def split():
        call = forward.Invocation(None, arguments, {"transformer_options": (options := {})}, options, [], None, None)
        runner.run(call, company, None, False)

    return lambda: stock(*arguments, transformer_options={}), split


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    with torch.inference_mode():
        runs = stock_and_split()
        _, *rounds = ([seconds(run) for run in runs] for _ in range(ROUNDS + 1))
    stock, split = zip(*rounds, strict=True)
    print(f"Stock: {1000 * statistics.median(stock):.0f} ms. A rank of two: {1000 * statistics.median(split):.0f} ms.")
    print(f"That is {ratio(ratios(split, stock))} times stock's.")

"""Twenty small or odd jobs on `auto`, from their third run on, against stock. Run it with ComfyUI's Python.

The models are tiny, so that Lockstep's own time counts most, and the jobs have enough steps to take about a second.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

FOLDER = tempfile.TemporaryDirectory()
os.environ |= {"OMP_NUM_THREADS": "1", "COMFYUI_ARGUMENTS": "--use-pytorch-cross-attention"}
os.environ["LOCKSTEP_TIMINGS"] = str(Path(FOLDER.name) / "timings.json")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

from comfyui import ENGINE, spread

# isort: split
import torch
from bench import JOBS, sample, text
from comfy_extras import nodes_easycache, nodes_freelunch, nodes_slg
from figures import ratio, ratios, short
from scenarios.apart import items
from scenarios.patches import windows
from zoo.case import random

ROUNDS = 7


def areas(count):
    pooled = {"pooled_output": random(1, 16)}
    return [
        part
        for seed in range(count)
        for part in text(5, seed, area=(4, 4 + 2 * (seed % 3), seed % 5, seed % 7), **pooled)
    ]


def node(kind, *arguments):
    return lambda model: kind.execute(model, *arguments)[0]


def job(name, patch=lambda model: model, **settings):
    return lambda: (patch(JOBS[name].load()), partial(sample, name=name, **settings))


SMALL = {
    "FLUX, 200 steps": job("flux", cfg=1.0, steps=200),
    "FLUX, guided": job("flux", steps=60),
    "FLUX, 20 areas": job("flux", cfg=1.0, steps=12, positive=areas(20)),
    "FLUX, 3 areas, guided": job("flux", steps=30, positive=areas(3)),
    "FLUX, prompts of unequal length": job("flux", steps=40, negative=text(11, 2, pooled_output=random(1, 16))),
    "FLUX, skipped layers": job("flux", node(nodes_slg.SkipLayerGuidanceDiT, 3.0, 0, 1, "1", "1"), steps=40),
    "FLUX, a batch of 5": job("flux", cfg=1.0, steps=40, latent={"samples": random(5, 16, 10, 14)}),
    "Kontext": job("kontext", cfg=1.0, steps=80),
    "Wan, 200 steps": job("wan", cfg=1.0, steps=200),
    "Wan, a patch on every block": job("wan", items.by_prompt, steps=100),
    "Wan, EasyCache": job("wan", node(nodes_easycache.EasyCacheNode, 0.2, 0.15, 0.95, False), steps=150),
    "Wan, context windows": job("wan", windows, steps=25, latent={"samples": random(1, 16, 9, 6, 10)}),
    "Wan, one step of 20 frames": job("wan", steps=1, latent={"samples": random(1, 16, 20, 24, 24)}),
    "Qwen-Image": job("qwen", steps=200),
    "Z-Image": job("z_image", cfg=1.0, steps=100),
    "LTX-2": job("ltx2", steps=50),
    "MiniMax-H3": job("minimax_h3", cfg=1.0, steps=150),
    "SD 1.5": job("sd15", cfg=1.0, steps=40),
    "SDXL, guided": job("sdxl", steps=30),
    "SDXL, FreeU": job("sdxl", node(nodes_freelunch.FreeU_V2, 1.3, 1.4, 0.9, 0.2), steps=30),
}


def seconds(run, model):
    start = time.perf_counter()
    run(model)
    ENGINE.tidy()
    return time.perf_counter() - start


def row(name):
    """Stock has a model of its own, or each run would reload it."""
    (stock, run), (model, _) = SMALL[name](), SMALL[name]()
    ours, taken, rounds = spread(model, 2), [], []
    for _ in range(2 + ROUNDS):
        rounds.append((seconds(run, stock), seconds(run, ours)))
        taken.append(short(ENGINE.report.stages[0].layout) if ENGINE.report.stages else "ComfyUI")
    alone, auto = zip(*rounds[2:], strict=True)
    later = " or ".join(dict.fromkeys(taken[2:]))
    return f"| {name} | {statistics.median(alone):.2f} s | {ratio(ratios(alone, auto))} | {taken[0]} | {later} |"


if __name__ == "__main__":
    print("| Job | Stock | `auto` | First run | From the third |\n|---|---|---|---|---|", flush=True)
    with torch.inference_mode():
        for name in sys.argv[1:] or SMALL:
            print(row(name), flush=True)

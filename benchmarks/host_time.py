"""The time that the host needs for one FLUX step, in stock ComfyUI and with two ranks. Run it with ComfyUI's Python.

A GPU waits if this is longer than its own work. The model has FLUX.1's 19 + 38 blocks and 24 heads, but is so narrow
that its arithmetic takes next to no time. A rank's own time leaves out its waits for the other rank. The whole
step includes those, and the call from ComfyUI to the workers.
"""

import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "COMFYUI_ARGUMENTS": "--use-pytorch-cross-attention"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

from comfyui import ENGINE, spread

# isort: split
import comfy.sample
import core_files
import torch
from figures import ratio, ratios
from zoo.case import load, random

ROUNDS, STEPS = 9, 6
NARROW = {"hidden_size": 144, "axes_dim": [2, 2, 2], "mlp_ratio": 0.5, "context_in_dim": 8, "vec_in_dim": 8}


def step_seconds(model):
    prompt, latent, ends = (
        [[random(1, 2, 8), {"pooled_output": random(1, 8), "guidance": 3.5}]],
        random(1, 16, 4, 4),
        [],
    )
    arguments = model, latent, STEPS, 1.0, "euler", "simple", prompt, prompt, latent
    comfy.sample.sample(*arguments, callback=lambda *_: ends.append(time.perf_counter()), disable_pbar=True)
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def with_a_patch(model):
    """It does nothing, but in a patched model each block must be looked at before it takes the shortcut."""
    model = model.clone()
    model.set_model_post_input_patch(lambda arguments: arguments)
    return model


def one_round(stock, models):
    found = {"Stock": step_seconds(stock)}
    for name, model in models.items():
        found[f"Whole step, {name}"] = step_seconds(model)
        found[f"A rank's own time, {name}"] = ENGINE.report.stages[0].busy_seconds / STEPS
    return found


if __name__ == "__main__":
    with torch.inference_mode():
        stock = load("Flux", core_files.FLUX | NARROW)
        plain = spread(stock, 2, ulysses=2)
        _, *rounds = (one_round(stock, {"plain": plain, "patched": with_a_patch(plain)}) for _ in range(ROUNDS + 1))
    seconds = {name: [found[name] for found in rounds] for name in rounds[0]}
    for name, times in seconds.items():
        print(f"{name}: {1000 * statistics.median(times):.0f} ms, {ratio(ratios(times, seconds['Stock']))} of stock's")

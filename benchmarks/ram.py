"""The RAM that ComfyUI and two workers take together for a model of over 2 GB. Run it with ComfyUI's Python, on Linux.

Figures are the growth in PSS, which divides shared pages among their users, at its peak over loading and a job. Without
LOCKSTEP_TEST_DEVICE=cuda, the workers are CPU ranks in which pinning writes to each page, as CUDA's does.
"""

import gc
import json
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

from comfyui import DEVICE, ENGINE, spread

# isort: split
import comfy.model_base
import core_files
import psutil
import torch
from bench import core, how_it_ran, load_file, sample, save
from scenarios.cards import odd_workers
from zoo.case import build, random_weights

GB = 2**30
CONFIG = core_files.WAN | {"dim": 1536, "num_heads": 12, "ffn_dim": 6144, "num_layers": 16, "text_dim": 32}
CASES = {"fits": {}, "does not fit cards of 1 GB": {"memory_gb": 1}}


def pss():
    processes = [psutil.Process(), *(psutil.Process(rank.pid) for rank in ENGINE.pool.ranks)]
    return sum(process.memory_full_info().pss for process in processes)


def load_mapped(file):
    """As under dynamic VRAM, whose library needs a card: the layers get the file's own pages."""
    load = comfy.model_base.BaseModel.load_model_weights

    def assigning(model, weights, prefix="", assign=False):
        return load(model, weights, prefix, assign=True)

    with mock.patch.object(comfy.model_base.BaseModel, "load_model_weights", assigning):
        return load_file(file)


def growth(file, settings):
    ENGINE.unload()
    gc.collect()
    idle, samples, ended = pss(), [], threading.Event()

    def watch():
        while not ended.is_set():
            samples.append(pss())
            time.sleep(0.05)

    watcher = threading.Thread(target=watch)
    watcher.start()
    sample(spread(load_mapped(file), 2, **settings), "wan", cfg=1.0)
    ended.set()
    watcher.join()
    ran = how_it_ran()
    assert ran["forwards"] and not ran["at home"], ran
    return max(samples) - idle


if __name__ == "__main__":
    with torch.inference_mode(), odd_workers("pins") if DEVICE == "cpu" else nullcontext():
        weights = random_weights(build("WAN21_T2V", CONFIG, torch.device("meta")).diffusion_model)
        size = sum(weight.nbytes for weight in weights.values())
        file = save("large", weights, {"config": json.dumps({"transformer": CONFIG})})
        del weights
        sample(spread(core("wan"), 2), "wan")  # so that idle includes the libraries
        for name, settings in CASES.items():
            print(
                f"A file of {size / GB:.2f} GB that {name}: {growth(file, settings) / size:.2f}× the file", flush=True
            )

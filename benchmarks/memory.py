"""What four CPU ranks really hold of a synthetic model of over 2 GB and 24 blocks. Linux only.

    python benchmarks/memory.py

Memory is PSS, which divides shared pages among their users, summed over the workers and sampled throughout.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from comfyui_lockstep import Engine, Lora, Parallel, Pipeline, generate

RANKS, BLOCKS, GB = 4, 24, 2**30


def pss(engine):
    return sum(psutil.Process(rank["pid"]).memory_full_info().pss for rank in engine.pool.ranks)


def peak_during(engine, work):
    peak, thread = 0, threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        peak = max(peak, pss(engine))
        time.sleep(0.01)
    return peak


def build(folder, seed):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 10, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    pipe = tiny.flux(num_layers=1, num_single_layers=BLOCKS - 1, **sizes)
    save_file(tiny.lora_tensors(pipe.transformer, seed, rank=16), f"{folder}.safetensors")
    return tiny.save(pipe, folder)


def measure(engine, weights, folders, small):
    def run(folder, loras=()):
        parallel = Parallel(",".join(["cpu"] * RANKS), ulysses=RANKS, weights=weights)
        generate(
            Pipeline(str(folder), loras=loras, parallel=parallel), "a fox", engine=engine, width=64, height=64, steps=1
        )

    size = sum(file.stat().st_size for file in folders[0].glob("transformer/*.safetensors"))
    run(small)  # so that idle includes the libraries
    engine.unload()
    idle = pss(engine)
    peak = peak_during(engine, lambda: run(folders[0]))
    held = max(rank["held"] for rank in engine.memory[1:])
    print(f"{weights}: the file is {size / GB:.2f} GB, and a rank holds {held / size:.3f} of it between steps")
    print(f"  peak above idle, loading included: {(peak - idle) / size:.2f}× the file")
    used = []
    for switch in range(24):  # the first four bring both models in
        run(folders[switch // 2 % 2], (Lora(f"{folders[switch % 2]}.safetensors"),))
        used.append(pss(engine) - idle)
    print(f"  growth over 20 switches of LoRA and model: {100 * (used[-1] / used[3] - 1):+.1f}%", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Engine() as engine:
        folders = [build(Path(scratch) / name, seed) for seed, name in enumerate("ab")]
        small = tiny.save(tiny.flux(), Path(scratch) / "small")
        for weights in ("shard", "offload"):
            measure(engine, weights, folders, small)

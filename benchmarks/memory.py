"""What four CPU ranks really hold of a synthetic model of over 2 GB in 24 like blocks. Linux only.

    python benchmarks/memory.py

Memory is PSS, which divides shared pages among their users, read from each worker throughout.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from comfyui_lockstep import Engine, Lora, Parallel, Pipeline, generate

RANKS, BLOCKS, GB = 4, 24, 2**30


def pss(engine):
    return torch.tensor([psutil.Process(rank.pid).memory_full_info().pss for rank in engine.pool.ranks])


def samples_during(engine, work):
    """[samples, ranks]"""
    with ThreadPoolExecutor() as threads:
        running, samples = threads.submit(work), []
        while not running.done():
            samples.append(pss(engine))
            time.sleep(0.005)
        running.result()
    return torch.stack(samples)


def build(folder, seed):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 10, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    pipe = tiny.flux(num_layers=0, num_single_layers=BLOCKS, **sizes)
    save_file(tiny.lora_tensors(pipe.transformer, seed, rank=16), f"{folder}.safetensors")
    return tiny.save(pipe, folder)


def measure(engine, weights, folders, small):
    def run(folder, loras=(), steps=1):
        parallel = Parallel(",".join(["cpu"] * RANKS), ulysses=RANKS, weights=weights)
        generate(
            Pipeline(str(folder), loras=loras, parallel=parallel),
            "a fox",
            engine=engine,
            width=64,
            height=64,
            steps=steps,
        )

    size = sum(file.stat().st_size for file in folders[0].glob("transformer/*.safetensors"))
    run(small)  # so that idle includes the libraries
    engine.unload()
    idle = pss(engine)
    used = (samples_during(engine, lambda: run(folders[0], steps=2)) - idle) / size
    held = max(rank.held for rank in engine.memory[1:])
    print(f"{weights}: the file is {size / GB:.2f} GB, and a rank holds {held / size:.3f} of it between steps")
    print(f"  peak above idle, loading included: {used.sum(1).max():.2f}× the file, and {used.max():.3f}× on one rank")
    used = []
    for switch in range(24):  # the first four bring both models in
        run(folders[switch // 2 % 2], (Lora(f"{folders[switch % 2]}.safetensors"),))
        used.append((pss(engine) - idle).sum())
    print(f"  growth over 20 switches of LoRA and model: {100 * (used[-1] / used[3] - 1):+.1f}%", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Engine() as engine:
        folders = [build(Path(scratch) / name, seed) for seed, name in enumerate("ab")]
        small = tiny.save(tiny.flux(), Path(scratch) / "small")
        for weights in ("shard", "offload"):
            measure(engine, weights, folders, small)

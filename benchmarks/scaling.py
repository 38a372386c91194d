"""Time and memory at ten times the tokens: a masked Qwen-Image batch on two CPU ranks. Linux only.

    python benchmarks/scaling.py

Attention needs up to 100 times the time and 10 times the memory. A token × token mask would take gigabytes.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from comfyui_lockstep import Engine, Parallel, Pipeline
from denoise import denoise


def megabytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.save(
            tiny.qwen(num_attention_heads=4, attention_head_dim=32, axes_dims_rope=(8, 12, 12)), Path(scratch)
        )
        for scheme in ("ulysses", "ring"):
            with Engine() as engine:
                pipeline, found = Pipeline(str(folder), parallel=Parallel("cpu,cpu", **{scheme: 2})), []
                for width, height in ((64, 64), (800, 800), (2000, 3200)):
                    before = megabytes(engine.pool.ranks[1].pid, "VmRSS") if engine.pool else 0
                    size = {"width": width, "height": height, "steps": 1, "cfg": 1}
                    seconds = denoise(pipeline, ["a fox", "a longer prompt"], engine, **size).seconds["sample"]
                    grown = megabytes(engine.pool.ranks[1].pid, "VmHWM") - before
                    found.append(f"{width * height // 256:,} tokens {seconds:.2f} s, {grown:.0f} MB")
                print(f"{scheme}: {'; '.join(found[1:])}", flush=True)

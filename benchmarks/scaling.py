"""Time and memory at ten times the tokens: a masked Qwen-Image batch on two CPU ranks. Linux only.

    python benchmarks/scaling.py

Attention needs up to 100 times the time and 10 times the memory. A token × token mask would take gigabytes.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from comfyui_lockstep import Cancelled, Engine, Parallel, Pipeline, Watcher, generate


def megabytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class UntilDecode(Watcher):
    def __init__(self, engine):
        self.engine = engine

    def cancelled(self):
        return bool(self.engine.report and self.engine.report.stages)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.save(
            tiny.qwen(num_attention_heads=4, attention_head_dim=32, axes_dims_rope=(8, 12, 12)), Path(scratch)
        )
        for scheme in ("ulysses", "ring"):
            with Engine() as engine:
                pipeline, found = Pipeline(str(folder), parallel=Parallel("cpu,cpu", **{scheme: 2})), []
                for width, height in ((64, 64), (800, 800), (2000, 3200)):
                    before, engine.report = engine.pool and megabytes(engine.pool.ranks[1]["pid"], "VmRSS"), None
                    try:
                        size = {"width": width, "height": height, "steps": 1, "cfg": 1}
                        generate(
                            pipeline, ["a fox", "a longer prompt"], engine=engine, watcher=UntilDecode(engine), **size
                        )
                    except Cancelled:
                        peak = megabytes(engine.pool.ranks[1]["pid"], "VmHWM")
                        seconds, grown = engine.report.seconds["sample"], peak - (before or 0)
                        found.append(f"{width * height // 256:,} tokens {seconds:.2f} s, {grown:.0f} MB")
                print(f"{scheme}: {'; '.join(found[1:])}", flush=True)

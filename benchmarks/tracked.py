"""Memory at full size without a GPU: `lockstep plan`'s table, and its estimate against fake CUDA tensors.

    python benchmarks/tracked.py

The tracked peak covers loading, a step of each stage and a tile of the decode, on the last of two 16 GB ranks.
"""

import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import full_size
from comfyui_lockstep import Pipeline
from comfyui_lockstep.cli.plan import plan_for
from comfyui_lockstep.parallel.pipeline.client.generate import Outline
from comfyui_lockstep.parallel.pipeline.files.folder import Folder

GB, CARDS = 2**30, ([16] * 2, [24] * 2, [24] * 4)

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        print("| Model | Weights | 2 × 16 GB | 2 × 24 GB | 4 × 24 GB |\n|---|---|---|---|---|")
        for name, settings in full_size.SIZES.items():
            for fp8 in (False, True):
                pipeline = Pipeline(str(full_size.write_folder(Path(scratch), name, fp8)))
                plans = [plan_for(pipeline, settings, cards) for cards in CARDS]
                cells = [f"{plan.placement}, {max(plan.peaks(job)) / GB:.1f}" for job, _, plan in plans]
                print(f"| {name} | {'fp8' if fp8 else 'bf16'} | {' | '.join(cells)} |", flush=True)
        for name in ("qwen", "ltx2"):
            folder, settings, peak = (
                full_size.write_folder(Path(scratch), name, True),
                full_size.SIZES[name],
                full_size.Peak(),
            )
            job, _, plan = plan_for(pipeline := Pipeline(str(folder)), settings, CARDS[0])
            full_size.run(name, Outline.of(pipeline, Folder.open(folder), settings), plan, peak=peak)
            estimate = plan.peaks(job)[-1]
            print(
                f"{name}, fp8, {plan.placement}: tracked {peak.peak / GB:.2f} GB, planned {estimate / GB:.2f} GB",
                end="",
            )
            print(f" ({100 * (estimate / peak.peak - 1):+.1f}%)", flush=True)

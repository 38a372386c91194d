"""`lockstep bench`: Measure's table for a few FLUX blocks of random weights, with the demo's other parts."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

from ..parallel.common.specs import Parallel, Pipeline
from ..parallel.pipeline.client.measuring import measure_pipeline
from ..parallel.pipeline.files.folder import DEMO, Folder
from ..parallel.pool.client.devices import resolve_devices
from ..parallel.pool.client.engine import ENGINE


def bench_table(parallel: Parallel, cfg: float) -> str:
    """Cards get FLUX.1's own width and tokens, and CPU ranks a quarter of each."""
    from diffusers import FluxTransformer2DModel

    on_cpu = "cpu" in resolve_devices(parallel)
    demo = Folder.open(DEMO)
    heads, blocks, tokens_a_side = (6, 2, 32) if on_cpu else (24, 4, 64)
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    config = demo.config("transformer") | sizes | {"num_layers": blocks, "num_single_layers": blocks}
    side = tokens_a_side * 2 ** len(demo.config("vae")["block_out_channels"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = shutil.copytree(DEMO, Path(scratch) / f"{2 * blocks} random blocks of {heads} heads")
        torch.manual_seed(0)
        model = FluxTransformer2DModel.from_config(config).to(torch.float32 if on_cpu else torch.bfloat16)
        model.save_pretrained(folder / "transformer")
        settings = {"prompt": "a red circle", "width": side, "height": side, "cfg": cfg}
        comparison, _ = measure_pipeline(Pipeline(str(folder), parallel=parallel), settings, ENGINE, _tell)
    comparison.teach(ENGINE.timings)
    return comparison.markdown()


def _tell(progress: str) -> None:
    print(f"Measuring: {progress}", file=sys.stderr)

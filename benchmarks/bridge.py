"""What the drop-in route adds to a step at FLUX 1024² payloads. Run by ComfyUI's Python, from ComfyUI's folder:

    python PACK/benchmarks/bridge.py

A stock KSampler runs ComfyUI's own model and ours on two CPU ranks, both with a forward that returns its input.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT, STEPS = Path(__file__).parents[1], 100
WORKER = f"""
import sys, types
sys.modules["comfyui_lockstep"] = types.ModuleType("comfyui_lockstep")
sys.modules["comfyui_lockstep"].__path__ = [{str(ROOT)!r}]
from comfyui_lockstep.parallel.pool import worker
from comfyui_lockstep.parallel.sampling.denoiser import Denoiser
Denoiser.predict = lambda self, team, arguments, cache: [arguments["latents"]]
worker.main()
"""

with tempfile.TemporaryDirectory() as scratch:
    sys.argv[1:], sys.path[:0] = [scratch], [str(ROOT / "tests" / "host")]
    import bench

    bench.comfy.utils.set_progress_bar_enabled(False)
    bench.ENGINE.command = (sys.executable, "-c", WORKER)
    models = {"core": bench.core("flux"), "ours": bench.ours("flux", 2, cfg_parallel="on")}
    models["core"].model.diffusion_model.forward = lambda x, *args, **kwargs: x
    texts = [bench.text(512, seed, 4096, pooled_output=bench.random(1, 768)) for seed in (0, 1)]
    latent = {"samples": bench.random(1, 16, 128, 128)}
    for cfg in (1.0, 3.0):
        times = {name: [] for name in models}
        for _ in range(6):
            for name, model in models.items():
                start = time.perf_counter()
                bench.nodes.KSampler().sample(model, 1, STEPS, cfg, "euler", "simple", *texts, latent)
                times[name].append(1000 * (time.perf_counter() - start) / STEPS)
        core, ours = (statistics.median(found[1:]) for found in times.values())
        print(f"cfg {cfg}, fp32: {core:.1f} ms a step in core, {ours:.1f} through the pool: {ours - core:+.1f} ms")

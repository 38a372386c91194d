"""Seeded edits to models and to a VAE, against stock ComfyUI with the same. LOCKSTEP_EDITS is a range of seeds."""

import importlib
import os
from contextlib import ExitStack
from functools import partial

import vaes
from bench import FOLDER, JOBS, fresh, how_it_ran, sample, seed_all
from comfyui import ENGINE, config, difference, pack, spread
from zoo.case import random

import nodes

generated = importlib.import_module("stand ins.generated")


def _model(draw, undo, on_ranks, gain):
    name, cfg = draw.choice(["wan", "wan", "flux2", "qwen", "chroma", "sdxl"]), draw.choice([1.0, 2.0])
    steps = draw.randint(7, 60) if draw.random() < 0.08 else draw.randint(2, 4)
    model = fresh(name)
    through = partial(spread, ranks=2) if on_ranks else lambda model: model
    if draw.random() < 0.5:  # so that the workers hold it as it was
        sample(through(model), name, cfg, 1)
    model, edits = generated.edit_model(model, draw, undo, steps)
    positive = [[gain * prompt, extra] for prompt, extra in JOBS[name].conditioning(1)]
    return sample(through(model), name, cfg, steps, positive), [name, steps, *edits]


def _vae(draw, undo, on_ranks, gain):
    vae, latent = vaes.wan(FOLDER), {"samples": gain * random(1, 16, 1, 3, 5)}
    if on_ranks:
        (vae,) = pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().spread(vae, config(2))
    nodes.VAEDecodeTiled().decode(vae, latent, 32, 8, 8, 4)
    edits = generated.edit_vae(vae, draw, undo)
    return {"samples": nodes.VAEDecodeTiled().decode(vae, latent, 32, 8, 8, 4)[0]}, ["VAE", *edits]


def one(seed):
    def run(on_ranks, gain=1.0):
        seed_all()
        with ExitStack() as undo:
            return (_vae if seed % 5 == 4 else _model)(generated.Drawer(seed), undo, on_ranks, gain)

    found, edits = run(on_ranks=True)
    facts, report = how_it_ran(), ENGINE.report
    stayed = not facts["notes"] and not facts["at home"] and bool(report.stages or report.tiles)
    expected, allowed = run(on_ranks=False)[0], 1e-4
    error = difference(found, expected)
    if error > allowed:  # a few edits make a model so touchy that its prompt's last bit moves stock's result as far
        allowed = max(allowed, 2 * difference(run(on_ranks=False, gain=1 + 2e-7)[0], expected))
    return {"edits": edits, "stayed": stayed, "notes": facts["notes"], "difference": error, "allowed": allowed}


_HARD = (117, 266, 792)  # these replace code that a stock layer runs
SCENARIOS = {f"hard {seed}": partial(one, seed) for seed in _HARD}
SCENARIOS |= {
    f"generated {seed}": partial(one, seed) for seed in range(*map(int, os.environ.get("LOCKSTEP_EDITS", "10").split()))
}

"""Seeded edits to models and to a VAE, against stock ComfyUI with the same. LOCKSTEP_EDITS is a range of seeds.

Stock runs first, and a case is drawn anew until it can tell right from wrong: each of its edits must move stock's
result, and the last bit of its input must not.
"""

import importlib
import os
from contextlib import ExitStack
from functools import partial
from itertools import count

import vaes
from bench import FOLDER, JOBS, between_jobs, editable, how_it_ran, sample, seed_all, with_lora
from comfyui import ENGINE, config, difference, spread
from zoo.case import random

import nodes

from .bands import as_if_bands_paid, by_node

generated = importlib.import_module("stand ins.generated")
_EFFECT = 1e-3
_STEADY = 2e-5


def _model(draw, undo, on_ranks, gain, left_out):
    name, cfg = draw.choice(["wan", "wan", "flux2", "qwen", "chroma", "sdxl"]), draw.choice([1.0, 2.0])
    steps = draw.randint(7, 60) if draw.random() < 0.08 else draw.randint(2, 4)
    model = with_lora(editable(name), 0.3) if draw.random() < 0.4 else editable(name)
    through = partial(spread, ranks=2) if on_ranks else lambda model: model
    if draw.random() < 0.5 and on_ranks:  # so that the workers hold it as it was
        sample(through(model), name, cfg, 1)
        between_jobs(model)
    seed_all()
    model, edits = generated.edit_model(model, draw, undo, steps, left_out)
    positive = [[gain * prompt, extra] for prompt, extra in JOBS[name].conditioning(1)]
    about = {"job": f"{name}, {steps} steps", "edits": edits, "merges": bool(model.patches) or model.is_dynamic()}
    return sample(through(model), name, cfg, steps, positive), about


def _vae(in_bands, draw, undo, on_ranks, gain, left_out):
    vae, latent = vaes.wan(FOLDER), {"samples": gain * random(1, 16, 1, 4, 5)}
    for weight in vae.first_stage_model.parameters():
        weight.data = weight.data.clone()
    decode = nodes.VAEDecode().decode if in_bands else lambda *both: nodes.VAEDecodeTiled().decode(*both, 32, 8, 8, 4)
    if on_ranks:
        undo.enter_context(as_if_bands_paid())
        vae = by_node(vae, config(2), undo)
        decode(vae, latent)
        between_jobs(vae.patcher)
    seed_all()
    edits = generated.edit_vae(vae, draw, undo, left_out)
    return {"samples": decode(vae, latent)[0]}, {"job": "bands" if in_bands else "tiles", "edits": edits}


def _run(seed, attempt, on_ranks=False, gain=1.0, left_out=()):
    job = {3: partial(_vae, True), 4: partial(_vae, False)}.get(seed % 6, _model)
    with ExitStack() as undo:
        return job(generated.Drawer(f"{seed} {attempt}"), undo, on_ranks, gain, left_out)


def one(seed):
    for attempt in count():
        run = partial(_run, seed, attempt)
        expected, about = run()
        effect = min(difference(run(left_out=[place])[0], expected) for place in range(len(about["edits"])))
        if _EFFECT < effect < 1e3 and difference(run(gain=1 + 2e-7)[0], expected) < _STEADY:
            break
    found = run(on_ranks=True)[0]
    facts, report = how_it_ran(), ENGINE.report
    stayed = not facts["notes"] and not facts["at home"] and bool(report.stages or report.tiles)
    return about | {
        "stayed": stayed,
        "notes": facts["notes"],
        "effect": effect,
        "difference": difference(found, expected),
    }


SCENARIOS = {
    f"generated {seed}": partial(one, seed) for seed in range(*map(int, os.environ.get("LOCKSTEP_EDITS", "6").split()))
}

"""The `compile` setting where it captures graphs. Without a card, replaying.py stands for those."""

import json
from functools import partial

from bench import JOBS, how_it_ran, new_folder, sample, with_lora
from comfyui import DEVICE, difference, spread
from zoo.case import random

from .cards import odd_workers


def _compiled(model, name, ring=1, **job):
    found = sample(spread(model, 2, ulysses=2 // ring, ring=ring, compile=True), name, cfg=1.0, steps=3, **job)
    return how_it_ran() | {"difference": difference(found, sample(model, name, cfg=1.0, steps=3, **job))}


def _traces(folder):
    """Those since the last look, of the rank that has the most."""
    files = list(folder.iterdir())
    lines = max((file.read_text().splitlines() for file in files), key=len, default=[])
    for file in files:
        file.unlink()
    return [json.loads(line) for line in lines]


def _changes():
    wan = JOBS["wan"].load()
    return {
        "first": partial(_compiled, wan, "wan"),
        "again": partial(_compiled, wan, "wan"),
        "a LoRA": partial(_compiled, with_lora(wan), "wan"),
        "its strength": partial(_compiled, with_lora(wan, 0.3), "wan"),
        "no LoRA": partial(_compiled, wan, "wan"),
        "size": partial(_compiled, wan, "wan", latent={"samples": random(1, 16, 2, 8, 10)}),
        "layout": partial(_compiled, wan, "wan", ring=2),
    }


def on_a_card():
    return {name: run() for name, run in _changes().items()}


def graphs():
    folder, found = new_folder(), {}
    changes = _changes() | {
        name: partial(_compiled, JOBS[name].load(), name) for name in ("wan22_i2v", "flux", "qwen", "z_image")
    }
    with odd_workers("graphs", folder):
        for name, run in changes.items():
            found[name] = run() | {"traces": _traces(folder)}
    return found


SCENARIOS = {"odd cards with graphs": graphs} if DEVICE == "cpu" else {"on a card: graphs": on_a_card}

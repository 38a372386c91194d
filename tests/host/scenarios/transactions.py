"""Forwards that are thrown away, runs that must start again, and what patches may hold."""

import importlib
from functools import partial
from pathlib import Path

from bench import edited, fresh, how_it_ran, sample, save, split_on, with_lora
from comfy_extras import nodes_easycache
from comfyui import ENGINE
from zoo.case import random

import nodes

awkward, edits = (importlib.import_module(f"stand ins.{name}") for name in ("awkward", "edits"))


def _on_another_layer(model):
    lora = save("on the first block", {"diffusion_model.blocks.0.ffn.2.diff": 0.05 * random(256, 128)})
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, lora, 1.0)[0]


def _forward_then_easycache(model, undo):
    """The cache then runs on the workers, and writes to the video's and the sound's part of one latent."""
    return nodes_easycache.EasyCacheNode.execute(awkward.wrapping_the_forward(model), 3.0, 0.15, 0.95, False)[0]


def left_after_an_unload():
    """The models whose shared weights the workers map. A pack's global holds this one."""

    def mapped():
        lines = [x for rank in ENGINE.pool.ranks for x in Path(f"/proc/{rank.pid}/maps").read_text().splitlines()]
        return len({line.split()[4] for line in lines if "lockstep weights" in line})

    sample(split_on(edits.noting_its_network(fresh("krea2")), 2), "krea2")
    facts = how_it_ran() | {"before": mapped()}
    ENGINE.unload()
    return facts | {"after": mapped()}


_wan = partial(edited, "wan", steps=4)
_LATER, _FIRST = awkward.after_the_second_step, awkward.as_the_run_begins
SCENARIOS = {
    "again out of memory": partial(_wan, awkward.averaging(awkward.out_of_memory)),
    "again an unsendable change": partial(_wan, awkward.averaging(awkward.unsendable_change)),
    "again a weight with a LoRA": partial(_wan, _LATER(awkward.scale_a_weight), prepare=with_lora),
    "again a weight with a LoRA, at the start": partial(_wan, _FIRST(awkward.scale_a_weight), prepare=with_lora),
    "again blocks with LoRAs change places": partial(_wan, _LATER(awkward.swap_blocks), prepare=with_lora),
    "again a late write": partial(_wan, awkward.writing_late),
    "stays a running average": partial(_wan, awkward.averaging(None)),
    "stays a weight beside a LoRA": partial(_wan, _LATER(awkward.scale_a_weight), prepare=_on_another_layer),
    "stays a choice of kernel": partial(_wan, awkward.choosing_a_kernel),
    "stays a patched forward, then EasyCache": partial(edited, "ltx2", _forward_then_easycache, steps=6),
    "blamed for what it uses": partial(_wan, awkward.waiting_for_an_event),
    "blamed for an error": partial(_wan, awkward.failing_on_the_workers),
    "after an unload": left_after_an_unload,
}
SCENARIOS |= {f"stays {name}": partial(_wan, awkward.holding(name)) for name in awkward.odd_objects()}

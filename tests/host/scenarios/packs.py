"""What people use most stays on the workers: loaders, swapped classes, caches and patches that move tokens about."""

import importlib
from functools import cache, partial

import comfy.utils
from bench import FOLDER, JOBS, compare, edited, fresh, path, sample, split_on, with_lora
from comfy_extras import nodes_flux, nodes_hypertile, nodes_tomesd
from comfyui import difference
from gguf_file import write_gguf
from zoo.case import random

from .apart import AUTO

caches, loaders = (importlib.import_module(f"stand ins.{name}") for name in ("caches", "loaders"))


@cache
def _gguf_file():
    write_gguf(FOLDER / "a pack's.gguf", comfy.utils.load_torch_file(str(path("flux"))), "Q8_0")
    return FOLDER / "a pack's.gguf"


def loaded(name, load, ranks, cfg, **settings):
    """`effect` is the LoRA's."""
    model, run = with_lora(load(), like=JOBS[name].load()), partial(sample, name=name, cfg=cfg)
    sample(split_on(model, ranks, **AUTO | settings), name, cfg, 1)
    return compare(model, run, ranks, **AUTO | settings) | {"effect": difference(run(model), run(load()))}


def _node(node, *arguments):
    return lambda model, undo: node.execute(model, *arguments)[0]


def _patched(name, patch, **job):
    return lambda ranks, cfg: edited(name, patch, ranks, cfg=cfg, **job)


def _gguf():
    return loaders.load_gguf(_gguf_file())


_SQUARE = {"latent": {"samples": random(1, 4, 32, 32)}}
# ToMe merges the tokens that are most alike, so at a tie a last bit changes stock's own result. No choice here is
# within 1e-4 of one.
_NO_TIES = {"latent": {"samples": random(1, 4, 16, 16, seed=7)}}
_PACKS = {
    "GGUF loader": partial(loaded, "flux", _gguf),
    "GGUF loader, sharded": partial(loaded, "flux", _gguf, weights="shard"),
    "loader that names safe_open": partial(loaded, "wan", lambda: loaders.load_wrapped(str(path("wan")))),
    "loader that places": partial(loaded, "wan", lambda: loaders.placing_itself(fresh("wan"))),
    "swapped classes": _patched("wan", caches.swapped_classes),
    "tuner": _patched("wan", caches.tuner),
    "FluxKVCache": _patched("flux2_edit", _node(nodes_flux.FluxKVCache), steps=3),
    "TeaCache": _patched("wan", caches.tea_cache, steps=8),
    "MagCache": _patched("wan", caches.mag_cache, steps=6),
    "first-block cache": _patched("wan", caches.first_block_cache, steps=6),
    "prefix cache": _patched("wan", caches.prefix_cache, steps=3),
    "HyperTile": _patched("sd15", _node(nodes_hypertile.HyperTile, 32, 2, 2, False), **_SQUARE),
    "ToMe": _patched("sd15", _node(nodes_tomesd.TomePatchModel, 0.3), **_NO_TIES),
}


def on(ranks):
    runs = {
        f"{name}, {way}": partial(run, ranks, cfg)
        for name, run in _PACKS.items()
        for way, cfg in (("guided", 3.0), ("unguided", 1.0))
    }
    return {f"pack {ranks} {name}": run for name, run in runs.items()}

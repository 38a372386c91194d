"""Plain VAE Decode and VAE Encode on several ranks, against the same VAE in stock ComfyUI."""

import importlib
import os
from contextlib import ExitStack
from functools import cache, partial
from unittest import mock

import comfy.model_management as management
import torch
import vaes
from bench import compare as compare_samples
from bench import core, fresh, new_folder, sample, split_on
from comfyui import ENGINE, config, pack
from zoo.case import random

import nodes

from . import tiles

VAES = {
    "FLUX": cache(vaes.flux),
    "FLUX.2": cache(vaes.flux2),
    "Wan 2.1": tiles.wan,
    "Wan 2.2": cache(vaes.wan22),
    "LTX-2": cache(vaes.ltx2),
    "HunyuanVideo": cache(vaes.hunyuan_video),
    "HunyuanVideo 1.5": cache(vaes.hunyuan_video_15),
}
# The latent's frames, height and width. A picture's VAE takes the frames as a batch.
SIZES = {"many": (3, 5, 3), "one": (1, 7, 5), "two rows": (2, 2, 2), "one row": (1, 1, 4)}


def decode(vae, size):
    frames, *sides = size
    shape = (1, vae.latent_channels, frames) if vae.latent_dim == 3 else (frames, vae.latent_channels)
    return nodes.VAEDecode().decode(vae, {"samples": random(*shape, *sides)})[0]


def encode(vae, size):
    """With a few pixels too many, which ComfyUI crops."""
    frames, *sides = size
    frames = (frames - 1) * (vae.temporal_compression_decode() or 1) + 1
    height, width = (side * vae.spacial_compression_encode() + 3 for side in sides)
    return nodes.VAEEncode().encode(vae, random(frames, height, width, 3).sigmoid())[0]["samples"]


def by_node(vae, parallel, stack):
    return pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().apply(vae, parallel)[0]


def by_switch(vae, parallel, stack):
    stack.enter_context(importlib.import_module("a pack.parallel.dropin.client.switch").for_one_prompt(parallel))
    return vae


def as_if_bands_paid():
    choosing = importlib.import_module("a pack.parallel.dropin.client.vae.bands")
    return mock.patch.multiple(choosing, is_faster=lambda *_: True, repays_a_start=lambda *_: True)


def compare(load, run, size, ranks=2, road=by_node, forced=True, **settings):
    """These VAEs are too small to gain, so unless `forced` is off, Lockstep is told that they would."""
    vae = load()
    ENGINE.report = None
    torch.manual_seed(0)
    with ExitStack() as stack:
        if forced:
            stack.enter_context(as_if_bands_paid())
        loading = stack.enter_context(
            mock.patch.object(management, "load_models_gpu", wraps=management.load_models_gpu)
        )
        found = run(road(vae, config(ranks, **settings), stack), size)
    report = ENGINE.report
    next_draw = torch.rand(()).item()
    torch.manual_seed(0)
    expected = run(vae, size)
    (stage,) = report.stages if report and report.stages else [None]
    return {
        "difference": (found - expected).abs().max().item() if found.shape == expected.shape else 1e9,
        "spread": expected.std().item(),
        "rows": stage.tokens if stage else [],
        "exchanges": min(stage.exchanges) if stage else 0,
        "notes": report.notes if report else [],
        "loaded here": loading.call_count,
        "draws on alike": next_draw == torch.rand(()).item(),
    }


def on(ranks):
    unets = {
        f"unet {ranks} {name} {height}": partial(unet, name, ranks, height)
        for name, height in (("sdxl", 23), ("sd15", 24), ("sdxl", 3))
    }
    return unets | {
        f"bands {ranks} {name} {run.__name__} {kind}": partial(compare, load, run, size, ranks)
        for name, load in VAES.items()
        for run in (decode, encode)
        for kind, size in SIZES.items()
        if (name, run, kind) != ("LTX-2", decode, "one row")  # which stock ComfyUI cannot reflect
    }


def with_layer(change):
    """FLUX's VAE, with a hook that changes what one of its layers gives."""
    vae = vaes.flux()
    vae.first_stage_model.decoder.mid.block_1.register_forward_hook(change)
    return vae


def by_itself():
    """Lockstep's own choice, with a pool that is running and then for a config that has none."""
    ENGINE.unload()
    sample(split_on(core("wan"), 2), name="wan")
    choose = partial(compare, cache(partial(vaes.flux, 64)), decode, road=by_switch, forced=False)
    found = {"large": choose((1, 32, 32)), "small": choose((1, 2, 2)), "whole": choose((1, 32, 32), decode="whole")}
    pool = ENGINE.pool
    found["no pool"] = choose((1, 32, 32), ranks=3)
    return found | {"same pool": ENGINE.pool is pool, "held": [len(rank.models) for rank in ENGINE.memory]}


def unet(name, ranks, height):
    """With the rows that each rank's convolutions had, at the outermost level."""
    model = fresh(name)
    folder = new_folder()
    first = model.model.diffusion_model.input_blocks[0][0]
    latent = {"samples": random(1, 4, height, 10)}

    def note(layer, inputs, output):
        if hasattr(output, "local"):
            (folder / os.environ["RANK"]).write_text(str(output.local.shape[2]))

    with first.register_forward_hook(note):
        found = compare_samples(model, partial(sample, name=name, cfg=1.0, latent=latent), ranks)
    return found | {"rows": [int(file.read_text()) for file in sorted(folder.iterdir())]}


ODD = (1, 5, 3)
SCENARIOS = {
    "banded by the switch": partial(compare, tiles.wan, encode, SIZES["many"], road=by_switch),
    "banded with noise": partial(compare, partial(vaes.ltx2, noisy=True), decode, (2, 3, 2)),
    "banded seamless": partial(compare, tiles.seamless, decode, ODD),
    "banded with patches": partial(compare, tiles.with_patches, decode, ODD),
    "unbanded without a rule": partial(compare, partial(with_layer, lambda _, __, y: y.cumsum(2)), decode, ODD),
    "choice of bands": by_itself,
}

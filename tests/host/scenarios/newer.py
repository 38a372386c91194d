"""For the copy of ComfyUI that has the stand-ins of tests/newer/, on two ranks."""

import importlib
import importlib.util
from dataclasses import replace
from functools import partial

import comfy.ldm.modules.attention as attention
import comfy.supported_models
import torch
import vaes
from bench import compare, edited
from comfyui import ENGINE, difference
from zoo.case import Case, random

from . import tiles

kernels = importlib.import_module("stand ins.kernels")


def _build(kind, config):
    from comfy.newer.prefixed import Prefixed

    supported = comfy.supported_models.QwenImage({})
    supported.set_inference_dtype(torch.float32, None)
    return Prefixed(supported)


_PREFIXED = Case("", {}, (1, 16, 1, 10, 14), (40, 32), make=_build)


def prefixed(cfg=1.0, needs=0, product="fp16_linear", **settings):
    model = _PREFIXED.load()
    network = model.model.diffusion_model
    network.needs = needs
    for block in network.blocks:
        block.product = product
    hits, gathers = [], []

    def run(model):
        network.hits = 0
        result = _PREFIXED.sample(model, cfg, steps=4)
        hits.append(network.hits)
        gathers.append(sum(stage.gathers for stage in ENGINE.report.stages))
        return result

    return compare(model, run, 2, **settings) | {"hits": hits, "gathers": gathers[0]}


def keeping_blocks():
    model = _PREFIXED.load()
    model.model.diffusion_model.use_keepers()
    return compare(model, _PREFIXED.sample, 2)


def own_kernel(**settings):
    job = replace(_PREFIXED, latent=(1, 16, 1, 6, 8))
    model = job.load()
    dense = job.sample(model)
    for block in model.model.diffusion_model.blocks[1:]:
        block.preference.function = partial(attention.attention_banded, reach=0.3)
    return compare(model, job.sample, 2, **settings) | {"effect": difference(job.sample(model), dense)}


def minimax(noncausal):
    vae = vaes.minimax_h3()
    vae.first_stage_model.noncausal = noncausal
    vae.patcher.add_patches({"post_quant_conv.bias": (random(24),)})  # which only loading applies
    return tiles.compare(lambda: vae, partial(tiles.decode, shape=(1, 24, 7, 6, 14)))


SCENARIOS = {
    "newer blocks that keep their tokens": keeping_blocks,
    "newer prefix cache": prefixed,
    "newer prefix cache, guided": partial(prefixed, 3.0, ulysses=0, cfg_parallel="auto"),
    "newer prefix cache that one rank has no room for": partial(prefixed, needs=2**32 + 1),
    "newer int8 product with a residual": partial(prefixed, product="int8_linear"),
    "newer kernel of a layer": own_kernel,
    "newer kernel of a layer on a ring": partial(own_kernel, ulysses=1, ring=2),
    "newer kernel with state": partial(edited, "flux", kernels.with_state, cfg=1.0, steps=3),
    "newer VAE with frames": partial(minimax, False),
    "newer VAE without tiles": partial(minimax, True),
}
if not importlib.util.find_spec("comfy.newer"):
    SCENARIOS = {}

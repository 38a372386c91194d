"""Lockstep Parallel VAE against the same VAE without it."""

from functools import cache, partial

import comfy.sd
import torch
import vaes
from bench import FOLDER
from comfyui import ENGINE, config, pack
from zoo.case import random

import nodes

wan, minimax_h3 = cache(partial(vaes.wan, FOLDER)), cache(vaes.minimax_h3)


def decode_tiled(vae):
    return nodes.VAEDecodeTiled().decode(vae, {"samples": random(2, 16, 3, 3, 5)}, 32, 8, 8, 4)[0]


def encode_tiled(vae):
    return nodes.VAEEncodeTiled().encode(vae, random(9, 24, 40, 3).sigmoid(), 32, 8, 8, 4)[0]["samples"]


def decode(vae, shape=(1, 16, 1, 2, 70)):
    return nodes.VAEDecode().decode(vae, {"samples": random(*shape)})[0]


def compare(load, run, stock_run=None, **settings):
    ENGINE.report = None
    (vae,) = pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().spread(load(), config(2, **settings))
    found, expected, report = run(vae), (stock_run or run)(load()), ENGINE.report
    return {
        "difference": (found - expected).abs().max().item(),
        "spread": expected.std().item(),
        "tiles": report.tiles if report else [],
        "notes": report.notes if report else [],
    }


def changed_in_place():
    vae = vaes.wan(FOLDER)
    vae.first_stage_model.conv2.weight.mul_(0.5)
    return vae


def without_a_recipe():
    return comfy.sd.VAE({key: torch.clone(weight) for key, weight in wan().get_sd().items()})


def usual_tiles(vae):
    return nodes.VAEDecodeTiled().decode(vae, {"samples": random(1, 16, 1, 2, 70)}, 512)[0]


SCENARIOS = {
    "tiles decode": partial(compare, wan, decode_tiled),
    "tiles encode": partial(compare, wan, encode_tiled),
    "tiles by the config": partial(compare, wan, decode, usual_tiles, decode="tiled"),
    "tiles MiniMax-H3 decode": partial(compare, minimax_h3, partial(decode, shape=(1, 24, 7, 6, 7))),
    "tiles MiniMax-H3 encode": partial(compare, minimax_h3, lambda vae: vae.encode(random(1, 64, 96, 3).sigmoid())),
    "untiled whole": partial(compare, wan, decode),
    "untiled one tile": partial(compare, wan, lambda vae: vae.decode_tiled(random(1, 16, 1, 4, 4), 8, 8, 2)),
    "unshared changed in place": partial(compare, changed_in_place, decode_tiled),
    "unshared without a recipe": partial(compare, without_a_recipe, decode_tiled),
}

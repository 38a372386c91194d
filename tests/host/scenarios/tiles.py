"""Lockstep Parallel VAE against the same VAE without it."""

import copy
import importlib
from functools import cache, partial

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


def decode_ltx(vae):
    torch.manual_seed(0)
    return vae.decode_tiled(random(1, 128, 2, 2, 5), 3, 3, 1)


def decode(vae, shape=(1, 16, 1, 2, 70)):
    return nodes.VAEDecode().decode(vae, {"samples": random(*shape)})[0]


def compare(load, run, stock_run=None, ranks=2, **settings):
    ENGINE.report = None
    (vae,) = pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().apply(load(), config(ranks, **settings))
    found, expected, report = run(vae), (stock_run or run)(load()), ENGINE.report
    return {
        "difference": (found - expected).abs().max().item(),
        "spread": expected.std().item(),
        "tiles": report.tiles if report else [],
        "notes": report.notes if report else [],
    }


@cache
def changed_in_place():
    vae = vaes.wan(FOLDER)
    weight = vae.first_stage_model.conv2.weight
    if vae.patcher.is_dynamic():  # which maps the file for reading only
        weight.data = weight.data.clone()
    weight.mul_(0.5)
    return vae


@cache
def seamless():
    vae = vaes.wan(FOLDER)
    compare(lambda: vae, decode_tiled)
    importlib.import_module("stand ins.edits").seamless(vae.first_stage_model)
    return vae


@cache
def with_patches():
    vae = copy.copy(wan())
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_patches({"conv2.bias": (random(16),)})
    vae.patcher.add_object_patch("decoder.head.1", torch.nn.Tanh())
    return vae


def after_a_patched_clone():
    """ComfyUI has loaded that, with its patches merged into the weights that both share."""
    decode_tiled(with_patches())
    return compare(wan, decode_tiled)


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
    "tiles changed in place": partial(compare, changed_in_place, decode_tiled),
    "tiles seamless": partial(compare, seamless, decode_tiled),
    "tiles with patches": partial(compare, with_patches, decode_tiled),
    "tiles after a patched clone": after_a_patched_clone,
    "tiles LTX": partial(compare, cache(partial(vaes.ltx, noisy=False)), decode_ltx),
    "unshared noise": partial(compare, cache(partial(vaes.ltx, noisy=True)), decode_ltx),
}

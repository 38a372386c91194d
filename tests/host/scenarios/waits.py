"""What a job waits for: the workers' start, its files, and weights that are sent or merged again."""

import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import torch
from bench import core, fresh, how_it_ran, lora_tensors, new_folder, path, sample, save, split_on, text
from comfy.model_patcher import ModelPatcher
from comfyui import ENGINE, config, difference
from zoo.case import random

import nodes

from . import bands, tiles
from .cards import ours

run = partial(sample, name="wan", cfg=1.0)


def spy(stack, owner, name):
    return stack.enter_context(mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)))


def changes():
    """What each costs after a job with the same model and LoRA, here and in stock."""
    file = save("to change", lora_tensors(core("wan")))
    loader = nodes.LoraLoaderModelOnly()
    start = {"samples": torch.zeros(1, 16, 3, 6, 10)}

    def jobs(model):
        weak, strong = (loader.load_lora_model_only(model, file, strength)[0] for strength in (0.5, 0.9))
        run(weak)
        prompts = text(9, 5), text(7, 2)
        return {
            "prompt": partial(run, weak, positive=prompts[0]),
            "seed": lambda: nodes.KSampler().sample(weak, 2, 2, 1.0, "euler", "simple", *prompts, start)[0],
            "strength": partial(run, strong),
        }

    stock = jobs(fresh("wan"))
    found = {}
    for name, job in jobs(split_on(fresh("wan"), 2)).items():
        with ExitStack() as stack:
            deliver = spy(stack, ours("parallel.dropin.client.transfer.workers").Workers, "deliver")
            copy = spy(stack, ours("parallel.dropin.changes.pages").SharedMemory, "write")
            merge = spy(stack, ModelPatcher, "patch_weight_to_device")
            result = job()
            delivered = [call.args[1].split()[0] for call in deliver.call_args_list]
            found[name] = how_it_ran() | {"delivered": delivered, "copied": copy.call_count}
            found[name]["merged here"] = merge.call_count
            found[name]["difference"] = difference(result, stock[name]())
            found[name]["merged in stock"] = merge.call_count
    return found


def read_ahead():
    """The order of a pair whose second model has more nodes, and the chunks that are read of a file that has three."""
    reading = ours("parallel.dropin.client.reading_ahead")
    graph = {
        "low": ("UNETLoader", {"unet_name": path("wan22_i2v_low").name}),
        "shift": ("LoraLoaderModelOnly", {"model": ["low", 0], "lora_name": "absent.safetensors"}),
        "second": ("KSampler", {"model": ["shift", 0], "latent_image": ["first", 0]}),
        "first": ("KSampler", {"model": ["high", 0]}),
        "high": ("UNETLoader", {"unet_name": path("wan22_i2v").name}),
        "unused": ("UNETLoader", {"unet_name": path("wan").name}),
    }
    graph = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}
    order = reading.model_files(ours("parallel.pool.client.comfyui.prompts").UserJob("", graph, {}, ["second"]))
    file = new_folder() / "three chunks"
    file.write_bytes(bytes(3 * 1000))
    ended = threading.Event()
    chunks = []
    for most in (1e9, 1500, 0):
        with open(file, "rb") as opened, mock.patch.object(reading, "_CHUNK", 1000):
            with mock.patch.object(opened, "close"), mock.patch("builtins.open", lambda *_, **__: opened):
                reading.read([str(file)], most, ended)
            chunks.append(opened.tell() // 1000)
    return {"order": [Path(found).stem for found in order], "chunks": chunks}


def starting():
    """A tiny job is long on a device that is taken to be slow."""
    ENGINE.stop()
    with ExitStack() as stack:
        starts = spy(stack, ours("parallel.pool.client.engine"), "start_pool")
        stack.enter_context(ours("parallel.dropin.client.switch").for_one_prompt(config(2)))
        run(core("wan"))
        report = ENGINE.report
        CALLS["decode tiled"](tiles.wan())
        short = {"why": report.one_card, "stages": len(report.stages), "state": ENGINE.state}
        short["tiles"] = ENGINE.report.tiles
        stack.enter_context(mock.patch.dict(ours("parallel.pool.client.early_start").USUAL_FLOPS, cpu=1.0))
        run(core("wan"))
        return {"short": short, "long": how_it_ran(), "starts": starts.call_count}


def starting_in_vain():
    ENGINE.stop()
    parallel = config(2)
    with mock.patch.object(ENGINE, "command", (sys.executable, "-c", "")):
        ours("parallel.dropin.client.entry").start_workers(parallel)
        ENGINE._early_start.wait(ours("parallel.common.watcher").Watcher())
    error = ENGINE.error
    with ours("parallel.dropin.client.switch").for_one_prompt(parallel):
        found = run(core("wan"))
    ENGINE._failed_start = None
    return {"error": error, "notes": ENGINE.report.notes, "difference": difference(found, run(core("wan")))}


CALLS = {
    "decode": partial(bands.decode, size=(1, 3, 2)),
    "encode": partial(bands.encode, size=(1, 3, 2)),
    "decode tiled": lambda vae: vae.decode_tiled(random(1, 16, 1, 2, 4), 3, 3, 1),
    "encode tiled": lambda vae: vae.encode_tiled(random(1, 16, 32, 3).sigmoid(), 24, 24, 8),
}


def sure_to_gain():
    return mock.patch.multiple(
        ours("parallel.dropin.client.vae.bands"), is_faster=lambda *_: True, repays_a_start=lambda *_: True
    )


def other_devices():
    """DirectML's devices are of the kind `privateuseone`. A VAE of theirs may well be on the CPU."""
    found = {}
    for name, call in CALLS.items():
        expected = call(tiles.wan())
        for kind in ("xpu", "mps", "privateuseone"):
            for road in (bands.by_node, bands.by_switch):
                with ExitStack() as stack, sure_to_gain():
                    stack.enter_context(
                        mock.patch.object(ours("parallel.pool.client.comfyui.host"), "own_device", return_value=kind)
                    )
                    pool = spy(stack, type(ENGINE), "pool_unless_failing")
                    result = call(road(tiles.wan(), config("auto"), stack))
                case = {"difference": (result - expected).abs().max().item(), "took the pool": pool.called}
                found[f"{name} {kind} {road.__name__}"] = case
    return found


def room_for_a_shared_vae():
    """The two ranks pass for cards, of which ComfyUI sees the first."""
    sample(split_on(core("flux"), 2, weights="shard"), "flux")
    pool = ENGINE.pool
    before = min(rank.held for rank in ENGINE.memory)
    making_room = ours("parallel.pool.client.comfyui.memory").free_core_models
    found = {}
    for name in ("decode", "decode tiled"):
        with ExitStack() as stack, sure_to_gain():
            stack.enter_context(mock.patch.object(ENGINE, "pool_unless_failing", return_value=pool))
            stack.enter_context(mock.patch.object(pool.supervisor, "devices", ["cuda:0", "cuda:1"]))
            stack.enter_context(mock.patch.object(ours("parallel.pool.client.comfyui.host"), "share_memory"))
            freeing = stack.enter_context(mock.patch.object(management, "free_memory"))
            seeing_one = mock.patch("torch.cuda.device_count", lambda: 1)(making_room)
            stack.enter_context(
                mock.patch.object(ours("parallel.pool.client.comfyui.memory"), "free_core_models", seeing_one)
            )
            result = CALLS[name](bands.by_node(tiles.wan(), config(2), stack))
        report = ENGINE.report
        found[name] = {
            "asked": [str(call.args[1]) for call in freeing.call_args_list],
            "on the workers": bool(report.stages or report.tiles) and not report.notes,
            "kept": min(rank.held for rank in ENGINE.memory) / before,
            "difference": (result - CALLS[name](tiles.wan())).abs().max().item(),
        }
    return found


SCENARIOS = {
    "changes": changes,
    "read ahead": read_ahead,
    "other devices": other_devices,
    "room for a shared vae": room_for_a_shared_vae,
    "starting": starting,
    "starting in vain": starting_in_vain,
}

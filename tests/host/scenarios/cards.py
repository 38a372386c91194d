"""The cards that people have, and the memory that ComfyUI and the workers share."""

import importlib
import json
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comfy.ldm.modules.attention as comfy_attention
import comfy.model_management as management
import comfy.sd
import core_files
import torch
from bench import (
    compare,
    core,
    fresh,
    how_it_ran,
    load_file,
    new_folder,
    path,
    sample,
    save,
    split_on,
    third_party,
    with_lora,
)
from comfyui import DEVICE, ENGINE, config, difference, spread
from zoo.case import build, random, random_weights

from . import bands, files, tiles

GB = 2**30
run = partial(sample, name="wan", cfg=1.0)


def ours(module):
    return importlib.import_module(f"a pack.{module}")


@contextmanager
def odd_workers(*words):
    ENGINE.stop()
    command = sys.executable, str(Path(__file__).parents[1] / "odd_worker.py"), *map(str, words)
    with mock.patch.object(ENGINE, "command", command):
        yield
        ENGINE.stop()


def _by_auto(model):
    found = run(spread(model, 3))
    facts = how_it_ran() | {"tokens": ENGINE.report.stages[-1].tokens, "held": [x.held for x in ENGINE.memory]}
    return facts | {"difference": difference(found, run(model))}


def _computing_in(dtype):
    model = load_file(path("wan").name)
    model.set_model_compute_dtype(dtype)
    return model


def _vae_in_bf16():
    return comfy.sd.VAE(tiles.wan().get_sd(), dtype=torch.bfloat16)


def unlike():
    """The second card is slow in real blocks alone, and the third is a GTX 1660."""
    with odd_workers("slow 1 old 2"):
        return {
            "fp32": _by_auto(fresh("wan")),
            "bf16": _by_auto(_computing_in(torch.bfloat16)),
            "fp16": _by_auto(_computing_in(torch.float16)),
            "asked for": compare(_computing_in(torch.float16), run),
            "bands": bands.compare(_vae_in_bf16, bands.decode, (1, 7, 5), 3),
            "tiles": tiles.compare(_vae_in_bf16, tiles.decode_tiled, ranks=3),
        }


def without_fp8():
    """The second card has no fp8 products. `without the products` is how far stock's own result moves without them."""
    found = {}
    with odd_workers("plain 1"):
        for form in ("float8_e4m3fn", "fp8_e4m3fn_fast"):
            found[form] = files.products(form)
            file, dtype = files.in_form(form)
            with mock.patch.object(management, "SUPPORT_FP8_OPS", False):
                plain = load_file(file, dtype)
            found[form]["without the products"] = difference(run(plain), run(load_file(file, dtype)))
    return found


def without_distributed():
    with odd_workers("alone"):
        return compare(core("wan"), run, 2)


def room_on_each_card():
    memory = ours("parallel.pool.client.comfyui.memory")
    memory.unregister_pool()
    with (
        mock.patch.object(type(ENGINE), "devices", ["cuda:0", "cuda:1", "cuda:2"]),
        mock.patch.object(ENGINE, "free") as free,
        mock.patch("torch.cuda.device_count", lambda: 2),
        mock.patch.object(ours("parallel.common.cards"), "_taken_by_others", lambda device: 0),
        mock.patch.object(
            management, "get_free_memory", lambda _, torch_free_too=False: (1, 0) if torch_free_too else 0
        ),
    ):
        memory.register_pool()
        for number in range(3):
            management.free_memory(GB, torch.device("cuda", number))
        memory.unregister_pool()
    listed = [entry for entry in management.current_loaded_models if "Pool" in type(entry).__name__]
    return {"freed": [call.args[0] for call in free.call_args_list], "listed afterwards": len(listed)}


def small():
    with odd_workers("small 1"):
        return _by_auto(fresh("wan"))


def room_beside_shards():
    """ComfyUI asks for one byte, as for a VAE that nearly fits."""
    ENGINE.unload()
    model = with_lora(core("flux"))
    sharded = split_on(model, 2, weights="shard")
    sample(sharded, "flux")
    before = [rank.held for rank in ENGINE.memory]
    ENGINE.free("cpu", 1)
    kept = [rank.held / held for rank, held in zip(ENGINE.memory, before, strict=True)]
    found = sample(sharded, "flux")
    facts = how_it_ran() | {"kept": kept, "back": [rank.held for rank in ENGINE.memory] == before}
    return facts | {"difference": difference(found, sample(model, "flux"))}


def weights_stay_shared(form):
    """The part of a worker's weights that is in the shared pages, after each thing that can happen to its model."""
    patcher = load_file(files.quantized(form) if form else path("wan").name)
    parts = ours("parallel.dropin.client.transfer.model_parts").ModelParts(
        patcher.model, patcher, "model", torch.device("cpu")
    )
    call = SimpleNamespace(role="model", name="", skeleton="", dynamic=False)
    held = ours("parallel.dropin.worker.worker_model").WorkerModel(call, parts._skeleton, torch.device("cpu"))
    for own, layer in zip(held.layers, parts.layers, strict=True):
        own.__class__ = type(layer)
        vars(own).update(
            {name: x for name, x in vars(layer).items() if not name.startswith("_") or name not in vars(own)}
        )
    held.finish_setup("")
    plain_parts, addresses = ours("parallel.dropin.changes.weights").plain_parts, parts.storages.addresses

    def is_shared(weight):
        return next(plain_parts(weight)).untyped_storage().data_ptr() in addresses

    def shared():
        weights = list(held.layers[0].parameters())
        return sum(weight.numel() for weight in weights if is_shared(weight)) / sum(map(torch.numel, weights))

    def to_the_card(layer, *_):
        return layer._apply(torch.clone)

    def from_the_card(layer, *_):
        return layer._apply(lambda weight: weight if is_shared(weight) else weight.clone())

    with mock.patch.object(torch.nn.Module, "to", to_the_card):
        management.load_models_gpu([held.patcher])
    found = {"loaded": shared()}
    with mock.patch.object(torch.nn.Module, "to", from_the_card), mock.patch.object(management, "pin_memory") as pin:
        held.free(held.nbytes / 4)
        found["partly freed"] = shared()
        held.free(100 * GB)
    return found | {"freed": shared(), "pinned": pin.call_count}


def pinning():
    """In GB: what the workers get for a model of 20 and of 2, and ComfyUI's own limit meanwhile and at the end."""
    memory, found = ours("parallel.pool.client.comfyui.memory"), []
    with mock.patch.multiple(management, MAX_PINNED_MEMORY=8 * GB, TOTAL_PINNED_MEMORY=3 * GB):
        with mock.patch.object(memory, "ram", lambda: SimpleNamespace(available=100 * GB)):
            for size in (20, 2):
                found.append([memory.lend_pinning(size * GB) / GB, management.MAX_PINNED_MEMORY / GB])
        with mock.patch.object(memory, "ram", lambda: SimpleNamespace(available=3 * GB)):
            found.append([memory.lend_pinning(20 * GB) / GB, management.MAX_PINNED_MEMORY / GB])
        memory.unregister_pool()
        return [*found, management.MAX_PINNED_MEMORY / GB]


def ring_by_kernel():
    """Whether the planner would take a ring for each of ComfyUI's kernels, with Sage 1 and with Sage 2."""

    def version_1(q, k, v, **kwargs): ...

    def version_2(q, k, v, return_lse=False): ...

    found, kernels = {}, ours("parallel.context.kernels")
    for name, sageattn in {"sage 1": version_1, "sage 2": version_2, "xformers": None, "pytorch": None}.items():
        kernels.sage_merges.cache_clear()
        module = SimpleNamespace(sageattn=sageattn, __spec__="there")
        function = getattr(comfy_attention, f"attention_{name.split()[0]}")
        with (
            mock.patch.dict(sys.modules, sageattention=module),
            mock.patch.object(comfy_attention, "optimized_attention", function),
        ):
            work = ours("parallel.common.work").Work("sample", 1, 1, 4)
            found[name] = (
                ours("parallel.dropin.client.sizing")
                .planner_job(core("wan"), [(1, 16, 3, 6, 10)], work, config(2))
                .shape.merges
            )
    kernels.sage_merges.cache_clear()
    return found


def _left_to_comfyui(model):
    found = run(spread(model, "auto"), steps=3)
    report = ENGINE.report
    facts = {"why": report.one_card, "notes": report.notes, "stages": len(report.stages), "pool": bool(ENGINE.pool)}
    return facts | {"difference": difference(found, run(model, steps=3))}


def one_card_in_all():
    ENGINE.stop()
    card = ours("parallel.common.cards").Card("GPU-a", "RTX 4080", 16 * GB, 16 * GB, (8, 9))
    with mock.patch.object(ours("parallel.pool.client.devices"), "numbered_cards", lambda: [card]):
        return _left_to_comfyui(core("wan"))


def one_card_is_fastest():
    """Every split that the planner could choose has been seen to take an hour."""
    Timing = ours("parallel.pool.client.planner.timings").Timing
    names = "ulysses 2", "ring 2", "keys 2", "keys 2 in turns", "cfg 2"
    splits = dict.fromkeys([f"{name}, replicate" for name in names], Timing(3600, 1))
    with (
        mock.patch.object(ENGINE.timings, "of", lambda case: splits),
        mock.patch.object(ENGINE.timings, "learn") as learn,
    ):
        found = _left_to_comfyui(core("wan"))
    return found | {"learnt": [call.args[1] for call in learn.call_args_list]}


def working_memory():
    """The most bytes that torch has added in a warm forward of Wan 1.3B's width at 480p, in stock and on each rank."""
    config = core_files.WAN | {"dim": 1536, "num_heads": 12, "ffn_dim": 8960, "num_layers": 4, "text_dim": 32}
    weights = random_weights(build("WAN21_T2V", config, torch.device("meta")).diffusion_model)
    model = load_file(save("wide", weights, {"config": json.dumps({"transformer": config})}))

    def peaks(model):
        folder = new_folder()
        run(third_party.noting_peaks(model, str(folder)), steps=3, latent={"samples": random(1, 16, 21, 60, 104)})
        return [int(file.read_text()) for file in folder.iterdir()]

    return {"ranks": peaks(split_on(model, 2))} | how_it_ran() | {"stock": peaks(model)[0]}


SCENARIOS = {} if DEVICE == "cpu" else {"on a card: working memory": working_memory}
SCENARIOS |= {
    "one card in all": one_card_in_all,
    "one card is fastest": one_card_is_fastest,
    "room beside shards": room_beside_shards,
    "stay shared plain": partial(weights_stay_shared, ""),
    "stay shared int8": partial(weights_stay_shared, "int8_tensorwise"),
    "pinning": pinning,
    "ring by kernel": ring_by_kernel,
    "odd cards unlike": unlike,
    "odd cards small": small,
    "odd cards without fp8": without_fp8,
    "odd cards without distributed": without_distributed,
    "room on each card": room_on_each_card,
}

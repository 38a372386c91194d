"""Quantised, odd and bad files, on two ranks, through Lockstep's loaders and ComfyUI's."""

import json
import os
import shutil
import sys
from functools import cache, partial

import comfy.utils
import core_files
import torch
from bench import FOLDER, compare, how_it_ran, load_file, new_folder, path, sample, save, third_party, with_lora
from comfyui import ENGINE, config, difference, pack, spread
from gguf_file import write_gguf

import nodes

_PRODUCTS = ("comfy_kitchen::int8_linear", "aten::_scaled_mm", "aten::_scaled_mm_v2", "aten::addmm")


def ours(file, weight_dtype="default", **settings):
    loader = pack.NODE_CLASS_MAPPINGS["LockstepLoadDiffusionModel"]()
    return loader.load(file, weight_dtype, config(2, **{"ulysses": 2} | settings))[0]


def _wan():
    return comfy.utils.load_torch_file(str(path("wan")), return_metadata=True)


@cache
def quantized(form):
    """The tiny Wan file with its blocks' matrices in one of ComfyUI's formats."""
    weights, metadata = _wan()
    return save(f"wan {form}", core_files.quantized(weights, form), metadata)


def _products(model):
    """For each process that ran the model, how often it called each kind of product in its last forward."""
    folder = new_folder()
    latent = sample(third_party.counting_operations(model, str(folder)), "wan", cfg=1.0)
    counts = [json.loads(file.read_text()) for file in folder.iterdir()]
    return latent, [{name: count[name] for name in _PRODUCTS if name in count} for count in counts]


@cache
def cast_to_fp8():
    """Under dynamic VRAM, only weights that are fp8 in their file get the fast products."""
    weights, metadata = _wan()
    return save("wan cast", {key: weight.to(torch.float8_e4m3fn) for key, weight in weights.items()}, metadata)


def in_form(form):
    """A file, and the loader's weight_dtype."""
    return (cast_to_fp8(), form) if form.startswith("fp8") else (quantized(form), "default")


def products(form, lora=False, **settings):
    file, dtype = in_form(form)
    stock, model = load_file(file, dtype), ours(file, dtype, **settings)
    if lora:
        stock, model = with_lora(stock), with_lora(model)
    found, ranks = _products(model)
    expected, (alone,) = _products(stock)
    return how_it_ran() | {"difference": difference(found, expected), "stock": alone, "ranks": ranks}


def gguf(**settings):
    """Against ComfyUI's own loader on the values that the file stands for."""
    weights = comfy.utils.load_torch_file(str(path("flux")))
    file = FOLDER / f"flux {len(settings)}.gguf"
    values = write_gguf(file, weights, "Q8_0")
    stock, model = load_file(save(file.stem, values)), ours(file.name, **settings)
    plain = difference(sample(model, "flux"), sample(stock, "flux"))
    lora = difference(sample(with_lora(stock), "flux"), sample(with_lora(model, like=stock), "flux"))
    return how_it_ran() | {"plain": plain, "lora": lora, "size": model.model_size() / stock.model_size()}


def checkpoint():
    loader = pack.NODE_CLASS_MAPPINGS["LockstepLoadCheckpoint"]()
    model = loader.load(path("schnell").name, config(2))[0]
    stock = nodes.CheckpointLoaderSimple().load_checkpoint(path("schnell").name)[0]
    return {"difference": difference(sample(model, "schnell"), sample(stock, "schnell"))} | how_it_ran()


def _outcome(run):
    try:
        return run()["samples"].mean().item()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def odd(damage):
    """What stock ComfyUI and Lockstep make of a file: a figure of the result, or the error."""
    file = FOLDER / f"{damage.__name__}.safetensors"
    shutil.copy(path("wan"), file)
    damage(file)
    sample(ours(path("wan").name), "wan")
    pool = ENGINE.pool
    outcomes = [_outcome(lambda load=load: sample(load(file.name), "wan")) for load in (load_file, ours)]
    return {"outcomes": outcomes, "warm": ENGINE.pool is pool and pool.supervisor.alive()}


def trailing_bytes(file):
    with file.open("ab") as end:
        end.write(b"trailing")


def truncated(file):
    os.truncate(file, file.stat().st_size // 2)


def not_a_model(file):
    save(file.stem, {"something.weight": torch.zeros(2, 2)})


def replaced_on_disk():
    """The file changes after ComfyUI has read it: before the workers have, and after."""
    weights, metadata = _wan()
    doubled = {key: 2 * weight for key, weight in weights.items()}
    found = {}
    for when in ("before", "after"):
        file = save(f"replaced {when}", weights, metadata)
        stock = load_file(file)
        model = spread(stock, 2)
        if when == "after":
            sample(model, "wan")
        os.replace(FOLDER / save("replacement", doubled, metadata), FOLDER / file)
        found[when] = {"difference": difference(sample(model, "wan"), sample(stock, "wan"))} | how_it_ran()
        found[f"loaded again {when}"] = compare(load_file(file), partial(sample, name="wan"), 2)
    return found


def without_diffusers(imported):
    earlier = sys.modules.get("diffusers")
    sys.modules["diffusers"] = None  # so that importing it fails
    try:
        (model,) = pack.NODE_CLASS_MAPPINGS["LockstepLoadDiffusionModel"]().load(path("wan").name, "default", config(2))
        sample(model, "wan")
    finally:
        sys.modules.update({"diffusers": earlier}) if earlier else sys.modules.pop("diffusers")
    return how_it_ran() | {"imported with the pack": imported}


SCENARIOS = {f"products {form}": partial(products, form) for form in ("int8_tensorwise", "float8_e4m3fn")}
SCENARIOS |= {f"products {form}": partial(products, form) for form in ("fp8_e4m3fn", "fp8_e4m3fn_fast")}
SCENARIOS |= {
    "products int8 with a LoRA": partial(products, "int8_tensorwise", lora=True),
    "products int8 sharded": partial(products, "int8_tensorwise", lora=True, weights="shard"),
    "gguf replicate": gguf,
    "gguf shard": partial(gguf, weights="shard"),
    "checkpoint": checkpoint,
    "without diffusers": partial(without_diffusers, "diffusers" in sys.modules),
    "replaced on disk": replaced_on_disk,
}
SCENARIOS |= {
    f"odd file {damage.__name__}": partial(odd, damage) for damage in (trailing_bytes, truncated, not_a_model)
}

"""Dynamic VRAM, in a ComfyUI that has it on. Stock runs a model of its own, for a layer's first call differs."""

import json
import os
from contextlib import nullcontext
from functools import partial
from unittest import mock

import comfy.model_management as management
import comfy.utils
import core_files
from bench import JOBS, fresh, how_it_ran, load_file, new_folder, path, sample, save, with_lora
from comfyui import ENGINE, difference, spread

from .apart import AUTO
from .cards import odd_workers, ours
from .samplers import Residuals

SPLIT = {"ulysses": 2, "cfg_parallel": "off"}


def _quantised(name, form):
    file = path(JOBS[name].kind)
    if form not in core_files.FORMS:
        return load_file(file.name, form)
    weights, metadata = comfy.utils.load_torch_file(str(file), return_metadata=True)
    folder = new_folder().name
    return load_file(save(f"{folder}/{name} {form}", core_files.quantized(weights, core_files.FORMS[form]), metadata))


def with_a_lora(name, form, settings=SPLIT, stock_resident=None, cfg=3.0):
    """The first job and the second. `rounding` is how far apart those are in stock."""

    def two_jobs(through):
        model = through(with_lora(_quantised(name, form), like=JOBS[name].load()))
        return sample(model, name, cfg), how_it_ran(), sample(model, name, cfg)

    first, facts, second = two_jobs(lambda model: spread(model, 2, **settings))
    facts["second ran"] = how_it_ran()
    with nullcontext() if stock_resident is None else mock.patch.dict(os.environ, RESIDENT_SHARE=str(stock_resident)):
        expected_first, _, expected_second = two_jobs(lambda model: model)
    return facts | {
        "first": difference(first, expected_first),
        "second": difference(second, expected_second),
        "first against the second": difference(first, expected_second),
        "rounding": difference(expected_first, expected_second),
    }


def held(**settings):
    """The part of the model that each rank keeps on its card."""
    ENGINE.unload()
    model = fresh("flux")
    found = sample(spread(model, 2, **SPLIT | settings), "flux")
    facts = how_it_ran() | {"held": [rank.held / model.model_size() for rank in ENGINE.memory]}
    return facts | {"difference": difference(found, sample(model, "flux"))}


class _Control(Residuals):
    """A ControlNet with weights, which ComfyUI runs on its own card."""

    def __init__(self, model):
        super().__init__()
        self._model = model

    def get_models(self):
        return [self._model]


def beside_comfyui():
    """Rank 0's card would just hold the model and a step. ComfyUI needs some of it for previews and a ControlNet."""
    ENGINE.unload()
    model, network = fresh("flux"), fresh("wan")
    size = model.model_size()
    positive = [[prompt, extra | {"control": _Control(network)}] for prompt, extra in JOBS["kontext"].conditioning(1)]
    place = mock.patch.object(ours("parallel.pool.client.loading"), "_budgets", lambda *_: [1.1 * size, 100 * size])
    previews = mock.patch.object(management, "minimum_inference_memory", lambda: 0.2 * size)
    with place, previews, mock.patch("comfy.sampler_helpers.estimate_memory", lambda *_: (0, 0)):
        found = sample(spread(model, 2, **SPLIT), "kontext", positive=positive)
    facts = how_it_ran() | {
        "held": [rank.held / size for rank in ENGINE.memory],
        "room": 1.1 - 0.2 - network.model_size() / size,
    }
    return facts | {"difference": difference(found, sample(model, "kontext", positive=positive))}


def _noting_copies(model, folder):
    """Each process writes down the bytes of weights that it has copied into RAM of its own."""

    def note(layer, inputs, output):
        pins = layer._pin_state
        sizes = [pins[subset][0].size for subset in ("weights", "weights-loaded")]
        (folder / os.environ["RANK"]).write_text(json.dumps(sizes))

    return model.model.diffusion_model.final_layer.linear.register_forward_hook(note)


def copies_in_ram(allowed):
    """As parts of the model. ComfyUI may pin `allowed` times its size."""
    ENGINE.unload()
    management.unload_all_models()
    model, folder = fresh("flux"), new_folder()
    size = model.model_size()
    with mock.patch.object(management, "MAX_PINNED_MEMORY", allowed * size), _noting_copies(model, folder):
        sample(spread(model, 2, **SPLIT), "flux")
        ours("parallel.pool.client.comfyui.memory").unregister_pool()
    streamed, resident = zip(*(json.loads(file.read_text()) for file in folder.iterdir()), strict=True)
    return how_it_ran() | {"copies": [copied / size for copied in streamed], "copies of resident weights": resident}


def unlike_cards():
    """Each card's time for a block is taken first."""
    with odd_workers("slow 1"):
        return with_a_lora("wan", "fp8")


SCENARIOS = {
    f"first calls {name} {form}": partial(with_a_lora, name, form)
    for name in ("wan", "flux", "ltx2")
    for form in ("fp8", "fp8_e4m3fn")
}
SCENARIOS |= {
    "first calls flux fp8, a prompt on each": partial(with_a_lora, "flux", "fp8", AUTO),
    "placed int8 replicate": partial(with_a_lora, "wan", "int8"),
    "placed int8 shard": partial(with_a_lora, "wan", "int8", SPLIT | {"weights": "shard"}),
    "placed int8 offload": partial(with_a_lora, "wan", "int8", SPLIT | {"weights": "offload"}),
    "placed int8 memory_gb": partial(with_a_lora, "wan", "int8", SPLIT | {"memory_gb": 0.002}, cfg=1.0),
    "placed fp8 shard": partial(with_a_lora, "wan", "fp8", SPLIT | {"weights": "shard"}, stock_resident=1),
    "placed fp8 offload": partial(with_a_lora, "wan", "fp8", SPLIT | {"weights": "offload"}, stock_resident=0),
    "held replicate": held,
    "held offload": partial(held, weights="offload"),
    "held shard": partial(held, weights="shard"),
    "beside ComfyUI": beside_comfyui,
    "copies in RAM with room": partial(copies_in_ram, 10),
    "copies in RAM without": partial(copies_in_ram, 0.2),
    "timed first": unlike_cards,
}

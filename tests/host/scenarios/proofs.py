"""The check of one block against its unsplit result, and the main families in 16 bits."""

import importlib
from functools import partial
from unittest import mock

import comfy.model_management
import comfy.sd
import torch
from bench import JOBS, compare, fresh, how_it_ran, path, sample, split_on, with_lora
from comfy_extras.nodes_model_advanced import ModelSamplingSD3
from zoo.case import random

faults = importlib.import_module("stand ins.faults")


def _in(dtype, name):
    with mock.patch.object(comfy.model_management, "unet_manual_cast", return_value=None):  # on a CPU it says fp32
        return comfy.sd.load_diffusion_model(str(path(JOBS[name].kind)), {"dtype": getattr(torch, dtype)})


def broken(fault, dtype):
    model, run = _in(dtype, "wan"), partial(sample, name="wan")
    return compare(faults.with_fault(model, fault), run, 2) | {"next": compare(model, run, 2)}


def once_for_each_size():
    model, proofs = fresh("wan"), []
    for frames, settings in ((3, {}), (3, {}), (2, {}), (3, {}), (3, {"ulysses": 1, "ring": 2})):
        sample(split_on(model, 2, **settings), "wan", steps=3, latent={"samples": random(1, 16, frames, 6, 10)})
        proofs.append(how_it_ran()["proofs"])
    return proofs


def after_a_new_strength():
    """As in the templates, a node after the LoRA then makes the noise schedule anew."""
    model, proofs = fresh("wan"), []
    for strength in (1.0, 0.5):
        (shifted,) = ModelSamplingSD3().patch(with_lora(model, strength), 5.0)
        sample(split_on(shifted, 2), "wan", steps=2)
        proofs.append(how_it_ran()["proofs"])
    return proofs


def in_16_bits(dtype, name):
    model = with_lora(_in(dtype, name))
    return compare(model, JOBS[name].sample, 2) | {"dtype": str(model.model.get_dtype_inference())}


SCENARIOS = {
    "broken link": partial(broken, faults.corrupt_link, "float32"),
    "broken rule": partial(broken, faults.wrong_rule, "float32"),
    "broken rule in bf16": partial(broken, faults.wrong_rule, "bfloat16"),
    "proofs": once_for_each_size,
    "proofs after a new strength": after_a_new_strength,
}
for dtype in ("bfloat16", "float16"):
    SCENARIOS |= {
        f"{dtype} {name}": partial(in_16_bits, dtype, name) for name in ("flux", "kontext", "wan", "wan22_i2v", "ltx2")
    }

"""Whatever a node does to a model, the workers run that model. They have run the plain one before, and do so after."""

import importlib
import os
from dataclasses import replace
from functools import partial

import comfy.controlnet
import comfy.utils
from bench import FOLDER, JOBS, compare, edited, fresh, load_file, path, sample, save, with_lora
from comfy.nested_tensor import NestedTensor
from comfy_extras import nodes_easycache
from zoo import CASES
from zoo.case import random, random_weights

import nodes

from .apart import AUTO, batched

edits = importlib.import_module("stand ins.edits")


def forward_then_easycache(model, undo):
    return nodes_easycache.EasyCacheNode.execute(edits.whole_forward(model, undo), 2.0, 0.0, 1.0, False)[0]


def control_lora():
    model = with_lora(fresh("sdxl"))
    config = {name: value for name, value in model.model.model_config.unet_config.items() if name != "out_channels"}
    network = comfy.cldm.cldm.ControlNet(**config, hint_channels=3, operations=comfy.ops.manual_cast)
    own = ("input_hint_block", "zero_convs", "middle_block_out")
    control = comfy.controlnet.ControlLora({k: w for k, w in random_weights(network).items() if k.startswith(own)})
    prompts = JOBS["sdxl"].conditioning(1), JOBS["sdxl"].conditioning(2)
    positive, negative = nodes.ControlNetApplyAdvanced().apply_controlnet(
        *prompts, control, random(1, 64, 64, 3), 1, 0, 1
    )
    return compare(model, partial(sample, name="sdxl", positive=positive, negative=negative), 2)


def unequal_prompts(name):
    """ComfyUI repeats the shorter prompt to fill the batch."""
    case = CASES[name]
    longer = replace(case, text=(2 * case.text[0], *case.text[1:]))
    prompts = [
        [[prompt, {k: v for k, v in extra.items() if k != "attention_mask"}]]
        for ((prompt, extra),) in (longer.conditioning(1), case.conditioning(2))
    ]

    def run(model):
        return nodes.KSampler().sample(model, 1, 2, 3.0, "euler", "simple", *prompts, case.start())[0]

    return compare(case.load(), run, 2, **AUTO)


def mask_on_one_item():
    job = batched(JOBS["ltx2"])
    video, audio = (random(*x.shape).fill_(1) for x in job.latent["samples"].unbind())
    video[0], audio[0] = 0.3, 0.3
    job = replace(job, latent=job.latent | {"noise_mask": NestedTensor((video[:, :1], audio))})
    compare(job.load(), batched(JOBS["ltx2"]).sample, 2, **AUTO)  # without the mask, the items are independent
    return compare(job.load(), job.sample, 2, **AUTO)


def fp8_with_a_lora(name, **settings):
    model = with_lora(load_file(path(name).name, "fp8_e4m3fn"), like=JOBS[name].load())
    return compare(model, partial(sample, name=name), 2, **settings)


def replaced_under_a_lora():
    weights, metadata = comfy.utils.load_torch_file(str(path("wan")), return_metadata=True)
    file, layer = save("replaced under a LoRA", weights, metadata), "blocks.1.ffn.2"
    lora = save("one layer", {f"diffusion_model.{layer}.diff": 0.05 * random(256, 128)})
    model = nodes.LoraLoaderModelOnly().load_lora_model_only(load_file(file), lora, 1.0)[0]
    sample(model, "wan")
    other = {key: -3 * weight if f"{layer}." in key else weight for key, weight in weights.items()}
    os.replace(FOLDER / save("replacement", other, metadata), FOLDER / file)
    return compare(model, partial(sample, name="wan"), 2)


_EDITS = {
    "circular convolutions": ("sdxl", edits.circular_convolutions),
    "a method of torch's": ("sdxl", edits.torch_method),
    "a list": ("wan", edits.list_attribute),
    "part of a weight": ("wan", edits.part_of_a_weight),
    "before the run": ("wan", edits.before_the_run),
    "weights in each step": ("wan", edits.weights_in_each_step),
    "an object patch on no module": ("flux2_edit", edits.patch_on_no_module),
    "a partial": ("flux", edits.partial_for_a_function),
    "a helper module": ("flux", edits.function_in_a_helper_module),
    "Python's random": ("wan", edits.pythons_random),
    "NumPy's random": ("wan", edits.numpys_random),
}
SCENARIOS = {f"edit {name}": partial(edited, *edit) for name, edit in _EDITS.items()}
SCENARIOS |= {
    "edit forward, then EasyCache": partial(edited, "wan", forward_then_easycache, steps=6),
    "once at home": partial(edited, "wan", edits.weight_inside_the_forward, steps=4),
    "core Control-LoRA after a LoRA": control_lora,
    "core a mask on one item": mask_on_one_item,
    "core sharded fp8 with a LoRA": partial(fp8_with_a_lora, "wan", weights="shard"),
    "core fp8 with a LoRA on layers that run at home": partial(fp8_with_a_lora, "ltx2"),
    "core a file replaced under a LoRA": replaced_under_a_lora,
}
_PADDED = ("Stable_Cascade_C", "PixelDiTT2I", "PiD", "MiniMaxMusic3")
SCENARIOS |= {f"core unequal prompts for {name}": partial(unequal_prompts, name) for name in _PADDED}

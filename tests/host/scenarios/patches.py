"""Nodes that change a model, on three ranks. `effect` is how far a patch moves stock ComfyUI's own result."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import comfy.hooks
import comfy.ldm.wan.model
import comfy.ldm.wan.vae
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import torch
from bench import JOBS, compare, edited, lora_tensors, sample, text, third_party, with_lora
from comfy_extras import (
    nodes_context_windows,
    nodes_easycache,
    nodes_freelunch,
    nodes_model_merging,
    nodes_model_patch,
    nodes_nag,
    nodes_rope,
    nodes_sag,
    nodes_slg,
)
from comfyui import difference, spread
from zoo.case import random, random_weights, with_weights


def patched(name, patch, **job):
    """The patch comes after Lockstep's node."""
    model = JOBS[name].load()

    def run(model):
        return sample(patch(model), name, **job)

    return compare(model, run) | {"effect": difference(run(model), sample(model, name, **job))}


def _later(touch):
    """A patch around Wan's second block, which reaches inside it only from the third forward on."""
    calls = []

    def around(arguments, extra):
        calls.append(None)
        with touch(arguments) if len(calls) > 2 else nullcontext():
            return extra["original_block"](arguments)

    def patch(model):
        calls.clear()
        model = model.clone()
        model.set_model_patch_replace(around, "dit", "double_block", 1)
        return model

    return patch


def _by_place(x):
    """What a shortcut would get wrong."""
    return x * torch.linspace(0.5, 1.5, x.shape[1])[:, None]


def reaching_inside(way):
    block = JOBS["wan"].load().model.diffusion_model.blocks[1]

    def forward(arguments):
        return mock.patch.object(block.ffn, "forward", lambda x: _by_place(type(block.ffn).forward(block.ffn, x)))

    def function(arguments):
        rope = comfy.ldm.wan.model.apply_rope1
        return mock.patch.object(
            comfy.ldm.wan.model, "apply_rope1", lambda x, table: _by_place(rope(x, table).flatten(2)).view_as(x)
        )

    def hook(arguments):
        return block.ffn.register_forward_hook(lambda layer, given, result: _by_place(result))

    def option(arguments):
        patches = {"attn1_patch": [lambda found: _by_place(found["x"])]}
        return mock.patch.dict(arguments["transformer_options"], patches=patches)

    ways = {
        "nothing": lambda arguments: nullcontext(),
        "forward": forward,
        "function": function,
        "hook": hook,
        "option": option,
    }
    patched("wan", _later(ways["nothing"]), steps=4, cfg=1.0)  # for the trials
    return patched("wan", _later(ways[way]), steps=4, cfg=1.0)


def conditioned(name, positive):
    model = JOBS[name].load()

    def run(model):
        return sample(model, name, positive=positive(model))

    return compare(model, run) | {"effect": difference(run(model), sample(model, name))}


def small_vae():
    network = comfy.ldm.wan.vae.WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True])
    return comfy.sd.VAE(random_weights(network), dtype=torch.float32)


def _patcher(module):
    module.load_state_dict(random_weights(module))
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.CoreModelPatcher(module, *devices)


def control_patch(model, height=112):
    with with_weights():
        network = nodes_model_patch.QwenImageBlockWiseControlNet(2, dim=48, operations=comfy.ops.manual_cast)
    node, image = nodes_model_patch.QwenImageDiffsynthControlnet(), random(1, height, 176, 3)
    return node.diffsynth_controlnet(model, _patcher(network), small_vae(), image)[0]


def windows(model):
    node = nodes_context_windows.ContextWindowsManualNode
    return node.execute(model, 3, 1, "standard_static", 1, False, "pyramid", 2, False)[0]


def areas_and_masks(model):
    pooled, mask = {"pooled_output": random(1, 16)}, (random(1, 10, 14) > 0).float()
    left, right = text(5, 3, area=(6, 8, 0, 0), **pooled), text(9, 4, area=(4, 6, 4, 6), strength=0.5, **pooled)
    return JOBS["flux"].conditioning(1) + left + right + text(7, 5, mask=mask, set_area_to_bounds=False, **pooled)


def hooked(model):
    """Two prompts, each with its own LoRA, of which one fades."""
    first, second = (comfy.hooks.create_hook_lora(lora_tensors(model, seed), 1.0, 0.0) for seed in (0, 50))
    fading = comfy.hooks.HookKeyframeGroup()
    fading.add(comfy.hooks.HookKeyframe(1.0, 0.0))
    fading.add(comfy.hooks.HookKeyframe(0.3, 0.2))
    second.set_keyframes_on_hooks(fading)
    return text(7, 1, hooks=first) + text(7, 3, hooks=second)


def bypass_lora(model):
    """It runs beside the layers, through hooks that ComfyUI injects when it loads the model."""
    key = "diffusion_model.blocks.1.ffn.2"
    lora = {f"{key}.lora_down.weight": random(4, 128) / 8, f"{key}.lora_up.weight": random(256, 4, seed=1)}
    return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]


def merged(model):
    other = with_lora(JOBS["qwen"].load(), 2.0)
    return nodes_model_merging.ModelMergeSimple().merge(model, other, 0.4)[0]


def edited_class():
    model = JOBS["wan"].load()
    plain = sample(model, "wan")
    with mock.patch.object(*third_party.replaced_class_method()):
        return compare(model, partial(sample, name="wan")) | {"effect": difference(sample(model, "wan"), plain)}


def patch_before_the_node():
    model = JOBS["wan"].load()
    changed = third_party.chunked_feed_forward(third_party.sharper_attention(with_lora(model)))
    facts = compare(changed, partial(sample, name="wan"))
    afterwards = difference(sample(spread(model, 3), "wan"), sample(model, "wan"))
    return facts | {"effect": difference(sample(changed, "wan"), sample(model, "wan")), "afterwards": afterwards}


def _node(node, *arguments):
    return lambda model: node.execute(model, *arguments)[0]


_SPLIT = {
    "SkipLayerGuidanceDiT": partial(patched, "flux", _node(nodes_slg.SkipLayerGuidanceDiT, 3.0, 0, 1, "1", "1")),
    "NAGuidance": partial(patched, "flux", _node(nodes_nag.NAGuidance, 5.0, 0.5, 1.5), cfg=1.0),
    "EasyCache": partial(patched, "wan", _node(nodes_easycache.EasyCacheNode, 2.0, 0.0, 1.0, False), steps=6),
    "ScaleROPE": partial(patched, "flux", _node(nodes_rope.ScaleROPE, 2.0, 0, 3.0, 0, 1, 0)),
    "FreeU": partial(patched, "sdxl", _node(nodes_freelunch.FreeU_V2, 1.3, 1.4, 0.9, 0.2)),
    "model-patch ControlNet": partial(patched, "qwen", control_patch),
    "model-patch ControlNet of another size": partial(patched, "qwen", partial(control_patch, height=64), steps=3),
    "context windows": partial(patched, "wan", windows, latent={"samples": random(1, 16, 6, 6, 10)}),
    "areas and masks": partial(conditioned, "flux", areas_and_masks),
    "hook LoRAs": partial(conditioned, "wan", hooked),
    "bypass LoRA": partial(patched, "wan", bypass_lora),
    "merged model": partial(patched, "qwen", merged),
    "object patch": partial(patched, "wan", third_party.chunked_feed_forward),
    "object patch with weights": partial(patched, "wan", third_party.wrapped_layer),
    "attention override": partial(patched, "wan", third_party.sharper_attention),
    "attention kernel": partial(patched, "flux", third_party.raw_kernel),
    "state that the sampler writes": partial(patched, "wan", third_party.sampler_tells_block),
    "edited class": edited_class,
    "patches before the node": patch_before_the_node,
    "state that the sampler reads": partial(patched, "wan", third_party.block_tells_sampler),
    "SelfAttentionGuidance": partial(patched, "sdxl", _node(nodes_sag.SelfAttentionGuidance, 2.0, 2.0)),
    "random numbers": partial(patched, "wan", third_party.noisy),
}
_LEFT_TO_COMFYUI = {
    "a lock after an edit at the start": lambda model, undo: third_party.holding_a_lock(
        third_party.scaling_late(model)
    ),
    "a lock": lambda model, undo: third_party.holding_a_lock(model),
    "a lock whose failure is caught": lambda model, undo: third_party.trying_a_lock(model),
    "state that cannot be described": lambda model, undo: third_party.keeping_a_generator(model),
}
SCENARIOS = {f"patch {name}": run for name, run in _SPLIT.items()}
SCENARIOS |= {f"left {name}": partial(edited, "wan", edit, 3, steps=3) for name, edit in _LEFT_TO_COMFYUI.items()}
SCENARIOS |= {
    f"inside by {way}": partial(reaching_inside, way) for way in ("nothing", "forward", "function", "hook", "option")
}

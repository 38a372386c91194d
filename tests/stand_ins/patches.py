"""Patches as third-party packs write them. The workers cannot import this module. Each takes a MODEL and gives one."""

import collections
import contextlib
import json
import os
import threading
import time
import types
from pathlib import Path

import comfy.ldm.wan.model
import torch
import torch.nn.functional as F

GAIN = 0.8  # a global of the pack


class Plain:
    """Its repr holds its address."""


def _cloned(change):
    def patch(model, *args):
        model = model.clone()
        change(model, *args)
        return model

    return patch


def _chunked_forward(self, x):
    return GAIN * torch.cat([torch.nn.Sequential.forward(self, part) for part in x.chunk(2, 1)], 1)


@_cloned
def chunked_feed_forward(model):
    """An object patch on a method, as in KJNodes."""
    for number, block in enumerate(model.get_model_object("diffusion_model.blocks")):
        model.add_object_patch(
            f"diffusion_model.blocks.{number}.ffn.forward", types.MethodType(_chunked_forward, block.ffn)
        )


class _Damped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, torch.nn.Parameter(torch.linspace(0.5, 1, 256))

    def forward(self, x):
        y = self.inner(x)
        return (y - y.mean(1, keepdim=True)) * self.gain.to(y)


@_cloned
def wrapped_layer(model):
    """An object patch that is a module with weights of its own, and that mixes all tokens."""
    path = "diffusion_model.blocks.1.ffn"
    model.add_object_patch(path, _Damped(model.get_model_object(path)))


@_cloned
def sharper_attention(model):
    def override(function, q, k, v, *args, **kwargs):
        return function(q * 1.5, k, v, *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


@_cloned
def raw_kernel(model):
    """Needs the tensors' memory, as Sage does, and depends on the tokens' order, as sparse attention does."""

    def override(function, q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, **_):
        q.data_ptr()
        if not skip_reshape:
            q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        nearer = torch.linspace(-3, 0, k.shape[2]).to(q)[None]
        out = F.scaled_dot_product_attention(q, k, v, nearer)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def _around_block(model, function, number=1):
    model.set_model_patch_replace(function, "dit", "double_block", number)


@_cloned
def sampler_tells_block(model):
    """The sampler's side counts the steps, and a block reads the count."""
    state = {"steps": 0}

    def count(arguments):
        state["steps"] += 1
        return arguments["denoised"]

    def block(arguments, extra):
        return {"img": extra["original_block"](arguments)["img"] + state["steps"] * arguments["img"].roll(1, -1)}

    model.set_model_sampler_post_cfg_function(count)
    _around_block(model, block)


@_cloned
def block_tells_sampler(model):
    """A block keeps a figure, and the sampler's side reads it."""
    state = {}

    def block(arguments, extra):
        state["spread"] = arguments["img"].std()
        return extra["original_block"](arguments)

    model.set_model_sampler_post_cfg_function(lambda arguments: arguments["denoised"] / state["spread"])
    _around_block(model, block)


@_cloned
def noisy(model):
    _around_block(model, lambda arguments, _: {"img": arguments["img"] + torch.randn_like(arguments["img"])})


@_cloned
def holding_a_lock(model):
    lock = threading.Lock()

    def block(arguments, extra):
        with lock:
            return {"img": extra["original_block"](arguments)["img"].roll(1, -1)}

    _around_block(model, block)


@_cloned
def scaling_late(model):
    """Once ComfyUI has loaded the model."""
    layer = model.get_model_object("diffusion_model.head.head")
    model.add_callback("on_pre_run", lambda _: setattr(layer, "weight_function", [lambda weight: 0.5 * weight]))
    model.add_callback("on_cleanup", lambda _: setattr(layer, "weight_function", []))


@_cloned
def trying_a_lock(model):
    lock = threading.Lock()

    def block(arguments, extra):
        with contextlib.suppress(Exception), lock:
            return {"img": extra["original_block"](arguments)["img"].roll(1, -1)}
        return extra["original_block"](arguments)

    _around_block(model, block)


@_cloned
def keeping_a_generator(model):
    """Each forward leaves a new one, which the sampler's side reads."""
    state = {}

    def block(arguments, extra):
        state["gains"] = (0.5**power for power in range(1, 3))
        return extra["original_block"](arguments)

    model.set_model_sampler_post_cfg_function(lambda arguments: arguments["denoised"] * next(state["gains"]))
    _around_block(model, block)


@_cloned
def raising(model):
    def block(arguments, extra):
        raise ValueError("this patch is broken")

    _around_block(model, block)


@_cloned
def slow_blocks(model, folder):
    """Each block leaves a file, and then takes half a second."""

    def block(arguments, extra):
        Path(folder, f"{os.getpid()} {time.monotonic()}").touch()
        time.sleep(0.5)
        return extra["original_block"](arguments)

    for number in range(len(model.get_model_object("diffusion_model.blocks"))):
        _around_block(model, block, number)


def _halved_head(self, x, e):
    return 0.5 * self.head(self.norm(x))


def replaced_class_method():
    """The class, the name and the value, for a pack that edits ComfyUI's code in place."""
    return comfy.ldm.wan.model.Head, "forward", _halved_head


@_cloned
def counting_operations(model, folder):
    """Each process writes down how often its last forward ran each operator, as torch's profiler saw it."""

    def forward_orig(self, *args, **kwargs):
        with torch.autograd.profiler.profile() as profile:
            result = type(self).forward_orig(self, *args, **kwargs)
        counts = collections.Counter(event.name for event in profile.function_events)
        Path(folder, str(os.getpid())).write_text(json.dumps(counts))
        return result

    network = model.get_model_object("diffusion_model")
    model.add_object_patch("diffusion_model.forward_orig", types.MethodType(forward_orig, network))


@_cloned
def noting_peaks(model, folder):
    """Each process writes down the most bytes that its last forward added on its card."""

    def forward_orig(self, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = type(self).forward_orig(self, *args, **kwargs)
        Path(folder, str(os.getpid())).write_text(str(torch.cuda.max_memory_allocated() - before))
        return result

    network = model.get_model_object("diffusion_model")
    model.add_object_patch("diffusion_model.forward_orig", types.MethodType(forward_orig, network))

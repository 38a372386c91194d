"""Changes that packs make to a model behind ComfyUI's back. Each takes a MODEL, and an ExitStack for undoing."""

import functools
import random
import types
from unittest import mock

import comfy.ldm.flux.layers
import comfy.ldm.flux.math
import comfy.ldm.wan.model as wan
import numpy as np
import torch
from comfy.patcher_extension import CallbacksMP


def network(model):
    return model.model.diffusion_model


def seamless(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def circular_convolutions(model, undo):
    seamless(network(model))


def torch_method(model, undo):
    stock = torch.nn.SiLU.forward

    @functools.wraps(stock)
    def forward(self, x):
        return 0.8 * stock(self, x)

    undo.enter_context(mock.patch.object(torch.nn.SiLU, "forward", forward))


def list_attribute(model, undo):
    network(model).rope_embedder.axes_dim = network(model).rope_embedder.axes_dim[::-1]


def part_of_a_weight(model, undo):
    network(model).blocks[1].ffn[2].weight[3:40, 1:60] *= -3


def before_the_run(model, undo):
    def edit(patcher):
        network(patcher).blocks[0].norm2.eps = 0.5
        network(patcher).head.head.bias += 0.3

    model = model.clone()
    model.add_callback(CallbacksMP.ON_PRE_RUN, edit)
    return model


def weights_in_each_step(model, undo):
    def edit(arguments):
        network(model).head.head.weight.data[::2] *= 0.5
        return arguments["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(edit)
    return model


def patch_on_no_module(model, undo):
    model = model.clone()
    model.add_object_patch("diffusion_model.params.default_ref_method", "index_timestep_zero")
    return model


def partial_for_a_function(model, undo):
    slow = functools.partial(comfy.ldm.flux.layers.timestep_embedding, time_factor=300.0)
    undo.enter_context(mock.patch("comfy.ldm.flux.model.timestep_embedding", slow))


def function_in_a_helper_module(model, undo):
    inner = comfy.ldm.flux.math.apply_rope
    undo.enter_context(mock.patch("comfy.ldm.flux.math.apply_rope", lambda q, k, pe: inner(2 * q, k, pe)))


def _scaled_by(draw):
    def edit(model, undo):
        model = model.clone()

        def block(arguments, extra):
            return {"img": extra["original_block"](arguments)["img"] + draw() * arguments["img"].roll(1, -1)}

        model.set_model_patch_replace(block, "dit", "double_block", 1)
        return model

    return edit


pythons_random = _scaled_by(lambda: random.random())
numpys_random = _scaled_by(lambda: np.random.rand())


def whole_forward(model, undo):
    def forward(self, x, *args, **kwargs):
        return 0.7 * wan.WanModel.forward(self, x, *args, **kwargs)

    model = model.clone()
    model.add_object_patch("diffusion_model.forward", types.MethodType(forward, network(model)))
    return model


def weight_inside_the_forward(model, undo):
    """The first forward changes a weight for good."""
    layer, done = network(model).blocks[1].ffn[2], []

    def block(arguments, extra):
        if not done:
            done.append(layer.weight.data.mul_(-2).sum().item())
        return extra["original_block"](arguments)

    model = model.clone()
    model.set_model_patch_replace(block, "dit", "double_block", 1)
    return model


NETWORK = None


def noting_its_network(model):
    """A pack's global holds the model, and its patch names that."""
    global NETWORK
    NETWORK = network(model)
    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda attention, *args, **kwargs: (
        NETWORK and attention(*args, **kwargs)
    )
    return model

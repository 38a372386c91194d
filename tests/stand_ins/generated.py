"""Draws edits to any model. An edit takes the network, a `random.Random` and an ExitStack, and makes its change."""

import functools
import random
import sys
import types
from unittest import mock

import numpy as np
import torch
from comfy.patcher_extension import CallbacksMP
from torch import nn

from . import awkward

CALLS = 0  # a global of the pack


class _Average:
    def __init__(self):
        self.seen = {}

    def __call__(self, x):
        earlier = self.seen.get(x.shape, x)
        self.seen[x.shape] = x.clone()
        return 0.8 * x + 0.2 * earlier


def _counting(x):
    global CALLS
    CALLS += 1
    return x * (1 + 0.05 * (CALLS % 3))


def _counting_closure():
    calls = 0

    def change(x):
        nonlocal calls
        calls += 1
        return x * (1 - 0.05 * (calls % 2))

    return change


def _own_generator():
    generator = torch.Generator().manual_seed(5)
    return lambda x: x + 0.05 * torch.randn(x.shape[-1], generator=generator)


def _table():
    gains = torch.ones(1)
    return lambda x: x * gains.mul_(0.999)


def _with_odd_objects():
    state = awkward.odd_objects() | {"scale": 0.8}
    return lambda x: state["scale"] * x


_PURE = (
    _with_odd_objects,
    lambda: lambda x: 0.9 * x,
    lambda: lambda x: x + 0.1 * x.roll(1, 1),
    lambda: lambda x: x - 0.2 * x.mean(),
    lambda: functools.partial(torch.clamp, min=-1.0, max=1.5),
)
_STATEFUL = (
    _Average,
    awkward.RunningAverage,
    _counting_closure,
    _own_generator,
    _table,
    lambda: _counting,
    lambda: lambda x: x + 0.05 * torch.randn_like(x),
    lambda: lambda x: x * random.uniform(0.9, 1.1),
    lambda: lambda x: x * np.random.uniform(0.9, 1.1),
)


class Drawer(random.Random):
    stateful = 0.5  # the chance that a change keeps something between its calls

    def change(self, change=None):
        """A function for a layer's result, which leaves anything but a tensor alone."""
        change = change or self.choice(_STATEFUL if self.random() < self.stateful else _PURE)()
        return lambda x: change(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    def layer(self, network, suits=lambda layer: True):
        layers = [x for x in network.modules() if not isinstance(x, nn.ModuleList) and suits(x)]
        return self.choice(layers) if layers else None


def _wrapped(function, change):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return change(function(*args, **kwargs))

    return wrapper


def attribute(network, draw, undo):
    others = {"eps": 0.3, "padding_mode": "replicate", "approximate": "none", "theta": 50, "training": True}
    name = draw.choice([name for name in others if any(name in vars(x) for x in network.modules())])
    setattr(draw.layer(network, lambda layer: name in vars(layer)), name, others[name])


def container(network, draw, undo):
    blocks = draw.choice([x for x in network.modules() if isinstance(x, nn.ModuleList | nn.Sequential) and len(x)])
    if (embedder := draw.layer(network, lambda layer: "axes_dim" in vars(layer))) and draw.random() < 0.5:
        embedder.axes_dim = list(embedder.axes_dim)[::-1]
    elif isinstance(blocks, nn.Sequential) and type(blocks[0]).__name__ == "Linear":
        blocks.append(nn.Softsign())
    elif type(blocks[0]) is type(blocks[-1]) and "Block" in type(blocks[0]).__name__ and "Res" not in str(blocks[0]):
        blocks[0], blocks[-1] = blocks[-1], blocks[draw.choice([0, -1])]


def weight(network, draw, undo):
    layer = draw.layer(network, lambda layer: list(layer.parameters(recurse=False)))
    name, old = draw.choice(list(layer.named_parameters(recurse=False)))
    match draw.randrange(5):
        case 0:
            old.data.view(-1)[draw.randrange(old.numel())] += 2
        case 1:
            old.copy_(old.flip(0))
        case 2:
            old.data = 0.7 * old.data
        case 3:
            setattr(layer, name, nn.Parameter(-old.data, requires_grad=False))
        case 4:
            old[len(old) // 2 :] *= 0.5


def weight_function(network, draw, undo):
    layer = draw.layer(network, lambda layer: hasattr(layer, "weight_function") and layer.weight is not None)
    layer.weight_function = [*layer.weight_function, lambda weight: 0.8 * weight]


def hook(network, draw, undo):
    layer, change = draw.layer(network), draw.change()
    if draw.random() < 0.5:
        handle = layer.register_forward_hook(lambda layer, inputs, output: change(output))
    else:
        handle = layer.register_forward_pre_hook(lambda layer, inputs: (*map(change, inputs[:1]), *inputs[1:]))
    undo.callback(handle.remove)


def discarded_forward(network, draw, undo):
    mishap = draw.choice([awkward.out_of_memory, awkward.unsendable_change])
    change = draw.change(awkward.RunningAverage(mishap, draw.randint(1, 3)))
    undo.callback(draw.layer(network).register_forward_hook(lambda layer, inputs, output: change(output)).remove)


def method(network, draw, undo):
    layer = draw.layer(network, lambda layer: layer is not network)
    undo.enter_context(mock.patch.object(layer, "forward", _wrapped(layer.forward, draw.change())))


def kind(network, draw, undo):
    layer = draw.layer(network, lambda layer: layer is not network)
    stock = type(layer)
    layer.__class__ = type(
        stock.__name__, (stock,), {"forward": _wrapped(stock.forward, draw.change()), "__module__": __name__}
    )


def class_method(network, draw, undo):
    layer = draw.layer(network, lambda layer: layer is not network)
    owner = draw.choice([kind for kind in type(layer).__mro__[:-2] if "forward" in vars(kind)] or [nn.Linear])
    undo.enter_context(mock.patch.object(owner, "forward", _wrapped(owner.forward, draw.change())))


def function(network, draw, undo):
    """One that the layers' modules name, or one of torch's."""
    homes = dict.fromkeys(sys.modules[type(layer).__module__] for layer in network.modules())
    slots = [
        (home, name)
        for home in homes
        for name, value in vars(home).items()
        if isinstance(value, types.FunctionType) and value.__module__.startswith("comfy.ldm")
    ]
    owner, name = draw.choice([*slots, (nn.functional, "silu"), (nn.functional, "layer_norm"), (torch, "addcmul")])
    wrapper = _wrapped(getattr(owner, name), draw.change())
    undo.enter_context(mock.patch.object(owner, name, draw.choice([wrapper, functools.partial(wrapper)])))


EDITS = (attribute, container, weight, weight, weight_function, hook, hook, method, kind, class_method, function)


def option(model, draw):
    options, change = model.model_options["transformer_options"], draw.change()
    match draw.randrange(3):
        case 0:
            options["optimized_attention_override"] = lambda attention, *args, **kwargs: change(
                attention(*args, **kwargs)
            )
        case 1:

            def block(arguments, extra):
                result = extra["original_block"](arguments)
                return result | {"img": change(result["img"])}

            model.set_model_patch_replace(block, "dit", "double_block", draw.randrange(2))
        case 2:
            options["rope_options"] = {"scale_x": draw.uniform(0.5, 2), "shift_y": 3.0}


def edit_model(model, draw, undo, steps, left_out):
    """Gives a clone with one to three edits: before its run, as it starts, or after one of its steps.

    Those whose places are `left_out` are drawn but not made.
    """
    global CALLS
    CALLS, model, network = 0, model.clone(), model.model.diffusion_model
    names, later, done = [], [], []
    for place in range(draw.randint(1, 3)):
        edit = draw.choice([*EDITS, option, discarded_forward])
        when, step, own = (
            draw.choice(["before", "before", "pre_run", "during"]),
            draw.randrange(1, steps),
            Drawer(draw.random()),
        )
        names.append(f"{edit.__name__} {when}")
        make = functools.partial(edit, network, own, undo)
        if place in left_out:
            continue
        if edit is option:
            option(model, own)
        elif when == "before":
            make()
        elif when == "pre_run":
            model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher, make=make: make())
        else:
            later.append((step, make))

    def after_step(arguments):
        done.append(None)
        for step, make in later:
            if step == len(done):
                make()
        return arguments["denoised"]

    model.set_model_sampler_post_cfg_function(after_step)
    return model, names


def edit_vae(vae, draw, undo, left_out):
    """A change that keeps something from tile to tile cannot be shared, so few of those are drawn."""
    global CALLS
    CALLS, draw.stateful, edit = 0, 0.1, draw.choice(EDITS)
    if not left_out:
        edit(vae.first_stage_model.decoder, draw, undo)
    return [edit.__name__]

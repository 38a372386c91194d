"""Patches that make a forward hard to undo, or that hold what is hard to send. Each takes a MODEL and an ExitStack."""

import os
import threading
import types

import torch
from comfy.patcher_extension import CallbacksMP
from torch.nn.attention import SDPBackend, sdpa_kernel


def _around_a_block(model, change):
    def block(arguments, extra):
        return {"img": change(lambda: extra["original_block"](arguments)["img"])}

    model = model.clone()
    model.set_model_patch_replace(block, "dit", "double_block", 1)
    return model


def _mixed(x, scale):
    return x + scale * x.roll(1, -1)


class RunningAverage:
    """It is kept in place. In one call, `mishap` has the workers' forward thrown away after the write."""

    def __init__(self, mishap=None, call=3):
        self.averages, self.calls, self.mishap, self.call, self.home = {}, 0, mishap, call, os.getpid()

    def __call__(self, x):
        self.calls += 1
        if x.shape not in self.averages:
            self.averages[x.shape] = x.clone()
        average = self.averages[x.shape].mul_(0.5).add_(x, alpha=0.5)
        if self.calls == self.call and self.mishap:
            self.mishap(self)
        return 0.5 * x + 0.4 * average


def out_of_memory(patch):
    if os.getpid() != patch.home:
        raise torch.OutOfMemoryError("CUDA out of memory")


def unsendable_change(patch):
    patch.numbers = (number for number in range(3))


def averaging(mishap):
    def edit(model, undo):
        average = RunningAverage(mishap)
        return _around_a_block(model, lambda run: average(run()))

    return edit


def after_the_second_step(change):
    def edit(model, undo):
        steps = []

        def after_step(arguments):
            steps.append(None)
            if len(steps) == 2:
                change(model.model.diffusion_model)
            return arguments["denoised"]

        model = model.clone()
        model.set_model_sampler_post_cfg_function(after_step)
        return model

    return edit


def as_the_run_begins(change):
    def edit(model, undo):
        model = model.clone()
        model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: change(patcher.model.diffusion_model))
        return model

    return edit


def scale_a_weight(network):
    network.blocks[1].ffn[2].weight.data *= -2


def writing_late(model, undo):
    """In its fourth forward, long after the workers have last looked at their weights."""
    network, calls = model.model.diffusion_model, []

    def change(run):
        calls.append(None)
        if len(calls) == 4:
            scale_a_weight(network)
        return run()

    return _around_a_block(model, change)


def swap_blocks(network):
    network.blocks[0], network.blocks[1] = network.blocks[1], network.blocks[0]


class _OnlyAtHome:
    def __init__(self):
        self.pid = os.getpid()

    def __setstate__(self, state):
        raise OSError("its handle belongs to another process")


def odd_objects(model=None):
    """By what they are. No forward touches them."""
    return {
        "a semaphore": threading.Semaphore(),
        "an event": threading.Event(),
        "a super object": super(type(model.model), model.model) if model else super(bool, True),
        "an object that refuses its state": _OnlyAtHome(),
        "a compiled enum": SDPBackend.MATH,
    }


def holding(name):
    def edit(model, undo):
        state = types.SimpleNamespace(scale=0.5, others=[{"odd": odd_objects(model)[name]}])
        return _around_a_block(model, lambda run: _mixed(run(), state.scale))

    return edit


def choosing_a_kernel(model, undo):
    def change(run):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            return _mixed(run(), 0.5)

    return _around_a_block(model, change)


def waiting_for_an_event(model, undo):
    event = threading.Event()
    event.set()
    return _around_a_block(model, lambda run: _mixed(run(), 0.5 * event.wait()))


def failing_on_the_workers(model, undo):
    home = os.getpid()
    return _around_a_block(model, lambda run: _mixed(run(), {home: 0.5}[os.getpid()]))


def wrapping_the_forward(model):
    stock = model.model.diffusion_model.forward
    model = model.clone()
    model.add_object_patch("diffusion_model.forward", lambda *args, **kwargs: stock(*args, **kwargs))
    return model

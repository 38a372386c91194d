"""Breaks Lockstep's own code inside the workers, for the length of each forward. ComfyUI's process is left alone."""

import os
import sys
import types
from contextlib import ExitStack
from unittest import mock

import torch


def _module(ending):
    return next(module for name, module in sys.modules.items() if name.endswith(f"parallel.context.{ending}"))


def corrupt_link(undo):
    """The last values that rank 1 receives arrive with the wrong sign."""
    group = _module("exchange").Group
    exchange = group.exchange

    def corrupting(self, source, send, receive):
        wait = exchange(self, source, send, receive)

        def arrived():
            flat = wait().clone()
            if self.index == 1 and flat.is_floating_point():
                flat[-256:] *= -1
            return flat

        return arrived

    undo.enter_context(mock.patch.object(group, "exchange", corrupting))


def wrong_rule(undo):
    rules = _module("split.rules")
    pointwise = rules.pointwise

    def too_large(call):
        way = pointwise(call)
        if call.op is not torch.ops.aten.addcmul.default:
            return way
        return rules.Way(lambda values: 1.01 * way.run(values), way.rows)

    undo.enter_context(mock.patch.object(rules, "pointwise", too_large))
    undo.enter_context(mock.patch.object(_module("split.tensor"), "_STEPS", {}))


def with_fault(model, fault):
    home = os.getpid()

    def forward_orig(self, *args, **kwargs):
        with ExitStack() as undo:
            if os.getpid() != home:
                fault(undo)
            return type(self).forward_orig(self, *args, **kwargs)

    model = model.clone()
    model.add_object_patch("diffusion_model.forward_orig", types.MethodType(forward_orig, model.model.diffusion_model))
    return model


def _on_rank_1():
    return os.environ["RANK"] == "1"


def out_of_memory(undo):
    """After the first exchange, so that the other rank is left waiting."""
    group = _module("exchange").Group
    exchange = group.exchange

    def failing(self, *args):
        if _on_rank_1() and self.traffic.exchanges:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return exchange(self, *args)

    undo.enter_context(mock.patch.object(group, "exchange", failing))


def failing_link(undo):
    def wait_for(self, others):
        raise _module("exchange").LinkError("the connection was reset")

    undo.enter_context(mock.patch.object(_module("exchange").Traffic, "wait_for", wait_for))


def deadlock(undo):
    """Rank 1 goes to a meeting when the other starts an exchange."""
    group = _module("exchange").Group
    exchange = group.exchange

    def meeting_first(self, *args):
        if _on_rank_1():
            self.largest([0])
        return exchange(self, *args)

    undo.enter_context(mock.patch.object(group, "exchange", meeting_first))

"""Patches that keep something from one forward to the next, and that swap classes, in the ways of the usual packs."""

import types
from unittest import mock

import comfy.ldm.wan.model as wan
import numpy as np
import torch
from comfy.patcher_extension import CallbacksMP


def _tea_forward(self, x, t, context, *args, transformer_options, **kwargs):
    """Skips the blocks while the time's embedding has moved little, and adds what they did the last time."""
    if not hasattr(self, "tea"):
        self.tea = {}
    state = self.tea.setdefault(tuple(transformer_options["cond_or_uncond"]), {"moved": 0, "skipped": 0})
    signal = wan.sinusoidal_embedding_1d(self.freq_dim, t.flatten() / 300)
    if "signal" in state:
        distance = ((signal - state["signal"]).abs().mean() / state["signal"].abs().mean()).cpu().item()
        state["moved"] += np.poly1d([0.5, 1.0, 0.0])(distance)
    skipping = "residual" in state and state["moved"] < 0.1
    state["signal"], first, last = signal.clone(), {}, len(self.blocks) - 1

    def block(number, arguments, extra):
        tokens = arguments["img"]
        if skipping:
            return {"img": tokens + state["residual"] if number == last else tokens}
        first.setdefault("tokens", tokens.clone())
        tokens = extra["original_block"](arguments)["img"]
        if number == last:
            state["residual"], state["moved"] = (tokens - first["tokens"]).to("cpu"), 0
        return {"img": tokens}

    state["skipped"] += skipping
    replaced = {("double_block", n): lambda *both, n=n: block(n, *both) for n in range(last + 1)}
    options = transformer_options | {"patches_replace": {"dit": replaced}}
    return wan.WanModel.forward_orig(self, x, t, context, *args, transformer_options=options, **kwargs)


def tea_cache(model, undo):
    """Its wrapper puts the forward on for each call, and its state lies on the model."""
    model, network = model.clone(), model.model.diffusion_model

    def wrapper(apply_model, arguments):
        with mock.patch.object(network, "forward_orig", types.MethodType(_tea_forward, network)):
            return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    def cleanup(patcher):
        skipped = sum(state["skipped"] for state in vars(network).pop("tea").values())
        assert skipped > 1

    model.set_model_unet_function_wrapper(wrapper)
    model.add_callback(CallbacksMP.ON_CLEANUP, cleanup)
    return model


def mag_cache(model, undo):
    """It counts its calls, and skips the last block by a table."""
    model, ratios = model.clone(), np.array([1.0, 0.99, 0.98, 0.9] * 8)
    state = types.SimpleNamespace(calls=0, error=np.float64(0), residual=None)

    def block(arguments, extra):
        state.error += abs(1 - ratios[state.calls])
        state.calls += 1
        if state.residual is None or state.error > 0.05:
            before = arguments["img"].clone()
            state.residual, state.error = extra["original_block"](arguments)["img"] - before, np.float64(0)
            return {"img": before + state.residual}
        return {"img": arguments["img"] + state.residual}

    model.set_model_patch_replace(block, "dit", "double_block", 1)
    return model


class _Memory:
    effect = rest = None
    skipping = False


def first_block_cache(model, undo):
    """It decides by the tokens' own values, and the sampler's side reads what it keeps."""
    model, memory = model.clone(), _Memory()

    def first(arguments, extra):
        before = arguments["img"].clone()
        result = extra["original_block"](arguments)
        effect = result["img"] - before
        memory.skipping = memory.effect is not None and bool(
            (effect - memory.effect).abs().mean() < 0.4 * effect.abs().mean()
        )
        if not memory.skipping:
            memory.effect = effect
        return result

    def second(arguments, extra):
        before = arguments["img"].clone()
        if not memory.skipping:
            memory.rest = extra["original_block"](arguments)["img"] - before
        return {"img": before + memory.rest}

    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: vars(memory).clear())
    model.set_model_patch_replace(first, "dit", "double_block", 0)
    model.set_model_patch_replace(second, "dit", "double_block", 1)
    model.set_model_sampler_post_cfg_function(lambda arguments: arguments["denoised"] * (1 + 0.1 * memory.rest.std()))
    return model


class _CachingAttention(wan.WanSelfAttention):
    def forward(self, x, *args, **kwargs):
        network = self.network[0]
        if network.current_patcher.get_free_memory(x.device) > x.nbytes:
            x = x + network.prefix.setdefault(self.place, x[:, :20].clone()).mean(1, keepdim=True)
        return super().forward(x, *args, **kwargs)


def prefix_cache(model, undo):
    """`pre_run` gives the network its patcher and an empty cache, which the first forward fills if there is room."""
    model, network = model.clone(), model.model.diffusion_model

    def pre_run(patcher):
        network.current_patcher, network.prefix = patcher, {}

    def cleanup(patcher):
        assert len(network.prefix) == len(network.blocks)
        del network.current_patcher, network.prefix

    for place in range(len(network.blocks)):
        for name, value in {"__class__": _CachingAttention, "network": [network], "place": place}.items():
            model.add_object_patch(f"diffusion_model.blocks.{place}.self_attn.{name}", value)
    model.add_callback(CallbacksMP.ON_PRE_RUN, pre_run)
    model.add_callback(CallbacksMP.ON_CLEANUP, cleanup)
    return model


class _OtherBlock(wan.WanAttentionBlock):
    def forward(self, x, **kwargs):
        x = super().forward(x, **kwargs)
        return x - 0.5 * self.index * x.mean(1, keepdim=True)


class _OtherModel(wan.WanModel):
    def unpatchify(self, x, grid_sizes):
        return 0.9 * super().unpatchify(x, grid_sizes)


def swapped_classes(model, undo):
    model = model.clone()
    model.add_object_patch("diffusion_model.__class__", _OtherModel)
    for index, block in enumerate(model.model.diffusion_model.blocks):
        block.index = index
        model.add_object_patch(f"diffusion_model.blocks.{index}.__class__", _OtherBlock)
    return model


def _tuning_forward(self, x, *args, **kwargs):
    for attention in (self.self_attn, self.cross_attn):
        attention.norm_q.eps = 5.0
    return torch.tanh(type(self).forward(self, x, *args, **kwargs))


def tuner(model, undo):
    """Its forward sets attributes of other layers, which stay."""
    model, block = model.clone(), model.model.diffusion_model.blocks[0]
    model.add_object_patch("diffusion_model.blocks.0.forward", types.MethodType(_tuning_forward, block))
    return model

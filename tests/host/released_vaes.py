"""The VAEs in use at their full width on a fake card: as stock runs them, and as the last rank of two.

python released_vaes.py RESULTS.json PATTERN
"""

import json
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from released import _Groups, on_card, ours

# isort: split
import comfy.ldm.modules.diffusionmodules.model as layers
import comfy.model_management as management
import comfy.ops
import torch
import torch.distributed as dist
import vaes
from fake_card import CUDA, FakeCard
from torch.testing._internal.distributed.fake_pg import FakeStore

bands, tensor = ours("parallel.dropin.worker.bands"), ours("parallel.context.split.tensor")
LAYOUT = ours("parallel.common.layout").Layout((0, 1), ring=2, gather=True)
# The network, its latent and the pixels along a side of one of that's positions. The videos are short, to be quick.
NETWORKS = {
    "FLUX": (partial(vaes.flux, 128), (1, 16, 128, 128), 8),
    "FLUX.2": (partial(vaes.flux2, 128), (1, 128, 64, 64), 16),
    "Qwen-Image": (lambda: comfy.ldm.wan.vae.WanVAE(dim=96, **vaes.WAN), (1, 16, 1, 166, 166), 8),
    "Wan 2.1": (lambda: comfy.ldm.wan.vae.WanVAE(dim=96, **vaes.WAN), (1, 16, 4, 90, 160), 8),
    "Wan 2.2": (partial(vaes.wan22, 160), (1, 48, 3, 44, 80), 16),
    "LTX-2": (partial(vaes.ltx_vae.VideoVAE, version=2), (1, 128, 3, 22, 40), 32),
    "HunyuanVideo": (partial(vaes.hunyuan_video, 128), (1, 16, 4, 60, 106), 8),
}
cudnn_calls = []


@torch.library.register_fake("aten::cudnn_convolution")
def _(x, weight, padding, stride, dilation, groups, *switches):
    cudnn_calls.append(x.shape)
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(padding), groups)


def xformers(q, k, v, attn_bias):
    assert all(type(x).__name__ == "FakeTensor" for x in (q, k, v)), "it needs plain tensors"
    return torch.empty_like(q)


# What ComfyUI chooses on one card or another: the attention, whether it calls cuDNN itself, and the weights' layout.
SETUPS = {
    "usual": (layers.pytorch_attention, False, False),
    "cuDNN and xformers": (layers.xformers_attention, True, False),
    "sliced and channels last": (layers.normal_attention, False, True),
}


def network(build, attention):
    with torch.device("meta"), mock.patch.object(vaes, "loaded", lambda model, *_: model):
        model = build().eval().requires_grad_(False)
    for layer in model.modules():
        if "optimized_attention" in vars(layer):
            layer.optimized_attention = attention
    return model


def load(model, channels_last):
    def placed(weight):
        found = on_card(weight.shape, torch.bfloat16)
        return found.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last and weight.ndim > 3 else found

    for layer in model.modules():
        for table in (layer._parameters, layer._buffers):
            table |= {name: placed(weight) for name, weight in table.items() if weight is not None}


@contextmanager
def last_rank():
    link = ours("parallel.context.links.distributed").DistributedLink(FakeStore(), 1, 2, "fake", "127.0.0.1")
    try:
        team = _Groups(1, 2, link).team(LAYOUT)
        yield tensor.Scope(team, None, refuses_gathers=True)
    finally:
        dist.destroy_process_group()


def source_for(method, latent, space):
    """In the layout that ComfyUI gives it."""
    if method == "decode":
        return on_card(latent, torch.bfloat16)
    frames = [(latent[2] - 1) * (8 if space == 32 else 4) + 1] if len(latent) == 5 else []
    return on_card((1, *frames, latent[-2] * space, latent[-1] * space, 3), torch.bfloat16).movedim(-1, 1)


def measure(name, method, setup):
    (build, latent, space), (attention, calls_cudnn, channels_last) = NETWORKS[name], SETUPS[setup]
    model, card = network(build, attention), FakeCard()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(comfy.ops, "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", calls_cudnn))
        kernels = SimpleNamespace(ops=SimpleNamespace(memory_efficient_attention=xformers))
        stack.enter_context(mock.patch.object(layers, "xformers", kernels, create=True))
        stack.enter_context(mock.patch.object(management, "get_free_memory", lambda dev=None: 2**28))
        stack.enter_context(mock.patch.object(management, "get_total_memory", lambda dev=None: 24 * 2**30))
        stack.enter_context(mock.patch.object(management, "intermediate_device", lambda: CUDA))
        scope = stack.enter_context(last_rank())
        stack.enter_context(card)
        load(model, channels_last)
        source = source_for(method, latent, space)
        with card.watching() as stock:
            shape = getattr(model, method)(source).shape
        axis, half = source.ndim - 2, source.shape[-2] // 2
        rows = bands.rows_of(axis, [half, half], scope)
        band = tensor.from_band(source.narrow(axis, half, half).clone(), rows, source.dim_order(), scope)
        keywords = {}
        cudnn_calls.clear()
        with card.watching() as rank, bands.on_split_tensors(model, scope, CUDA):
            if name == "LTX-2" and method == "decode":
                rows = bands.rows_of(axis, [shape[axis] // 2] * 2, scope)
                buffer = on_card(rows.local_shape(shape), torch.bfloat16)
                keywords["output_buffer"] = tensor.from_band(buffer, rows, tuple(range(5)), scope)
            result = getattr(model, method)(band, **keywords)
    return {
        "memory": rank["bytes"] / stock["bytes"],
        "stock MB": stock["bytes"] / 2**20,
        "more syncs": rank["syncs"] - stock["syncs"],
        "gathers": scope.gathers,
        "share of the result": result.local.numel() / shape.numel(),
        "sent MB": scope.team.context.traffic.bytes / 2**20,
        "calls of cuDNN": len(cudnn_calls),
    }


if __name__ == "__main__":
    output, pattern = sys.argv[1:]
    results = {}
    for case in ((name, method, setup) for name in NETWORKS for method in ("decode", "encode") for setup in SETUPS):
        if re.search(pattern, label := ", ".join(case)):
            with torch.inference_mode():
                results[label] = measure(*case)
            print(label, results[label], flush=True)
    Path(output).write_text(json.dumps(results))

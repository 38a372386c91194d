"""A model with the structure of Qwen-Image 2.1.

The prompt is a prefix, which attends causally and only to itself. Its keys and values are kept for one run, if there is
room. Attention runs in segments, and each block gets it as a function. A block's last product adds the residual itself.
"""

import os
from functools import partial

import comfy.cli_args
import comfy.conds
import comfy.ldm.modules.attention as attention
import comfy.model_base
import comfy.model_management
import comfy.quant_ops
import torch
from torch import nn

WIDTH, HEADS = 64, 4


class Preference(nn.Module):
    function = None


class Block(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.norm = operations.LayerNorm(WIDTH, elementwise_affine=False)
        self.qkv, self.out = operations.Linear(WIDTH, 3 * WIDTH), operations.Linear(WIDTH, WIDTH)
        self.up, self.down = operations.Linear(WIDTH, 2 * WIDTH), operations.Linear(2 * WIDTH, WIDTH)
        self.preference, self.product = Preference(), "fp16_linear"

    def forward(self, x, gates, attend, prefix, transformer_options):
        attended = self.out(attend(*self.qkv(self.norm(x)).chunk(3, -1), preferred_attention=self.preference))
        x[:, prefix:].addcmul_(attended[:, prefix:], gates[1])
        if prefix:
            x[:, :prefix].addcmul_(attended[:, :prefix], gates[0])
        weight = (
            (self.down.weight,) if self.product == "fp16_linear" else ((64 * self.down.weight).to(torch.int8), 1 / 64)
        )
        product, hidden = getattr(comfy.quant_ops.ck, self.product), self.up(self.norm(x)).tanh()
        return product(hidden, *weight, self.down.bias, residual=x, residual_scale=x.new_ones(WIDTH))


def _in_segments(prefix, keep, q, k, v, **options):
    keep(torch.stack([k[:, :prefix], v[:, :prefix]], 1))
    causal = torch.full((prefix, prefix), -torch.inf).triu(1)
    first = attention.optimized_attention(q[:, :prefix], k[:, :prefix], v[:, :prefix], HEADS, mask=causal, **options)
    return torch.cat([first, attention.optimized_attention(q[:, prefix:], k, v, HEADS, **options)], 1)


def _after_the_prefix(kept, q, k, v, **options):
    keys, values = torch.cat([kept[:, 0], k], 1), torch.cat([kept[:, 1], v], 1)
    return attention.optimized_attention(q, keys, values, HEADS, **options)


class Keeper(Block):
    """Keeps its attention's result, for the network to use after the last block."""

    def forward(self, x, gates, attend, prefix, transformer_options):
        self.seen = attention.optimized_attention(*self.qkv(self.norm(x)).chunk(3, -1), HEADS)
        return x + self.out(self.seen)


class Cache:
    def __init__(self):
        self.slots = []

    def blocks_for(self, key):
        for slot in self.slots:
            if slot["key"].shape == key.shape and torch.equal(slot["key"], key):
                return slot["blocks"]
        self.slots.append({"key": key.clone(), "blocks": {}})
        return self.slots[-1]["blocks"]


class Network(nn.Module):
    def __init__(self, operations, **_):
        super().__init__()
        self.dtype, self.prefix_cache, self.prefix_cache_enabled = torch.float32, None, False
        self.text, self.picture = operations.Linear(32, WIDTH), operations.Linear(16, WIDTH)
        self.time, self.last = operations.Linear(1, WIDTH), operations.Linear(WIDTH, 16)
        self.blocks = nn.ModuleList(Block(operations) for _ in range(3))
        self.needs = 0  # bytes of free memory for the cache
        self.hits = 0
        self.keeps = False

    def use_keepers(self):
        self.keeps = True
        for block in self.blocks:
            block.__class__ = Keeper

    def reset_prefix_cache(self, enabled):
        self.prefix_cache, self.prefix_cache_enabled = None, enabled

    def _has_room(self, device):
        own = comfy.model_management.get_free_memory(device)
        return self.prefix_cache_enabled and min(own, self.current_patcher.get_free_memory(device)) > self.needs

    def forward(self, x, timestep, context, transformer_options, **_):
        if "LOCKSTEP_DEVICE" in os.environ and not comfy.cli_args.args.disable_comfy_compiler:
            raise RuntimeError("a worker records its allocations")
        kept = {}
        if self._has_room(x.device):
            self.prefix_cache = self.prefix_cache or Cache()
            kept = self.prefix_cache.blocks_for(context)
        tokens, is_filled = self.picture(x.flatten(2).mT), len(kept) == len(self.blocks)
        prefix = 0 if is_filled else context.shape[1]
        tokens = tokens if is_filled else torch.cat([self.text(context), tokens], 1)
        gates = self.time(torch.zeros(1, 1, 1)), self.time(timestep[:, None, None])
        self.hits += is_filled
        for place, block in enumerate(self.blocks):
            keep = partial(kept.__setitem__, place)
            attend = partial(_after_the_prefix, kept[place]) if is_filled else partial(_in_segments, prefix, keep)
            tokens = block(tokens, gates, None if self.keeps else attend, prefix, transformer_options)
        if self.keeps:
            tokens = tokens + sum(vars(block).pop("seen").mean(1, keepdim=True) for block in self.blocks)
        return self.last(tokens[:, prefix:]).mT.reshape(x.shape)


class Prefixed(comfy.model_base.BaseModel):
    def __init__(self, config, device=None):
        super().__init__(config, comfy.model_base.ModelType.FLUX, device, Network)

    @property
    def current_patcher(self):
        return self._current_patcher

    @current_patcher.setter
    def current_patcher(self, patcher):
        self._current_patcher = patcher
        if hasattr(self, "diffusion_model"):
            self.diffusion_model.current_patcher = patcher
            self.diffusion_model.reset_prefix_cache(patcher is not None)

    def extra_conds(self, cross_attn, **_):
        return {"c_crossattn": comfy.conds.CONDRegular(cross_attn)}

"""Times one of a model's own blocks on this rank's card: its layers with their real weights, and the real attention.

Unlike cards differ far more in fp8 and int8 than in a plain product, so this decides their shares of the tokens.
"""

from collections import Counter

import comfy.ldm.modules.attention as comfy_attention
import torch
from torch import Tensor

from ...common.survey import is_linear, is_on_the_stream
from ...pool.worker.link import best_seconds
from ..messages import TimeBlock
from .worker_model import WorkerModel

_MOST_ROWS = 2048  # which keep a card busy, and need little memory
_REPEATS = 3  # the first also brings the weights and picks the kernels


def seconds_for_a_token(call: TimeBlock, model: WorkerModel, device: torch.device) -> float:
    kinds = [type(block) for _, block in model.blocks]
    number = len(kinds) - 1 - kinds[::-1].index(Counter(kinds).most_common(1)[0][0])
    members = model.blocks[number][1].named_modules()
    layers = [layer for name, layer in members if is_linear(layer) and is_on_the_stream(name)]
    dtype = model.patcher.model.get_dtype_inference()
    rows = min(call.tokens, _MOST_ROWS)
    generator = torch.Generator(device)  # of its own, for patches may draw from the usual one

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    inputs = {width: noise(1, rows, width) for width in {vars(layer)["in_features"] for layer in layers}}
    queries = noise(1, call.heads, rows, call.head_width)
    keys = noise(1, call.heads, call.tokens, call.head_width)

    def run() -> Tensor:
        for layer in layers:
            layer(inputs[vars(layer)["in_features"]])
        return comfy_attention.optimized_attention(queries, keys, keys, call.heads, skip_reshape=True)

    if model.shards is None:
        return best_seconds(run, device, _REPEATS) / rows
    with model.shards.settling(), model.shards.present(number):
        return best_seconds(run, device, _REPEATS) / rows

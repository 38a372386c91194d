"""Describes any model to the planner, from its weights' names and shapes alone."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ....common.survey import is_on_the_stream
from ....common.work import PLACEMENTS, Shape, Sizes, Work
from .plans import Job

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
_CROSS_ATTENTION = re.compile(r"\.(cross_attn|attn2)\.")
_USUAL_CONTEXT = 256  # tokens
_USUAL_HEAD_WIDTH = 128
_USUAL_ACTIVATIONS = 22
_BESIDE_THE_MLP = 3  # the block's input, its sum with the attention, and the norm of that
_WHOLE = 2  # a model embeds its tokens whole, before the first block cuts them, and keeps tables for them
_HOST_SECONDS = 60e-6  # for each weight of a model, in one of stock's forwards
_MARGIN = 0.5  # of the working memory, for what patches and less usual blocks add


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    nbytes: int


def job_for(
    weights: Mapping[str, Weight], work: Work, itemsize: int, heads: int = 0, working: float = 0, latents: int = 1
) -> Job:
    """`working` is the bytes that `work` is thought to need on one GPU, which counts if the blocks do not tell.

    `heads` is guessed if 0. A model that makes sound too has two `latents`, and keeps more whole.
    """
    blocks: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        if block := _BLOCK.match(name):
            blocks[block[0]][name[block.end() :]] = weight
    blocks = {name: members for name, members in blocks.items() if len(_matrices(members)) > 1}
    block_bytes = [sum(weight.nbytes for weight in members.values()) for members in blocks.values()]
    matrices = [shape for members in blocks.values() for shape in _matrices(members)] or [(1, 1)]
    width = Counter(columns for _, columns in matrices).most_common(1)[0][0]
    heads = heads or max(1, width // _USUAL_HEAD_WIDTH)
    count = max(1, len(blocks))
    has_convolutions = any(len(weight.shape) > 3 for members in blocks.values() for weight in members.values())
    mlp = 0 if has_convolutions else max((_mlp_values(members, width) for members in blocks.values()), default=0)
    guess = working / (work.tokens * work.batch * width * itemsize) or _USUAL_ACTIVATIONS
    shape = Shape(
        heads=heads,
        head_width=max(1, width // heads),
        blocks=count,
        matrices=sum(map(math.prod, matrices)) / count / width**2,
        activations=_BESIDE_THE_MLP + mlp / width if mlp > 2 * width else guess,
        host=_HOST_SECONDS * len(weights) / count,
        whole=_WHOLE + latents - 1,
        context=_USUAL_CONTEXT if any(map(_CROSS_ATTENTION.search, weights)) else 0,
    )
    outside = sum(weight.nbytes for weight in weights.values()) - sum(block_bytes)
    packed = [math.prod(x.shape) for x in weights.values() if x.nbytes != math.prod(x.shape) * itemsize]
    sizes = Sizes(outside, sum(block_bytes), max(block_bytes, default=0), max(packed, default=0))
    return Job(dict.fromkeys(PLACEMENTS, sizes), itemsize, shape, [work], streams_the_rest=True, margin=_MARGIN)


def _matrices(block: Mapping[str, Weight]) -> list[tuple[int, ...]]:
    wanted = [weight for name, weight in block.items() if name.endswith(".weight") and is_on_the_stream(name)]
    return [weight.shape for weight in wanted if len(weight.shape) == 2]


def _mlp_values(block: Mapping[str, Weight], width: int) -> int:
    """What one token has in the middle of a block's MLP: each widening layer's result, and that activated."""
    matrices = _matrices(block)
    hidden = max(columns for _, columns in matrices)
    widening = [rows for rows, columns in matrices if columns == width and rows >= hidden > width]
    gates = widening.count(hidden)
    return max(2 * hidden * gates, max(widening, default=0) + hidden)

"""Describes any model to the planner, from its weights' names and shapes alone. No torch."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ..common.work import PLACEMENTS, Shape, Sizes, Work
from .planner import Job

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
# Layers that the picture's tokens do not pass through: modulation, and other streams' own.
_ASIDE = re.compile(r"mod|adaln|norm|txt|text|context|add_|audio", re.IGNORECASE)
_CROSS_ATTENTION = re.compile(r"\.(cross_attn|attn2)\.")
_USUAL_CONTEXT = 256  # tokens
_USUAL_HEAD_WIDTH = 128
_USUAL_ACTIVATIONS = 22


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    nbytes: int


def job_for(weights: Mapping[str, Weight], work: Work, itemsize: int, heads: int = 0, working: float = 0) -> Job:
    """`working` is the bytes that `work` needs on one GPU beside the weights. It and `heads` are guessed if 0."""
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
    shape = Shape(
        heads=heads,
        head_width=max(1, width // heads),
        blocks=count,
        matrices=sum(map(math.prod, matrices)) / count / width**2,
        activations=working / (work.tokens * work.batch * width * itemsize) or _USUAL_ACTIVATIONS,
        whole=2,  # a model embeds its tokens whole, before the first block cuts them
        context=_USUAL_CONTEXT if any(map(_CROSS_ATTENTION.search, weights)) else 0,
    )
    outside = sum(weight.nbytes for weight in weights.values()) - sum(block_bytes)
    sizes = Sizes(outside, sum(block_bytes), max(block_bytes, default=0), max(map(math.prod, matrices)))
    return Job(dict.fromkeys(PLACEMENTS, sizes), itemsize, shape, [work], streams_the_rest=True)


def _matrices(block: Mapping[str, Weight]) -> list[tuple[int, ...]]:
    wanted = [weight for name, weight in block.items() if name.endswith(".weight") and not _ASIDE.search(name)]
    return [weight.shape for weight in wanted if len(weight.shape) == 2]

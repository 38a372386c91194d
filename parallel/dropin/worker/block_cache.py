"""The step cache for any model: which of its blocks are cached, and which of their streams is watched."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...common.aliases import Positionals
from ...context.exchange import Team
from ...context.split.model import Outputs
from ...context.split.tensor import Split, settled
from ...context.step_cache import BlockPlace, StepCache

_MAIN_LIST = 0.2  # a list with less than this part of the blocks' weights is a refiner, and always runs


def cached_places(blocks: Sequence[tuple[str, nn.Module]]) -> dict[str, BlockPlace]:
    def size(blocks: Sequence[tuple[str, nn.Module]]) -> int:
        return sum(weight.numel() for _, block in blocks for weight in block.parameters())

    places = {}
    for listing, group in groupby(blocks, key=lambda block: block[0].rpartition(".")[0]):
        members = list(group)
        if size(members) >= _MAIN_LIST * size(blocks):
            for name, _ in members:
                places[name] = BlockPlace(listing, name == members[0][0], name == members[-1][0])
    return places


def _total(x: Tensor) -> float:
    x = settled(x.abs())
    if not isinstance(x, Split):
        return x.sum(dtype=torch.float32).item()
    return x.scope.team.context.gather(x.local.sum(dtype=torch.float32)[None]).sum().item()


class BlockCache(StepCache):
    def run_for_effect(self, run: Callable[[], Outputs], arguments: Positionals) -> tuple[Outputs, Tensor | None]:
        """The picture is the largest stream that keeps its shape."""
        streams = [leaf for leaf in tree_leaves(list(arguments[:2])) if isinstance(leaf, Tensor)]
        streams = [stream.clone() for stream in streams if stream.ndim == streams[0].ndim]
        outputs = run()
        results = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
        pairs = [(result, stream) for stream in streams for result in results if result.shape == stream.shape]
        if not pairs:
            return outputs, None
        result, stream = max(pairs, key=lambda pair: pair[0].numel())
        return outputs, result - stream

    def is_small(self, change: Tensor, effect: Tensor, team: Team) -> bool:
        is_large = not _total(change) < self.threshold * _total(effect)
        return not team.agree([is_large])[0]

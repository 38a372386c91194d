"""The lossy step cache for any model: when the first block's effect has hardly changed, the others' is reused.

A model's blocks come in one or more lists. The first block of each list always runs. In a step that is cut short, the
list gives that block's output plus what its other blocks added when they last ran.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...common.loose import Positionals
from ...context.exchange import Team
from ...context.split.model import Outputs
from ...context.split.tensor import Split, settled

_MAIN_LIST = 0.2  # a list with less than this part of the blocks' weights is a refiner, and always runs


@dataclass(frozen=True)
class Place:
    listing: str
    first: bool
    last: bool


def cached_places(blocks: Sequence[tuple[str, nn.Module]]) -> dict[str, Place]:
    def size(blocks: Sequence[tuple[str, nn.Module]]) -> int:
        return sum(weight.numel() for _, block in blocks for weight in block.parameters())

    places = {}
    for listing, group in groupby(blocks, key=lambda block: block[0].rpartition(".")[0]):
        members = list(group)
        if size(members) >= _MAIN_LIST * size(blocks):
            for name, _ in members:
                places[name] = Place(listing, name == members[0][0], name == members[-1][0])
    return places


def _copy(tree: Outputs) -> Outputs:
    """Blocks write to their inputs."""
    return tree_map_only(Tensor, Tensor.clone, tree)


def _combined(combine: Callable[[Tensor, Tensor], Tensor], outputs: Outputs, firsts: Outputs) -> Outputs:
    """A last block may leave a stream out, or give it another shape. That one is reused as it was."""
    leaves, structure = tree_flatten(outputs)
    for place, (leaf, first) in enumerate(zip(leaves, tree_leaves(firsts), strict=False)):
        if isinstance(leaf, Tensor):
            fits = isinstance(first, Tensor) and first.shape == leaf.shape
            leaves[place] = combine(leaf, first) if fits else leaf.clone()
    return tree_unflatten(leaves, structure)


def _total(x: Tensor) -> float:
    x = settled(x.abs())
    if not isinstance(x, Split):
        return x.sum(dtype=torch.float32).item()
    return x.scope.team.context.gather(x.local.sum(dtype=torch.float32)[None]).sum().item()


@dataclass
class BlockCache:
    """For one branch of one run."""

    threshold: float
    skipping: bool = False
    _deciding: str = ""  # the list whose first block is watched
    _effect: Tensor | None = None  # of that block, when the others last ran
    _firsts: dict[str, Outputs] = field(default_factory=dict)
    _rests: dict[str, Outputs] = field(default_factory=dict)

    def block(self, place: Place, run: Callable[[], Outputs], arguments: Positionals, team: Team) -> Outputs:
        if place.first:
            self._deciding = self._deciding or place.listing
            outputs = self._watch(run, arguments, team) if place.listing == self._deciding else run()
            self._firsts[place.listing] = _copy(outputs)
            return outputs
        firsts = self._firsts.get(place.listing)
        if self.skipping and place.listing in self._rests:
            return _combined(torch.add, self._rests[place.listing], firsts) if place.last else _copy(firsts)
        outputs = run()
        if place.last and firsts is not None:
            self._rests[place.listing] = _combined(torch.sub, outputs, firsts)
        return outputs

    def _watch(self, run: Callable[[], Outputs], arguments: Positionals, team: Team) -> Outputs:
        streams = [leaf for leaf in tree_leaves(list(arguments[:2])) if isinstance(leaf, Tensor)]
        streams = [stream.clone() for stream in streams if stream.ndim == streams[0].ndim]
        outputs = run()
        results = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
        pairs = [(result, stream) for stream in streams for result in results if result.shape == stream.shape]
        self.skipping = False
        if pairs:
            result, stream = max(pairs, key=lambda pair: pair[0].numel())
            effect = result - stream
            if self._effect is not None and self._effect.shape == effect.shape:
                small = _total(effect - self._effect) < self.threshold * _total(self._effect)
                self.skipping = not team.agree([not small])[0]
            if not self.skipping:
                self._effect = effect
        return outputs

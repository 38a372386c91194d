"""The lossy step cache of both routes: when the first block's effect has hardly changed, the others' is reused.

A model's blocks come in one or more lists. The first block of each list always runs. In a step that is cut short, the
list gives that block's output plus what its other blocks added when they last ran. Deciding is a sync with the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..common.aliases import Positionals
from .exchange import Team

Outputs: TypeAlias = Any  # of a block: tensors, in any lists and tuples


@dataclass(frozen=True)
class BlockPlace:
    listing: str
    first: bool
    last: bool


def _copy(tree: Outputs) -> Outputs:
    """A copy is needed because later blocks write to their inputs."""
    return tree_map_only(Tensor, Tensor.clone, tree)


def _combined(combine: Callable[[Tensor, Tensor], Tensor], outputs: Outputs, firsts: Outputs) -> Outputs:
    """A last block may leave a stream out, or give it another shape. That one is reused as it was."""
    leaves, structure = tree_flatten(outputs)
    for place, (leaf, first) in enumerate(zip(leaves, tree_leaves(firsts), strict=False)):
        if isinstance(leaf, Tensor):
            fits = isinstance(first, Tensor) and first.shape == leaf.shape
            leaves[place] = combine(leaf, first) if fits else leaf.clone()
    return tree_unflatten(leaves, structure)


class StepCache:
    """For one branch of one run. A route's subclass finds the effect and measures it."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.skipping = False  # in the present forward
        self.skipped = 0  # forwards
        self._deciding = ""  # the list whose first block is watched
        self._effect: Tensor | None = None  # of that block, when the others last ran
        self._firsts: dict[str, Outputs] = {}
        self._rests: dict[str, Outputs] = {}

    def run_for_effect(self, run: Callable[[], Outputs], arguments: Positionals) -> tuple[Outputs, Tensor | None]:
        """The first block's outputs, and what it has added to the picture's stream."""
        raise NotImplementedError

    def is_small(self, change: Tensor, effect: Tensor, team: Team) -> bool:
        """All ranks of the branch must answer alike, and as one rank would."""
        raise NotImplementedError

    def block(self, place: BlockPlace, run: Callable[[], Outputs], arguments: Positionals, team: Team) -> Outputs:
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
        outputs, effect = self.run_for_effect(run, arguments)
        before = self._effect
        self.skipping = False
        if effect is not None and before is not None and before.shape == effect.shape:
            self.skipping = self.is_small(effect - before, before, team)
        self.skipped += self.skipping
        if effect is not None and not self.skipping:
            self._effect = effect
        return outputs

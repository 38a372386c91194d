"""Proves the split where it runs: one block runs whole on every rank, and each compares its own tokens of the result.

That covers the rules, the kernels and the link on the user's own hardware. It happens once for each model, size and
layout.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...common.aliases import Positionals
from ...common.closeness import error_of, rounding_of
from .bare import bare
from .shortcut import replace_tensors, tensors_in
from .tensor import Scope, Split, gathered, settled

_PARTS = 10**6  # errors are agreed as whole numbers of these


class Disproved(Exception):
    """All ranks raise this together. The message completes "because"."""


@dataclass(frozen=True)
class Proof:
    tolerance: float  # what the dtype and the kernels explain
    undoing: Callable[[Sequence[Any]], AbstractContextManager]  # puts back what a run has changed, from those roots

    def run(self, block: Any, whole: Callable, split: Callable, arguments: Positionals, scope: Scope) -> Any:
        """The result of `split`. It and `whole` run the block on the arguments."""
        gathers = scope.gathers
        tensors = [bare(gathered(x)).clone() for x in tensors_in(arguments)]
        scope.gathers = gathers

        def run_whole(nudge: float) -> list[Tensor] | None:
            """None if the card has no room for it after all."""
            copies = replace_tensors(arguments, (_nudged(x, nudge) for x in tensors))
            try:
                with self.undoing([block, copies]):
                    return [bare(gathered(x)) for x in tree_leaves(whole(copies)) if isinstance(x, Tensor)]
            except torch.OutOfMemoryError:
                return None

        expected = run_whole(0)
        result = split(arguments)
        found = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        error = _largest_error(found, expected)
        allowed = max([self.tolerance, *(rounding_of(x.dtype) for x in found)])
        if scope.team.agree([error > allowed])[0]:
            # Quantised products turn a last bit's difference into a whole step, so see what one does to this block.
            allowed = max(allowed, 2 * _largest_error(run_whole(allowed / 2), run_whole(0)))
        (failure,) = scope.team.agree([int(min(error, 100) * _PARTS) if error > allowed else 0])
        if failure:
            raise Disproved(
                f"a check found that a block's result on several GPUs differs by {failure / _PARTS:.2%} from its "
                "result on one. If that happens with other models too, set transport to gloo"
            )
        return result


def _nudged(x: Tensor, size: float) -> Tensor:
    """A copy with each value moved by that fraction, up or down. It draws from no generator that a patch can see."""
    if not size or not x.is_floating_point():
        return x.clone()
    generator = torch.Generator(x.device).manual_seed(0)
    signs = torch.randint(2, x.shape, generator=generator, device=x.device, dtype=x.dtype)
    return x + x * (2 * signs - 1) * size


def _largest_error(found: list[Tensor] | None, expected: list[Tensor] | None) -> float:
    if found is None or expected is None:
        return 0.0
    if [x.shape for x in found] != [x.shape for x in expected]:
        return torch.inf
    return max((_own_error(bare(settled(x)), whole) for x, whole in zip(found, expected, strict=True)), default=0.0)


def _own_error(found: Tensor, whole: Tensor) -> float:
    if not isinstance(found, Split):
        return error_of(found, whole)
    take = found.form.rows.taker(tuple(whole.shape), whole.ndim)
    assert take is not None  # the shapes are equal
    return error_of(found.local, take(whole))

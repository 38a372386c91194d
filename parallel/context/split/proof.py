"""Proves the split where it runs, on the user's own hardware. That happens once for each model, size and layout.

One block runs whole on every rank, and each compares its own tokens of the result. That covers the rules, the kernels
and the link. Where a card has no room for it, each kind of attention is checked on two of its heads instead. Each kind
of convolution and group norm is checked on a sample too, in a UNet and in a VAE.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from ...common.aliases import Positionals
from ...common.closeness import error_of, rounding_of
from ...common.errors import Trouble
from ...common.swapping import swapped
from .attention import Kernels
from .bare import bare
from .recipe import replace_tensors, tensors_in
from .shortcut import Checking
from .tensor import Scope, Split, call_with, gathered, settled

_PARTS = 10**6  # errors are agreed as whole numbers of these
_ONE_OPERATION = 4  # roundings. Nothing dilutes its error, as a block's sum with its input does
_TF32 = 2**-10  # the rounding of a convolution in fp32, on a card
_STRIP = 16  # columns
_PROBE = 4096  # values


class Disproved(Trouble):
    """All ranks raise this together."""


def _judge(what: str, error: float, allowed: float, scope: Scope, device: torch.device) -> None:
    (failure,) = scope.team.agree([int(min(error, 100) * _PARTS) if error > allowed else 0])
    if not failure:
        return
    if _link_changes_values(scope, device):
        raise Disproved("a check found that values change on their way between the GPUs. Set transport to gloo")
    raise Disproved(f"a check found that {what} on several GPUs differs by {failure / _PARTS:.2%} from the same on one")


def _link_changes_values(scope: Scope, device: torch.device) -> bool:
    group = scope.team.context
    probes = torch.arange(1, group.size * _PROBE + 1, dtype=torch.float32, device=device)
    arrived = group.gather(probes.view(group.size, -1)[group.index])
    return bool(scope.team.agree([not torch.equal(arrived, probes)])[0])


@dataclass(frozen=True)
class BlockProof:
    """It runs the block whole first, and then compares the result of its real run with that."""

    tolerance: float  # what the dtype and the kernels explain
    checking: Checking
    block: Any
    whole: Callable[[Positionals], Any]  # runs the block on plain tensors
    tensors: list[Tensor]  # whole copies of the arguments', as they were before the real run
    arguments: Positionals

    def expected(self, nudge: float = 0) -> list[Tensor] | None:
        """None if the card has no room for it after all."""
        copies = replace_tensors(self.arguments, (_nudged(x, nudge) for x in self.tensors))
        try:
            with self.checking(self.block, copies):
                return [bare(gathered(x)) for x in tree_leaves(self.whole(copies)) if isinstance(x, Tensor)]
        except torch.OutOfMemoryError:
            return None

    def compare(self, result: Any, expected: list[Tensor], scope: Scope) -> None:
        found = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        error = _largest_error(found, expected)
        allowed = max([self.tolerance, *(rounding_of(x.dtype) for x in found)])
        if scope.team.agree([error > allowed])[0]:
            # Quantised products turn a last bit's difference into a whole step, so see what one does to this block.
            allowed = max(allowed, 2 * _largest_error(self.expected(allowed / 2), self.expected()))
        _judge("a block's result", error, allowed, scope, self.tensors[0].device)


def whole_copies(arguments: Positionals, scope: Scope) -> list[Tensor]:
    with swapped(scope, "gathers", scope.gathers):
        return [bare(gathered(x)).clone() for x in tensors_in(arguments)]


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


class SampleProof:
    """Checks a small part of the first operation of each kind and size. It changes nothing, and fits any card."""

    def __init__(self, scope: Scope, tolerance: float) -> None:
        self._scope = scope
        self._tolerance = tolerance
        self.checks_attention = False
        self.checked: set[Hashable] = set()

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels, out: Tensor) -> None:
        """On the first head and the last, which different ranks work out."""

        def run() -> tuple[Tensor, Tensor]:
            sampled = _two_heads(mask) if mask is not None and mask.ndim == 4 else mask
            return _two_heads(out), kernels.plain(_two_heads(q), _two_heads(k), _two_heads(v), sampled)

        if self.checks_attention:
            self._check("an attention", (q.shape, k.shape, mask is None), run)

    def operation(self, op: OpOverload, values: Sequence[Any], keywords: Sequence[str], result: Any) -> None:
        x, *rest = values
        name = op._schema.name.removeprefix("aten::")

        def on_a_strip() -> tuple[Tensor, Tensor]:
            across = -2 if x.form.rows.stop == x.ndim else -1
            expected = call_with(op, [gathered(x.narrow(across, 0, min(_STRIP, x.shape[across]))), *rest], keywords)
            inner = max(1, expected.shape[across] // 2)  # the others may have needed what lies past the strip
            return _channels_last(result.narrow(across, 0, inner)), _channels_last(expected.narrow(across, 0, inner))

        def on_a_group() -> tuple[Tensor, Tensor]:
            groups, *others = rest
            size = x.shape[1] // groups
            others = [other[:size] if isinstance(other, Tensor) else other for other in others]
            expected = call_with(op, [gathered(x[:, :size]), 1, *others], keywords)
            return _channels_last(result[:, :size]), _channels_last(expected)

        if type(x) is Split and name in ("convolution", "cudnn_convolution") and x.ndim > 3:  # a sound has no strip
            self._check("a convolution", (x.form, rest[0].shape), on_a_strip)
        elif type(x) is Split and name == "group_norm":
            self._check("a group norm", x.form, on_a_group)

    def _check(self, what: str, size: Hashable, run: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """`run` gives the sample of the result, and what it should be."""
        scope = self._scope
        if (what, size) in self.checked:
            return
        self.checked.add((what, size))
        with swapped(scope, "gathers", scope.gathers), swapped(scope, "sample_proof", None):
            found, expected = run()
        rounding = max(self._tolerance, rounding_of(found.dtype), _TF32 if found.is_cuda else 0)
        _judge(what, error_of(bare(found), bare(expected)), _ONE_OPERATION * rounding, scope, found.device)


def _two_heads(x: Tensor) -> Tensor:
    return torch.cat([gathered(x[:, :1]), gathered(x[:, -1:])], 1)


def _channels_last(x: Tensor) -> Tensor:
    return gathered(x).movedim(1, -1)

"""Runs blocks on plain tensors of this rank's tokens, where a trial shows that to give what split tensors give.

That takes the host less time, and torch.compile can see the whole block. The first block of each kind and size
runs on split tensors, under a witness. It then runs again on plain ones, with its attentions' results handed back to
it. If the witness had no objection and every rank got the same results, such blocks take the shortcut from then on.
Both runs are thrown away, so that a first job has the same bits as the next.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat, starmap
from typing import Any

import torch
from torch import Tensor

from ...common.aliases import Positionals
from ...common.closeness import error_of, rounding_of
from ...common.swapping import swapped
from ..exchange import Team
from .attention import DETOUR, Kernels, attend, self_attention
from .bare import bare
from .recipe import ALL, Multiplications, Part, Recipe, Ways, describe, own, replace_tensors, tensors_in
from .tensor import Form, Scope, Split, contiguous_form, wrap
from .turns import in_turns
from .witness import Witness

_MAX_KNOWN = 256
_MOST_REPEATED = 1.1
_EXTRA_RUN = 24  # times the size of its largest argument, for a block's trial or proof
Room = Callable[[], float]  # gives the bytes that this rank could still use
# Surrounds a run of a block, on those arguments, that is thrown away. Afterwards all is as if it had not run.
Checking = Callable[[Any, Positionals], AbstractContextManager]


@dataclass(frozen=True)
class _Attended:
    inputs: tuple[Tensor, ...]  # copies of q, k and v
    mask: Tensor | None
    output: Tensor
    is_dense: bool  # whether its kernel does not mind the order of the tokens


def _form(x: Tensor) -> Form | None:
    return contiguous_form(tuple(x.shape), x.dtype, x.device, x.form.rows) if isinstance(x, Split) else None


def has_room(room: Room, tensors: Sequence[Tensor], scope: Scope) -> bool:
    """Whether all ranks have the memory to run a block once more. On a full card, Windows would go on in RAM."""
    needed = _EXTRA_RUN * max((x.numel() * x.itemsize for x in tensors), default=0)
    return not scope.team.agree([room() < needed])[0]


class Shortcuts:
    """For one model, layout and setting."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._recipes: dict[Hashable, Recipe | None] = {}

    def agree(self, team: Team) -> None:
        """Call it before each forward. If the ranks have not learnt the same, all start afresh."""
        most, minus_least = team.agree([len(self._recipes), -len(self._recipes)])
        if most != -minus_least or most >= _MAX_KNOWN:
            self._recipes.clear()

    def run(self, kind: Hashable, ways: Ways, arguments: Positionals, scope: Scope, turns: int = 1) -> Any:
        """`kind` is equal for blocks that do the same with the same arguments."""
        tensors: list[Tensor] = []
        key = kind, turns, describe(arguments, tensors)
        if key not in self._recipes:
            # A card takes so long over a block that it has no room to repeat that the host's time is no matter.
            may_learn = any(isinstance(x, Split) for x in tensors) and has_room(self._room, tensors, scope)
            gets_a_function = any(map(callable, arguments))  # which could hold split tensors, or keep plain ones
            may_learn = may_learn and not gets_a_function
            self._recipes[key] = _learn(ways, arguments, tensors, scope, turns) if may_learn else None
        recipe = self._recipes[key]
        if recipe is None:
            return ways.split(arguments)
        ways.count(recipe.work)
        for stream in map(tensors.__getitem__, recipe.written):
            assert isinstance(stream, Split)
            stream.origin.written = True
        return (in_turns if recipe.parts else _follow)(recipe, ways, arguments, tensors, scope)


def _follow(recipe: Recipe, ways: Ways, arguments: Positionals, tensors: list[Tensor], scope: Scope) -> Any:
    if scope.unfinished:
        scope.unfinished()
    plain = recipe.plain(tensors)
    if ways.is_compiled:
        # torch would compile the block anew for each mix of parts that do and do not begin where their storage does.
        for place, (part, whole) in enumerate(zip(plain, tensors, strict=True)):
            if part is not whole and part.storage_offset() and place not in recipe.written:
                plain[place] = part.clone()
    arguments = recipe.arguments(arguments, plain)
    attend = _attend_uncompiled if ways.is_compiled else _attend_plain
    with DETOUR.through(partial(attend, iter(recipe.attentions), scope)), ways.on_the_shortcut(arguments):
        result = ways.plain(arguments)
    outputs = tensors_in(result)
    for place, (output, form) in enumerate(zip(outputs, recipe.outputs, strict=True)):
        if isinstance(form, int):
            outputs[place] = tensors[form]
        elif form:
            outputs[place] = wrap(output.contiguous(), form, scope)
    return replace_tensors(result, iter(outputs))


def _attend_plain(
    forms: Iterator[list[Form | None]],
    scope: Scope,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kernels: Kernels,
) -> Tensor:
    known = next(forms)
    if all(form and form.rows.stop == 1 for form in known):  # this rank has whole items
        return kernels.plain(q, k, v, mask)
    first = known[0]
    is_among_themselves = first and first is known[1] is known[2] and (first.rows.start, first.rows.stop) == (2, 3)
    if first and is_among_themselves and mask is None and not scope.sample_proof:  # spares the host the usual way
        return self_attention(bare(q), bare(k), bare(v), first.rows, kernels, scope.team).transpose(1, 2)
    q, k, v = (wrap(x, form, scope) if form else x for x, form in zip((q, k, v), known, strict=True))
    return own(attend(q, k, v, mask, kernels, scope))


_attend_uncompiled = torch.compiler.disable(_attend_plain)


def _learn(ways: Ways, arguments: Positionals, tensors: list[Tensor], scope: Scope, turns: int) -> Recipe | None:
    """The recipe, if there is one. All ranks come to the same answer."""
    watched = [torch.clone(x) for x in tensors]
    gathers = scope.gathers
    attended = list[_Attended]()

    def record(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
        inputs = torch.clone(q), torch.clone(k), torch.clone(v)
        output = attend(q, k, v, mask, kernels, scope)
        attended.append(_Attended(inputs, mask, output.clone(), not kernels.ordered))
        return output

    copies = replace_tensors(arguments, iter(watched))
    with ways.checking(copies) as has_state, DETOUR.through(record), Witness(copies, watched) as witness:
        result = ways.split(copies)
    seen = _Seen(tensors, watched, attended, result)
    # On plain tensors, a block with state would keep this rank's tokens as if they were all.
    has_objection = witness.has_objection or has_state or scope.gathers != gathers
    recipe = None if has_objection else _recipe_of(seen, witness)
    scope.gathers = gathers
    works = recipe is not None and _passes(recipe, [ALL], ways, arguments, seen, scope)
    if scope.team.agree([not (recipe and works) or _repeats_much(recipe.work, scope)])[0]:
        return None
    assert recipe
    if turns > 1:
        streams = frozenset(x.form.rows.runs for x in tensors if isinstance(x, Split))
        parts = [Part(index, turns, streams) for index in range(turns)]
        works = _may_take_turns(recipe, seen, turns) and _passes(replace(recipe), parts, ways, arguments, seen, scope)
        recipe.parts = [] if scope.team.agree([not works])[0] else parts
    return recipe


def _recipe_of(seen: "_Seen", witness: Witness) -> Recipe:
    recipe = Recipe(witness.tables, segments=witness.segments)
    for place, rows in witness.tables.items():
        taker = rows.taker(tuple(seen.after[place].shape), seen.after[place].ndim)
        assert taker is not None  # the table has an entry for each token
        recipe.takers[place] = taker
    recipe.written = [place for place, x in enumerate(seen.after) if isinstance(x, Split) and x.origin.written]
    places = {id(x): place for place, x in enumerate(seen.after)}
    recipe.outputs = [places.get(id(output), _form(output)) for output in tensors_in(seen.result)]
    recipe.nesting = replace_tensors(seen.result, repeat(torch.empty(0)))
    return recipe


def _may_take_turns(recipe: Recipe, seen: "_Seen", turns: int) -> bool:
    """The block must have one attention among its own tokens, and make nothing that is whole."""
    shared = []
    for (q, k, v), attended in zip(recipe.attentions, seen.attended, strict=True):
        if not (q and attended.is_dense and q.rows.start == 2):
            return False
        if k or v:
            shared.append(q == k == v and attended.mask is None)
        elif attended.mask is not None and attended.mask.shape[-2:-1] != (1,):
            return False
    streams = [x for x in seen.before if isinstance(x, Split)]
    pairs = [pair for pair in zip(seen.before, seen.after, strict=True) if not isinstance(pair[0], Split)]
    are_cut = all(isinstance(x, Split) for x in tensors_in(seen.result)) and all(starmap(torch.equal, pairs))
    return shared == [True] and are_cut and min(min(x.form.rows.sizes) for x in streams) >= turns


def _repeats_much(work: Multiplications, scope: Scope) -> bool:
    """On plain tensors every rank works on the whole of a prompt, which split tensors share out."""
    share = scope.division.shares[scope.division.index] / sum(scope.division.shares)
    return scope.team.layout.share_context and work.done > _MOST_REPEATED * share * work.whole


@dataclass(frozen=True)
class _Seen:
    """What was recorded while the block ran on split tensors."""

    before: list[Tensor]  # the arguments' tensors
    after: list[Tensor]  # the copies that it got
    attended: list[_Attended]
    result: Any


def _passes(recipe: Recipe, parts: list[Part], ways: Ways, arguments: Positionals, seen: _Seen, scope: Scope) -> bool:
    """Whether this rank's trial on plain tensors gives the same results, part by part."""
    plain = recipe.plain([torch.clone(x) for x in seen.before])
    try:
        for part in parts:
            with ways.checking(arguments), swapped(scope, "team", None):  # a trial that goes astray exchanges nothing
                _try(recipe, part, ways, arguments, recipe.cut(seen.before, plain, part), seen)
    except Exception:
        return False
    return True


def _try(recipe: Recipe, part: Part, ways: Ways, arguments: Positionals, plain: list[Tensor], seen: _Seen) -> None:
    """Completes the recipe. Raises if the block does anything else on plain tensors."""
    waiting = list(seen.attended)
    recipe.attentions = []

    check = partial(_check, is_same_size=part.count == 1)

    def mine(x: Tensor) -> Tensor:
        return part.of(x.local, x.form.rows) if isinstance(x, Split) else x

    def hand_back(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
        attended = waiting.pop(0)
        forms = list[Form | None]()
        for found, expected in zip((q, k, v), attended.inputs, strict=True):
            # A linear layer cuts a long prompt that it gets whole. On plain tensors that stays whole.
            stayed_whole = found is not q and isinstance(expected, Split) and found.shape == expected.shape
            if not stayed_whole:
                check(found, mine(expected))
            forms.append(None if stayed_whole else _form(expected))
        if mask is not None or attended.mask is not None:
            check(mask, None if attended.mask is None else mine(attended.mask))
            has_items = isinstance(attended.mask, Split) or (
                mask is not None and len(mask) == len(attended.inputs[0]) > 1
            )
            if has_items and isinstance(attended.mask, Split) != all(form and form.rows.stop == 1 for form in forms):
                raise RuntimeError("the mask and the keys are not cut alike")
        recipe.attentions.append(forms)
        return mine(attended.output).clone()

    with DETOUR.through(hand_back):
        result, recipe.work = ways.trial(recipe.arguments(arguments, plain, part))
    expected = tensors_in(seen.result)
    after = recipe.cut(seen.after, recipe.plain(seen.after), part)
    for found, wanted in zip([*tensors_in(result), *plain], [*map(mine, expected), *after], strict=True):
        check(found, wanted)
    if waiting or any(_is_view_of_any(output, seen.after) for output in expected):
        raise RuntimeError("the block skipped an attention, or gave a view of an argument")


def _is_view_of_any(output: Tensor, arguments: list[Tensor]) -> bool:
    if any(output is argument for argument in arguments):
        return False
    memory = own(output).untyped_storage()
    return any(own(argument).untyped_storage() is memory for argument in arguments)


def _check(found: Tensor | None, expected: Tensor | None, is_same_size: bool) -> None:
    """Raises unless they are equal but for rounding, which may depend on a tensor's strides and its size."""
    assert found is not None and expected is not None
    if found.shape != expected.shape or found.dtype != expected.dtype:
        raise RuntimeError("the block gave another shape")
    if not torch.equal(found, expected):
        rounding = 4 * torch.finfo(found.dtype).eps * expected.abs().amax()
        is_far = is_same_size and not (found - expected).abs().amax() <= rounding
        if is_far or error_of(found, expected) > rounding_of(found.dtype) / 2:
            raise RuntimeError("the block gave other values")

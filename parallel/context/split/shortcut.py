"""Runs blocks on plain tensors of this rank's tokens, where a trial shows that to give what split tensors give.

That takes the host less time, and torch.compile can see the whole block. The first block of each kind and size
runs on split tensors, under a witness. It then runs again on plain ones, with its attentions' results handed back to
it. If the witness had no objection and every rank got the same results, such blocks take the shortcut from then on.
Both runs are thrown away, so that a first job has the same bits as the next.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...common.aliases import Positionals
from ...common.closeness import error_of, rounding_of
from ...common.survey import outline
from ...common.swapping import swapped
from ..exchange import Team
from .attention import Kernels, attend
from .tensor import Form, Scope, Split, contiguous_form, settled, wrap
from .witness import Witness

_MAX_KNOWN = 256
_MOST_REPEATED = 1.1
_EXTRA_RUN = 24  # times the size of its largest argument, for a block's trial or proof
Room = Callable[[], float]  # gives the bytes that this rank could still use
# Surrounds a run of a block, on those arguments, that is thrown away. Afterwards all is as if it had not run.
Checking = Callable[[Any, Positionals], AbstractContextManager]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Kernels], Tensor]


class Detour(threading.local):
    """While `attend` is set, whoever intercepts the model's attention must call it."""

    attend: Attend | None = None

    @contextmanager
    def through(self, attend: Attend) -> Iterator[None]:
        self.attend = attend
        try:
            yield
        finally:
            self.attend = None


DETOUR = Detour()


class Multiplications(NamedTuple):
    """Multiplications in one block's linear layers."""

    done: int = 0  # on this rank
    whole: int = 0  # on one GPU


class Ways(Protocol):
    """The ways in which one block can run, given its arguments."""

    @property
    def is_compiled(self) -> bool: ...

    def checking(self, arguments: Positionals) -> AbstractContextManager: ...

    def split(self, arguments: Positionals) -> Any: ...

    def trial(self, arguments: Positionals) -> tuple[Any, Multiplications]:
        """On plain tensors, after `split`."""

    def plain(self, arguments: Positionals, work: Multiplications) -> Any:
        """The same, but compiled if that was asked for."""


@dataclass(frozen=True)
class _Attended:
    inputs: tuple[Tensor, ...]  # copies of q, k and v
    mask: Tensor | None
    output: Tensor


@dataclass
class _Recipe:
    takers: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # for tables, by their place
    written: list[int] = field(default_factory=list)  # the places of the streams that the block writes to
    attentions: list[list[Form | None]] = field(default_factory=list)  # of each one's q, k and v; None if whole
    outputs: list[Form | None] = field(default_factory=list)
    work: Multiplications = field(default_factory=Multiplications)

    def plain(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.takers.get(place, _own)(tensor) for place, tensor in enumerate(tensors)]


def _own(x: Tensor) -> Tensor:
    return x.local if isinstance(x, Split) else x


def _form(x: Tensor) -> Form | None:
    return contiguous_form(tuple(x.shape), x.dtype, x.device, x.form.rows) if isinstance(x, Split) else None


def _tensors(value: Any, found: list[Tensor]) -> Hashable:
    """Adds the tensors in nested lists and tuples to `found`, and describes the whole."""
    if isinstance(value, Tensor):
        found.append(settled(value))
        return found[-1].form if isinstance(found[-1], Split) else (value.shape, value.dtype)
    if type(value) in (list, tuple):
        return tuple([_tensors(item, found) for item in value])
    if type(value) is dict:  # ComfyUI's options, in which a model may tell its blocks where things lie
        return tuple([(name, outline(item, 2)) for name, item in value.items() if name != "block_index"])
    return outline(value)


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested lists and tuples."""
    found: list[Tensor] = []
    _tensors(value, found)
    return found


def replace_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same nested lists and tuples, with other tensors."""
    if isinstance(value, Tensor):
        return next(tensors)
    return type(value)([replace_tensors(item, tensors) for item in value]) if type(value) in (list, tuple) else value


def has_room(room: Room, tensors: Sequence[Tensor], scope: Scope) -> bool:
    """Whether all ranks have the memory to run a block once more. On a full card, Windows would go on in RAM."""
    needed = _EXTRA_RUN * max((x.numel() * x.itemsize for x in tensors), default=0)
    return not scope.team.agree([room() < needed])[0]


class Shortcuts:
    """For one model, layout and setting."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._recipes: dict[Hashable, _Recipe | None] = {}

    def agree(self, team: Team) -> None:
        """Call it before each forward. If the ranks have not learnt the same, all start afresh."""
        most, minus_least = team.agree([len(self._recipes), -len(self._recipes)])
        if most != -minus_least or most >= _MAX_KNOWN:
            self._recipes.clear()

    def run(self, kind: Hashable, ways: Ways, arguments: Positionals, scope: Scope) -> Any:
        """`kind` is equal for blocks that do the same with the same arguments."""
        tensors: list[Tensor] = []
        key = kind, _tensors(arguments, tensors)
        if key not in self._recipes:
            # A card takes so long over a block that it has no room to repeat that the host's time is no matter.
            may_learn = any(isinstance(x, Split) for x in tensors) and has_room(self._room, tensors, scope)
            self._recipes[key] = _learn(ways, arguments, tensors, scope) if may_learn else None
        recipe = self._recipes[key]
        return ways.split(arguments) if recipe is None else _follow(recipe, ways, arguments, tensors, scope)


def _follow(recipe: _Recipe, ways: Ways, arguments: Positionals, tensors: list[Tensor], scope: Scope) -> Any:
    plain = recipe.plain(tensors)
    if ways.is_compiled:
        # torch would compile the block anew for each mix of parts that do and do not begin where their storage does.
        for place, (part, whole) in enumerate(zip(plain, tensors, strict=True)):
            if part is not whole and part.storage_offset() and place not in recipe.written:
                plain[place] = part.clone()
    with DETOUR.through(partial(_attend_plain, iter(recipe.attentions), scope)):
        result = ways.plain(replace_tensors(arguments, iter(plain)), recipe.work)
    for place in recipe.written:
        stream = tensors[place]
        assert isinstance(stream, Split)
        stream.origin.written = True
    outputs = tensors_in(result)
    given = {id(own): tensor for own, tensor in zip(plain, tensors, strict=True)}
    for place, (output, form) in enumerate(zip(outputs, recipe.outputs, strict=True)):
        if id(output) in given:
            outputs[place] = given[id(output)]
        elif form:
            outputs[place] = wrap(output.contiguous(), form, scope)
    return replace_tensors(result, iter(outputs))


@torch.compiler.disable
def _attend_plain(
    forms: Iterator[list[Form | None]],
    scope: Scope,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kernels: Kernels,
) -> Tensor:
    q, k, v = (wrap(x, form, scope) if form else x for x, form in zip((q, k, v), next(forms), strict=True))
    return _own(attend(q, k, v, mask, kernels, scope))


def _learn(ways: Ways, arguments: Positionals, tensors: list[Tensor], scope: Scope) -> _Recipe | None:
    """The recipe, if there is one. All ranks come to the same answer."""
    watched = [torch.clone(x) for x in tensors]
    gathers = scope.gathers
    attended = list[_Attended]()

    def record(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
        inputs = torch.clone(q), torch.clone(k), torch.clone(v)
        output = attend(q, k, v, mask, kernels, scope)
        attended.append(_Attended(inputs, mask, output.clone()))
        return output

    copies = replace_tensors(arguments, iter(watched))
    with ways.checking(copies), DETOUR.through(record), Witness(watched) as witness:
        result = ways.split(copies)
    recipe = None
    if not witness.has_objection and scope.gathers == gathers:
        seen = _Seen([torch.clone(x) for x in tensors], watched, attended, result)
        recipe = _by_trial(ways, arguments, seen, witness, scope)
    scope.gathers = gathers
    return None if scope.team.agree([recipe is None])[0] else recipe


def _by_trial(ways: Ways, arguments: Positionals, seen: "_Seen", witness: Witness, scope: Scope) -> _Recipe | None:
    """The recipe, if this rank's trial on plain tensors gives the same results."""
    recipe = _Recipe()
    for place, rows in witness.tables.items():
        taker = rows.taker(tuple(seen.after[place].shape), seen.after[place].ndim)
        assert taker is not None  # the table has an entry for each token
        recipe.takers[place] = taker
    try:
        with ways.checking(arguments), swapped(scope, "team", None):  # a trial that goes astray then exchanges nothing
            _try(recipe, ways, arguments, seen)
    except Exception:
        return None
    return None if _repeats_much(recipe.work, scope) else recipe


def _repeats_much(work: Multiplications, scope: Scope) -> bool:
    """On plain tensors every rank works on the whole of a prompt, which split tensors share out."""
    share = scope.division.shares[scope.division.index] / sum(scope.division.shares)
    return scope.team.layout.share_context and work.done > _MOST_REPEATED * share * work.whole


@dataclass(frozen=True)
class _Seen:
    """What was recorded while the block ran on split tensors."""

    before: list[Tensor]  # the arguments' tensors
    after: list[Tensor]
    attended: list[_Attended]
    result: Any


def _try(recipe: _Recipe, ways: Ways, arguments: Positionals, seen: _Seen) -> None:
    """Completes the recipe. Raises if the block does anything else on plain tensors."""
    waiting = list(seen.attended)

    def hand_back(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
        attended = waiting.pop(0)
        forms = list[Form | None]()
        for found, expected in zip((q, k, v), attended.inputs, strict=True):
            # A linear layer cuts a long prompt that it gets whole. On plain tensors that stays whole.
            stayed_whole = found is not q and isinstance(expected, Split) and found.shape == expected.shape
            if not stayed_whole:
                _check(found, expected)
            forms.append(None if stayed_whole else _form(expected))
        if mask is not None or attended.mask is not None:
            _check(mask, attended.mask)
        recipe.attentions.append(forms)
        return _own(attended.output)

    recipe.written = [place for place, x in enumerate(seen.after) if isinstance(x, Split) and x.origin.written]
    plain = recipe.plain(seen.before)
    with DETOUR.through(hand_back):
        result, recipe.work = ways.trial(replace_tensors(arguments, iter(plain)))
    found = tensors_in(result)
    expected = tensors_in(seen.result)
    for own, other in zip([*found, *plain], [*expected, *recipe.plain(seen.after)], strict=True):
        _check(own, other)
    if waiting or any(_is_view_of_any(output, seen.after) for output in expected):
        raise RuntimeError("the block skipped an attention, or gave a view of an argument")
    recipe.outputs = [_form(output) for output in expected]


def _is_view_of_any(output: Tensor, arguments: list[Tensor]) -> bool:
    if any(output is argument for argument in arguments):
        return False
    memory = _own(output).untyped_storage()
    return any(_own(argument).untyped_storage() is memory for argument in arguments)


def _check(found: Tensor | None, expected: Tensor | None) -> None:
    """Raises unless they are equal but for rounding, which may depend on how a tensor lies in memory."""
    assert found is not None and expected is not None
    expected = _own(expected)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        raise RuntimeError("the block gave another shape")
    if not torch.equal(found, expected):
        rounding = 4 * torch.finfo(found.dtype).eps * expected.abs().amax()
        if not (found - expected).abs().amax() <= rounding or error_of(found, expected) > rounding_of(found.dtype) / 2:
            raise RuntimeError("the block gave other values")

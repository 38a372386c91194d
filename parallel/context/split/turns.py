"""Hides a block's exchange behind its linear layers, by running it on parts of this rank's tokens in turn.

Each part runs as far as the block's attention, starts sending its keys, and waits there. The attention then runs for
all of them. What is left of the block is put off until the next one begins, where each part first finishes the last
block and then starts the next. So one part's keys travel while another part runs all of its linear layers.

Any other use of a split tensor finishes the block first. A part waits in a thread of its own, which runs only while the
rank's own thread waits for it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from ...common.aliases import Positionals
from ...common.layout import split
from ..attention import gather
from .attention import DETOUR, Kernels
from .bare import bare
from .recipe import Part, Recipe, Ways, replace_tensors, tensors_in
from .tensor import Form, Scope, Split, wrap

_TOKENS = 2  # their dimension in attention


@cache
def _thread(rank: int, part: int, device: torch.device) -> ThreadPoolExecutor:
    prepare = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, f"Lockstep's part {part}", prepare)


class _Abandoned(BaseException):
    """Ends a part whose forward has ended."""


@dataclass
class _PartsRun:
    """One block's run on one part."""

    ways: Ways
    part: Part
    arguments: Positionals
    forms: Iterator[list[Form | None]]
    from_it: SimpleQueue = field(default_factory=SimpleQueue)
    to_it: SimpleQueue = field(default_factory=SimpleQueue)

    def resume(self, go: Callable[[], Any]) -> Any:
        """Gives what the block hands to its attention, or else its result."""
        with self.ways.on_the_shortcut(self.arguments, is_last=self.part.index == self.part.count - 1):
            go()
            answer = self.from_it.get()
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def run(self) -> None:
        try:
            with torch.inference_mode(), DETOUR.through(self._attend):
                self.from_it.put(self.ways.plain(self.arguments))
        except BaseException as error:
            self.from_it.put(error)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
        if next(self.forms)[1] is None:  # the keys are a prompt's
            return kernels.plain(q, k, v, mask)
        self.from_it.put((bare(q), bare(k), bare(v), kernels))
        out = self.to_it.get()
        if out is None:
            raise _Abandoned
        return out


class Unfinished:
    """A block whose parts wait for their attention's results to be handed to them."""

    def __init__(self, scope: Scope, outputs: list[Tensor]) -> None:
        self._scope = scope
        self._outputs = outputs
        self.runs: list[_PartsRun] = []
        self.attended: list[Tensor] = []

    def __call__(self) -> None:
        while self.runs:
            self.finish_a_part()
        self._scope.unfinished = None

    def finish_a_part(self) -> None:
        run = self.runs.pop(0)
        results = tensors_in(run.resume(partial(run.to_it.put, self.attended.pop(0))))
        for result, output in zip(results, self._outputs, strict=True):
            assert isinstance(output, Split)
            place = run.part.of(output.local, output.form.rows)
            if place.data_ptr() != result.data_ptr():
                place.copy_(bare(result))

    def abandon(self) -> None:
        for run in self.runs:
            run.to_it.put(None)
        self._scope.unfinished = None


def in_turns(recipe: Recipe, ways: Ways, arguments: Positionals, tensors: list[Tensor], scope: Scope) -> Any:
    """The block's result, whose values come when `scope.unfinished` is called."""
    # The model's own code may change a whole argument before this block has ended.
    plain = [x.clone() if x is given else x for x, given in zip(recipe.plain(tensors), tensors, strict=True)]
    outputs = [tensors[form] if isinstance(form, int) else _blank(form, scope) for form in recipe.outputs]
    last = scope.unfinished
    if last and not (isinstance(last, Unfinished) and len(last.runs) == len(recipe.parts)):
        last()
    block = Unfinished(scope, outputs)
    attention = _AttentionInTurns(next(forms[0] for forms in recipe.attentions if forms[1]), scope)
    try:
        for part in recipe.parts:
            if isinstance(last, Unfinished) and last.runs:
                last.finish_a_part()
            own = recipe.arguments(arguments, recipe.cut(tensors, plain, part), part)
            run = _PartsRun(ways, part, own, iter(recipe.attentions))
            block.runs.append(run)
            thread = _thread(scope.division.index, part.index, attention.form.device)
            attention.send(part, *run.resume(partial(thread.submit, run.run)))
        scope.unfinished = None
        block.attended = attention.results()
    except BaseException:
        block.abandon()
        if isinstance(last, Unfinished):
            last.abandon()
        raise
    scope.unfinished = block
    return replace_tensors(recipe.nesting, iter(outputs))


def _blank(form: Form | None, scope: Scope) -> Split:
    assert form, "no output of a block that runs in turns is whole"
    return wrap(torch.empty(form.rows.local_shape(form.shape), dtype=form.dtype, device=form.device), form, scope)


class _AttentionInTurns:
    """The keys come in another order than the tokens', which makes no difference without a mask."""

    def __init__(self, form: Form | None, scope: Scope) -> None:
        assert form
        self.form = form
        self._scope = scope
        heads = form.shape[1]
        self._groups = split(heads, [1] * min(heads, scope.team.layout.chunks))
        self._queries: list[Tensor] = []
        self._keys: list[list[Callable[[], Tensor]]] = [[] for _ in self._groups]  # by group, and then by part

    def send(self, part: Part, q: Tensor, k: Tensor, v: Tensor, kernels: Kernels) -> None:
        team = self._scope.team
        sizes = [sum(map(len, part.spans(self.form.rows, member))) for member in range(team.context.size)]
        self._kernels = kernels
        self._queries.append(q)
        groups = [x.permute(2, 0, 1, 3).split_with_sizes(self._groups, 2) for x in (k, v)]
        for arrivals, both in zip(self._keys, zip(*groups, strict=True), strict=True):
            arrivals.append(gather(team, team.context, torch.stack(both, 1), sizes))

    def results(self) -> list[Tensor]:
        """By part. The first group of heads attends while the last part's other keys still travel."""
        q = torch.cat(self._queries, _TOKENS)
        out = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
        for own, result in zip(*(x.split_with_sizes(self._groups, 1) for x in (q, out)), strict=True):
            k, v = torch.cat([arrival() for arrival in self._keys.pop(0)]).permute(1, 2, 3, 0, 4)
            result.copy_(self._kernels.plain(own, k, v, None))
        return list(out.split_with_sizes([part.shape[_TOKENS] for part in self._queries], _TOKENS))

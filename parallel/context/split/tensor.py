"""The split tensor: it reports the whole shape and strides, and holds only this rank's tokens.

Model code therefore sees ordinary sizes. An operation with a rule runs on the tokens at hand. One without gathers its
operands and runs whole on every rank, which is slow but right. If that operation is a view or writes to its operand,
the operand is *joined*: the tensor that it is a view of is made whole, and from then on all views of that tensor
stand for views of the whole one, so that no write is lost.

All ranks must run the same operations on the same shapes, under `torch.inference_mode`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.aliases import Function, Keywords, Positionals
from ..exchange import Team
from .bare import bare
from .rows import Division, Rows, Shape, orders
from .rulebook import find_rules
from .rules import Instead, MakeWhole, Operand, Operation, Step, Values, Way, is_view_of

_MAX_STEPS = 50_000
_CUDNN = torch.ops.aten.cudnn_convolution.default
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


class NeedsMemory(RuntimeError):
    """Something asked for the address of a split tensor, as a hand-written kernel does."""


class WouldGather(Exception):
    """An operation has no rule, in a scope that refuses to gather. The message names it."""


class SampleChecks(Protocol):
    """Hears of results for which ranks have exchanged something. proof.py has the one kind."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Any, out: Tensor) -> None: ...

    def operation(self, op: OpOverload, values: Sequence[Any], keywords: Sequence[str], result: Any) -> None: ...


@dataclass
class Scope:
    """What the split tensors of one forward share."""

    team: Team
    attend: Callable[..., Tensor]  # stands for torch's scaled_dot_product_attention
    items: int = 0  # the size of the batch, if that is cut in place of the tokens
    gathers: int = 0
    crossings: int = 0  # operations with a rule in which a token's result depended on other tokens
    refuses_gathers: bool = False  # whether an operation that has no rule raises WouldGather
    refuses_kernels: bool = False  # whether another library's operator raises NeedsMemory in place of gathering
    sample_proof: SampleChecks | None = None
    unfinished: Callable[[], None] | None = None  # ends the last block, which turns.py may leave until it is needed

    def __post_init__(self) -> None:
        self.division = Division(self.team.context.index, tuple(self.team.shares))


@dataclass(frozen=True, eq=False)
class Form:
    """All that decides how an operation on a split tensor runs. Equal forms are one object, which hashes quickly."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    rows: Rows


find_form = lru_cache(maxsize=_MAX_STEPS)(Form)


class Split(Tensor):
    local: Tensor  # its dimensions lie in memory in the same order as the whole tensor's would
    form: Form
    scope: Scope
    root: "Split | None" = None  # what this is a view of
    offset = 0  # in bytes, from the start of the root
    whole: Tensor | None = None  # set on a root once it has been joined
    written = False  # set on a root once it has been written to

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Sequence[type], args: Positionals = (), kwargs: Keywords | None = None
    ) -> Any:
        values, keywords = ([*args, *kwargs.values()], tuple(kwargs)) if kwargs else (list(args), ())
        try:
            key = (id(op), keywords, *map(_describe, values))
        except _Joined:
            return call_with(op, [tree_map_only(Split, settled, value) for value in values], keywords)
        step = _STEPS.get(key)
        if step is None:
            if len(_STEPS) > _MAX_STEPS:
                _STEPS.clear()
            step = _STEPS[key] = _decide(op, values, keywords)
        return step(values)

    @property
    def origin(self) -> "Split":
        """The root, or this tensor if it is no view."""
        return self if self.root is None else self.root

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Models ask for the dtype that a tensor has already in every attention, so that gets a short cut."""
        other = args[0] if len(args) == 1 and not kwargs else None
        if type(other) is Split and other.form.dtype == self.form.dtype:
            return self
        return super().to(*args, **kwargs)

    def as_subclass(self, kind: type) -> Tensor:  # type: ignore[override]
        """torch asks for this when another operand, such as a GGUF weight, is of a class that its results inherit."""
        return self

    def data_ptr(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsMemory("a kernel asked for the memory of a tensor that is spread over the GPUs")

    __dlpack__ = untyped_storage = data_ptr

    def tolist(self) -> list:
        return gathered(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return join(self).numpy(force=force)

    def __repr__(self, **_: str) -> str:  # type: ignore[override]
        return f"Split({list(self.shape)}, {self.form.rows})"


_STEPS: dict[Hashable, Step] = {}
_make = Tensor._make_wrapper_subclass
_forbid_address = torch._C._set_throw_on_mutable_data_ptr


def wrap(local: Tensor, form: Form, scope: Scope) -> Split:
    x = _make(Split, form.shape, form.strides, dtype=form.dtype, device=form.device)
    _forbid_address(x)
    x.local = local if type(local) is Tensor else bare(local)
    x.form = form
    x.scope = scope
    return x


@lru_cache(maxsize=1024)
def contiguous_form(shape: Shape, dtype: torch.dtype, device: torch.device, rows: Rows) -> Form:
    return find_form(shape, torch.empty(shape, device="meta").stride(), dtype, device, rows)


@lru_cache(maxsize=1024)
def _dealing(shape: Shape, start: int, stop: int, division: Division) -> tuple[Rows, Callable[[Tensor], Tensor]]:
    tokens = shape[start:stop]
    rows = Rows.simplest(start, tokens, division.deal(torch.Size(tokens).numel()), division)
    take = rows.taker(shape, len(shape))
    assert take is not None
    return rows, take


def cut(whole: Tensor, start: int, stop: int, scope: Scope) -> Split:
    """A copy of a tensor that every rank has, with the dimensions from `start` up to `stop` as its token axes."""
    rows, take = _dealing(tuple(whole.shape), start, stop, scope.division)
    local = take(bare(whole)).clone(memory_format=torch.contiguous_format)
    return wrap(local, contiguous_form(tuple(whole.shape), whole.dtype, whole.device, rows), scope)


def from_band(band: Tensor, rows: Rows, order: Shape, scope: Scope) -> Split:
    """The tensor of which this rank has that band. Its dimensions lie in memory in that order."""
    shape = (*band.shape[: rows.start], *rows.tokens, *band.shape[rows.stop :])
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    if not band.permute(order).is_contiguous():
        band = torch.empty_permuted(band.shape, order, dtype=band.dtype, device=band.device).copy_(band)
    return wrap(band, find_form(shape, strides, band.dtype, band.device, rows), scope)


def settled(x: Tensor) -> Tensor:
    """A tensor whose memory may be used."""
    if isinstance(x, Split) and x.scope.unfinished:
        x.scope.unfinished()
    return resolved(x)


def resolved(x: Tensor) -> Tensor:
    """The whole tensor that a joined one stands for. Others are returned as they are."""
    if not isinstance(x, Split):
        return x
    whole = x.origin.whole
    if whole is None:
        return x
    view = whole.new_empty(0, dtype=x.dtype)
    return view.set_(whole.untyped_storage(), x.offset // x.dtype.itemsize, x.form.shape, x.form.strides)


def gathered(x: Tensor) -> Tensor:
    """The whole tensor, for reading."""
    x = settled(x)
    if not isinstance(x, Split):
        return x
    x.scope.gathers += 1
    rows = x.form.rows
    mine = x.local.movedim(rows.start, 0)
    row_shape = mine.shape[1:]
    as_bytes = mine.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)  # gloo sends no fp8
    as_bytes = as_bytes.view(rows.mine, row_shape.numel() * x.dtype.itemsize)
    everyone = x.scope.team.context.gather(as_bytes, 0, rows.sizes)
    if not rows.in_order:
        everyone = everyone.index_select(0, orders(rows, x.device)[1])
    whole = everyone.view(-1).view(x.dtype).view(-1, *row_shape).movedim(0, rows.start).reshape(x.shape)
    # Results take their layout from their operands', so the copy keeps the order of the dimensions in memory.
    if x.is_contiguous():
        return whole.contiguous()
    strides = torch.empty_like(_meta(x)).stride()
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(whole)


def join(x: Split) -> Tensor:
    root = x.origin
    if root.whole is None:
        root.whole = gathered(root)
        root.written = True
    return settled(x)


class _Joined(Exception):
    """An operand has been made whole since it was made."""


def _describe(value: Any) -> Hashable:
    kind: type = type(value)
    if kind is Split:
        if value.scope.unfinished:
            value.scope.unfinished()
        if value.origin.whole is not None:
            raise _Joined
        return value.form
    if kind is int:
        return value
    if kind is list:
        # Floats in a list are factors, which decide the result's shape.
        return tuple([item if type(item) is float else _describe(item) for item in value])
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return kind if kind is float else (kind, value)


def call_with(op: Function, values: Values | Positionals, keywords: Sequence[str]) -> Any:
    positional = len(values) - len(keywords)
    return op(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def _meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _aliasing(op: OpOverload, count: int, keywords: Sequence[str]) -> "list[torch._C.AliasInfo | None]":
    """For each value of a call, the schema's word on whether it is viewed or written to; else None."""
    by_name = {argument.name: argument.alias_info for argument in op._schema.arguments}
    return list(by_name.values())[: count - len(keywords)] + [by_name[name] for name in keywords]


def _decide(op: OpOverload, values: Values, keywords: tuple[str, ...]) -> Step:
    if op is _SDPA:
        return lambda values: call_with(_scope_of(values).attend, values, keywords)
    if op._schema.name.startswith("aten::new_"):  # these take only the dtype and the device from their operand
        return lambda values: call_with(op, [values[0].local, *values[1:]], keywords)
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} changes the shape of a tensor that is spread over the GPUs")
    rules = find_rules(op)
    call = _on_meta(op, values, keywords) if rules else None
    answer = next(filter(None, (rule(call) for rule in rules)), None) if call else None
    if call and isinstance(answer, Way):
        step = _by_rule(call, answer)
        return _crossing(step, op, keywords) if answer.crosses else step
    if isinstance(answer, Instead):
        return _crossing(answer.run, op, keywords)
    if call and isinstance(answer, MakeWhole):
        return _joining_first(op, keywords, call.operands.index(answer.operand))
    if not rules and _is_composite(op):
        return lambda values: call_with(op.decompose, values, keywords)
    return _whole(op, keywords, _aliasing(op, len(values), keywords))


def _crossing(step: Step, op: OpOverload, keywords: tuple[str, ...]) -> Step:
    def counted(values: Values) -> Any:
        scope = _scope_of(values)
        scope.crossings += 1
        result = step(values)
        if scope.sample_proof:
            scope.sample_proof.operation(op, values, keywords, result)
        return result

    return counted


@cache
def _is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _tensors(values: Values) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _scope_of(values: Values) -> Scope:
    for value in values:
        for item in value if type(value) is list else (value,):
            if type(item) is Split:
                return item.scope
    raise AssertionError("torch came here for a split tensor")


def _on_meta(op: OpOverload, values: Values, keywords: tuple[str, ...]) -> Operation | None:
    """None if the operation cannot run on meta tensors. Run whole, it then gives its result or its own error."""

    def operand(x: Tensor, written: bool) -> Operand:
        return Operand(_meta(x), x.form.rows if isinstance(x, Split) else None, x.device, written)

    described = []
    for value, alias in zip(values, _aliasing(op, len(values), keywords), strict=True):
        written = bool(alias and alias.is_write)
        described.append(tree_map_only(Tensor, partial(operand, written=written), value))
    metas = tree_map_only(Operand, lambda operand: operand.meta, described)
    metas = tree_map_only(torch.device, lambda _: torch.device("meta"), metas)
    try:
        results = _tensors([call_with(_cudnn_on_meta if op is _CUDNN else op, metas, keywords)])
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        return None
    operands = [leaf for leaf in tree_leaves(described) if isinstance(leaf, Operand)]
    return Operation(op, described, keywords, operands, results)


def _cudnn_on_meta(x: Tensor, weight: Tensor, padding: Shape, stride: Shape, dilation: Shape, *rest: Any) -> Tensor:
    """torch has no meta kernel for it."""
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(padding), rest[0])


def _refuse_if_asked(op: OpOverload, values: Values) -> None:
    if _scope_of(values).refuses_gathers:
        raise WouldGather(op._schema.name)


def _whole(op: OpOverload, keywords: tuple[str, ...], aliasing: "list[torch._C.AliasInfo | None]") -> Step:
    def step(values: Values) -> Any:
        if op.namespace != "aten" and _scope_of(values).refuses_kernels:
            raise NeedsMemory(f"{op} is a kernel of its own")
        _refuse_if_asked(op, values)
        for value, alias in zip(values, aliasing, strict=True):
            if alias:
                tree_map_only(Split, join, value)
        return call_with(op, tree_map_only(Split, gathered, values), keywords)

    return step


def _joining_first(op: OpOverload, keywords: tuple[str, ...], number: int) -> Step:
    def step(values: Values) -> Any:
        _refuse_if_asked(op, values)
        tree_map_only(Split, join, _tensors(values)[number])
        return call_with(op, values, keywords)

    return step


def _by_rule(call: Operation, way: Way) -> Step:
    """Runs a rule's way, and gives each result its form and, if it is a view, its root."""
    call = replace(call, results=way.results or call.results)
    device = _device_of_results(call)
    written = [place for place, value in enumerate(call.values) if isinstance(value, Operand) and value.written]
    if written:
        return _writing(call, way, written)
    source = call.operands[0].meta
    finishers = [_finisher(meta, rows, device, source) for meta, rows in zip(call.results, way.rows, strict=True)]
    run = way.run
    is_idle = not way.crosses and not all(rows.mine for rows in way.rows)
    if is_idle and not is_view_of(call.results[0], source):
        shapes = [(rows.local_shape(meta.shape), meta.dtype) for meta, rows in zip(call.results, way.rows, strict=True)]
        run = partial(_nothing, shapes, device)
    returns = call.op._schema.returns
    single = len(returns) == 1 and str(returns[0].type) == "Tensor"

    def step(values: Values) -> Any:
        first = values[0]
        scope = first.scope if type(first) is Split else _scope_of(values)
        parts = run(values)
        if single:
            return finishers[0](parts if isinstance(parts, Tensor) else parts[0], first, scope)
        results = [finish(part, first, scope) for finish, part in zip(finishers, parts, strict=True)]
        return results if len(returns) == 1 else tuple(results)

    return step


def _device_of_results(call: Operation) -> torch.device:
    own = next(operand.device for operand in call.operands if operand.rows)
    named = call.argument("device")
    return own if named is None else torch.empty(0, device=named).device  # which has a number, where "cuda" has none


def _nothing(results: list[tuple[Shape, torch.dtype]], device: torch.device, values: Values) -> list[Tensor]:
    """Stands for an operation on a rank that owns no tokens, for few kernels take an empty tensor."""
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in results]


def _writing(call: Operation, way: Way, written: list[int]) -> Step:
    has_tokens = call.values[written[0]].rows.mine > 0
    returns = len(call.op._schema.returns)

    def step(values: Values) -> Any:
        targets = [values[place] for place in written]
        for target in targets:
            target.origin.written = True
        if has_tokens:
            way.run(values)
        if returns > 1:
            return tuple(targets)
        return targets[0] if returns else None

    return step


def _finisher(meta: Tensor, rows: Rows, device: torch.device, source: Tensor) -> Callable[..., Tensor]:
    """What makes one result of a rule a split tensor, from its local part, the first operand and the scope."""
    shape = tuple(meta.shape)
    strides = meta.stride()
    if not meta.numel():
        return lambda *_: torch.empty(shape, dtype=meta.dtype, device=device)
    local_shape = rows.local_shape(shape)
    if is_view_of(meta, source):
        form = find_form(shape, strides, meta.dtype, device, rows)
        offset = int(meta.storage_offset()) * meta.dtype.itemsize

        def view(local: Tensor, viewed: Split, scope: Scope) -> Tensor:
            x = wrap(local if local.shape == local_shape else local.view(local_shape), form, scope)
            x.root = viewed.origin
            x.offset = viewed.offset + offset
            return x

        return view
    if meta.is_contiguous() or len(rows.tokens) > 1:
        form = contiguous_form(shape, meta.dtype, device, rows)

        def dense(local: Tensor, _: Tensor, scope: Scope) -> Tensor:
            local = local.contiguous()
            return wrap(local if local.shape == local_shape else local.view(local_shape), form, scope)

        return dense
    form = find_form(shape, strides, meta.dtype, device, rows)
    order = meta.dim_order()

    def permuted(local: Tensor, _: Tensor, scope: Scope) -> Tensor:
        if not local.permute(order).is_contiguous():
            local = torch.empty_permuted(local_shape, order, dtype=local.dtype, device=device).copy_(local)
        return wrap(local, form, scope)

    return permuted

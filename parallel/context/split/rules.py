"""How each kind of operation runs on a rank's own tokens. An operation without a rule gathers, in tensor.py.

A rule sees an operation once for each combination of shapes, on meta tensors, which have already given the results'
whole shapes. It answers with a `Way`; with `Instead`, if its results are whole; with `MakeWhole`, to have one operand
made whole first; or with None, for no rule. spatial.py and reductions.py have the rules that need other ranks' tokens.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...common.aliases import Function
from .rows import Rows, between, joined, unchanged

Values = list[Any]  # an operation's arguments, with the values of its keywords last
Step = Callable[[Values], Any]  # from those to its result
OnPart = Callable[[Tensor, Values], Tensor]  # the same, with a plain tensor in place of the first
_local = attrgetter("local")


def is_view_of(result: Tensor, operand: Tensor) -> bool:
    return result.untyped_storage() is operand.untyped_storage()


@dataclass(frozen=True, eq=False)
class Operand:
    meta: Tensor  # of the whole shape
    rows: Rows | None  # None if every rank has all of it
    device: torch.device
    written: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.meta.shape)


@dataclass(frozen=True)
class Operation:
    """One operation. `values` are its arguments and then its keywords, with an Operand for each tensor."""

    op: OpOverload
    values: Values
    keywords: tuple[str, ...]
    operands: list[Operand]
    results: list[Tensor]  # on the meta device

    @cached_property
    def _names(self) -> list[str]:
        """The parameter's name for each of `values`."""
        positional = len(self.values) - len(self.keywords)
        return [argument.name for argument in self.op._schema.arguments[:positional]] + list(self.keywords)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {argument.name: argument.default_value for argument in self.op._schema.arguments}

    def argument(self, name: str, values: Values | None = None) -> Any:
        """One rule serves calls whose floats differ, so to read a float, pass that call's real `values`."""
        return (values or self.values)[self._names.index(name)] if name in self._names else self._defaults.get(name)

    def on_part(self, **changes: Any) -> OnPart:
        """The operation with a plain tensor in place of its first value, and with those arguments changed."""
        names = self._names[1:]
        return lambda part, values: self.op(part, **dict(zip(names, values[1:], strict=True)) | changes)

    def running(self, converters: dict[Operand, Callable[[Tensor], Tensor]]) -> Step:
        """The operation itself, with each of those operands converted first."""
        op = self.op._op
        keywords = self.keywords
        positional = len(self.values) - len(self.keywords)
        steps: list[tuple[int, Function]] = []
        for place, value in enumerate(self.values):
            if isinstance(value, Operand) and converters.get(value, unchanged) is not unchanged:
                steps.append((place, converters[value]))
            elif isinstance(value, list) and value and isinstance(value[0], Operand):
                steps.append((place, _for_each([converters.get(item, unchanged) for item in value])))

        def run(values: Values) -> Any:
            for place, convert in steps:
                values[place] = convert(values[place])
            if keywords:
                return op(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
            return op(*values)

        return run


def _for_each(converters: list[Callable[[Tensor], Tensor]]) -> Callable[[list[Tensor]], list[Tensor]]:
    return lambda tensors: [convert(tensor) for convert, tensor in zip(converters, tensors, strict=True)]


@dataclass(frozen=True)
class Way:
    run: Step  # from the call's real values to this rank's part of its results
    rows: Sequence[Rows]  # for each result
    results: list[Tensor] | None = None  # in place of the call's, whose layout a meta kernel may have got wrong
    crosses: bool = False  # whether a token's result depends on others. A rank that has none then runs it too


@dataclass(frozen=True)
class Instead:
    run: Step  # from the call's real values to its whole results


@dataclass(frozen=True)
class MakeWhole:
    operand: Operand


Answer = Way | Instead | MakeWhole | None
Rule = Callable[[Operation], Answer]


def first_alone(call: Operation, rows: Rows) -> Answer:
    """The operation on the first operand's own tokens, where the others are weights or indices."""
    first, *others = call.operands
    for other in others:
        if other.rows:
            return MakeWhole(other)
    return Way(call.running({first: _local}), [rows] * len(call.results))


def _side_by_side(call: Operation, shape: Sequence[int], untouched: int = 0, extra: Operand | None = None) -> Answer:
    """All operands broadcast to `shape`, whose last `untouched` dimensions must not hold tokens.

    The operand `extra` has two more dimensions at its end, as a table of rotations does.
    """

    def aligned(operand: Operand) -> Rows | None:
        return operand.rows and operand.rows.moved(len(shape) + 2 * (operand is extra) - len(operand.shape))

    def can_lead(rows: Rows | None) -> bool:
        return bool(rows and rows.tokens == tuple(shape[rows.start : rows.stop]))

    written = [operand for operand in call.operands if operand.written]
    rows = next(filter(can_lead, map(aligned, written or call.operands)), None)
    if rows is None or rows.stop > len(shape) - untouched:
        return None
    converters: dict[Operand, Callable[[Tensor], Tensor]] = {}
    for operand in call.operands:
        if aligned(operand) == rows:
            converters[operand] = _local
        elif operand.rows:
            return MakeWhole(operand)
        elif operand.written:
            return None
        elif operand.shape:
            take = rows.taker(operand.shape, len(shape) + 2 * (operand is extra))
            if take is None:
                return None
            converters[operand] = take
    return Way(call.running(converters), [rows] * len(call.results))


def pointwise(call: Operation) -> Answer:
    """A copy to another device is split only if it goes to a card, for some links cannot gather from RAM."""
    device = call.argument("device")
    if device is not None and torch.device(device) != call.operands[0].device and call.operands[0].device.type != "cpu":
        return None
    return _side_by_side(call, (call.results or [call.operands[0].meta])[0].shape)


def modulated_norm(call: Operation) -> Answer:
    """comfy-kitchen's adaLN: a norm of the last dimension, then a scale and a shift that broadcast."""
    return _side_by_side(call, call.operands[0].shape, untouched=1)


def rotary(call: Operation) -> Answer:
    """comfy-kitchen's RoPE, on queries or on queries and keys, and with or without a norm."""
    shape = call.operands[0].shape
    table = call.argument("freqs_cis")
    rotated = call.operands[: call.operands.index(table)]
    answer = _side_by_side(call, shape, untouched=1, extra=table)
    if isinstance(answer, Way) and answer.rows:
        rows = answer.rows[0]
        if any(operand.shape[rows.start : rows.stop] != rows.tokens for operand in rotated):
            return None
    return answer


def last_dimensions(call: Operation) -> Answer:
    """Norms, linear layers and padding, which mix values only along the last dimensions."""
    x = call.operands[0]
    mixed = len(call.argument("normalized_shape") or [0])
    if pad := call.argument("pad"):
        mixed = max((place // 2 + 1 for place, amount in enumerate(pad) if amount), default=0)
    if x.rows is None or x.rows.stop > len(x.shape) - mixed:
        return None
    return first_alone(call, x.rows)


def product_and_sum(call: Operation) -> Answer:
    """comfy-kitchen's linear layers and LoRAs, which may add their result to an operand with a row for each token."""
    x = call.operands[0]
    added = call.argument("residual") or call.argument("base")
    if added is None:
        return last_dimensions(call)
    if x.rows is None or x.rows.stop == len(x.shape) or added.shape[:-1] != x.shape[:-1]:
        return None
    for other in call.operands[1:]:
        if other.rows and (other is not added or other.rows != x.rows):
            return MakeWhole(other)
    take = _local if added.rows else x.rows.taker(added.shape, len(x.shape))
    assert take is not None  # the shapes are equal
    return Way(call.running({x: _local, added: take}), [x.rows])


def along_channels(call: Operation) -> Answer:
    """comfy-kitchen's IA3 and OFT, whose other operands are weights."""
    x = call.argument("x")
    if x.rows is None or x.rows.start <= call.argument("channel_axis") % len(x.shape) < x.rows.stop:
        return None
    others = [MakeWhole(other) for other in call.operands if other.rows and other is not x]
    return others[0] if others else Way(call.running({x: _local}), [x.rows])


def matrix_product(call: Operation) -> Answer:
    left, right = call.operands
    if min(len(left.shape), len(right.shape)) < 2:
        return None
    shape = call.results[0].shape
    if left.rows and left.rows.stop < len(left.shape):
        by_matrix_rows = left.rows.start == len(left.shape) - 2
        if by_matrix_rows or len(right.shape) == 2:
            return first_alone(call, left.rows.moved(len(shape) - len(left.shape)))
    return _side_by_side(call, shape, untouched=2)


def dimensions(call: Operation, ndim: int) -> list[int]:
    """Those that the call names. If it names none, it works on all."""
    named = call.argument("dim") if call.argument("dims") is None else call.argument("dims")
    named = [named] if isinstance(named, int) else named or range(ndim)
    return [dim % ndim for dim in named]


def along_dimensions(call: Operation) -> Answer:
    """Reductions, softmax, indexing and the like, along dimensions that hold no tokens."""
    x = call.operands[0]
    dims = dimensions(call, len(x.shape)) if x.rows else []
    if x.rows is None or any(x.rows.start <= dim < x.rows.stop for dim in dims):
        return None
    dropped = call.results[0].ndim < len(x.shape)
    return first_alone(call, x.rows.moved(-sum(dim < x.rows.start for dim in dims) if dropped else 0))


def pieces(call: Operation) -> Answer:
    """Slices and splits. Along the first token axis, each rank keeps what it owns of each piece."""
    x = call.operands[0]
    if x.rows is None or dimensions(call, len(x.shape)) != [x.rows.start]:
        return along_dimensions(call)
    if call.argument("step") not in (None, 1):
        return None
    rows = x.rows
    stride = math.prod(x.rows.tokens[1:])
    first = slice(call.argument("start"), None).indices(rows.tokens[0])[0] * stride
    owners = []
    spans = []
    for result in call.results:
        tokens = result.shape[rows.start : rows.stop]
        last = first + math.prod(tokens)
        runs = between(rows.runs, first, last)
        owners.append(Rows.simplest(rows.start, tokens, runs, rows.division) if last > first else rows)
        spans.append((rows.owned_before(first), rows.owned_before(last) - rows.owned_before(first)))
        first = last
    return Way(lambda values: [values[0].local.narrow(rows.start, *span) for span in spans], owners)


def reshape(call: Operation) -> Answer:
    x = call.operands[0]
    (result,) = call.results
    if x.rows is None or result.dtype != x.meta.dtype:
        return None
    rows = x.rows.reshaped(x.shape, tuple(result.shape))
    if rows is None:
        return None
    shape = rows.local_shape(result.shape)
    if is_view_of(result, x.meta):
        return Way(lambda values: values[0].local.view(shape), [rows])
    return Way(lambda values: values[0].local.clone(memory_format=torch.contiguous_format).view(shape), [rows])


def permute(call: Operation) -> Answer:
    x = call.operands[0]
    if x.rows is None:
        return None
    # Each dimension of the probe has its own number as its size.
    probe = torch.empty(tuple(range(len(x.shape))), device="meta")
    order = list(call.op(probe, *call.values[1:]).shape)
    start = order.index(x.rows.start)
    if order[start:][: len(x.rows.tokens)] != list(range(x.rows.start, x.rows.stop)):
        return None
    return first_alone(call, x.rows.moved(start - x.rows.start))


def grow(call: Operation) -> Answer:
    """`expand` and `repeat`, where the token axes keep their sizes."""
    x = call.operands[0]
    (result,) = call.results
    rows = x.rows and x.rows.moved(result.ndim - len(x.shape))
    if rows is None or tuple(result.shape[rows.start : rows.stop]) != rows.tokens:
        return None
    if call.argument("repeats") is not None:
        return first_alone(call, rows)
    shape = rows.local_shape(result.shape)
    return Way(lambda values: values[0].local.expand(shape), [rows])


def as_complex_or_real(call: Operation) -> Answer:
    x = call.operands[0]
    (result,) = call.results
    if x.rows is None or x.rows.stop > min(result.ndim, len(x.shape)):
        return None
    return first_alone(call, x.rows)


def concatenate(call: Operation) -> Answer:
    """`cat` and `stack`. Along the first token axis the runs are joined, and a whole operand is dealt out."""
    (result,) = call.results
    rows = next(operand.rows for operand in call.operands if operand.rows)
    ndim = len(call.operands[0].shape)
    dim = call.argument("dim") % result.ndim
    stacking = result.ndim > ndim
    if any(len(operand.shape) != ndim or operand.written for operand in call.operands) or rows.start < dim < rows.stop:
        return None
    along_tokens = dim == rows.start and not stacking
    converters: dict[Operand, Callable[[Tensor], Tensor]] = {}
    runs: list[tuple[int, int]] = []
    for operand in call.operands:
        wanted = rows
        tokens = operand.shape[rows.start : rows.stop]
        if along_tokens:
            fits = operand.rows and (operand.rows.start, operand.rows.tokens) == (rows.start, tokens)
            if operand.rows and fits:
                wanted = operand.rows
            else:
                wanted = Rows(dim, tokens, rows.division.deal(math.prod(tokens)), rows.division)
            runs += wanted.runs
        if operand.rows and operand.rows != wanted:
            return MakeWhole(operand)
        take = _local if operand.rows else wanted.taker(operand.shape, ndim)
        assert take is not None  # the meta tensors were joined, so the sizes fit
        converters[operand] = take
    if along_tokens:
        rows = Rows.simplest(dim, result.shape[rows.start : rows.stop], joined(runs), rows.division)
    elif stacking and dim <= rows.start:
        rows = rows.moved(1)
    return Way(call.running(converters), [rows])


def noise_like(call: Operation) -> Answer:
    """Every rank draws all of it, as one GPU would. What it is added to then takes its own tokens."""
    (x,) = call.operands
    draw = call.on_part()
    strides = torch.empty_like(x.meta).stride()
    blank = partial(torch.empty_strided, x.shape, strides, dtype=x.meta.dtype, device=x.device)
    return Instead(lambda values: draw(blank(), values))


RULES: dict[Rule, str] = {
    pointwise: "_to_copy alias clone copy_ detach empty_like fill_ full_like ones_like zero_ zeros_like",
    last_dimensions: """constant_pad_nd layer_norm linear native_layer_norm pad rms_norm _fused_rms_norm gemv_awq_w4a16
        quantize_int8_rowwise""",
    product_and_sum: "int8_linear loha_bypass lokr_bypass lora_bypass",
    along_channels: "channel_scale oft_apply",
    matrix_product: "bmm matmul mm",
    along_dimensions: """_fft_c2c _fft_c2r _fft_r2c _softmax all amax amin any argmax cumsum flip glu index_select
        linalg_vector_norm log_softmax max mean min norm prod roll select softmax sort std sum topk unbind var
        var_mean""",
    pieces: "chunk slice split split_with_sizes",
    reshape: "_unsafe_view flatten reshape squeeze unflatten unsqueeze view",
    permute: "movedim permute t transpose",
    grow: "expand repeat",
    as_complex_or_real: "view_as_complex view_as_real",
    concatenate: "cat stack",
    modulated_norm: "adaln rms_adaln",
    noise_like: "rand_like randn_like",
}

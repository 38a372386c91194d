"""Rules for norms and reductions over tokens. Each rank sums its own, in fp32 at least, and only the sums travel.

Every rank then combines the same figures in the same order, so all get the same bits.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .rules import Answer, Call, Instead, Rule, Values, Way, dimensions, first_alone
from .spatial import laid_out_as_on_its_device


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _moments(local: Tensor, dims: list[int]) -> Tensor:
    """The mean along those dimensions, stacked on the sum of the squared distances from it."""
    wide = _wide(local.dtype)
    count = math.prod(local.shape[dim] for dim in dims)
    mean = local.sum(dims, keepdim=True, dtype=wide) / max(1, count)
    if local.dtype == wide:
        squares = (local - mean).square_().sum(dims, keepdim=True)
    else:  # a card does this without a wide copy, and fp32 has digits to spare for the difference
        squares = torch.linalg.vector_norm(local, dim=dims, keepdim=True, dtype=wide).square() - count * mean.square()
    return torch.stack([mean, squares.clamp_(min=0)])


def _pooled(moments: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """The moments of all values, from each member's [members, 2, ...] and the numbers of values behind them."""
    mean = sum(own[0] * (count / sum(counts)) for own, count in zip(moments, counts, strict=True))
    squares = sum(own[1] + (own[0] - mean).square() * count for own, count in zip(moments, counts, strict=True))
    assert isinstance(mean, Tensor) and isinstance(squares, Tensor)
    return mean, squares


def _group_norm(call: Call) -> Answer:
    x, *others = call.operands
    rows = x.rows
    if rows is None or any(other.rows for other in others) or not x.meta.numel():
        return None
    if rows.stop == 1:
        return first_alone(call, rows)
    if rows.start < 2:
        return None
    batch, channels, *sides = x.shape
    groups = call.argument("num_groups")
    positions = math.prod(sides)
    counts = [size * positions // math.prod(rows.tokens) for size in rows.sizes]
    by_channel = (batch, channels, *[1] * len(sides))

    def run(values: Values) -> Tensor:
        split = values[0]
        local = split.local
        weight, bias, eps = (call.argument(name, values) for name in ("weight", "bias", "eps"))
        moments = split.scope.team.context.gather(_moments(local, list(range(2, local.ndim)))[None])
        means, squares = _pooled(moments.view(len(counts), 2, batch, groups, -1), counts)
        mean = means.mean(2, keepdim=True)
        variance = (squares / positions + (means - mean).square()).mean(2, keepdim=True)
        scale = (variance + eps).rsqrt().expand_as(means)
        if weight is not None:
            scale = scale * weight.view(groups, -1)
        shift = -mean * scale
        if bias is not None:
            shift = shift + bias.view(groups, -1)
        return torch.addcmul(shift.reshape(by_channel), local, scale.reshape(by_channel), out=torch.empty_like(local))

    return Way(run, [rows], results=[laid_out_as_on_its_device(call)], crosses=True)


def _batch_norm(call: Call) -> Answer:
    """With running statistics, it treats each position alone."""
    rows = call.operands[0].rows
    if rows is None or call.argument("training") or rows.start <= 1 < rows.stop:
        return None
    return first_alone(call, rows)


def _reduction(reduce: Callable[[Call, Values, list[int]], list[Tensor]]) -> Rule:
    """For one that takes in all token axes. Its results are whole."""

    def rule(call: Call) -> Answer:
        x, *others = call.operands
        if x.rows is None or others or not x.meta.is_floating_point() or not x.meta.numel():
            return None
        if call.argument("dtype") not in (None, x.meta.dtype, _wide(x.meta.dtype)):
            return None
        dims = dimensions(call, len(x.shape))
        if not set(range(x.rows.start, x.rows.stop)) <= set(dims):
            return None

        def run(values: Values) -> Tensor | tuple[Tensor, ...]:
            found = zip(reduce(call, values, dims), call.results, strict=True)
            results = tuple(result.reshape(meta.shape).to(meta.dtype) for result, meta in found)
            return results if len(results) > 1 else results[0]

        return Instead(run)

    return rule


def _from_all(values: Values, own: Tensor) -> Tensor:
    return values[0].scope.team.context.gather(own[None])


def _sum(call: Call, values: Values, dims: list[int]) -> list[Tensor]:
    local = values[0].local
    return [_from_all(values, local.sum(dims, dtype=_wide(local.dtype))).sum(0)]


def _mean(call: Call, values: Values, dims: list[int]) -> list[Tensor]:
    (total,) = _sum(call, values, dims)
    return [total / math.prod(values[0].shape[dim] for dim in dims)]


def _spread(call: Call, values: Values, dims: list[int]) -> list[Tensor]:
    """`var` and `std`, with or without the mean."""
    x = values[0]
    rows = x.form.rows
    count = math.prod(x.shape[dim] for dim in dims)
    counts = [size * count // math.prod(rows.tokens) for size in rows.sizes]
    mean, squares = _pooled(_from_all(values, _moments(x.local, dims)), counts)
    correction = call.argument("correction", values)
    if correction is None:
        correction = call.argument("unbiased") is not False
    variance = squares / max(0, count - correction)
    spread = variance.sqrt() if "std" in call.op._schema.name else variance
    return [spread, mean][: len(call.results)]


def _extreme(call: Call, values: Values, dims: list[int]) -> list[Tensor]:
    local = values[0].local
    is_largest = "max" in call.op._schema.name
    pick = torch.amax if is_largest else torch.amin
    if not local.numel():
        local = local.new_full([size or 1 for size in local.shape], -math.inf if is_largest else math.inf)
    return [pick(_from_all(values, pick(local, dims)), 0)]


RULES: dict[Rule, str] = {
    _group_norm: "group_norm",
    _batch_norm: "batch_norm",
    _reduction(_sum): "sum",
    _reduction(_mean): "mean",
    _reduction(_spread): "std std_mean var var_mean",
    _reduction(_extreme): "amax amin",
}

"""Rules for norms and reductions over tokens. Each rank sums its own, in fp32 at least, and only the sums travel.

Every rank then combines the same figures in the same order, so all get the same bits.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .rules import Answer, Instead, Operation, Rule, Values, Way, dimensions, first_alone
from .spatial import laid_out_as_on_its_device


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _from_all(values: Values, own: Tensor) -> Tensor:
    """Each member's tensor, stacked."""
    group = values[0].scope.team.context
    return group.share(own.reshape(-1), [own.numel()] * group.size)().view(group.size, *own.shape)


def _sums(local: Tensor, dims: list[int]) -> Tensor:
    """Of the values along those dimensions, stacked on that of their squares. In fp64, which a variance needs."""
    wide = _wide(local.dtype)
    total = local.sum(dims, keepdim=True, dtype=wide)
    if local.dtype != wide:  # a card does this without a wide copy, and fp32 has digits to spare
        norm = torch.linalg.vector_norm(local, dim=dims, keepdim=True, dtype=wide)
        return torch.stack([total, norm.square_()]).double()
    share = 1 / max(1, math.prod([local.shape[dim] for dim in dims]))
    around_the_mean = torch.sub(local, total, alpha=share).square_().sum(dims, keepdim=True)
    sums = torch.stack([total, around_the_mean]).double()
    total, squares = sums.unbind()
    squares.addcmul_(total, total, value=share)
    return sums


def _mean_and_variance(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    mean, of_squares = (sums / count).unbind()
    return mean, torch.addcmul(of_squares, mean, mean, value=-1).clamp_(min=0)


def _group_norm(call: Operation) -> Answer:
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
    count = math.prod(sides) * channels // groups
    by_channel = (batch, channels, *[1] * len(sides))
    dims = list(range(2, len(x.shape)))
    result = laid_out_as_on_its_device(call)
    order = result.dim_order()

    def run(values: Values) -> Tensor:
        local = values[0].local
        weight, bias, eps = (call.argument(name, values) for name in ("weight", "bias", "eps"))
        sums = _from_all(values, _sums(local, dims).view(2, batch, groups, -1))
        mean, variance = _mean_and_variance(sums.sum((0, 4)).unsqueeze(-1), count)
        scale = variance.add_(eps).rsqrt_()
        scale = scale.expand(-1, -1, channels // groups) if weight is None else scale * weight.view(groups, -1)
        shift = -mean * scale if bias is None else torch.addcmul(bias.view(groups, -1), mean, scale, value=-1)
        shift, scale = torch.stack([shift, scale]).to(_wide(local.dtype)).view(2, *by_channel).unbind()
        out = torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device)
        return torch.addcmul(shift, local, scale, out=out)

    return Way(run, [rows], results=[result], crosses=True)


def _batch_norm(call: Operation) -> Answer:
    """With running statistics, it treats each position alone."""
    rows = call.operands[0].rows
    if rows is None or call.argument("training") or rows.start <= 1 < rows.stop:
        return None
    return first_alone(call, rows)


def _reduction(reduce: Callable[[Operation, Values, list[int]], list[Tensor]]) -> Rule:
    """For one that takes in all token axes. Its results are whole."""

    def rule(call: Operation) -> Answer:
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


def _sum(call: Operation, values: Values, dims: list[int]) -> list[Tensor]:
    local = values[0].local
    return [_from_all(values, local.sum(dims, dtype=_wide(local.dtype))).sum(0)]


def _mean(call: Operation, values: Values, dims: list[int]) -> list[Tensor]:
    (total,) = _sum(call, values, dims)
    return [total / math.prod(values[0].shape[dim] for dim in dims)]


def _spread(call: Operation, values: Values, dims: list[int]) -> list[Tensor]:
    """`var` and `std`, with or without the mean."""
    x = values[0]
    count = math.prod(x.shape[dim] for dim in dims)
    mean, variance = _mean_and_variance(_from_all(values, _sums(x.local, dims)).sum(0), count)
    correction = call.argument("correction", values)
    if correction is None:
        correction = call.argument("unbiased") is not False
    variance = variance * count / max(0, count - correction)
    spread = variance.sqrt() if "std" in call.op._schema.name else variance
    return [spread, mean][: len(call.results)]


def _extreme(call: Operation, values: Values, dims: list[int]) -> list[Tensor]:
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

"""Runs a function that needs plain tensors, such as a layer or a fused product, on this rank's tokens.

Any operand that has a row for each token is cut with them.
"""

import inspect
from collections.abc import Callable, Collection
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from ...common.aliases import Function
from .tensor import Form, Split, contiguous_form, gathered, settled, wrap


def on_rows(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The result of a function that treats each vector along the last dimension alone, and needs plain tensors.

    The operands broadcast to the shape of the first that is split, but for their widths.
    """
    tensors = [settled(x) for x in operands]
    x = next((x for x in tensors if isinstance(x, Split)), None)
    own = None if x is None or x.form.rows.stop == len(x.form.shape) else [_rows_of(other, x) for other in tensors]
    if x is None or own is None or any(part is None for part in own):
        return function(*map(gathered, tensors))
    rows = x.form.rows
    if rows.mine:
        local = function(*own).contiguous()
    else:  # few kernels take an empty tensor
        blanks = [part.new_zeros([size or 1 for size in part.shape]) for part in own if part is not None]
        local = function(*blanks).narrow(rows.start, 0, 0).contiguous()
    return wrap(local, _with_width(x.form, local.shape[-1], local.dtype), x.scope)


def _rows_of(other: Tensor, x: Split) -> Tensor | None:
    """This rank's part of an operand that goes with `x`, or None if it does not broadcast to that."""
    if isinstance(other, Split) and other.form.rows == x.form.rows and other.form.shape[:-1] == x.form.shape[:-1]:
        return other.local
    if other.ndim < 2:
        return gathered(other)
    fits = other.ndim == x.ndim and all(
        size in (1, full) for size, full in zip(other.shape, x.shape[:-1], strict=False)
    )
    take = x.form.rows.taker(tuple(other.shape), x.ndim) if fits else None
    return take and take(gathered(other))


@lru_cache(maxsize=4096)
def _with_width(form: Form, width: int, dtype: torch.dtype) -> Form:
    return contiguous_form((*form.shape[:-1], width), dtype, form.device, form.rows)


def by_rows(function: Function, per_token: Collection[str]) -> Function:
    """`per_token` names the parameters that may have a row for each token. All others are weights."""
    signature = inspect.signature(function)

    @wraps(function)
    def product(*args: Any, **kwargs: Any) -> Any:
        if not any(type(value) is Split for value in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = {name: settled(value) for name, value in call.arguments.items() if isinstance(value, Tensor)}
        rows = {name: value for name, value in given.items() if name in per_token}
        call.arguments.update({name: gathered(value) for name, value in given.items() if name not in rows})

        def run(*own: Tensor) -> Tensor:
            call.arguments.update(zip(rows, own, strict=True))
            return function(*call.args, **call.kwargs)

        return on_rows(run, *rows.values())

    return product

"""Runs a hand-written product on this rank's tokens. Any operand that has a row for each token is cut with them."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ...common.loose import Function
from .tensor import Split, gathered, on_rows, settled


def by_rows(function: Function, per_token: Collection[str]) -> Function:
    """`per_token` names the parameters that may have a row for each token. All others are weights."""
    signature = inspect.signature(function)

    @functools.wraps(function)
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

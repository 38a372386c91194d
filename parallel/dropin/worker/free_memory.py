"""A choice that a model or a patch makes by free memory must be the same on all ranks, for it may select exchanges."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management as management
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...common.aliases import Function
from ...common.swapping import wrapped
from ...context.split.tensor import Scope
from ...pool.seams import PIN_BUDGET, Seam
from .kernels import CHOICES

# These manage a rank's own memory, and do not all ask at the same places.
_MANAGERS = (
    "comfy.model_management",
    "comfy.model_patcher",
    "comfy.model_prefetch",
    "comfy.pinned_memory",
    "comfy.ops",
    __package__,
)


@contextmanager
def agreeing(splitter: Any) -> Iterator[None]:
    """Within this, ComfyUI's answers about memory are the least among the ranks."""
    with ExitStack() as stack:
        stack.enter_context(Seam.WORKERS_FREE_MEMORY.wrapped(partial(_ask, splitter)))
        if hasattr(management, PIN_BUDGET):
            stack.enter_context(wrapped(management, PIN_BUDGET, partial(_ask, splitter)))
        yield


def _ask(splitter: Any, stock: Function, *args: Any, **kwargs: Any) -> Any:
    answer = stock(*args, **kwargs)
    asker = sys._getframe(2).f_globals.get("__name__", "")
    return answer if asker.startswith(_MANAGERS) else least(splitter.scope, answer)


def least(scope: Scope | None, answer: Any) -> Any:
    """The ranks' least figure, flag or tuple of those. Inside a kernel, each rank keeps its own answer."""
    if scope is None or CHOICES.in_kernel:
        return answer
    figures, structure = tree_flatten(answer)
    scope.gathers += 1  # as with a gather, the block then takes no shortcut
    agreed = scope.team.agree([-int(figure) for figure in figures])
    return tree_unflatten([type(own)(-figure) for own, figure in zip(figures, agreed, strict=True)], structure)

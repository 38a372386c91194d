"""A node's attention override, made to work on split tensors.

It gets the split tensors themselves, so whatever it does with tokens or heads is right. One that cannot take them is a
kernel, such as Sage. That gets whole sequences, in order, for some of the heads. A kernel that keeps something from
call to call gets all heads in one call, as it does on one GPU.
"""

from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...common.errors import LockstepError
from ...context.split.tensor import Scope, Split, gathered
from ..changes.code import describe
from ..changes.snapshots import Snapshot, reachable
from .kernels import Attention, split_attention


class OverrideKind(IntEnum):
    """What an override has been found to be."""

    PYTHON = 0
    KERNEL = 1
    KERNEL_WITH_STATE = 2


class Override:
    """For one forward. Each call is tried as the present kind, and moves on to the next if that does not do."""

    def __init__(self, override: Attention, scope: Scope, kind: OverrideKind) -> None:
        self._override = override
        self._scope = scope
        self.kind = OverrideKind(scope.team.agree([kind])[0])
        self._has_been_watched = False  # as a kernel
        self._is_dense = any(word in describe(override).lower() for word in ("sage", "flash"))

    def __call__(self, function: Attention, *args: Any, **kwargs: Any) -> Tensor:
        as_kernel = partial(
            split_attention(partial(self._override, function), is_override=True, is_dense=self._is_dense), *args
        )
        if self.kind is OverrideKind.KERNEL and self._has_been_watched:
            return as_kernel(**kwargs)
        if self.kind is OverrideKind.KERNEL_WITH_STATE or not any(type(value) is Split for value in args):
            return self._override(function, *tree_map_only(Split, gathered, args), **kwargs)
        before = Snapshot(enumerate(reachable([self._override], (), skipping=(torch.nn.Module,))))
        result = self._as_python(function, args, kwargs) if self.kind is OverrideKind.PYTHON else None
        if result is None:
            before.restore()
            self.kind = OverrideKind.KERNEL
            if self._scope.items and not self._is_dense:  # it may treat the prompts differently, so it must get all
                self.kind = OverrideKind.KERNEL_WITH_STATE
                return self(function, *args, **kwargs)
            self._has_been_watched = True
            result = as_kernel(**kwargs)
            # A set that grows is a log, which says each thing once.
            changed = [number for number in before.changes() if type(before.holders[number].value) is not set]
            if self._scope.team.agree([bool(changed)])[0]:
                before.restore()
                self.kind = OverrideKind.KERNEL_WITH_STATE
                return self(function, *args, **kwargs)
        return result

    def _as_python(self, function: Attention, args: tuple, kwargs: dict) -> Tensor | None:
        self._scope.refuses_kernels = True
        try:
            return self._override(function, *args, **kwargs)
        except (LockstepError, torch.OutOfMemoryError):
            raise
        except Exception:
            return None
        finally:
            self._scope.refuses_kernels = False

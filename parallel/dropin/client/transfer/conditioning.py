"""Conditioning travels once in a run, and later calls refer to it."""

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from ....common.aliases import Positionals

_MOST_BYTES = 256 * 2**20
_MOST_OF_A_SHAPE = 4


class ConditioningCache:
    """Our copy of the conditioning that the workers hold. It goes by value, for ComfyUI copies it at each step."""

    def __init__(self) -> None:
        # By shape, dtype and device, with the most recently used last
        self._by_kind: dict[Positionals, dict[str, Tensor]] = defaultdict(dict)
        self._numbers = itertools.count()
        self._used: set[str] = set()
        self._new: dict[str, Tensor] = {}

    def key_of(self, tensor: Tensor) -> str:
        alike = self._by_kind[tensor.shape, tensor.dtype, tensor.device]
        key = next((key for key, other in alike.items() if torch.equal(other, tensor)), None)
        if key is None:
            key = f"conditioning {next(self._numbers)}"
            alike[key] = self._new[key] = tensor.detach().clone()
        alike[key] = alike.pop(key)
        self._used.add(key)
        return key

    def changes(self) -> tuple[dict[str, Tensor], list[str]]:
        """What the workers must add and drop before the calls that have been packed since this was last asked."""
        if not self._used:  # a later round of the same calls
            return {}, []
        dropped = []
        total = sum(tensor.nbytes for alike in self._by_kind.values() for tensor in alike.values())
        for alike in self._by_kind.values():
            for key in [key for key in alike if key not in self._used]:
                if len(alike) > _MOST_OF_A_SHAPE or total > _MOST_BYTES:
                    total -= alike.pop(key).nbytes
                    dropped.append(key)
        new = self._new
        self._new = {}
        self._used = set()
        return new, dropped

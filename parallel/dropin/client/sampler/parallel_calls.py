"""Makes a step's independent calls of the model reach the pool together, so that they can run on different ranks.

Those are its guidance branches, areas, context windows and the parts of its batch. ComfyUI makes them in batches, one
after another, so its step runs twice. In the rehearsal each batch is cut into pieces, which are packed and get nothing
back. All are then sent, and in the second run each piece gets its result. The padding, the cutting and the blending
thus stay ComfyUI's own.

In some models an item's result depends on the others in its batch. So the first batch of each kind runs abridged, both
whole and in pieces, and the two must agree.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from comfy.conds import CONDConstant
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....common.aliases import Options
from ....common.closeness import error_of, rounding_of
from ....common.errors import LockstepError, Trouble
from ....common.layout import Layout
from .sending import ForwardSender, ModelCall, Output, PackedCall

Conditions = list[Options]  # those of one prompt
Step = Callable[[Sequence[Conditions | None]], list[Tensor]]
Tree = TypeVar("Tree")


class CannotSeparate(Exception):
    """The step must be run as ComfyUI would batch it."""


class ItemsMix(CannotSeparate):
    """The model gives a batch another result than it gives the pieces."""


class _Rehearsed(Exception):
    """Leaves a call of the model that has been packed."""


@dataclass(frozen=True)
class _MixingTest:
    """Whether a kind of batch may go in pieces."""

    whole: PackedCall
    pieces: list[PackedCall]


def active(conds: Sequence[Conditions | None], time: Tensor) -> Conditions:
    """The conditions that ComfyUI runs at this time."""
    every = [condition for conditions in conds for condition in conditions or ()]
    if not any("timestep_start" in condition or "timestep_end" in condition for condition in every):
        return every
    now = float(time[0])
    return [c for c in every if c.get("timestep_end", now) <= now <= c.get("timestep_start", now)]


def _constants(conditions: Conditions) -> set[str]:
    """What ComfyUI hands to the model as it is. Every other argument has an entry for each item of the batch."""
    named = [item for condition in conditions for item in condition["model_conds"].items()]
    return {name for name, value in named if isinstance(value, CONDConstant)}


def _likeness(x: Tensor) -> tuple[bool, ...]:
    """How the items differ. A model that takes its batch's largest value mixes them only if theirs are unequal."""
    items = x.reshape(len(x), -1).float()
    figures = (items, items.amin(1), items.amax(1)) if items.numel() else ()
    return tuple(bool((figure == figure[:1]).all()) for figure in figures)


def _without_control(condition: Options) -> Options:
    """For the second run, because the ControlNet has run in the rehearsal already."""
    return {name: value for name, value in condition.items() if name != "control"}


class ParallelCalls:
    """For one step. `layout` is given if the batch is to go in parts."""

    def __init__(
        self, sender: ForwardSender, conditions: Conditions, layout: Layout | None, kinds: dict[Hashable, Hashable]
    ) -> None:
        """`kinds` lasts for the run, and holds the kind of each size of batch."""
        self._sender = sender
        self._layout = layout
        self._constants = _constants(conditions)
        self._kinds = kinds
        self._packed: dict[Hashable, PackedCall] = {}
        self._outputs: dict[Hashable, Output] | None = None  # None during the rehearsal
        self._key: Hashable = None  # of the call that is being made
        self._mixing_tests: dict[Hashable, _MixingTest] = {}

    def run(self, step: Step, conds: Sequence[Conditions | None]) -> list[Tensor]:
        """`step` must call the model through `apply_model`."""
        step(conds)
        for kind, test in self._mixing_tests.items():
            mixes = self._sender.mirror.main.history.mixes[kind] = self._mixes(test)
            if mixes:
                raise ItemsMix
        outputs = self._sender.send_together(list(self._packed.values()), self._layout)
        self._outputs = dict(zip(self._packed, outputs, strict=True))
        return step([conditions and list(map(_without_control, conditions)) for conditions in conds])

    def apply_model(self, executor: WrapperExecutor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """ComfyUI's wrapper around the denoising of one batch."""
        place = next(place for place, value in enumerate(args) if isinstance(value, dict) and "uuids" in value)
        inputs = list(args[:place])
        options = args[place]
        more = args[place + 1 :]
        keys = []
        results = []
        for key, items, own_options in self._pieces(len(x), options):
            own_x, *own_inputs = _items_of([x, *inputs], items, len(x))
            own = {name: _items_of(kwargs[name], items, len(x)) for name in kwargs.keys() - self._constants}
            keys.append(key)
            results.append(self._denoise(key, executor, own_x, *own_inputs, own_options, *more, **kwargs | own))
        if self._outputs is None and len(keys) > 1:
            kind = self._kind([x, inputs, kwargs], len(keys))
            mixes = self._sender.mirror.main.history.mixes
            if mixes.get(kind):
                raise ItemsMix
            if kind not in mixes and kind not in self._mixing_tests:
                self._denoise(kind, executor, x, *args, **kwargs)
                self._mixing_tests[kind] = _MixingTest(self._packed.pop(kind), [self._packed[key] for key in keys])
        return torch.cat(results)

    def call(self, call: ModelCall) -> Output:
        """Stands for the diffusion model. A condition that calls it twice cannot be rehearsed."""
        if self._outputs is None and self._key not in self._packed:
            self._packed[self._key] = self._sender.pack(call)
            if self._sender.is_patched:
                raise CannotSeparate
            raise _Rehearsed
        if self._outputs is None or self._key not in self._outputs:
            raise CannotSeparate
        return self._outputs.pop(self._key)

    def _pieces(self, count: int, options: Options) -> Iterator[tuple[Hashable, slice, Options]]:
        """Each part of each condition in a batch of `count`: its key, its items and its options."""
        window = getattr(options.get("context_window"), "index_list", ())
        size = count // len(options["uuids"])
        for place, (uuid, branch) in enumerate(zip(options["uuids"], options["cond_or_uncond"], strict=True)):
            for part in range(self._layout.batch if self._layout else 1):
                items = self._layout.items(part, size) if self._layout else slice(0, size)
                items = slice(place * size + items.start, place * size + items.stop)
                key = tuple(window), uuid, branch, part
                yield key, items, options | {"uuids": [uuid], "cond_or_uncond": [branch]}

    def _denoise(self, key: Hashable, executor: WrapperExecutor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._key = key
        try:
            return executor(x, *args, **kwargs)
        except _Rehearsed:
            return x
        except LockstepError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:  # an argument is made for the whole batch
            raise ItemsMix from error

    def _kind(self, arguments: list[Any], pieces: int) -> Hashable:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        size = self._sender.mirror.digest, pieces, *(x.shape for x in tensors)
        if size not in self._kinds:
            self._kinds[size] = size, *(_likeness(x) for x in tensors if x.shape[:1] == tensors[0].shape[:1])
        return self._kinds[size]

    def _mixes(self, test: _MixingTest) -> bool:
        (whole,) = self._sender.send_together([test.whole], abridged=True)
        try:
            pieces = self._sender.send_together(test.pieces, self._layout, abridged=True)
        except Trouble:
            return True
        for expected, *found in zip(*map(tree_leaves, [whole, *pieces]), strict=True):
            joined = torch.cat(found)
            if joined.shape != expected.shape or error_of(joined, expected) > 2 * rounding_of(expected.dtype):
                return True
        return False


def _items_of(value: Tree, items: slice, count: int) -> Tree:
    return tree_map_only(Tensor, lambda tensor: tensor[items] if tensor.shape[:1] == (count,) else tensor, value)

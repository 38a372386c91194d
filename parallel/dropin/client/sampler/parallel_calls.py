"""Makes a step's independent calls of the model reach the pool together, so that they can run on different ranks.

Those are its guidance branches, areas, context windows and the parts of its batch. ComfyUI makes them in batches, one
after another, so its step runs twice. In the rehearsal each batch is cut into pieces, which are packed and get nothing
back. All are then sent, and in the second run each piece gets its result. The padding, the cutting and the blending
thus stay ComfyUI's own.

In some models an item's result depends on the others in its batch. So the first batch of each kind runs abridged, both
whole and in pieces, and the two must agree.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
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
from .sending import ForwardSender, ModelCall, Output, PackedCall, Prediction, WeightsChanged

Conditions = list[Options]  # those of one prompt
Conds = Sequence[Conditions | None]  # by the prompt
Step = Callable[[Conds], list[Tensor]]
Tree = TypeVar("Tree")
_ALIKE = 0.8  # of the largest call's tokens


class Obstacle(Enum):
    """Why a step must be run as ComfyUI would batch it."""

    INSEPARABLE = auto()
    PARTS_MIX = auto()  # the model gives a batch another result than it gives its parts
    PROMPTS_MIX = auto()
    STATE = auto()  # the calls have changed something, so they must run one after another
    WEIGHTS = auto()  # a node had changed them


class _Rehearsed(Exception):
    """Leaves a call of the model that has been packed."""


@dataclass(frozen=True)
class _MixingTest:
    """Whether a kind of batch may go in pieces."""

    whole: PackedCall
    pieces: list[PackedCall]


def active(conds: Conds, time: Tensor) -> Conditions:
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
        self, sender: ForwardSender, conds: Conds, layout: Layout | None, kinds: dict[Hashable, Hashable]
    ) -> None:
        """`kinds` lasts for the run, and holds the kind of each size of batch."""
        self._sender = sender
        self._layout = layout
        self._constants = _constants([condition for conditions in conds for condition in conditions or ()])
        self._kinds = kinds
        self._known_to_mix = sender.transaction.parts.history.mixes
        self._mixing = Obstacle.PARTS_MIX if layout else Obstacle.PROMPTS_MIX
        self._packed: dict[Hashable, PackedCall] = {}
        self._outputs: dict[Hashable, Output] | None = None  # None during the rehearsal
        self._key: Hashable = None  # of the call that is being made
        self._mixing_tests: dict[Hashable, _MixingTest] = {}
        self._obstacle: Obstacle | None = None

    def run(self, step: Step, conds: Conds) -> list[Tensor] | Obstacle | Trouble:
        """`step` must call the model through `apply_model`."""
        step(conds)
        if self._obstacle:
            return self._obstacle
        for kind, test in self._mixing_tests.items():
            whole = self._send([test.whole], None, abridged=True)
            if not isinstance(whole, dict):
                return whole
            pieces = self._send(test.pieces, self._layout, abridged=True)
            if isinstance(pieces, Obstacle):
                return pieces
            self._known_to_mix[kind] = isinstance(pieces, Trouble) or _differ(
                whole[test.whole], map(pieces.get, test.pieces)
            )
            if self._known_to_mix[kind]:
                return self._mixing
        outputs = self._send(list(self._packed.values()), self._layout)
        if not isinstance(outputs, dict):
            return outputs
        self._outputs = {key: outputs[call] for key, call in self._packed.items()}
        result = step([conditions and list(map(_without_control, conditions)) for conditions in conds])
        return self._obstacle or result

    def _send(
        self, calls: Sequence[PackedCall], in_parts: Layout | None, abridged: bool = False
    ) -> dict[PackedCall, Output] | Obstacle | Trouble:
        """With `in_parts`, the calls hold the parts of each batch one after another, for that layout."""
        outputs = dict[PackedCall, Output]()
        results = []
        for group in [calls] if in_parts else _rounds(calls, len(self._sender.remote.run.budgets)):
            outcome = self._sender.send(group, in_parts, abridged)
            if isinstance(outcome, WeightsChanged):
                return Obstacle.WEIGHTS
            if not isinstance(outcome, Prediction):
                return outcome
            if outcome.writes:
                return Obstacle.STATE
            outputs |= zip(group, outcome.outputs, strict=True)
            results.append(outcome)
        for result in () if abridged else results:
            self._sender.commit(result)
        return outputs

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
        if self._outputs is None and len(keys) > 1 and not self._obstacle:
            kind = self._kind([x, inputs, kwargs], len(keys))
            if self._known_to_mix.get(kind):
                self._obstacle = self._mixing
            elif kind not in self._known_to_mix and kind not in self._mixing_tests:
                self._denoise(kind, executor, x, *args, **kwargs)
                if not self._obstacle:
                    self._mixing_tests[kind] = _MixingTest(self._packed.pop(kind), [self._packed[key] for key in keys])
        return torch.cat(results)

    def call(self, call: ModelCall, is_watched: bool) -> Output:
        """Stands for the diffusion model. A call is watched if a hook on its condition has brought a patch."""
        if self._outputs and self._key in self._outputs:
            return self._outputs.pop(self._key)
        is_repeated = self._key in self._packed
        if not (is_watched or is_repeated):
            self._packed[self._key] = self._sender.pack(call)
        if is_watched or is_repeated or self._outputs is not None or self._sender.layers_run_node_code:
            self._obstacle = Obstacle.INSEPARABLE
        raise _Rehearsed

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
            return x if self._obstacle else executor(x, *args, **kwargs)
        except _Rehearsed:
            return x
        except LockstepError:
            raise
        except (RuntimeError, ValueError, IndexError):  # an argument is made for the whole batch
            self._obstacle = self._mixing
            return x

    def _kind(self, arguments: list[Any], pieces: int) -> Hashable:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        size = self._sender.sent.digest, pieces, *(x.shape for x in tensors)
        if size not in self._kinds:
            self._kinds[size] = size, *(_likeness(x) for x in tensors if x.shape[:1] == tensors[0].shape[:1])
        return self._kinds[size]


def _differ(whole: Output, pieces: Iterable[Output | None]) -> bool:
    for expected, *found in zip(*map(tree_leaves, [whole, *pieces]), strict=True):
        joined = torch.cat(found)
        if joined.shape != expected.shape or error_of(joined, expected) > 2 * rounding_of(expected.dtype):
            return True
    return False


def _rounds(calls: Sequence[PackedCall], ranks: int) -> Iterator[Sequence[PackedCall]]:
    """Calls of about one size go together, in numbers that leave no rank idle. Those left over then share the ranks."""
    waiting = sorted(calls, key=lambda call: -call.tokens)
    while waiting:
        alike = sum(call.tokens >= _ALIKE * waiting[0].tokens for call in waiting)
        count = alike - alike % ranks or alike
        yield waiting[:count]
        waiting = waiting[count:]


def _items_of(value: Tree, items: slice, count: int) -> Tree:
    return tree_map_only(Tensor, lambda tensor: tensor[items] if tensor.shape[:1] == (count,) else tensor, value)

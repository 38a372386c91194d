"""Makes a step's independent calls of the model reach the pool together, so that they can run on different ranks.

Those are its guidance branches, areas, context windows and the parts of its batch. ComfyUI makes them one after
another, so its step runs twice. In the rehearsal each call is packed, and gets nothing back. All are then sent, and in
the second run each call gets its result. The cutting and the blending thus stay ComfyUI's own.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from comfy.conds import CONDConstant
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...parallel.common.layout import Layout
from ...parallel.common.loose import Options
from .sending import ModelCall, Output, Packed, Sender

Conditions = list[Options]  # those of one prompt
Step = Callable[[Sequence[Conditions | None]], list[Tensor]]
Tree = TypeVar("Tree")
# In ComfyUI's code for these, an item's result depends on its place in the batch. `make sweep` finds such models.
_MIXING = ("ACEStep15", "Hunyuan3Dv2_1", "SeedVR2")


class Apart(Exception):
    """The step must be run as ComfyUI would batch it."""


class _Rehearsed(Exception):
    """Leaves a call of the model that has been packed."""


def active(conds: Sequence[Conditions | None], time: Tensor) -> Conditions:
    """The conditions that ComfyUI runs at this time."""
    every = [condition for conditions in conds for condition in conditions or ()]
    if not any("timestep_start" in condition or "timestep_end" in condition for condition in every):
        return every
    now = float(time[0])
    return [c for c in every if c.get("timestep_end", now) <= now <= c.get("timestep_start", now)]


def _constants(conditions: Conditions) -> dict[str, Any]:
    """What ComfyUI hands to the model as it is. Every other argument has an entry for each item of the batch."""
    named = [item for condition in conditions for item in condition["model_conds"].items()]
    return {name: value.cond for name, value in named if isinstance(value, CONDConstant)}


def mixes_its_batch(model: BaseModel) -> bool:
    return any(kind.__name__ in _MIXING for kind in type(model).__mro__)


def items_are_independent(conditions: Conditions, count: int) -> bool:
    """Some video models take their batch for frames. A constant may also be made for the whole batch."""
    constants = _constants(conditions)
    sized = any(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in tree_leaves(constants))
    return not sized and "num_video_frames" not in constants


def _without_control(condition: Options) -> Options:
    """A ControlNet has done its work in the rehearsal."""
    return {name: value for name, value in condition.items() if name != "control"}


class Together:
    """For one step. `layout` is given if the batch is to go in parts."""

    def __init__(self, sender: Sender, conditions: Conditions, layout: Layout | None = None) -> None:
        self._sender, self._layout, self._constants = sender, layout, set(_constants(conditions))
        self._packed: dict[Hashable, Packed] = {}
        self._outputs: dict[Hashable, Output] | None = None  # None during the rehearsal
        self._key: Hashable = None  # of the call that is being made

    def run(self, step: Step, conds: Sequence[Conditions | None]) -> list[Tensor]:
        """`step` must give each condition a call of its own, through `apply_model`."""
        step(conds)
        outputs = self._sender.send(list(self._packed.values()), self._layout)
        self._outputs = dict(zip(self._packed, outputs, strict=True))
        return step([conditions and list(map(_without_control, conditions)) for conditions in conds])

    def apply_model(self, executor: WrapperExecutor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """ComfyUI's wrapper around the denoising of one condition. The last of `args` are its transformer_options."""
        *inputs, options = args
        window, results = getattr(options.get("context_window"), "index_list", ()), []
        for part in range(self._layout.batch if self._layout else 1):
            self._key = tuple(window), *options["uuids"], *options["cond_or_uncond"], part
            own_x, *own_inputs = self._own([x, *inputs], part, len(x))
            own = {name: self._own(kwargs[name], part, len(x)) for name in kwargs.keys() - self._constants}
            try:
                results.append(executor(own_x, *own_inputs, options, **kwargs | own))
            except _Rehearsed:
                results.append(own_x)
        return torch.cat(results)

    def call(self, call: ModelCall) -> Output:
        """Stands for the diffusion model. A condition that calls it twice cannot be rehearsed."""
        if self._outputs is None and self._key not in self._packed:
            self._packed[self._key] = self._sender.pack(call)
            raise _Rehearsed
        if self._outputs is None or self._key not in self._outputs:
            raise Apart
        return self._outputs.pop(self._key)

    def _own(self, value: Tree, part: int, count: int) -> Tree:
        if self._layout is None:
            return value
        items = self._layout.items(part, count)
        return tree_map_only(Tensor, lambda tensor: tensor[items] if tensor.shape[:1] == (count,) else tensor, value)

"""Names the node that keeps a model on one GPU. If it is not known which one does, none is named."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import nn
from torch.utils._pytree import tree_leaves

from ....common.aliases import Function, Options
from ....common.errors import Trouble
from ....pool.client.comfyui.graph import running_node
from ...contents import ITEMS
from ...patcher import Patcher
from ...snapshots import reachable
from ..transfer.foreign import home_of

_PATCHES = ("patches", "patches_replace", "optimized_attention_override")
_UNSENT = re.compile(r"cannot be sent to another process \((.+)\)")  # with the class of what could not


def advice_on(trouble: Trouble, patcher: Patcher, model_options: Options) -> str:
    if "one of its patches" not in str(trouble):  # any other trouble may have come without them
        return ""
    unsent = _UNSENT.search(str(trouble))
    guilty = [patch for patch in _patches(patcher, model_options) if unsent and unsent[1] in _classes_in(patch)]
    packs = {_pack(_home(patch)) for patch in guilty}
    sampler = running_node()
    makers = [node for node in sampler.upstream() if node.gives("MODEL")] if sampler else []
    suspects = [node for node in makers if _pack(node.kind.__module__) in packs]
    if len(packs) == len(suspects) == 1:
        return f"To use all GPUs, try the graph without “{suspects[0].title}”."
    return "To use all GPUs, take out the node that patches it."


def _patches(patcher: Patcher, model_options: Options) -> Iterator[Function]:
    options = model_options["transformer_options"]
    on_layers = [patch for path, patch in patcher.object_patches.items() if path.startswith("diffusion_model")]
    return filter(callable, tree_leaves([[options.get(name) for name in _PATCHES], on_layers]))


def _home(patch: Function) -> str:
    """The module in which it was written."""
    function = patch.func if isinstance(patch, partial) else getattr(patch, "__func__", patch)
    return home_of(function) or home_of(type(function)) or ""


def _pack(module: str) -> str:
    return module.partition(".")[0]


def _classes_in(patch: Function) -> set[str]:
    """The names of the classes of all that it holds."""
    held: list[Any] = []
    for holder in reachable([patch], (), skipping=(nn.Module, ModelPatcher)):
        contents = holder.read()
        held += [*contents.pop(ITEMS, ()), *contents.values()]
    return {type(value).__name__ for value in held}

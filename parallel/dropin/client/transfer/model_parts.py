"""One of ComfyUI's live models, in the two parts that travel.

The skeleton is its tree of modules with the weights. The workers keep that from run to run. The attributes are all
else: classes, settings, hooks and whatever nodes have put on a layer. They are sent for each run.
"""

import hashlib
import os
import secrets
import weakref
from dataclasses import replace
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.utils import get_attr
from torch import nn

from ....common.aliases import Patcher
from ....common.heap import paused_collector
from ....common.survey import SCALARS
from ...changes.contents import LayerHolder
from ...changes.weights import WeightWatch
from ...messages import Pickled
from ...pickles import LayerWeights, Reference, Skeleton
from .foreign import is_foreign
from .packing import Packer, is_ordinary, packing
from .reach import Reach
from .storages import Storages

_NETWORK = "diffusion_model"  # a MODEL's other children, such as its noise schedule, are small and often swapped


class History:
    """What lasts for as long as a model does. It holds nothing of the model."""

    def __init__(self) -> None:
        self.identity = secrets.token_hex(8)
        self.reach = Reach()
        self.mixes: dict[Any, bool] = {}  # whether the items of such a batch depend on each other


_HISTORIES: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


class ModelParts:
    @paused_collector()
    def __init__(self, model: nn.Module, patcher: Patcher | None, role: str, device: torch.device) -> None:
        """Without a patcher, the workers get the weights as they are now."""
        if patcher and not patcher.is_dynamic():
            patcher.unpin_all_weights()  # they are about to move, and ComfyUI's own card does not need them
        self.history = _HISTORIES.setdefault(model, History())
        children = [_NETWORK] if role == "model" else None
        self.layers = [model, *model.get_submodule(_NETWORK).modules()] if children else list(model.modules())
        self.holders = [LayerHolder(model, True, children), *map(LayerHolder, self.layers[1:])]
        self.classes = {type(layer) for layer in self.layers[role == "model" :]}  # of those that the workers run
        loaded_anew = patcher.backup if patcher and patcher.is_dynamic() else ()  # the smallest weights
        self.storages = Storages(get_attr(model, key) for key in loaded_anew)
        self._device = device
        self._skeleton = self._skeleton_of(patcher, children)
        with packing("the model"):
            outline = self._outline()
            places = self.storages.settle()
        self.weights = WeightWatch(self.layers, self.storages.writable, self.storages.on_cards)
        self.key = hashlib.sha256(outline + os.fsencode(places) + self.weights.checksum).hexdigest()

    def skeleton(self) -> Pickled:
        packer = Packer(self._device, storages=self.storages)
        packer.dump(self._skeleton)
        return packer.pickled()

    def _outline(self) -> bytes:
        """Differs whenever the skeleton's pickle would, and takes a fraction of the time. It notes every storage."""
        facts: list[Any] = []
        unusual: list[Any] = [replace(self._skeleton, layers=[])]
        for children, parameters, buffers, casts in self._skeleton.layers:
            facts.append((children, casts, *parameters, "", *buffers))
            for weight in (*parameters.values(), *buffers.values()):
                if weight is None or not is_ordinary(weight):
                    unusual.append(weight)
                    facts.append(None)
                else:
                    place = self.storages.number_of(weight), weight.storage_offset()
                    facts.append((*place, *weight.shape, weight.stride(), str(weight.dtype)))
        packer = Packer(self._device, storages=self.storages)
        packer.dump(unusual)
        return repr(facts).encode() + packer.pickled().pickle

    def references(self, first: int) -> dict[int, Reference]:
        """For the layers' weights and hooks, which patches may hold. `first` is the number of the root."""
        found: dict[int, Reference] = {}
        for number, layer in enumerate(self.layers, first):
            hooks = {name: vars(layer)[name] for name in ("_forward_hooks", "_forward_pre_hooks")}
            for name, part in (layer._parameters | layer._buffers | hooks).items():
                if part is not None:
                    found[id(part)] = "part", number, name
        return found

    def _skeleton_of(self, patcher: Patcher | None, roots_children: list[str] | None) -> Skeleton:
        places = {id(layer): place for place, layer in enumerate(self.layers)}
        layers = []
        for layer in self.layers:
            names = roots_children if roots_children and layer is self.layers[0] else layer._modules
            children = {name: places.get(id(layer._modules[name])) for name in names}
            own = vars(layer)
            casts = own.get("prev_comfy_cast_weights", own.get("comfy_cast_weights"))
            if casts == getattr(type(layer), "comfy_cast_weights", None):
                casts = None
            layers.append(LayerWeights(children, layer._parameters, layer._buffers, casts))
        if patcher is None:
            return Skeleton(layers, None, {}, [], streams="dynamic_vbars" in vars(self.layers[0]))
        merged = sorted(patcher.backup.keys() & patcher.patches.keys())
        if not is_foreign(patcher):
            return Skeleton(layers, None, {}, merged, patcher.is_dynamic())
        usual = vars(ModelPatcher(nn.Module(), patcher.load_device, patcher.offload_device))
        own = {name: value for name, value in vars(patcher).items() if name not in usual and not name.startswith("_")}
        settings = {name: value for name, value in own.items() if type(value) in SCALARS}
        return Skeleton(layers, type(patcher), settings, merged, patcher.is_dynamic())

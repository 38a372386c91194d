"""One of ComfyUI's models in a worker: loaded by ComfyUI's own recipe, patched and placed by its own manager."""

import inspect
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from unittest import mock

import comfy.hooks
import comfy.memory_management
import comfy.model_management as management
from torch import Tensor, nn

from ...common import survey
from ...common.loose import Keywords, Positionals
from ...common.messages import OpenModel, PlaceModel
from ...common.patcher import Patcher, WeightPatches, limited
from ...context.shards import Shards
from ..rank import Rank

_MAX_HOOK_GROUPS = 4  # each may have a patched copy of the weights


class Held:
    def __init__(self, call: OpenModel, recipe: Positionals) -> None:
        (loader, arguments, *index), dtype, cast_dtype = recipe
        can_choose = "disable_dynamic" in inspect.signature(loader).parameters
        keywords = {"disable_dynamic": True} if can_choose and not call.dynamic else {}
        # On another kind of card, ComfyUI's loader would choose other dtypes than the sampler's side has.
        lazily = call.dynamic and comfy.memory_management.aimdo_enabled  # such layers keep the file's dtype
        with (
            mock.patch.object(management, "unet_dtype", return_value=dtype),
            mock.patch.object(management, "unet_manual_cast", return_value=cast_dtype),
            mock.patch.object(comfy.memory_management, "aimdo_enabled", lazily),
        ):
            loaded = loader(*arguments, **keywords)
        self.name, self.dynamic = call.name, call.dynamic
        self._base: Patcher = loaded[index[0]] if index else loaded
        self.patcher: Patcher = self._base
        self.layers = dict(self._base.model.named_modules())
        model = self._base.model.diffusion_model
        self.blocks = list(survey.find_blocks(model))
        self.structure, self.samples = survey.structure(model), survey.sample_weights(model)
        self.settings = survey.settings(self._base.model)
        self.shards: Shards | None = None
        self._state: tuple[str, str] | None = None  # the patches and the placement
        self._limit = ExitStack()
        self._hook_groups: dict[Sequence[tuple[str, float]], comfy.hooks.HookGroup] = {}

    @property
    def nbytes(self) -> int:
        return int(self.patcher.loaded_size()) + (self.shards.nbytes if self.shards else 0)

    @property
    def patches_key(self) -> str:
        return self._state[0] if self._state else ""

    def patch(self, call: PlaceModel, patches: Keywords, rank: Rank) -> None:
        """Brings the patcher and the shards to the call's state. `patches` are attributes of ComfyUI's patcher."""
        self._limit.close()
        if self._state != (call.patches, call.placement):
            self.unload()
            self.patcher = self._base.clone()
            for attribute, value in patches.items():
                setattr(self.patcher, attribute, value)
            self.patcher.patches_uuid = uuid.uuid4()
            if call.placement == "shard":
                self.shards = self._shard(rank)
            self._state = call.patches, call.placement
        if call.placement == "shard" or call.parallel.weights == "offload":
            self._limit.enter_context(limited(self.patcher, 0))
        elif call.parallel.memory_gb:
            self._limit.enter_context(limited(self.patcher, call.budgets[rank.number] - call.working[rank.number]))

    def _shard(self, rank: Rank) -> Shards:
        """LoRAs are merged first, as ComfyUI merges them, so quantised layers keep their fast products.

        The model keeps its own weights in RAM, for any layer that is called from outside its block.
        """
        shards = Shards(rank.groups.everyone(), rank.device)
        for name, block in self.blocks:
            shards.add_block(self._merged_weights(f"diffusion_model.{name}", block))
            rank.check()
        return shards

    def _merged_weights(self, prefix: str, block: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
        patcher = self.patcher
        for path, layer in block.named_modules(prefix=prefix):
            for name, _ in layer.named_parameters() if not layer._modules else ():
                merged = patcher.patch_weight_to_device(f"{path}.{name}", patcher.load_device, return_weight=True)
                yield layer, name, merged

    def use_hooks(self, hooks: Sequence[tuple[str, float]], patches_of: Callable[[str], WeightPatches]) -> None:
        if hooks and hooks not in self._hook_groups:
            if len(self._hook_groups) >= _MAX_HOOK_GROUPS:
                self.forget_hooks()
            group = self._hook_groups[hooks] = comfy.hooks.HookGroup()
            for key, strength in hooks:
                hook = comfy.hooks.WeightHook()
                group.add(hook)
                self.patcher.hook_patches[hook.hook_ref] = {
                    name: [(weight * strength, *rest) for weight, *rest in patches]
                    for name, patches in patches_of(key).items()
                }
        self.patcher.apply_hooks(self._hook_groups.get(hooks))

    def forget_hooks(self) -> None:
        if self._hook_groups:
            self.patcher.clean_hooks()
            self.patcher.hook_patches.clear()
            self._hook_groups.clear()

    def free(self, size: float) -> None:
        """Takes at least that many bytes off the device, or all."""
        if self.shards is None and size < self.nbytes:
            size -= self.patcher.partially_unload(self.patcher.offload_device, size)
        if size > 0:
            self.unload()

    def unload(self) -> None:
        """Takes the weights off the device, and their patches off them."""
        self.forget_hooks()
        self._limit.close()
        management.unload_model_and_clones(self.patcher)
        self.shards = self._state = None

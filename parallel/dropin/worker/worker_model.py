"""One of ComfyUI's models in a worker: built from its skeleton, and patched and placed by ComfyUI's own manager."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack

import comfy.hooks
import comfy.model_management as management
import comfy.model_patcher
import torch
from comfy.cli_args import args
from torch import Tensor, nn

from ...common.aliases import Keywords, Patcher, WeightPatches
from ...common.survey import find_blocks
from ...context.shards import Shards
from ...pool.worker.rank import Rank
from ..abilities import keep_to_own_products
from ..changes.weights import WeightWatch
from ..limits import limited, streaming_beyond
from ..messages import OpenModel, PlaceModel
from ..pickles import Skeleton
from . import streaming
from .shared_weights import SharedWeights

_MAX_HOOK_GROUPS = 4  # each may have a patched copy of the weights


class WorkerModel:
    def __init__(self, call: OpenModel, skeleton: Skeleton, device: torch.device) -> None:
        """Its layers are bare modules until they get their attributes."""
        self.role = call.role
        self.name = call.name
        self.key = call.skeleton
        self.layers = [nn.Module() for _ in skeleton.layers]
        for layer, weights in zip(self.layers, skeleton.layers, strict=True):
            for name, place in weights.children.items():
                layer._modules[name] = None if place is None else self.layers[place]
            layer._parameters |= weights.parameters  # type: ignore[arg-type]
            layer._buffers |= weights.buffers
            if weights.casts is not None:
                vars(layer)["comfy_cast_weights"] = weights.casts
        usual = comfy.model_patcher.CoreModelPatcher if call.dynamic else comfy.model_patcher.ModelPatcher
        self.patcher: Patcher = (skeleton.patcher or usual)(self.layers[0], device, management.unet_offload_device())
        self.patcher.__dict__.update(skeleton.patcher_settings)
        streaming.pin_from_files_only(self.patcher, args.fast_disk)
        if not self.patcher.is_dynamic():  # it pins in place, which would give this process its own copy of the pages
            self.patcher.pin_weight_to_device = lambda *_, **__: None
        self._shared: SharedWeights | None = None
        self._merged = set(skeleton.merged)
        self._needs_casting = skeleton.streams and not self.patcher.is_dynamic()
        self.digest = ""  # of the attributes
        self.lacks_products = False  # which ComfyUI's own card has
        self.proved_bands: set[Hashable] = set()  # the sizes at which a VAE has been
        self.blocks: list[tuple[str, nn.Module]] = []
        self.shards: Shards | None = None
        self._state: tuple[str, str] | None = None  # the patches and the placement
        self._limit = ExitStack()
        self._premerged = ExitStack()
        self._hook_groups: dict[Sequence[tuple[str, float]], comfy.hooks.HookGroup] = {}
        self._watch: WeightWatch | None = None
        self._is_unchecked = False

    @property
    def nbytes(self) -> int:
        return int(self.patcher.loaded_size()) + (self.shards.nbytes if self.shards else 0)

    @property
    def patches_key(self) -> str:
        return self._state[0] if self._state else ""

    def watch_weights(self) -> None:
        """Comes before a node's code runs."""
        self._watch = self._watch or WeightWatch.of(self.layers)
        self._is_unchecked = True

    def check_weights(self) -> bool:
        """Whether they are as they were placed. ComfyUI's own would lack a write, so this copy then loses its key."""
        if self._is_unchecked and self._watch and self._watch.changed():
            self.key = ""
        self._is_unchecked = False
        return bool(self.key)

    def _stop_watching(self) -> None:
        """Comes before ComfyUI's manager changes them."""
        self.check_weights()
        self._watch = None

    @property
    def fixed_weights(self) -> Hashable:
        """Names the weights while all of them stay at their places on the card. Otherwise it is None."""
        move = self.patcher.is_dynamic() or self.patcher.model.model_lowvram or self.shards or self._hook_groups
        return None if move else (self.key, self.patcher.patches_uuid)

    def room(self) -> float:
        """Bytes that a forward could still use. Dynamic VRAM gives up weights for them."""
        weights = self.patcher.loaded_size() if self.patcher.is_dynamic() else 0
        return float(management.get_free_memory(self.patcher.load_device) + weights)

    def finish_setup(self, digest: str) -> None:
        self.lacks_products = keep_to_own_products(self.layers, self.patcher.load_device)
        if self._needs_casting:
            self._needs_casting = False
            for layer in self.layers:
                _cast_as_the_model_asks(layer)
        if self._shared is None and not self.patcher.is_dynamic():
            self._shared = SharedWeights(self.layers)
        if digest != self.digest and self.role == "model":
            blocks = list(find_blocks(self.patcher.model.diffusion_model))
            if self.shards and blocks != self.blocks:
                self.unload()
            self.blocks = blocks
        self.digest = digest

    def patch(self, key: str, patches: Keywords, placement: str = "replicate") -> None:
        """`patches` are attributes of ComfyUI's patcher. If they are new, the model is unloaded for them."""
        self._stop_watching()
        self._limit.close()
        if self._state == (key, placement):
            return
        self.unload()
        self.patcher.__dict__.update(patches, patches_uuid=uuid.uuid4())
        self.patcher.patches = {name: found for name, found in patches["patches"].items() if name not in self._merged}
        self._state = key, placement

    def place(self, call: PlaceModel, patches: Keywords, rank: Rank, load: Callable[[], None]) -> None:
        """Brings the patcher and the shards to the call's state. `load` has ComfyUI's manager load the model."""
        self.patch(call.patches, patches, call.placement)
        is_sharded = call.placement == "shard"
        if is_sharded and self.patcher.is_dynamic():  # what lies outside the blocks may then stay on the card
            with limited(self.patcher, 0), streaming_beyond(self.patcher, 0):
                load()
                self._shard(rank)
            return
        if is_sharded:
            self._shard(rank)
        room = 0 if is_sharded else call.room[rank.number]
        if room < self.patcher.model_size():
            self._limit.enter_context(limited(self.patcher, room))
            self._limit.enter_context(streaming_beyond(self.patcher, room))
        load()

    def _shard(self, rank: Rank) -> None:
        """Makes the shards that are missing. LoRAs are merged first, so quantised layers keep their fast products.

        The model keeps its blocks' own weights in RAM, for any layer that is called from outside its block.
        """
        if self.shards is None:
            if not self.patcher.is_dynamic():
                self._merge_outside_the_blocks()
            self.shards = Shards(rank.groups.everyone(), rank.device)
        for name, block in self.blocks[self.shards.count :]:
            self.shards.add_block(self._merged_weights(name, block))
            rank.check()

    def _merged_weights(self, name: str, block: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each with its layer and its name there. Dynamic VRAM has put the smallest on the card already."""
        if self.patcher.is_dynamic():
            dtype = self.patcher.model.get_dtype_inference()
            for layer in filter(streaming.is_streamed, block.modules()):
                for leaf, weight in streaming.merged_weights(layer, dtype, self.patcher.load_device).items():
                    yield layer, leaf, weight
        else:
            for key, layer, leaf in _weights_of(block, f"diffusion_model.{name}"):
                if not layer._modules:
                    yield layer, leaf, self._merge(key, layer, leaf)

    def _merge_outside_the_blocks(self) -> None:
        in_blocks = {layer for _, block in self.blocks for layer in block.modules()}
        for key, layer, leaf in _weights_of(self.patcher.model, ""):
            if layer not in in_blocks and key in self.patcher.patches:
                self._premerged.callback(layer._parameters.__setitem__, leaf, layer._parameters[leaf])
                layer._parameters[leaf] = self._merge(key, layer, leaf)  # type: ignore[assignment]
                del self.patcher.patches[key]

    def _merge(self, key: str, layer: nn.Module, leaf: str) -> Tensor:
        """The weight with its LoRAs. The layer keeps the one without."""
        original = layer._parameters[leaf]
        if key in self.patcher.backup:  # ComfyUI has merged it since the shards were first made
            return getattr(layer, leaf)
        self.patcher.patch_weight_to_device(key, self.patcher.load_device)
        self.patcher.backup.pop(key, None)
        merged = getattr(layer, leaf)
        layer._parameters[leaf] = original
        return merged

    def use_hooks(self, hooks: Sequence[tuple[str, float]], patches_of: Callable[[str], WeightPatches]) -> None:
        if hooks or self._hook_groups:
            self._stop_watching()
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

    def end_run(self) -> None:
        self._stop_watching()
        self.forget_hooks()
        self._limit.close()

    def free(self, size: float) -> None:
        """Takes at least that many bytes off the device, or all."""
        self._stop_watching()
        if self.shards:
            size -= self.shards.free(size)
        elif size < self.nbytes:
            size -= self.patcher.partially_unload(self.patcher.offload_device, size)
            if self._shared:
                self._shared.give_back(only_unloaded=True)
        if size > 0:
            self.unload()

    def unload(self) -> None:
        """Takes the weights off the device, and their patches off them."""
        self.end_run()
        self._premerged.close()
        if self._shared:
            self._shared.give_back()
        management.unload_model_and_clones(self.patcher)
        self.shards = self._state = None


def _weights_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    """Each one's key, its layer and its name there."""
    for path, layer in module.named_modules(prefix=prefix):
        for leaf, _ in list(layer.named_parameters(recurse=False)):
            yield f"{path}.{leaf}", layer, leaf


def _cast_as_the_model_asks(layer: nn.Module) -> None:
    """Under dynamic VRAM a weight keeps the file's dtype, and is cast as it streams. Here it will not stream."""
    for name, weight in (layer._parameters | layer._buffers).items():
        dtype = vars(layer).get(f"{name}_comfy_model_dtype")
        if dtype and weight is not None and type(weight) in (Tensor, nn.Parameter):
            weight.data = weight.to(dtype)

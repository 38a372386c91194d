"""The parts of a diffusers folder other than its transformers: text encoders, VAEs and the like, loaded on first use.

A part goes to the device whole if there is room, and otherwise runs layer by layer from the host. Classes come from
diffusers and transformers alone, and weights from safetensors alone.
"""

import hashlib
import importlib
import inspect
import json
import logging
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..common.errors import InputError
from ..common.specs import Lora
from ..families.parts import Encoded
from ..files.checkpoint import Checkpoint, stamp
from ..files.folder import Folder
from ..files.formats import quantize
from ..files.lora import patches_for
from ..files.naming import Naming
from .packed import PackedLinear
from .patches import Patched, route

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, DiffusionPipeline, ModelMixin


log = logging.getLogger(__name__)
_ENCODER_ROOM = 2 * 2**30  # for its activations
_WEIGHTLESS = "Tokenizer|Processor|Scheduler|Extractor"
_CACHE_BYTES = 512 * 2**20


def module_bytes(module: nn.Module, device: torch.device) -> int:
    return sum(p.nbytes for p in module.parameters() if p.device.type == device.type)


class Components:
    """The `Parts` that a family is given."""

    def __init__(
        self, folder: Folder, dtype: torch.dtype, method: str, device: torch.device, room: Callable[[], float]
    ) -> None:
        self.folder, self.dtype, self.method, self.device, self.room = folder, dtype, method, device, room
        self.loras: Sequence[Lora] = ()
        self.reclaim: Callable[[float], None] | None = None  # frees transformers, while none is in use
        self._loaded: dict[str, Any] = {}
        self._patched: dict[str, tuple[Hashable, Patched]] = {}
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(module_bytes(part, self.device) for part in self._loaded.values() if isinstance(part, nn.Module))

    def drop(self, keep: Sequence[str] = ()) -> None:
        self._loaded = {name: part for name, part in self._loaded.items() if name in keep}
        self._patched = {name: entry for name, entry in self._patched.items() if name in keep}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        if name.startswith(("text_encoder", "connectors")):
            self._patch(name)
        return self._loaded[name]

    def vae(self, half: str) -> "AutoencoderKL":
        vae = self["vae"]
        for name, child in vae.named_children():
            child.to("cpu" if name in ("encoder", "decoder") and name != half else self.device)
        return vae

    def tensor(self, name: str, key: str) -> Tensor:
        return Checkpoint(self.folder.files(name)).tensors[key].clone()

    def pipeline(self, *names: str, kind: str | None = None) -> "DiffusionPipeline":
        import diffusers

        pipeline = getattr(diffusers, kind or self.folder.pipeline)
        required = [name for name, p in inspect.signature(pipeline).parameters.items() if p.default is p.empty]
        return pipeline(**dict.fromkeys(required) | {name: self[name] for name in names})

    def cached(self, key: Hashable, images: Sequence[Tensor], encode: Callable[[], Encoded]) -> Encoded:
        pictures = [(image.shape, hashlib.sha256(image.contiguous().numpy().data).digest()) for image in images]
        key = (key, *pictures, self._lora_key())
        if key not in self._cache:
            self._cache[key] = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), encode())
        self._cache.move_to_end(key)
        found = self._cache[key]
        while sum(t.nbytes for t in tree_leaves(list(self._cache.values())) if t is not None) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return found

    def texts(
        self, prompts: Sequence[str], encode: Callable[[str], Encoded], images: Sequence[Tensor] = ()
    ) -> list[Encoded]:
        return [self.cached(("text", prompt), images, partial(encode, prompt)) for prompt in prompts]

    def _lora_key(self) -> tuple:
        return tuple(self.loras), stamp(lora.path for lora in self.loras)

    def _class(self, name: str) -> "type[ModelMixin]":
        listed = self.folder.index.get(name) or ["diffusers", self.folder.config(name).get("_class_name")]
        library = "transformers" if listed[0] == "transformers" else "diffusers"
        for module in (library, "diffusers.pipelines.ltx2"):
            found = getattr(importlib.import_module(module), str(listed[-1]), None)
            if isinstance(found, type) and (issubclass(found, nn.Module) or re.search(_WEIGHTLESS, found.__name__)):
                return found
        raise InputError(f"{self.folder.path} needs {listed} for its {name}. Code from a model folder is never run.")

    def _load(self, name: str) -> "ModelMixin":
        kind, path = self._class(name), self.folder.path / name
        safe = {"local_files_only": True, "trust_remote_code": False}
        has_weights = issubclass(kind, nn.Module)
        if not has_weights:
            try:
                return kind.from_pretrained(path, **safe)
            except (OSError, ValueError) as error:
                raise InputError(f"The model folder is incomplete or damaged at {path}: {error}") from None
        Checkpoint(self.folder.files(name))  # names a truncated file
        if re.search(r'implementation\w*": "[^"]*/', json.dumps(self.folder.config(name))):
            raise InputError(f"{path} asks for a kernel from the Hub. Code from a model folder is never run.")
        # VAEs overflow in fp16, and a vocoder is audibly worse in either half type.
        full = name in ("audio_vae", "vocoder") or (name == "vae" and self.dtype == torch.float16)
        module = kind.from_pretrained(path, dtype=torch.float32 if full else self.dtype, use_safetensors=True, **safe)
        module.eval().requires_grad_(False)
        if name.startswith("text_encoder") and self.method != "none":
            self._quantize(module)
        if name == "vae":
            return module
        size = module_bytes(module, torch.device("cpu"))
        if self.reclaim and "encoder" not in name:
            self.reclaim(size + _ENCODER_ROOM)
        if "encoder" not in name or size + _ENCODER_ROOM <= self.room():
            return module.to(self.device)
        import accelerate

        log.info("The %s (%.1f GB) does not fit the free memory, so it runs layer by layer.", name, size / 2**30)
        return accelerate.cpu_offload(module, self.device)

    def _quantize(self, module: nn.Module) -> None:
        for name, layer in list(module.named_modules()):
            if type(layer) is nn.Linear and "lm_head" not in name:
                stored = quantize(layer.weight.to(self.device), self.method)
                module.set_submodule(name, PackedLinear(stored, layer.bias, layer.weight.dtype).cpu())

    def _patch(self, name: str) -> None:
        key, old = self._patched.get(name, (None, None))
        if key == self._lora_key():
            return
        module = self._loaded[name]
        shapes = {
            f"{layer_name}.weight": layer.shape if isinstance(layer, PackedLinear) else layer.weight.shape
            for layer_name, layer in module.named_modules()
            if isinstance(layer, nn.Linear | PackedLinear)
        }
        patches = route(patches_for(name, self.loras), shapes, Naming())
        if old:
            old.remove()
        self._patched[name] = self._lora_key(), Patched(module, patches)

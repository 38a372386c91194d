"""The parts of a diffusers folder other than its transformers: text encoders, VAEs and the like, loaded on first use.

A part goes to the device whole if there is room, and otherwise runs layer by layer from the host.
"""

import hashlib
import inspect
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.checkpoint import Checkpoint, stamp
from ...common.package import PACKAGE
from ...common.specs import Lora, Request
from ...common.swapping import swapped
from ..families.base import Arguments
from ..families.parts import Encoded
from ..files.blame import blame
from ..files.folder import Folder
from ..files.formats import quantize
from ..files.lora import patches_for
from ..files.naming import Naming
from ..files.peft import lora_files
from ..files.routing import route
from .packed import PackedLinear
from .patches import Patched
from .pretrained import load_part
from .rehearsal import rehearse

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, DiffusionPipeline, ModelMixin


log = logging.getLogger(__name__)
_ENCODER_ROOM = 2 * 2**30  # for its activations
_CACHE_BYTES = 512 * 2**20
_NAMING = Naming(
    {r"^shared\.": "encoder.embed_tokens.", "^aggregate_embed": "text_proj_in", "_aggregate_embed": "_text_proj_in"}
)


def module_bytes(module: nn.Module, device: torch.device) -> int:
    return sum(p.nbytes for p in module.parameters() if p.device.type == device.type)


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects the warnings that Lockstep logs inside the `with` block."""
    logger = logging.getLogger(PACKAGE)
    heard = BufferingHandler(capacity=2**20)
    heard.setLevel(logging.WARNING)
    logger.addHandler(heard)
    try:
        yield heard.buffer
    finally:
        logger.removeHandler(heard)


class Components:
    """The `Parts` that a family is given."""

    def __init__(
        self, folder: Folder, dtype: torch.dtype, method: str, device: torch.device, room: Callable[[], float]
    ) -> None:
        self.folder = folder
        self.dtype = dtype
        self.method = method
        self.device = device
        self.room = room
        self.loras: Sequence[Lora] = ()
        self.reclaim: Callable[[float], None] | None = None  # frees transformers, while none is in use
        self.rehearsed = False
        self._loaded: dict[str, Any] = {}
        self._patched: dict[str, tuple[Hashable, Patched]] = {}
        self._cache: OrderedDict[Hashable, tuple[Any, list[logging.LogRecord]]] = OrderedDict()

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
        with blame(self.folder.path / name):
            return Checkpoint(self.folder.files(name)).tensors[key].clone()

    @contextmanager
    def pipeline(self, *names: str, kind: str | None = None) -> Iterator["DiffusionPipeline"]:
        import diffusers

        pipeline = getattr(diffusers, kind or self.folder.pipeline)
        required = [name for name, p in inspect.signature(pipeline).parameters.items() if p.default is p.empty]
        with blame(*(self.folder.path / name for name in names)):
            yield pipeline(**dict.fromkeys(required) | {name: self[name] for name in names})

    def also(self, lora: Lora) -> AbstractContextManager[None]:
        return swapped(self, "loras", [*self.loras, lora])

    def rehearse(self, request: Request, inputs: Arguments) -> None:
        if not self.rehearsed:
            rehearse(self, request, inputs)
            self["vae"]  # loads it into RAM, so that other weights are refused before the sampling and not after it
        self.rehearsed = True

    def cached(self, key: Hashable, images: Sequence[Tensor], encode: Callable[[], Encoded]) -> Encoded:
        pictures = [(image.shape, hashlib.sha256(image.contiguous().numpy().data).digest()) for image in images]
        key = (key, *pictures, self._lora_key())
        if key in self._cache:
            for record in self._cache[key][1]:
                log.handle(record)
        else:
            with _warnings() as records:
                self._cache[key] = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), encode()), records
        self._cache.move_to_end(key)
        found, _ = self._cache[key]
        while sum(t.nbytes for t in tree_leaves(list(self._cache.values())) if isinstance(t, Tensor)) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return found

    def texts(
        self, prompts: Sequence[str], encode: Callable[[str], Encoded], images: Sequence[Tensor] = ()
    ) -> list[Encoded]:
        return [self.cached(("text", prompt), images, partial(encode, prompt)) for prompt in prompts]

    def _lora_key(self) -> tuple:
        return tuple(self.loras), stamp(lora_files(self.loras))

    def _load(self, name: str) -> "ModelMixin":
        # VAEs overflow in fp16, and a vocoder is audibly worse in either half type.
        full = name in ("audio_vae", "vocoder") or (name == "vae" and self.dtype == torch.float16)
        module = load_part(self.folder, name, torch.float32 if full else self.dtype)
        if not isinstance(module, nn.Module):
            return module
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
        shapes: dict[str, Sequence[int]] = {
            key: weight.shape for key, weight in module.named_parameters(remove_duplicate=False)
        }
        shapes |= {f"{key}.weight": layer.shape for key, layer in module.named_modules() if type(layer) is PackedLinear}
        shapes.pop("shared.weight", None)  # T5's second name for its embedding, under which it never runs
        patches = route(patches_for(name, self.loras), shapes, _NAMING)
        if old:
            old.remove()
            del self._patched[name]
        self._patched[name] = self._lora_key(), Patched(module, patches)

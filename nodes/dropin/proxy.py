"""What stands where ComfyUI expects the transformer, and sends each forward to the pool."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.lora
import torch
from torch import Tensor, nn

from ...parallel.remote import Patches, RemoteModel
from .. import host
from . import guard, lora
from .together import Gatherer


class Proxy(nn.Module):
    """Other attributes are those of ComfyUI's own transformer, built on the meta device, which nodes read for sizes."""

    def __init__(self, core: nn.Module, remote: RemoteModel, keys: dict[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        here = {key.split(".")[0] for key in keys if re.match(remote.file.family.host_keys, key)}
        for name, layer in core.named_modules():
            if name.split(".")[0] not in here and hasattr(layer, "weight"):
                layer.register_forward_pre_hook(partial(guard.refuse_layer, name))
        # Not as a child module, or ComfyUI would try to load it.
        vars(self).update(core=core, remote=remote, keys=keys, dtype=dtype, patches={}, token="")
        vars(self).update(gatherer=Gatherer(self._predict), local=[key for key in keys if key.split(".")[0] in here])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["core"], name) if "core" in vars(self) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "training" and "core" in vars(self):
            raise guard.refusal(f"A node that replaces the model's {name}")
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The file's keys, without values. With them the stock loaders can parse a LoRA of any format."""
        destination.update({prefix + key: tensor for key, tensor in self.keys.items()})

    def use_patches(self, patcher: Any) -> None:
        patches = {key.removeprefix("diffusion_model."): list(found) for key, found in patcher.patches.items()}
        vars(self).update(patches=patches, token=str(patcher.patches_uuid))

    def forward(self, x: Any, timestep: Any, context: Tensor, transformer_options: Any = None, **keywords: Any) -> Any:
        family, config = self.remote.file.family, self.remote.file.source.config
        keywords = guard.check_forward(family, transformer_options or {}, keywords)
        predictions = self.gatherer.call(family.from_core(config, x, timestep, context, **keywords))
        predictions = [prediction.to(context.device) for prediction in predictions]
        return predictions if len(predictions) > 1 else predictions[0]

    def _predict(self, branches: list[dict[str, Any]]) -> list[list[Tensor]]:
        away = {key: found for key, found in self.patches.items() if key not in self.local}
        with host.job(sampling=True) as watcher:
            return self.remote.predict(branches, Patches(self.token, partial(lora.convert, away, self.keys)), watcher)

    @property
    def preprocess_text_embeds(self) -> Any:
        """LTX-2's connectors run here, once for a prompt, straight from the file's pages."""
        run = self.core.preprocess_text_embeds

        def preprocess(*args: Any, **kwargs: Any) -> Tensor:
            self._load_local(self._local_weight)
            try:
                return run(*args, **kwargs)
            finally:
                self._load_local(self.keys.__getitem__)
                self.remote.file.source.checkpoint.release()

        return preprocess

    def _load_local(self, weight: Callable[[str], Tensor]) -> None:
        """Part by part: under dynamic VRAM, loading the whole model would fill its other layers with zeros."""
        for part in {key.split(".")[0] for key in self.local}:
            weights = {key.partition(".")[2]: weight(key) for key in self.local if key.startswith(f"{part}.")}
            self.core.get_submodule(part).load_state_dict(weights, strict=False, assign=True)

    def _local_weight(self, key: str) -> Tensor:
        stored = self.remote.file.original[key]
        if key in self.patches:
            return comfy.lora.calculate_weight(self.patches[key], stored.dequantize(torch.float32).clone(), key)
        return stored.tensors["data"] if stored.wide else stored.dequantize(self.dtype)

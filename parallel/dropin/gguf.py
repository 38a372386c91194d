"""Loads a GGUF file as ComfyUI's own model. Linear layers keep the file's bytes, and dequantise them for each call.

The workers get these classes as they get any pack's.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_detection
import comfy.ops
import comfy.sd
import comfy.utils
import torch
import torch.nn.functional as F
from comfy.hooks import HookGroup
from comfy.model_management import cast_to
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ..common.aliases import Options, Positionals, WeightPatches
from ..common.checkpoint import Checkpoint
from ..common.errors import InputError
from ..common.gguf import check_kind, dequantize
from ..common.survey import find_blocks


class Operations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        ggml = ""  # GGUF's type, if the weight is packed
        lockstep_lora: tuple[str, Sequence[Positionals]] = "", ()  # the weight's key and its patches

        def __init__(
            self,
            in_features: int,
            out_features: int,
            bias: bool = True,
            device: torch.device | None = None,
            dtype: torch.dtype | None = None,
        ) -> None:
            nn.Linear.__init__(self, in_features, out_features, bias, "meta", dtype)

        def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
            for name, empty in list(self.named_parameters()):
                if prefix + name not in state_dict:
                    raise InputError(f"The GGUF file is incomplete: it has no {prefix}{name}.")
                stored = state_dict[prefix + name]
                if packed := getattr(stored, "packed", None):
                    stored, self.ggml = packed
                else:
                    stored = stored.to(empty.dtype, copy=True)
                setattr(self, name, nn.Parameter(stored, requires_grad=False))

        def convert_weight(self, weight: Tensor, inplace: bool = False) -> Tensor:
            if not self.ggml:
                return weight
            return dequantize(weight.to(torch.uint8), self.ggml, (self.out_features, self.in_features))

        def forward_comfy_cast_weights(self, x: Tensor) -> Tensor:
            if not self.ggml:
                return super().forward_comfy_cast_weights(x)
            key, patches = self.lockstep_lora
            weight = self.convert_weight(cast_to(self.weight, None, x.device)).to(x.dtype)
            weight = comfy.lora.calculate_weight(patches, weight, key, x.dtype)
            for function in self.weight_function:
                weight = weight if getattr(function, "is_lowvram_patch", False) else function(weight)
            bias = None if self.bias is None else cast_to(self.bias, x.dtype, x.device, copy=True)
            for function in self.bias_function:
                bias = function(bias)
            return F.linear(x, weight, bias)


class Patcher(ModelPatcher):
    """LoRAs cannot be merged into packed weights, so their layers apply them after dequantising."""

    def _packed_layer(self, key: str) -> Operations.Linear | None:
        name, _, leaf = key.rpartition(".")
        layer = self.model.get_submodule(name)
        return layer if leaf == "weight" and isinstance(layer, Operations.Linear) and layer.ggml else None

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Tensor | None:
        layer = self._packed_layer(key)
        return super().patch_weight_to_device(key, *args, **kwargs) if layer is None else layer.weight

    def load(self, *args: Any, **kwargs: Any) -> None:
        self._give_layers_their_patches({})
        super().load(*args, **kwargs)

    def patch_hooks(self, hooks: HookGroup | None, *args: Any, **kwargs: Any) -> None:
        super().patch_hooks(hooks, *args, **kwargs)
        self._give_layers_their_patches(self.get_combined_hook_patches(hooks))

    def patch_hook_weight_to_device(
        self, hooks: HookGroup, combined_patches: WeightPatches, key: str, *args: Any, **kwargs: Any
    ) -> None:
        if self._packed_layer(key) is None:
            super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kwargs)

    def _give_layers_their_patches(self, hooked: WeightPatches) -> None:
        for name, layer in self.model.named_modules():
            key = f"{name}.weight"
            if self._packed_layer(key) is not None:
                layer.lockstep_lora = key, [*self.patches.get(key, ()), *hooked.get(key, ())]


def load_gguf(path: str, model_options: Options, disable_dynamic: bool = False) -> Patcher:
    """Never with dynamic VRAM, which knows only safetensors files."""
    checkpoint = Checkpoint([Path(path)])
    weights = dict(checkpoint.tensors)
    for key, (kind, shape) in checkpoint.ggml.items():
        check_kind(kind)
        stand_in = torch.zeros((), dtype=torch.bfloat16).expand(shape)  # ComfyUI's detection reads shapes
        vars(stand_in)["packed"] = weights[key], kind
        weights[key] = stand_in
    prefix = comfy.model_detection.unet_prefix_from_state_dict(weights)
    weights = comfy.utils.state_dict_prefix_replace(dict(weights), {prefix: ""}, filter_keys=True) or weights
    config = comfy.model_detection.model_config_from_unet(weights, "", metadata=checkpoint.metadata)
    if config is None:
        raise InputError(f"ComfyUI does not know {path} as a diffusion model.")
    config.custom_operations = Operations
    empty = config.get_model(weights, "", device=torch.device("meta")).diffusion_model
    options = model_options | {"custom_operations": Operations}
    loaded = comfy.sd.load_diffusion_model_state_dict(_fitted(weights, empty), options, checkpoint.metadata, True)
    patcher = Patcher(loaded.model, loaded.load_device, loaded.offload_device)
    patcher.cached_patcher_init = load_gguf, (path, model_options)
    return patcher


def _fitted(weights: dict[str, Tensor], empty: nn.Module) -> dict[str, Tensor]:
    """Unpacks all but the blocks' linear layers, for ComfyUI reads the others' shapes.

    It also restores the dimensions of size 1 that GGUF drops.
    """
    linear: set[str] = set()
    for prefix, block in find_blocks(empty):
        layers = block.named_modules(prefix=prefix)
        linear.update(f"{name}.weight" for name, layer in layers if isinstance(layer, Operations.Linear))
    shapes = {name: parameter.shape for name, parameter in empty.named_parameters()}
    fitted = {}
    for key, weight in weights.items():
        if key not in linear:
            if packed := getattr(weight, "packed", None):
                data, kind = packed
                weight = dequantize(data, kind, tuple(weight.shape))
            if key in shapes and shapes[key].numel() == weight.numel():
                weight = weight.reshape(shapes[key])
        fitted[key] = weight
    return fitted

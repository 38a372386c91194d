"""Builds the MODEL: ComfyUI's own model class and sampling around a proxy, in a patcher that holds no weights."""

from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.model_management as management
import comfy.ops
import comfy.supported_models
import torch
from comfy.hooks import EnumHookType
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...parallel.catalog import open_file
from ...parallel.errors import InputError
from ...parallel.remote import RemoteModel
from ...parallel.specs import Parallel
from ...parallel.weights.formats import PLAIN_FP8
from ...parallel.weights.source import TORCH_DTYPES
from .. import host
from . import guard
from .proxy import Proxy
from .together import run_together

_KEY = "lockstep"


class PoolPatcher(ModelPatcher):
    """Records patches as any patcher does. They reach the workers through the proxy, or are refused."""

    def model_size(self) -> int:
        return 0

    def add_wrapper_with_key(self, wrapper_type: str, key: Any, wrapper: Any) -> None:
        super().add_wrapper_with_key(wrapper_type, key, wrapper)
        # Ours stays innermost, so that other wrappers still see all of a step's conditions at once.
        ours = self.wrappers.get(WrappersMP.CALC_COND_BATCH, {})
        ours[_KEY] = ours.pop(_KEY, [run_together])

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        guard.check_patcher(self)
        self.model.diffusion_model.use_patches(self)
        return super().patch_model(*args, **kwargs)

    def pre_run(self) -> None:
        self.model.diffusion_model.use_patches(self)
        self.model.diffusion_model.remote.begin()
        super().pre_run()

    def cleanup(self) -> None:
        super().cleanup()
        self.model.diffusion_model.remote.end()
        host.share_memory()

    def register_all_hook_patches(self, hooks: Any, *args: Any, **kwargs: Any) -> Any:
        if hooks.get_type(EnumHookType.Weight):
            raise guard.refusal("A hook LoRA (Create Hook LoRA)", "Apply it with Load LoRA")
        return super().register_all_hook_patches(hooks, *args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        raise guard.refusal("Model merging", "Merge and save the model first")

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        raise guard.refusal("Saving the model", "Save the file that you loaded")


def load_model(path: Path, quantize: str, parallel: Parallel) -> PoolPatcher:
    file = open_file(path)
    family, device = file.family, management.get_torch_device()
    shapes = {key: torch.empty(stored.shape, device="meta") for key, stored in file.original.items()}
    detected = comfy.model_detection.detect_unet_config(shapes, "", metadata=file.source.checkpoint.metadata)
    detected = (detected or {}) | family.core_config(file.source.config)
    if family.core_class:
        config = getattr(comfy.supported_models, family.core_class)(detected)
    elif (config := comfy.model_detection.model_config_from_unet_config(detected, shapes)) is None:
        raise InputError(f"{path} looks like {family.name}, but this ComfyUI does not know it. Update ComfyUI.")

    dtype = management.unet_dtype(supported_dtypes=config.supported_inference_dtypes)
    if dtype.itemsize == 1:  # ComfyUI was started with an fp8 flag
        quantize = next((name for name, fp8 in PLAIN_FP8.items() if fp8 == dtype and quantize == "none"), quantize)
        dtype = management.unet_manual_cast(dtype, device, config.supported_inference_dtypes)
    config.set_inference_dtype(dtype, None)
    config.custom_operations = comfy.ops.manual_cast
    model = config.get_model(shapes, "", device=torch.device("meta"))

    name = next((name for name, known in TORCH_DTYPES.items() if known == dtype), None)
    if name is None:
        raise InputError(f"ComfyUI asks for the model in {dtype}. Lockstep runs bf16, fp16 and fp32.")
    remote = RemoteModel(path, file, quantize, parallel, name)
    model.diffusion_model = Proxy(model.diffusion_model, remote, config.process_unet_state_dict(shapes), dtype)
    model.device, model.memory_required = None, lambda *args, **kwargs: 0  # ComfyUI need make no room for a forward
    patcher = PoolPatcher(model, device, management.unet_offload_device())
    patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _KEY, run_together)
    return patcher

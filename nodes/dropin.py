"""The drop-in route's nodes."""

from typing import TYPE_CHECKING

from ..parallel.common.specs import Parallel
from ..parallel.dropin.client.entry import parallel_model, parallel_vae
from ..parallel.dropin.client.model_files import load_diffusion_model, naming_damage
from ..parallel.pool.client.comfyui import host
from .inputs import CATEGORY, PARALLEL, Inputs, choice, socket

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import CLIP, VAE


_WEIGHT_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")


class LockstepParallelModel:
    CATEGORY = CATEGORY
    DESCRIPTION = "Runs any MODEL on several GPUs. Put it anywhere between the loader and the sampler."
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"model": socket("MODEL", "From any loader. LoRAs and patches may come before or after.")},
            "optional": {"parallel": PARALLEL},
        }

    def apply(self, model: "ModelPatcher", parallel: Parallel | None = None) -> tuple["ModelPatcher"]:
        return (parallel_model(model, parallel),)


class LockstepParallelVAE:
    CATEGORY = CATEGORY
    DESCRIPTION = "Runs VAE Decode and VAE Encode on several GPUs, with or without tiles."
    RETURN_TYPES = ("VAE",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"vae": socket("VAE", "From Load VAE or a checkpoint.")},
            "optional": {"parallel": PARALLEL},
        }

    def apply(self, vae: "VAE", parallel: Parallel | None = None) -> tuple["VAE"]:
        return (parallel_vae(vae, parallel),)


class LockstepLoadDiffusionModel:
    CATEGORY = CATEGORY
    DESCRIPTION = "Load Diffusion Model and Lockstep Parallel Model in one. It reads GGUF files too."
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "unet_name": choice(host.names("diffusion_models"), "A file in models/diffusion_models."),
                "weight_dtype": choice(
                    _WEIGHT_DTYPES, "fp8 halves the memory of a 16-bit file, at some cost.", advanced=True
                ),
            },
            "optional": {"parallel": PARALLEL},
        }

    def load(self, unet_name: str, weight_dtype: str, parallel: Parallel | None = None) -> tuple["ModelPatcher"]:
        path = str(host.find("diffusion_models", unet_name))
        return (parallel_model(load_diffusion_model(path, weight_dtype), parallel),)


class LockstepLoadCheckpoint:
    CATEGORY = CATEGORY
    DESCRIPTION = "Load Checkpoint and Lockstep Parallel Model in one. CLIP and VAE are ComfyUI's own."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"ckpt_name": choice(host.names("checkpoints"), "An all-in-one file in models/checkpoints.")},
            "optional": {"parallel": PARALLEL},
        }

    def load(self, ckpt_name: str, parallel: Parallel | None = None) -> tuple["ModelPatcher", "CLIP", "VAE"]:
        import comfy.sd
        import folder_paths

        path = str(host.find("checkpoints", ckpt_name))
        embeddings = folder_paths.get_folder_paths("embeddings")
        with naming_damage(path):
            model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(path, embedding_directory=embeddings)
        return parallel_model(model, parallel), clip, vae


NODES = {
    LockstepLoadDiffusionModel: "Lockstep Load Diffusion Model",
    LockstepLoadCheckpoint: "Lockstep Load Checkpoint",
    LockstepParallelModel: "Lockstep Parallel Model",
    LockstepParallelVAE: "Lockstep Parallel VAE",
}

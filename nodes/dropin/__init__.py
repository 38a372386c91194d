"""The drop-in route's loaders. The modules beside this one lean on ComfyUI's internals, and are imported only when a
loader runs, so a ComfyUI that has changed them breaks nothing else."""

from pathlib import Path
from typing import Any

from ...parallel.common.dependencies import check_dependencies
from ...parallel.common.specs import Parallel
from .. import host
from ..inputs import CATEGORY, PARALLEL, choice

TESTED_WITH = "0.33.0"
_WEIGHT_DTYPES = {
    "default": "none",
    "fp8_e4m3fn": "fp8_e4m3fn",
    "fp8_e4m3fn_fast": "fp8_e4m3fn",
    "fp8_e5m2": "fp8_e5m2",
}


def _load(path: Path, quantize: str, parallel: Parallel | None) -> Any:
    check_dependencies()
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path))


class LockstepLoadDiffusionModel:
    CATEGORY = CATEGORY
    DESCRIPTION = "Load Diffusion Model, on several GPUs. The rest of the graph stays as it is."
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "unet_name": choice(host.names("diffusion_models"), "A safetensors or GGUF file in diffusion_models."),
                "weight_dtype": choice(
                    tuple(_WEIGHT_DTYPES), "fp8 halves the memory of a 16-bit file, at some cost.", advanced=True
                ),
            },
            "optional": {"parallel": PARALLEL},
        }

    def load(self, unet_name: str, weight_dtype: str, parallel: Parallel | None = None) -> tuple[Any]:
        return (_load(host.find("diffusion_models", unet_name), _WEIGHT_DTYPES[weight_dtype], parallel),)


class LockstepLoadCheckpoint:
    CATEGORY = CATEGORY
    DESCRIPTION = "Load Checkpoint, with the MODEL on several GPUs. CLIP and VAE are ComfyUI's own."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"ckpt_name": choice(host.names("checkpoints"), "An all-in-one file in models/checkpoints.")},
            "optional": {"parallel": PARALLEL},
        }

    def load(self, ckpt_name: str, parallel: Parallel | None = None) -> tuple[Any, Any, Any]:
        import comfy.sd
        import folder_paths

        path = host.find("checkpoints", ckpt_name)
        model, embeddings = _load(path, "none", parallel), folder_paths.get_folder_paths("embeddings")
        _, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
            str(path), embedding_directory=embeddings, output_model=False
        )
        return model, clip, vae

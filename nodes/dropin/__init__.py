"""The drop-in route's nodes. The modules beside this one lean on ComfyUI's internals, and are imported only when a
node runs, so a ComfyUI that has changed them breaks nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...parallel.common.dependencies import DROP_IN, GGUF, check_dependencies
from ...parallel.common.errors import InputError
from ...parallel.common.specs import Parallel
from ...parallel.dropin.seams import Feature, leaning_on
from .. import features, host
from ..config import checked
from ..inputs import CATEGORY, PARALLEL, Inputs, choice, socket

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import CLIP, VAE


_WEIGHT_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")


def spread(model: "ModelPatcher", parallel: Parallel | None) -> "ModelPatcher":
    """A clone of the MODEL that samplers run on the pool. On a ComfyUI that has changed too much, the MODEL itself."""
    check_dependencies(DROP_IN)
    parallel, spreading = checked(parallel), features.load(Feature.SAMPLER)
    with features.guarded(Feature.SAMPLER):
        if spreading:
            return spreading.add_to_model(spreading.Spread(parallel), model)
    return model


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    """Surrounds ComfyUI's loading of a file. An error is the file's if its tensors cannot even be read."""
    import comfy.utils

    try:
        yield
    except Exception:
        try:
            comfy.utils.load_torch_file(path)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # the readers raise every kind
            raise InputError(
                f"{Path(path).name} is truncated or damaged, or is no model file. Download it again."
            ) from error
        raise


def _load_diffusion_model(path: str, weight_dtype: str) -> "ModelPatcher":
    """As ComfyUI's own Load Diffusion Model does, and GGUF files too."""
    import comfy.sd
    import torch

    options: dict[str, torch.dtype | bool] = {}
    if weight_dtype != "default":
        options["dtype"] = torch.float8_e5m2 if weight_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    if weight_dtype == "fp8_e4m3fn_fast":
        options["fp8_optimizations"] = True
    if not path.lower().endswith(".gguf"):
        with _naming_damage(path):
            return comfy.sd.load_diffusion_model(path, options)
    check_dependencies(GGUF)
    with leaning_on(Feature.GGUF):
        from .gguf import load_gguf
    return load_gguf(path, options)


class LockstepParallelModel:
    CATEGORY = CATEGORY
    DESCRIPTION = "Runs any MODEL on several GPUs. Put it anywhere between the loader and the sampler."
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "spread"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"model": socket("MODEL", "From any loader. LoRAs and patches may come before or after.")},
            "optional": {"parallel": PARALLEL},
        }

    def spread(self, model: "ModelPatcher", parallel: Parallel | None = None) -> tuple["ModelPatcher"]:
        return (spread(model, parallel),)


class LockstepParallelVAE:
    CATEGORY = CATEGORY
    DESCRIPTION = "Runs VAE Decode and VAE Encode on several GPUs, with or without tiles."
    RETURN_TYPES = ("VAE",)
    FUNCTION = "spread"

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {"vae": socket("VAE", "From Load VAE or a checkpoint.")},
            "optional": {"parallel": PARALLEL},
        }

    def spread(self, vae: "VAE", parallel: Parallel | None = None) -> tuple["VAE"]:
        check_dependencies(DROP_IN)
        parallel, tiling = checked(parallel), features.load(Feature.VAE)
        return (tiling.spread_vae(vae, parallel) if tiling else vae,)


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
        return (spread(_load_diffusion_model(path, weight_dtype), parallel),)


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

        path, embeddings = str(host.find("checkpoints", ckpt_name)), folder_paths.get_folder_paths("embeddings")
        with _naming_damage(path):
            model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(path, embedding_directory=embeddings)
        return spread(model, parallel), clip, vae

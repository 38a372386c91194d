"""Loads a model's file with ComfyUI's own loaders, or as GGUF. A damaged file is named as such."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.aliases import Patcher
from ...common.dependencies import GGUF, check_dependencies
from ...common.errors import InputError
from ...pool.seams import Feature, leaning_on


@contextmanager
def naming_damage(path: str) -> Iterator[None]:
    """If loading the file fails within this, and its tensors cannot be read either, reports it as damaged."""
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


def load_diffusion_model(path: str, weight_dtype: str) -> Patcher:
    """As ComfyUI's own Load Diffusion Model does, and GGUF files too."""
    import comfy.sd
    import torch

    options: dict[str, torch.dtype | bool] = {}
    if weight_dtype != "default":
        options["dtype"] = torch.float8_e5m2 if weight_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    if weight_dtype == "fp8_e4m3fn_fast":
        options["fp8_optimizations"] = True
    if not path.lower().endswith(".gguf"):
        with naming_damage(path):
            return comfy.sd.load_diffusion_model(path, options)
    check_dependencies(GGUF)
    with leaning_on(Feature.GGUF):
        from ..gguf import load_gguf
    return load_gguf(path, options)

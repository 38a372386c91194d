"""What the nodes use of ComfyUI: folders, progress, previews, interrupt and memory.

Without ComfyUI, names are paths and the rest does nothing, so the pipeline nodes also run alone.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ....common.dependencies import PIPELINE, check_dependencies
from ....common.errors import Cancelled, InputError
from ....common.watcher import Watcher
from ...seams import Feature
from ..engine import ENGINE
from . import features
from .graph import running_node
from .jobs import JOBS

if TYPE_CHECKING:
    from latent_preview import LatentPreviewer
    from torch import Tensor


def present() -> bool:
    return "folder_paths" in sys.modules


def own_device() -> str:
    """The kind of device that ComfyUI itself computes on, such as cuda or cpu."""
    import comfy.model_management

    return comfy.model_management.get_torch_device().type


def _suffixes(kind: str) -> tuple[str, ...]:
    """The pipeline route reads its LoRAs itself, and opens no pickle. ComfyUI reads the models."""
    by_comfyui = () if kind == "loras" else sys.modules["folder_paths"].supported_pt_extensions
    return (".safetensors", ".sft", ".gguf", *by_comfyui)


def _listing(kind: str) -> dict[str, Path]:
    """What a folder kind holds, by the name that a graph uses. A graph can name nothing else."""
    found: dict[str, Path] = {}
    for root in sys.modules["folder_paths"].get_folder_paths(kind) if present() else ():
        for folder, children, files in os.walk(root, followlinks=True):
            if kind != "diffusers":
                paths = [Path(folder, file) for file in files if file.lower().endswith(_suffixes(kind))]
            elif "model_index.json" in files:
                paths = [Path(folder)]
                children.clear()
            else:
                continue
            found = {os.path.relpath(path, root): path for path in paths} | found
    return found


def names(kind: str) -> list[str]:
    return sorted(_listing(kind))


def lacking_index(name: str) -> str:
    """A sentence on a folder of that name which is in models/diffusers, but is not listed. Empty if there is none."""
    roots = sys.modules["folder_paths"].get_folder_paths("diffusers") if present() else ()
    if not any(os.path.isdir(root) and name in os.listdir(root) for root in roots):
        return ""
    return (
        f"models/diffusers/{name} has no model_index.json directly in it. Download that file from the model's page, "
        "or move the model's files up if they lie in a folder within. Then press R to refresh."
    )


def find(kind: str, name: str) -> Path:
    if not present():
        return Path(name)
    listing = _listing(kind)
    if found := listing.get(name) or listing.get(os.path.normpath(name.strip().replace("\\", "/"))):
        return found
    if kind == "diffusers" and (lack := lacking_index(name)):
        raise InputError(lack)
    raise InputError(f"{name!r} is not in ComfyUI's {kind} folders. Put it in models/{kind}, then press R to refresh.")


class HostWatcher(Watcher):
    def __init__(self) -> None:
        import comfy.cli_args
        import comfy.model_management
        import comfy.utils

        self._management = comfy.model_management
        self._bar = comfy.utils.ProgressBar(1)
        self._previewers: dict[str, LatentPreviewer | None] = {}
        self.wants_previews = comfy.cli_args.args.preview_method.value != "none"

    def cancelled(self) -> bool:
        return self._management.processing_interrupted()

    def progress(self, phase: str, done: int, total: int) -> None:
        self._bar.update_absolute(done, total)
        ENGINE.advance(phase, done, total)

    def preview(self, latents: "Tensor", latent_format: str) -> None:
        if latent_format not in self._previewers:
            self._previewers[latent_format] = self._previewer(latents.shape[1], latent_format)
        if previewer := self._previewers[latent_format]:
            image = previewer.decode_latent_to_preview_image("JPEG", latents.to(self._management.get_torch_device()))
            self._bar.update_absolute(self._bar.current, self._bar.total, image)

    def _previewer(self, channels: int, latent_format: str) -> "LatentPreviewer | None":
        import comfy.latent_formats
        import latent_preview

        if latent_format == "RGB":
            return latent_preview.Latent2RGBPreviewer([[1.0, 0, 0], [0, 1.0, 0], [0, 0, 1.0]])
        formats = [getattr(comfy.latent_formats, name)() for name in latent_format.split()]
        fitting = [found for found in formats if found.latent_channels == channels]
        if not fitting:
            return None
        if fitting[0].latent_dimensions > 2:  # the video decoders want a clip, and this is one frame
            fitting[0].taesd_decoder_name = None
        return latent_preview.get_previewer(self._management.get_torch_device(), fitting[0])

    def make_room(self, needs: Mapping[str, float]) -> None:
        if memory := memory_module():
            memory.free_core_models(needs)
        else:
            self._management.unload_all_models()


@contextmanager
def job(requirements: tuple[str, ...] = PIPELINE) -> Iterator[Watcher]:
    """Gives a job its watcher, turns a cancel into ComfyUI's own, and then tells ComfyUI what memory we hold."""
    check_dependencies(requirements)
    if not present():
        yield Watcher()
        return
    import comfy.model_management

    place = running_node()
    if place and place.prompt_id == JOBS.stopped:
        raise InputError("The workers were stopped during this job. Queue it again to start them.")
    try:
        yield HostWatcher()
    except Cancelled:
        comfy.model_management.throw_exception_if_processing_interrupted()
        raise
    finally:
        share_memory()


def memory_module() -> ModuleType | None:
    """memory.py, if this ComfyUI has what that needs."""
    return features.load(Feature.MEMORY, f"{__package__}.memory")


def share_memory() -> None:
    """Lets ComfyUI ask the workers for room. If it cannot, they keep nothing once a job has ended."""
    if ENGINE.pool is None:
        return
    with features.guarded(Feature.MEMORY):
        if memory := memory_module():
            memory.register_pool()
            return
    ENGINE.unload()


def leave_memory() -> None:
    """Frees the workers' weights, and takes the pool out of ComfyUI's list. Only for the thread of its queue."""
    ENGINE.unload()
    if memory := memory_module():
        memory.unregister_pool()

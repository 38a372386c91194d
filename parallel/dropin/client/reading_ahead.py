"""Reads a job's model files into the system's cache, while ComfyUI encodes the prompt and runs the samplers before.

ComfyUI loads a model only just before its sampler. It and the workers then map the file, so the disk is most of the
wait.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import folder_paths

from ...common.ram import ram
from ...pool.client.comfyui.prompts import UserJob

_FOLDERS = ("diffusion_models", "checkpoints", "loras")
_SUFFIXES = (".safetensors", ".sft", ".gguf")
_PART_OF_RAM = 0.5  # of what is free. More might push out the text encoder, or the first model before it has run
_CHUNK = 2**24


def model_files(job: UserJob) -> list[str]:
    """A model that more samplers depend on is needed sooner, and comes first."""
    samplers = [place for place in job.uncached() if place.gives("LATENT")]
    needs = Counter(source.node for place in samplers for source in place.upstream() if source.gives("MODEL"))
    values = [value for node, _ in needs.most_common() for value in job.graph[node]["inputs"].values()]
    names = [value for value in values if isinstance(value, str) and value.lower().endswith(_SUFFIXES)]
    paths = [folder_paths.get_full_path(folder, name) for name in names for folder in _FOLDERS]
    return list(dict.fromkeys(filter(None, paths)))


def read(paths: Sequence[str], most: float, ended: threading.Event) -> None:
    """Reads up to `most` bytes of the files in all, and throws them away."""
    buffer = bytearray(_CHUNK)
    for path in paths:
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # its loader says what is wrong with it
            while most >= _CHUNK and not ended.is_set():
                size = file.readinto(buffer)
                if not size:
                    break
                most -= size


class FileReader:
    def __init__(self) -> None:
        self._before: list[str] = []  # the last job's files, whose models ComfyUI still has

    @contextmanager
    def ahead_of(self, job: UserJob) -> Iterator[None]:
        """Reads the job's new files in a thread, until the `with` body ends."""
        paths = model_files(job)
        new = [path for path in paths if path not in self._before]
        self._before = paths
        ended = threading.Event()
        if new:
            most = _PART_OF_RAM * ram().available
            threading.Thread(target=read, args=(new, most, ended), name="Lockstep's reader", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

"""Safetensors and GGUF files as tensors that are views of a read-only memory map.

Opening reads headers only, and all ranks on a machine share the pages. The views must never be written to.
A file that cannot be read is an InputError that names it.
"""

import hashlib
import json
import math
import mmap
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from .errors import InputError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Checkpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self.name = str(paths[0]) if len(paths) == 1 else f"{self.folder} ({paths[0].name} to {paths[-1].name})"
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.ggml: dict[str, tuple[str, tuple[int, ...]]] = {}  # type and true shape of GGUF's quantised tensors
        self._maps: list[mmap.mmap] = []
        for path in paths:
            if path.suffix.lower() not in (".safetensors", ".sft", ".gguf"):
                raise InputError(f"{path} is not a .safetensors or .gguf file. Pickled files are never opened.")
            try:
                with open(path, "rb") as file:
                    self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                (self._gguf if path.suffix.lower() == ".gguf" else self._safetensors)(path)
            except OSError as error:
                raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
            except Exception as error:  # the parsers raise many kinds
                raise InputError(f"{path} is truncated or damaged ({error}). Download it again.") from None

    def release(self) -> None:
        """Drops this process's claim on the pages read so far. The views stay valid."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in self._maps:
                mapping.madvise(mmap.MADV_DONTNEED)

    def _safetensors(self, path: Path) -> None:
        # The library checks the file, but its own map is private and writable, which counts against RAM.
        with safe_open(path, "numpy") as file:
            self.metadata |= file.metadata() or {}
        start = 8 + int.from_bytes(self._maps[-1][:8], "little")
        for name, entry in json.loads(self._maps[-1][8:start]).items():
            if name != "__metadata__":
                self.tensors[name] = self._view(start + entry["data_offsets"][0], entry["dtype"], entry["shape"])

    def _gguf(self, path: Path) -> None:
        import gguf

        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
        self.metadata |= {name: value for name, value in fields.items() if isinstance(value, str)}
        for tensor in reader.tensors:
            kind = tensor.tensor_type.name
            shape = fields.get(f"comfy.gguf.orig_shape.{tensor.name}") or tensor.shape[::-1].tolist()
            if kind not in _DTYPES:
                self.ggml[tensor.name] = kind, tuple(shape)
                shape = [shape[0], -1] if tensor.n_bytes % shape[0] == 0 else [-1]
                self.tensors[tensor.name] = self._view(tensor.data_offset, "U8", [tensor.n_bytes]).view(shape)
            else:
                self.tensors[tensor.name] = self._view(tensor.data_offset, kind, shape)

    def _view(self, offset: int, kind: str, shape: Sequence[int]) -> Tensor:
        dtype = _DTYPES[kind]
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            raw = torch.frombuffer(self._maps[-1], dtype=torch.uint8, count=count * dtype.itemsize, offset=offset)
        return (raw.clone() if offset % dtype.itemsize else raw).view(dtype).view(shape)


def stamp(paths: Iterable[Path | str]) -> str:
    """Changes when any of the files does."""
    facts = []
    try:
        for path in paths:
            status = os.stat(path)
            facts.append((str(path), status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be opened: {error.strerror}.") from None
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def fingerprint(path: Path | str) -> str:
    """Tells copies of a file on different machines apart, from its size and 64 samples of 64 KiB."""
    size = os.path.getsize(path)
    digest = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for offset in range(0, size, max(size // 64, 2**16)):
            file.seek(offset)
            digest.update(file.read(2**16))
    return digest.hexdigest()

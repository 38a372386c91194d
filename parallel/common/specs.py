"""Frozen, validated descriptions of devices, model and request.

Making one checks everything that needs neither a file nor a worker, and raises InputError. Specs are what nodes
output, and each job names all that it needs, so they outlive any pool. No torch is imported here.
"""

import numbers
import os
import re
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from .errors import InputError

MAX_RANKS = 64
MAX_DEVICES = 1000  # characters
MAX_BRANCHES = 4
MAX_SIDE = 8192
MAX_FRAMES = 2049
MAX_BATCH = 64
MAX_STEPS = 1000
MAX_PIXELS = 2**30  # width × height × frames × batch
MAX_PROMPT = 20_000
MAX_IMAGES = 3

CFG_PARALLEL = ("auto", "on", "off")
WEIGHTS = ("auto", "replicate", "shard", "offload")
ATTENTION = ("auto", "sdpa", "cudnn", "flash", "sage")
DECODE = ("auto", "whole", "tiled")
TRANSPORTS = ("auto", "nccl", "shared", "gloo")
WIRES = ("exact", "8-bit")
DTYPES = ("auto", "bf16", "fp16", "fp32")
QUANTIZE = ("none", "fp8", "nf4", "int8")
# Which transformers of a folder a LoRA applies to; Wan 2.2 has two.
APPLY_TO = {"all": ("transformer", "transformer_2"), "high_noise": ("transformer",), "low_noise": ("transformer_2",)}


def shown(value: object) -> str:
    """For a message, and so never long."""
    is_huge = isinstance(value, int) and value.bit_length() > 128
    return "a huge number" if is_huge else reprlib.repr(value)


def parse_devices(text: str) -> tuple[str, ...]:
    """One entry a rank, each `cpu`, `cuda:N` or `remote`. Empty for `auto`."""
    if len(text) > MAX_DEVICES:
        raise InputError(f"devices has {len(text)} characters, and the limit is {MAX_DEVICES}.")
    entries = re.findall(r"[^\s,;]+", re.sub(r"\s*:\s*", ":", text.lower()))
    if entries in ([], ["auto"]):
        return ()
    if len(entries) > MAX_RANKS:
        raise InputError(f"devices lists {len(entries)} ranks, and the limit is {MAX_RANKS}.")
    devices = []
    for entry in entries:
        if index := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", entry):
            devices.append(f"cuda:{int(index[1])}")
        elif entry in ("cpu", "remote"):
            devices.append(entry)
        else:
            raise InputError(f"devices has the entry {entry[:40]!r}. Write auto, or a list such as 0,1 or cpu,cpu.")
    if set(devices) == {"remote"}:
        raise InputError("devices needs at least one rank on this machine, as in 0,remote.")
    return tuple(sorted(devices, key=lambda device: device == "remote"))


_Check = Callable[[str, Any], Any]  # takes a field's name and value, and gives the value to keep


def _between(low: float, high: float, kind: type = int) -> _Check:
    def check(name: str, value: Any) -> float:
        if not isinstance(value, numbers.Real) or value < low or not value <= high:  # NaN fails the last
            raise InputError(f"{name} is {shown(value)}. It must be a number from {low} to {high}.")
        if kind is int and value % 1:
            raise InputError(f"{name} is {value!r}. It must be a whole number, such as {round(value)}.")
        return kind(value)

    return check


def _one_of(choices: Collection[str]) -> _Check:
    def check(name: str, value: object) -> str:
        choice = str(value).strip().lower()
        if choice not in choices:
            raise InputError(f"{name} is {shown(value)}. Choose one of {', '.join(choices)}.")
        return choice

    return check


def _true_or_false(name: str, value: object) -> object:
    if value not in (True, False):
        raise InputError(f"{name} is {shown(value)}. It must be true or false.")
    return value


_Flag = Annotated[bool, _true_or_false]
_Fraction = Annotated[float, _between(0, 1, float)]
_Scale = Annotated[float, _between(0, 100, float)]


@dataclass(frozen=True)
class _Spec:
    """Runs the checks in each field's annotation. pydantic would wrap their InputError, which is a ValueError."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            for check in getattr(entry.type, "__metadata__", ()):
                object.__setattr__(self, entry.name, check(entry.name, getattr(self, entry.name)))


@dataclass(frozen=True)
class Parallel(_Spec):
    """Which devices work on a job, and how. A degree of 0 is chosen automatically."""

    devices: Annotated[str, lambda _, text: ",".join(parse_devices(str(text))) or "auto"] = "auto"
    ulysses: Annotated[int, _between(0, MAX_RANKS)] = 0
    ring: Annotated[int, _between(0, MAX_RANKS)] = 0
    cfg_parallel: Annotated[str, _one_of(CFG_PARALLEL)] = "auto"
    weights: Annotated[str, _one_of(WEIGHTS)] = "auto"
    attention: Annotated[str, _one_of(ATTENTION)] = "auto"
    compile: _Flag = False
    step_cache: _Fraction = 0.0
    decode: Annotated[str, _one_of(DECODE)] = "auto"
    memory_gb: Annotated[float, _between(0, 4096, float)] = 0.0
    transport: Annotated[str, _one_of(TRANSPORTS)] = "auto"
    wire: Annotated[str, _one_of(WIRES)] = "exact"


@dataclass(frozen=True)
class Lora(_Spec):
    path: Annotated[str, lambda _, path: os.path.abspath(os.path.expanduser(path))]
    strength: Annotated[float, _between(-100, 100, float)] = 1.0
    apply_to: Annotated[str, _one_of(APPLY_TO)] = "all"


@dataclass(frozen=True)
class Pipeline(_Spec):
    """A diffusers folder, a Hub id or `demo`, with its LoRAs and the devices that run it."""

    model: Annotated[str, lambda _, name: str(name).strip()]
    dtype: Annotated[str, _one_of(DTYPES)] = "auto"
    quantize: Annotated[str, _one_of(QUANTIZE)] = "none"
    loras: Annotated[tuple[Lora, ...], lambda _, loras: tuple(loras)] = ()
    parallel: Parallel = field(default_factory=Parallel)


@dataclass(frozen=True)
class Request(_Spec):
    """What to sample. Each family names the settings that it uses, and refuses a change to any other."""

    prompt: str | tuple[str, ...] = ""  # several prompts make a batch
    negative: str = ""
    width: Annotated[int, _between(1, MAX_SIDE)] = 1024
    height: Annotated[int, _between(1, MAX_SIDE)] = 1024
    batch_size: Annotated[int, _between(1, MAX_BATCH)] = 1
    # JavaScript rounds the largest seed up to 2**64.
    seed: Annotated[int, _between(0, 2**64), lambda _, seed: seed % 2**64] = 0
    steps: Annotated[int, _between(1, MAX_STEPS)] = 28
    cfg: _Scale = 1.0
    guidance: _Scale = 3.5
    images: Annotated[tuple[Any, ...], lambda _, images: tuple(images)] = ()  # uint8 tensors, [height, width, 3]
    denoise: _Fraction = 1.0
    reasoning_steps: Annotated[int, _between(0, MAX_STEPS)] = 0
    reasoning_frames: Annotated[int, _between(1, MAX_FRAMES)] = 29
    cfg_truncation: _Fraction = 1.0
    cfg_normalization: _Scale = 0.0
    frames: Annotated[int, _between(1, MAX_FRAMES)] = 1
    fps: Annotated[float, _between(1, 240, float)] = 24.0
    two_stage: _Flag = False
    stage2_lora: Lora | None = None
    audio_cfg: _Scale = 0.0
    stg: _Scale = 0.0
    modality_scale: _Scale = 1.0
    rescale: _Fraction = 0.0
    stg_block: Annotated[int, _between(-1, 1000)] = -1
    distilled: _Flag = False
    shift: _Scale = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list | tuple):
            count = len(self.prompt)
            if self.batch_size not in (1, count):
                raise InputError(f"batch_size is {self.batch_size}, but there are {count} prompts.")
            object.__setattr__(self, "prompt", tuple(self.prompt))
            object.__setattr__(self, "batch_size", count)
        super().__post_init__()
        for text in (*self.prompts, self.negative):
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                raise InputError(f"A prompt must be valid text, and this one is not: {str(text)[:80]!a}.")
            if len(text) > MAX_PROMPT:
                raise InputError(f"A prompt has {len(text):,} characters, and the limit is {MAX_PROMPT:,}.")
        frames = max(self.frames, self.reasoning_frames if self.reasoning_steps else 1)
        pixels = self.width * self.height * frames * self.batch_size
        if pixels > MAX_PIXELS:
            raise InputError(
                f"width × height × frames × batch_size is {pixels:,} pixels, and the limit is {MAX_PIXELS:,}."
            )
        if len(self.images) > MAX_IMAGES:
            raise InputError(f"{len(self.images)} images were given, and the limit is {MAX_IMAGES}.")

    @property
    def prompts(self) -> tuple[str, ...]:
        """One prompt for each item of the batch."""
        return self.prompt if isinstance(self.prompt, tuple) else (self.prompt,) * self.batch_size


@dataclass(frozen=True)
class Model:
    """One transformer as the workers hold it. Equal specs need no reload."""

    path: str  # a transformer's folder inside a diffusers folder
    family: str
    dtype: str
    quantize: str
    placement: str
    stamp: str  # changes when the files do

"""Frozen, validated descriptions of devices, model and request.

Making one checks everything that needs neither a file nor a worker, and raises InputError. Specs are what nodes
output, and each job names all that it needs, so they outlive any pool. No torch is imported here.
"""

import math
import numbers
import os
import re
import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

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


class _Spec:
    def _set(self, name: str, value: str | float | tuple) -> None:
        object.__setattr__(self, name, value)

    def _choice(self, name: str, choices: tuple[str, ...]) -> None:
        given = getattr(self, name)
        self._set(name, str(given).strip().lower())
        if getattr(self, name) not in choices:
            raise InputError(f"{name} is {shown(given)}. Choose one of {', '.join(choices)}.")

    def _number(self, name: str, low: float, high: float, kind: type = float) -> None:
        value = getattr(self, name)
        if not isinstance(value, numbers.Real) or value != value or value < low or not value <= high:
            raise InputError(f"{name} is {shown(value)}. It must be a number from {low} to {high}.")
        if kind is int and value != math.floor(value):
            raise InputError(f"{name} is {value!r}. It must be a whole number, such as {round(value)}.")
        self._set(name, kind(value))

    def _flag(self, name: str) -> None:
        if getattr(self, name) not in (True, False):
            raise InputError(f"{name} is {shown(getattr(self, name))}. It must be true or false.")


@dataclass(frozen=True)
class Parallel(_Spec):
    """Which devices work on a job, and how. A degree of 0 is chosen automatically."""

    devices: str = "auto"
    ulysses: int = 0
    ring: int = 0
    cfg_parallel: str = "auto"
    weights: str = "auto"
    attention: str = "auto"
    compile: bool = False
    step_cache: float = 0.0
    decode: str = "auto"
    memory_gb: float = 0.0
    transport: str = "auto"
    wire: str = "exact"

    def __post_init__(self) -> None:
        self._set("devices", ",".join(parse_devices(str(self.devices))) or "auto")
        self._number("ulysses", 0, MAX_RANKS, int)
        self._number("ring", 0, MAX_RANKS, int)
        self._choice("cfg_parallel", CFG_PARALLEL)
        self._choice("weights", WEIGHTS)
        self._choice("attention", ATTENTION)
        self._flag("compile")
        self._number("step_cache", 0, 1)
        self._choice("decode", DECODE)
        self._number("memory_gb", 0, 4096)
        self._choice("transport", TRANSPORTS)
        self._choice("wire", WIRES)


@dataclass(frozen=True)
class Lora(_Spec):
    path: str
    strength: float = 1.0
    apply_to: str = "all"

    def __post_init__(self) -> None:
        self._set("path", os.path.abspath(os.path.expanduser(self.path)))
        self._number("strength", -100, 100)
        self._choice("apply_to", tuple(APPLY_TO))


@dataclass(frozen=True)
class Pipeline(_Spec):
    """A diffusers folder, a Hub id or `demo`, with its LoRAs and the devices that run it."""

    model: str
    dtype: str = "auto"
    quantize: str = "none"
    loras: tuple[Lora, ...] = ()
    parallel: Parallel = field(default_factory=Parallel)

    def __post_init__(self) -> None:
        self._set("model", str(self.model).strip())
        self._choice("dtype", DTYPES)
        self._choice("quantize", QUANTIZE)
        self._set("loras", tuple(self.loras))


@dataclass(frozen=True)
class Request(_Spec):
    """What to sample. Each family names the settings that it uses, and refuses a change to any other."""

    prompt: str | tuple[str, ...] = ""  # several prompts make a batch
    negative: str = ""
    width: int = 1024
    height: int = 1024
    batch_size: int = 1
    seed: int = 0
    steps: int = 28
    cfg: float = 1.0
    guidance: float = 3.5
    images: tuple["Tensor", ...] = ()  # uint8 [height, width, 3]
    denoise: float = 1.0
    reasoning_steps: int = 0
    reasoning_frames: int = 29
    cfg_truncation: float = 1.0
    cfg_normalization: float = 0.0
    frames: int = 1
    fps: float = 24.0
    two_stage: bool = False
    stage2_lora: Lora | None = None
    audio_cfg: float = 0.0
    stg: float = 0.0
    modality_scale: float = 1.0
    rescale: float = 0.0
    stg_block: int = -1
    distilled: bool = False
    shift: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list | tuple):
            self._set("prompt", tuple(self.prompt))
            if self.batch_size not in (1, len(self.prompt)):
                raise InputError(f"batch_size is {self.batch_size}, but there are {len(self.prompt)} prompts.")
            self._set("batch_size", len(self.prompt))
        for name, high in (
            ("width", MAX_SIDE),
            ("height", MAX_SIDE),
            ("batch_size", MAX_BATCH),
            ("steps", MAX_STEPS),
            ("frames", MAX_FRAMES),
            ("reasoning_frames", MAX_FRAMES),
        ):
            self._number(name, 1, high, int)
        self._number("seed", 0, 2**64, int)
        self._set("seed", self.seed % 2**64)  # JavaScript rounds the largest seed up to 2**64
        self._number("reasoning_steps", 0, MAX_STEPS, int)
        for name in ("cfg", "guidance", "cfg_normalization", "audio_cfg", "stg", "modality_scale", "shift"):
            self._number(name, 0, 100)
        for name in ("denoise", "cfg_truncation", "rescale"):
            self._number(name, 0, 1)
        self._number("stg_block", -1, 1000, int)
        self._number("fps", 1, 240)
        self._flag("two_stage")
        self._flag("distilled")
        self._set("images", tuple(self.images))
        self._check_totals()

    def _check_totals(self) -> None:
        for text in (*self.prompts, self.negative):
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                raise InputError(f"A prompt must be valid text, and this one is not: {str(text)[:80]!a}.")
            if len(text) > MAX_PROMPT:
                raise InputError(f"A prompt has {len(text):,} characters, and the limit is {MAX_PROMPT:,}.")
        frames = max(self.frames, self.reasoning_frames if self.reasoning_steps else 1)
        if (pixels := self.width * self.height * frames * self.batch_size) > MAX_PIXELS:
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

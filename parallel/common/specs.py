"""Frozen, validated descriptions of devices, model and request.

Making one checks everything that needs neither a file nor a worker, and raises InputError. Specs are what nodes
output, and each job names all that it needs, so they outlive any pool. No torch is imported here.
"""

import os
import re
import reprlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic
from annotated_types import GroupedMetadata, Interval
from pydantic import (
    AfterValidator,
    ConfigDict,
    PlainValidator,
    SkipValidation,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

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


@dataclass(frozen=True)
class _Between(GroupedMetadata):
    """The limits of a number, with pydantic's objections put into a user's words."""

    low: float
    high: float

    def __iter__(self) -> Iterator[object]:
        yield Interval(ge=self.low, le=self.high)
        yield WrapValidator(self._explain)

    def _explain(self, value: Any, convert: ValidatorFunctionWrapHandler, field: ValidationInfo) -> float:
        demand = f"a number from {self.low} to {self.high}"
        try:
            if not isinstance(value, str):
                return convert(value)
        except ValidationError as error:
            if error.errors()[0]["type"] == "int_from_float" and self.low <= value <= self.high:
                demand = f"a whole number, such as {round(value)}"
        raise InputError(f"{field.field_name} is {shown(value)}. It must be {demand}.")


def _one_of(choices: Collection[str]) -> PlainValidator:
    def choose(value: object, field: ValidationInfo) -> str:
        choice = str(value).strip().lower()
        if choice not in choices:
            raise InputError(f"{field.field_name} is {shown(value)}. Choose one of {', '.join(choices)}.")
        return choice

    return PlainValidator(choose)


def _true_or_false(value: object, field: ValidationInfo) -> bool:
    if value not in (True, False):
        raise InputError(f"{field.field_name} is {shown(value)}. It must be true or false.")
    return bool(value)


_Flag = Annotated[bool, PlainValidator(_true_or_false)]
_Fraction = Annotated[float, _Between(0, 1)]
_Scale = Annotated[float, _Between(0, 100)]
_STRICT = ConfigDict(extra="forbid")


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Parallel:
    """Which devices work on a job, and how. A degree of 0 is chosen automatically."""

    devices: Annotated[str, PlainValidator(lambda text: ",".join(parse_devices(str(text))) or "auto")] = "auto"
    ulysses: Annotated[int, _Between(0, MAX_RANKS)] = 0
    ring: Annotated[int, _Between(0, MAX_RANKS)] = 0
    cfg_parallel: Annotated[str, _one_of(CFG_PARALLEL)] = "auto"
    weights: Annotated[str, _one_of(WEIGHTS)] = "auto"
    attention: Annotated[str, _one_of(ATTENTION)] = "auto"
    compile: _Flag = False
    step_cache: _Fraction = 0.0
    decode: Annotated[str, _one_of(DECODE)] = "auto"
    memory_gb: Annotated[float, _Between(0, 4096)] = 0.0
    transport: Annotated[str, _one_of(TRANSPORTS)] = "auto"
    wire: Annotated[str, _one_of(WIRES)] = "exact"


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Lora:
    path: Annotated[str, PlainValidator(lambda path: os.path.abspath(os.path.expanduser(path)))]
    strength: Annotated[float, _Between(-100, 100)] = 1.0
    apply_to: Annotated[str, _one_of(APPLY_TO)] = "all"


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Pipeline:
    """A diffusers folder, a Hub id or `demo`, with its LoRAs and the devices that run it."""

    model: Annotated[str, PlainValidator(lambda name: str(name).strip())]
    dtype: Annotated[str, _one_of(DTYPES)] = "auto"
    quantize: Annotated[str, _one_of(QUANTIZE)] = "none"
    loras: tuple[Lora, ...] = ()
    parallel: Parallel = field(default_factory=Parallel)


@pydantic.dataclasses.dataclass(frozen=True, config=_STRICT)
class Request:
    """What to sample. Each family names the settings that it uses, and refuses a change to any other."""

    prompt: SkipValidation[str | tuple[str, ...]] = ""  # several prompts make a batch
    negative: SkipValidation[str] = ""
    width: Annotated[int, _Between(1, MAX_SIDE)] = 1024
    height: Annotated[int, _Between(1, MAX_SIDE)] = 1024
    batch_size: Annotated[int, _Between(1, MAX_BATCH)] = 1
    # JavaScript rounds the largest seed up to 2**64.
    seed: Annotated[int, _Between(0, 2**64), AfterValidator(lambda seed: seed % 2**64)] = 0
    steps: Annotated[int, _Between(1, MAX_STEPS)] = 28
    cfg: _Scale = 1.0
    guidance: _Scale = 3.5
    images: tuple[Any, ...] = ()  # tensors of uint8, [height, width, 3]
    denoise: _Fraction = 1.0
    reasoning_steps: Annotated[int, _Between(0, MAX_STEPS)] = 0
    reasoning_frames: Annotated[int, _Between(1, MAX_FRAMES)] = 29
    cfg_truncation: _Fraction = 1.0
    cfg_normalization: _Scale = 0.0
    frames: Annotated[int, _Between(1, MAX_FRAMES)] = 1
    fps: Annotated[float, _Between(1, 240)] = 24.0
    two_stage: _Flag = False
    stage2_lora: Lora | None = None
    audio_cfg: _Scale = 0.0
    stg: _Scale = 0.0
    modality_scale: _Scale = 1.0
    rescale: _Fraction = 0.0
    stg_block: Annotated[int, _Between(-1, 1000)] = -1
    distilled: _Flag = False
    shift: _Scale = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list | tuple):
            count = len(self.prompt)
            if self.batch_size not in (1, count):
                raise InputError(f"batch_size is {self.batch_size}, but there are {count} prompts.")
            if not 1 <= count <= MAX_BATCH:
                raise InputError(f"batch_size is {count}. It must be a number from 1 to {MAX_BATCH}.")
            object.__setattr__(self, "prompt", tuple(self.prompt))
            object.__setattr__(self, "batch_size", count)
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

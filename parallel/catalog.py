"""Tells which family a folder or a single file belongs to, and opens its transformer. Headers and JSON only."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from .errors import InputError
from .families import FAMILIES, Family
from .folder import Folder
from .specs import Model
from .weights.checkpoint import Checkpoint, stamp
from .weights.formats import Stored, read_weights
from .weights.naming import row_ranges
from .weights.source import Source

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.", "")
_MISTAKES = {
    r"lora[._](up|down|A|B)|lokr_|hada_|\.diff(_b)?$": "a LoRA. Load it with a LoRA loader",
    r"^decoder\.": "a VAE. Load it with Load VAE",
    r"^(model\.embed_tokens|text_model|encoder\.block|(enc\.)?blk)\.": "a text encoder. Load it with Load CLIP",
}


@dataclass(frozen=True, eq=False)
class SingleFile:
    family: Family
    original: dict[str, Stored]  # under the makers' names
    source: Source


def folder_family(folder: Folder) -> Family:
    for family in FAMILIES.values():
        if folder.pipeline in family.pipelines:
            folder.check_complete(family.needs)
            return family
    known = ", ".join(name for family in FAMILIES.values() for name in family.pipelines)
    raise InputError(f"{folder.path} is a {folder.pipeline}, which Lockstep does not run. It runs {known}.")


def open_file(path: Path) -> SingleFile:
    checkpoint = Checkpoint([path])
    for prefix in PREFIXES:
        for family in FAMILIES.values():
            if family.marker and prefix + family.marker in checkpoint.tensors:
                return _convert(checkpoint, family, prefix)
    for pattern, kind in _MISTAKES.items():
        if any(re.search(pattern, key) for key in checkpoint.tensors):
            raise InputError(f"{path} is {kind}, and choose a diffusion model here.")
    raise InputError(f"{path} is not a model that Lockstep runs. It runs {', '.join(FAMILIES)}, in ComfyUI's layout.")


def _convert(checkpoint: Checkpoint, family: Family, prefix: str) -> SingleFile:
    original, weights = read_weights(checkpoint, prefix), {}
    kept = {key: stored.shape for key, stored in original.items() if re.match(family.host_keys, key)}
    try:
        for key in (key for key in original if key not in kept):
            for name, spans in family.naming.pieces(key).items():
                weights[name] = original[key].rows(row_ranges(spans, original[key].shape[0]))
        shapes = {name: stored.shape for name, stored in weights.items()}
        config = family.file_config(shapes | kept, checkpoint.metadata)
    except KeyError as error:
        raise InputError(
            f"{checkpoint.name} is incomplete, or a variant of {family.name}: it has no {error}."
        ) from None
    except (ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{checkpoint.name} cannot be used as {family.name}: {error}.") from None
    source = Source(checkpoint, config | dict(family.overrides), weights, family.blocks)
    return SingleFile(family, original, source)


def model_files(path: Path) -> list[Path]:
    """The files of a single-file model, or of a transformer's folder."""
    return [*Folder.open(path.parent).files(path.name), path / "config.json"] if path.is_dir() else [path]


def open_source(path: Path, family: Family) -> Source:
    if not path.is_dir():
        return open_file(path).source
    folder = Folder.open(path.parent)
    checkpoint, config = Checkpoint(folder.files(path.name)), folder.config(path.name) | dict(family.overrides)
    return Source(checkpoint, config, read_weights(checkpoint), family.blocks)


def describe_model(path: Path, family: Family, dtype: str, quantize: str) -> Model:
    return Model(str(path), family.name, dtype, quantize, "replicate", stamp(model_files(path)))


@dataclass(frozen=True)
class Sizes:
    """Bytes of a model as the workers would hold it."""

    outside: int  # in no block
    blocks: int
    largest_block: int
    largest_unpacked: int  # values of the largest weight that is dequantised for each call


@lru_cache(maxsize=32)
def model_sizes(model: Model) -> Sizes:
    source = open_source(Path(model.path), FAMILIES[model.family])
    blocks, unpacked = {"": 0}, 0
    for name, stored in source.weights.items():
        block = source.block_of(name)
        blocks[block] = blocks.get(block, 0) + source.nbytes(name, model)
        if source.form(name, model) != "dense":
            unpacked = max(unpacked, stored.shape[0] * stored.shape[1])
    return Sizes(blocks.pop(""), sum(blocks.values()), max(blocks.values(), default=0), unpacked)

"""Tells which family a folder belongs to, and opens its transformer. Headers and JSON only."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ...common.checkpoint import Checkpoint, stamp
from ...common.errors import InputError
from ...common.specs import Model
from ...common.work import PLACEMENTS, Sizes
from ..files.blame import misfit
from ..files.folder import Folder
from ..files.formats import read_weights
from ..files.source import Source
from . import FAMILIES
from .base import Family


def folder_family(folder: Folder) -> Family:
    for family in FAMILIES.values():
        if family.claims(folder):
            folder.check_complete(family.needs)
            _check_fit(folder, family)
            return family
    known = ", ".join(name for family in FAMILIES.values() for name in family.pipelines)
    raise InputError(f"{folder.index.path} is for a {folder.pipeline}, which Lockstep does not run. It runs {known}.")


def _check_fit(folder: Folder, family: Family) -> None:
    """Refuses a transformer or a VAE of another model."""
    transformers = [name for name in folder.components if name.startswith("transformer")]
    vae_field, field, factor = family.channels
    for name in ("vae", *transformers):
        classes = (family.vae,) if name == "vae" else family.transformer_classes()
        config = folder.config(name)
        for file, found in ((folder.index.path, folder.index[name][-1]), (config.path, config.get("_class_name"))):
            if found not in (*classes, None):
                raise misfit(f"{file} has the {name} of another model", f"{found}, in place of {classes[0]}")
    vae = folder.config("vae")
    for config in map(folder.config, transformers):
        if vae[vae_field] * factor != config[field]:
            raise misfit(
                f"{vae.path} has the vae of another model than {config.path}",
                f"its latents have {vae[vae_field]} channels, in place of {config[field] / factor:g}",
            )


def open_source(path: Path, family: Family) -> Source:
    """`path` is a transformer's folder inside a diffusers folder."""
    folder = Folder.open(path.parent)
    checkpoint = Checkpoint(folder.files(path.name))
    config = folder.config(path.name) | dict(family.overrides)
    return Source(checkpoint, config, read_weights(checkpoint), family.blocks)


def describe_model(path: Path, family: Family, dtype: str, quantize: str) -> Model:
    files = [*Folder.open(path.parent).files(path.name), path / "config.json"]
    return Model(str(path), family.name, dtype, quantize, "replicate", stamp(files))


@lru_cache(maxsize=32)
def model_sizes(model: Model) -> Mapping[str, Sizes]:
    """Under each placement, whatever the model's own."""
    source = open_source(Path(model.path), FAMILIES[model.family])
    return {placement: _sizes(source, replace(model, placement=placement)) for placement in PLACEMENTS}


def _sizes(source: Source, model: Model) -> Sizes:
    blocks = {"": 0}
    unpacked = 0
    for name, stored in source.weights.items():
        block = source.block_of(name)
        blocks[block] = blocks.get(block, 0) + source.nbytes(name, model)
        if source.form(name, model) != "dense":
            unpacked = max(unpacked, stored.shape[0] * stored.shape[1])
    return Sizes(blocks.pop(""), sum(blocks.values()), max(blocks.values(), default=0), unpacked)

"""Loads one part of a diffusers folder with its own library, and refuses what that library would pass over.

Classes come from diffusers and transformers alone, and weights from safetensors alone.
"""

import importlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...common.checkpoint import Checkpoint
from ...common.errors import InputError
from ..files.blame import blame, misfit
from ..files.fields import Fields, incomplete
from ..files.folder import Folder

if TYPE_CHECKING:
    from diffusers import ModelMixin


_WEIGHTLESS = "Tokenizer|Processor|Scheduler|Extractor"
_VOCABULARIES = (("tokenizer.json",), ("spiece.model",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
_SAFE = {"local_files_only": True, "trust_remote_code": False}


def load_part(folder: Folder, name: str, dtype: torch.dtype) -> "ModelMixin":
    """On the host. An error that a model later raises as it runs names its files too."""
    path = folder.path / name
    kind = _find_class(folder, name)
    has_weights = issubclass(kind, nn.Module)
    with blame(path) if has_weights else blame(path, folder.index.path):
        if name == "scheduler":
            check_types(kind, folder.config(name))
            return kind.from_config(dict(folder.config(name)))
        if not has_weights:
            if name != "image_processor":
                _check_vocabulary(path)
            return kind.from_pretrained(path, **_SAFE)
        checkpoint = Checkpoint(folder.files(name))  # names a truncated file
        _check_config(kind, folder.config(name), folder.index.path)
        module, report = kind.from_pretrained(
            path, dtype=dtype, variant=folder.variant(name), use_safetensors=True, output_loading_info=True, **_SAFE
        )
    _check_weights(module, report, checkpoint.name, path)
    for method in ("forward", "encode", "decode"):
        if hasattr(module, method):
            setattr(module, method, blame(path)(getattr(module, method)))
    return module.eval().requires_grad_(False)


def check_types(kind: type, config: Fields) -> None:
    """diffusers would take the text "false" for true. Other wrong types fail, or mean what they say."""
    for name, parameter in inspect.signature(kind).parameters.items():
        takes_text = isinstance(parameter.default, str) or re.search("str|Literal", str(parameter.annotation))
        if isinstance(dict(config).get(name), str) and parameter.default is not None and not takes_text:
            raise config.wrong(name, f"a value like {json.dumps(parameter.default, default=str)[:40]}, without quotes")


def _find_class(folder: Folder, name: str) -> "type[ModelMixin]":
    listed = folder.index[name] if name in folder.components else ["diffusers", folder.config(name)["_class_name"]]
    library = "transformers" if listed[0] == "transformers" else "diffusers"
    for module in (library, "diffusers.pipelines.ltx2"):
        found = getattr(importlib.import_module(module), str(listed[-1]), None)
        if isinstance(found, type) and (issubclass(found, nn.Module) or re.search(_WEIGHTLESS, found.__name__)):
            return found
    source = folder.index if name in folder.components else folder.config(name)
    raise InputError(f"{source.path} needs {listed} for its {name}. Code from a model folder is never run.")


def _check_config(kind: "type[ModelMixin]", config: Fields, index: Path) -> None:
    if re.search(r'implementation\w*": "[^"]*/', json.dumps(config)):
        raise InputError(f"{config.path} asks for a kernel from the Hub. Code from a model folder is never run.")
    if kind.__module__.startswith("transformers."):
        # By the model's type, for one config serves several classes. The wanted one may be a section of a larger one.
        wanted = kind.config_class.model_type
        sections = [section.get("model_type") for section in config.values() if isinstance(section, dict)]
        fits = wanted in (config.get("model_type", wanted), *sections)
        described = f"{config.get('model_type')} {config.get('architectures', '')}".strip()
    else:
        check_types(kind, config)
        described = config.get("_class_name", kind.__name__)
        fits = described == kind.__name__
    if not fits:
        raise InputError(
            f"{index} names {kind.__name__}, but {config.path} describes another class: {described}. "
            "Restore the model's own files."
        )


def _check_vocabulary(path: Path) -> None:
    """Without one, transformers makes a tokenizer that knows its special tokens alone."""
    if not any(all((path / name).is_file() for name in names) for names in _VOCABULARIES):
        files = " or ".join(" with ".join(names) for names in _VOCABULARIES)
        raise incomplete(f"{path} has no vocabulary. It needs {files}")


def _check_weights(module: nn.Module, report: Mapping[str, Sequence[str]], file: str, path: Path) -> None:
    """The libraries leave a missing tensor random, and drop further layers and scales. A spare head does no harm."""
    layers = {re.sub(r"\d+", "", name) for name, _ in module.named_modules() if name}
    faults = [f"{key} is missing" for key in sorted(report["missing_keys"]) if not key.startswith("lm_head.")]
    for key in sorted(report["unexpected_keys"]):
        layer, _, leaf = key.rpartition(".")
        if re.sub(r"\d+", "", layer) in layers and re.search("weight|bias", leaf):
            faults.append(f"{key} is left over")
    if faults:
        raise misfit(
            f"{file} is incomplete, or holds other weights than {path / 'config.json'} describes",
            f"{'; '.join(faults[:3])} ({len(faults)} differences from {type(module).__name__})",
        )

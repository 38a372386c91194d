"""The settings that PEFT saves with a LoRA, in its header or in adapter_config.json, and the scale that they give."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...common.errors import InputError
from ...common.specs import Lora
from .blame import blame
from .fields import Fields

log = logging.getLogger(__name__)
_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_USUAL = 8  # PEFT's default for both rank and alpha


def config_beside(lora: Path) -> Path | None:
    """The adapter_config.json beside a LoRA, unless it belongs to another file that has PEFT's own name."""
    config = lora.with_name(_CONFIG)
    owner = lora.with_name(_WEIGHTS)
    return config if config.is_file() and (lora == owner or not owner.exists()) else None


def lora_files(loras: Iterable[Lora]) -> list[Path]:
    """All files that decide what these LoRAs do."""
    paths = [Path(lora.path) for lora in loras]
    return [*paths, *filter(None, map(config_beside, paths))]


def read_settings(lora: Path, metadata: Mapping[str, str], component: str) -> Fields | None:
    if "lora_adapter_metadata" in metadata:
        with blame(lora):
            header = json.loads(metadata["lora_adapter_metadata"])
            settings = {key.removeprefix(f"{component}."): value for key, value in header.items()}
        own = {key: value for key, value in settings.items() if "." not in key}
        return _checked(Fields(lora, own)) if own else None
    config = config_beside(lora)
    if not config:
        if lora.name == _WEIGHTS:
            raise InputError(f"{lora} takes its scale from {_CONFIG}, which is missing. Put that file beside it.")
        return None
    if lora.name != _WEIGHTS:
        log.warning("%s takes its scale from the %s beside it.", lora.name, _CONFIG)
    return _checked(Fields.read(config))


def _checked(settings: Fields) -> Fields:
    if settings.get("peft_type", "LORA") != "LORA":
        raise settings.wrong("peft_type", "LORA")
    if re.match("pissa|olora|corda|loftq", str(settings.get("init_lora_weights"))):
        raise settings.wrong("init_lora_weights", "a method that leaves the base model's weights alone")
    return settings


def layer_alpha(settings: Fields, lora: Path, layer: str, rank: int) -> float:
    """The alpha that, divided by the rank, is PEFT's scale."""

    def setting(name: str, patterns: str) -> float:
        for pattern, value in settings.get(patterns, {}).items():
            if re.match(rf"(.*\.)?({pattern})$", layer):
                return Fields(settings.path, {name: value})[name]
        return settings.get(name, _USUAL)

    with blame(settings.path):
        stated = setting("r", "rank_pattern")
        alpha = setting("lora_alpha", "alpha_pattern")
    if stated != rank:
        raise InputError(
            f"{lora.name} has rank {rank} at {layer}, but {settings.path} says {stated}. "
            f"Keep each PEFT LoRA in a folder with its own {_CONFIG}."
        )
    return alpha * rank**0.5 if settings.get("use_rslora") else alpha

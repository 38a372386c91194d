"""A JSON file of a model or a LoRA. Reading a field that is missing or of the wrong type is an InputError."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.loose import Config


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _list_of(test: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(test, value))


# What a field must be, the test of that, and the fields that Lockstep itself reads.
_KINDS: list[tuple[str, Callable[[object], bool], str]] = [
    (
        "a whole number above 0",
        _is_count,
        "num_attention_heads attention_head_dim ffn_dim dim n_heads n_layers in_channels out_channels image_dim "
        "latent_channels z_dim base_dim scale_factor_spatial sample_rate mel_hop_length mel_bins r",
    ),
    (
        "a whole number",
        lambda value: type(value) is int and value >= 0,
        "num_layers num_single_layers n_refiner_layers pos_embed_seq_len",
    ),
    ("a number", _is_number, "shift_factor scaling_factor boundary_ratio model_max_length lora_alpha"),
    (
        "true or false",
        lambda value: value in (True, False),
        "guidance_embeds cross_attn_mod expand_timesteps use_rslora use_dora",
    ),
    ("a name", lambda value: isinstance(value, str), "_class_name model_type peft_type"),
    ("a list of whole numbers", _list_of(_is_count), "block_out_channels decoder_block_out_channels"),
    ("a list of numbers", _list_of(_is_number), "latents_mean latents_std"),
    ("a list of true and false", _list_of(lambda value: value in (True, False)), "temperal_downsample"),
    ("a JSON object", lambda value: isinstance(value, dict), "_lockstep weight_map rank_pattern alpha_pattern"),
]


class Fields(Config):
    """A field that is null counts as missing."""

    def __init__(self, path: Path, content: Config) -> None:
        super().__init__(content)
        self.path = path

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            content = json.loads(path.read_bytes())
        except OSError:
            raise InputError(f"The model folder is incomplete: {path} is missing.") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a JSON object. Download it again.")
        return cls(path, content)

    def __getitem__(self, key: str) -> Any:
        if (value := super().get(key)) is None:
            raise InputError(f"{self.path} lacks the field {key}. Restore the model's own file.")
        for kind, test, keys in _KINDS:
            if key in keys.split() and not test(value):
                raise self.wrong(key, kind)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return default if super().get(key) is None else self[key]

    def wrong(self, key: str, kind: str) -> InputError:
        return InputError(f"{self.path} has {key} as {json.dumps(super().get(key))[:80]}, where it must be {kind}.")

"""A JSON file of a model or a LoRA. Reading a field that is missing or of the wrong type is an InputError."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, MinLen
from pydantic import AllowInfNan, Strict, StrictInt, TypeAdapter, ValidationError

from ...common.aliases import Config
from ...common.errors import InputError

_Number = Annotated[float, Strict(), AllowInfNan(False)]
_Count = Annotated[StrictInt, Ge(1)]
_Flag = Literal[True, False, 0, 1]
# What a field must be, in words and as a type, and the fields that Lockstep itself reads.
_KINDS: list[tuple[str, Any, str]] = [
    (
        "a whole number above 0",
        _Count,
        "num_attention_heads attention_head_dim ffn_dim dim n_heads n_layers in_channels out_channels image_dim "
        "latent_channels z_dim base_dim scale_factor_spatial sample_rate mel_hop_length mel_bins r",
    ),
    ("a whole number", Annotated[StrictInt, Ge(0)], "num_layers num_single_layers n_refiner_layers pos_embed_seq_len"),
    ("a number", _Number, "shift_factor scaling_factor boundary_ratio model_max_length lora_alpha"),
    ("true or false", _Flag, "guidance_embeds cross_attn_mod expand_timesteps use_rslora use_dora"),
    ("a name", str, "_class_name model_type peft_type"),
    ("a list of whole numbers", Annotated[list[_Count], MinLen(1)], "block_out_channels decoder_block_out_channels"),
    ("a list of numbers", Annotated[list[_Number], MinLen(1)], "latents_mean latents_std"),
    ("a list of true and false", Annotated[list[_Flag], MinLen(1)], "temperal_downsample"),
    ("a JSON object", dict, "_lockstep weight_map rank_pattern alpha_pattern"),
]
_CHECKS = {key: (words, TypeAdapter(kind)) for words, kind, keys in _KINDS for key in keys.split()}


def incomplete(lack: str) -> InputError:
    return InputError(f"The model folder is incomplete: {lack}. Download what it lacks from the model's own page.")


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
            raise incomplete(f"{path} is missing") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a JSON object. Download it again.")
        return cls(path, content)

    def __getitem__(self, key: str) -> Any:
        value = super().get(key)
        if value is None:
            raise InputError(f"{self.path} lacks the field {key}. Restore the model's own file.")
        if key in _CHECKS:
            words, adapter = _CHECKS[key]
            try:
                adapter.validate_python(value)
            except ValidationError:
                raise self.wrong(key, words) from None
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return default if super().get(key) is None else self[key]

    def wrong(self, key: str, kind: str) -> InputError:
        found = json.dumps(super().get(key))[:80]
        return InputError(f"{self.path} has {key} as {found}, where it must be {kind}. Restore the model's own file.")

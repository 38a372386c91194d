"""Refuses, by name, whatever would change ComfyUI's own forward but cannot reach the workers."""

import inspect
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from ...parallel.errors import InputError
from ...parallel.families import Family

log = logging.getLogger(__name__)
# Options that ComfyUI's forwards read, with the nodes that usually set them.
_EFFECTIVE = {
    "patches": "a model patch, such as NAG or a DiffSynth ControlNet",
    "patches_replace": "a block replacement, such as SkipLayerGuidance",
    "optimized_attention_override": "an attention override (Lockstep Parallel Config has attention)",
    "rope_options": "ScaleROPE",
    "easycache": "EasyCache (Lockstep Parallel Config has step_cache)",
    "stg_self_attn_blocks": "spatio-temporal guidance",
    "run_vx": "a node that turns LTX-2's video off",
    "run_ax": "a node that turns LTX-2's audio off",
}
_BOOKKEEPING = {"cond_or_uncond", "uuids", "sigmas", "sample_sigmas", "wrappers", "callbacks", "prefetch_dynamic_vbars"}
_BOOKKEEPING |= {"context_window"}


def refusal(what: str, advice: str = "Remove that node") -> InputError:
    return InputError(
        f"{what} cannot reach Lockstep's workers. {advice}, or load this model with ComfyUI's own loader."
    )


def refuse_layer(name: str, *_: Any) -> None:
    raise refusal(f"A node that runs the model's layer {name} itself, as some ControlNets do,")


def check_patcher(patcher: Any) -> None:
    replaced = [name for name in patcher.object_patches if name.split(".")[0] == "diffusion_model"]
    for kind, found in (
        ("The object patch", replaced),
        ("The injection", patcher.injections),
        ("The weight wrapper", patcher.weight_wrapper_patches),
    ):
        if found:
            raise refusal(f"{kind} {next(iter(found))}")


@cache
def _mention(option: str) -> None:
    log.warning("The option %s is not sent to Lockstep's workers. No model of ComfyUI 0.33 reads it either.", option)


def check_forward(family: Family, options: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for the family's `from_core`."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    for name, value in options.items():
        if name in family.core_options:
            keywords[name] = value
        elif name in _EFFECTIVE:
            if value is not True and value not in ({}, None):
                inside = f" ({', '.join(map(str, value))})" if name.startswith("patches") else ""
                raise refusal(f"The option {name}{inside}, from {_EFFECTIVE[name]},")
        elif name not in _BOOKKEEPING:
            _mention(name)
    wrappers = options.get("wrappers", {})
    if names := [str(key) for key, found in wrappers.get("diffusion_model", {}).items() if found]:
        raise refusal(f"The diffusion-model wrapper {names[0]}")
    if "torch.compile" in wrappers.get("apply_model", {}):
        raise refusal("TorchCompileModel", "Turn on compile on Lockstep Parallel Config instead")
    if unknown := keywords.keys() - inspect.signature(family.from_core).parameters.keys():
        raise refusal(f"The input {min(unknown)} to {family.name}", "Remove the node that adds it")
    return keywords

"""Reads a LoRA file into patches, for the pipeline route. Targets keep the file's names until they are routed.

diffusers' own readers drop `diff` and refuse LoKr, which ComfyUI's users have.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from ..common.errors import InputError
from ..common.specs import Lora
from .checkpoint import Checkpoint
from .patch import Patch

log = logging.getLogger(__name__)
_PREFIXES = {
    "text_encoder_2": r"text_encoder_2\.|lora_te[23]_|text_encoders\.t5xxl\.transformer\.",
    "text_encoder": r"text_encoder\.|lora_te1?_|text_encoders\.clip_l\.transformer\.",
    "connectors": r"connectors\.",
    "transformer": r"(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|unet\.)?"
    r"(lora_unet_+|lora_transformer_|lycoris_)?",
}
_PARTS = {
    "up": r"(lora[._]up|lora_B)(\.default)?(\.weight)?",
    "down": r"(lora[._]down|lora_A)(\.default)?(\.weight)?",
    "up_bias": r"lora_B(\.default)?\.bias",
    **{name: name for name in ("alpha", "diff", "diff_b", "dora_scale")},
    **{name: f"lokr_{name}" for name in ("w1", "w2", "w1_a", "w1_b", "w2_a", "w2_b")},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b")},
}
_KEY = re.compile(r"(?P<layer>.+?)\.(?:" + "|".join(f"(?P<{name}>{text})" for name, text in _PARTS.items()) + ")")


def read_lora(lora: Lora) -> dict[str, list[Patch]]:
    """The file's patches, by the component that they are for."""
    checkpoint, name = Checkpoint([Path(lora.path)]), Path(lora.path).name
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    strange = []
    for key, tensor in checkpoint.tensors.items():
        if (match := _KEY.fullmatch(key)) and match.lastgroup:
            layers[match["layer"]][match.lastgroup] = tensor
        else:
            strange.append(key)
    if len(strange) >= len(layers):
        raise InputError(
            f"{name} is not a LoRA, LoKr or LoHa that Lockstep can read: it has {strange[:1] or 'nothing'}."
        )
    if strange:
        log.warning(
            "%s: %d tensors are of an unknown kind and are left out, such as %s.", name, len(strange), strange[0]
        )
    patches: dict[str, list[Patch]] = defaultdict(list)
    for layer, parts in layers.items():
        component = next(component for component, prefix in _PREFIXES.items() if re.match(prefix, layer))
        layer = re.sub(_PREFIXES[component], "", layer, count=1)
        try:
            peft = json.loads(checkpoint.metadata.get("lora_adapter_metadata", "{}"))
            settings = {key.removeprefix(f"{component}."): value for key, value in peft.items()}
            alpha = float(parts["alpha"]) if "alpha" in parts else _peft_alpha(settings, layer, parts)
            patches[component] += layer_patches(name, layer, parts, alpha, lora.strength)
        except InputError:
            raise
        except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"{name} is incomplete or damaged at {layer}: {error}.") from None
    return dict(patches)


def patches_for(component: str, loras: Iterable[Lora]) -> list[Patch]:
    return [patch for lora in loras for patch in read_lora(lora).get(component, ())]


def _peft_alpha(settings: dict, layer: str, parts: dict[str, Tensor]) -> float | None:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alpha = next((value for key, value in patterns if f".{layer}".endswith(f".{key}")), settings.get("lora_alpha"))
    return alpha * len(parts["down"]) ** 0.5 if alpha and settings.get("use_rslora") else alpha


def layer_patches(
    origin: str, layer: str, parts: dict[str, Tensor], alpha: float | None, strength: float
) -> list[Patch]:
    """The patches for one layer, from its tensors under the names in _PARTS."""
    if "dora_scale" in parts:
        raise InputError(f"{origin} is a DoRA, which rescales the base weights. Merge it into the model first.")

    def patch(leaf: str, kind: str, tensors: list[Tensor], rank: int | None = None) -> Patch:
        factors = zip(tensors[::2], tensors[1::2], strict=True) if kind in ("lora", "loha") else ()
        if not all(t.ndim and t.numel() for t in tensors) or any(up[0].numel() != len(down) for up, down in factors):
            raise InputError(f"{origin} is damaged at {layer}: its tensors are {[list(t.shape) for t in tensors]}.")
        scale = strength * (alpha / rank if alpha is not None and rank else 1)
        return Patch(origin, layer + leaf, kind, tensors, scale)

    patches = []
    if "up" in parts or "down" in parts:
        patches.append(patch(".weight", "lora", [parts["up"], parts["down"]], len(parts["down"])))
    if "up_bias" in parts:
        patches.append(patch(".bias", "diff", [parts["up_bias"]], len(parts["down"])))
    if "w1" in parts or "w1_a" in parts:
        factors = [parts[w] if w in parts else parts[f"{w}_a"].float() @ parts[f"{w}_b"].float() for w in ("w1", "w2")]
        rank = next((len(parts[name]) for name in ("w2_b", "w1_b") if name in parts), None)
        patches.append(patch(".weight", "lokr", factors, rank))
    if "hada_w1_a" in parts:
        factors = [parts[f"hada_{name}"] for name in ("w1_a", "w1_b", "w2_a", "w2_b")]
        patches.append(patch(".weight", "loha", factors, len(factors[1])))
    if "diff" in parts:
        bare = re.search(r"(modulation|table|token)$", layer)  # parameters that are no layer's weight
        patches.append(patch("" if bare else ".weight", "diff", [parts["diff"]]))
    if "diff_b" in parts:
        patches.append(patch(".bias", "diff", [parts["diff_b"]]))
    if not patches:
        raise KeyError("its factors")
    return patches

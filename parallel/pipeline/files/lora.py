"""Reads a LoRA file into patches, for the pipeline route. Targets keep the file's names until they are routed.

diffusers' own readers drop `diff` and refuse LoKr, which ComfyUI's users have. A file with any tensor that would go
unused is refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...common.checkpoint import Checkpoint
from ...common.errors import InputError
from ...common.specs import Lora
from .fields import Fields
from .patch import Magnitude, Patch
from .peft import layer_alpha, read_settings

_PREFIXES = {
    "text_encoder_2": r"text_encoder_2\.|lora_te[23]_|text_encoders\.t5xxl\.transformer\.",
    "text_encoder": r"text_encoder\.|lora_te1?_|text_encoders\.clip_l\.transformer\.",
    "connectors": r"connectors\.|text_embedding_projection\.",
    "transformer": r"(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|unet\.)?"
    r"(lora_unet_+|lora_transformer_|lycoris_)?",
}
_ADAPTER = r"(\.(?!weight$|bias$)[^.]+)?"  # PEFT's name for it, such as default
_PARTS = {
    "up": rf"([._]lora(_linear_layer)?[._]up|(?<=_lora[12])\.up|\.lora_B{_ADAPTER})(\.weight)?",
    "down": rf"([._]lora(_linear_layer)?[._]down|(?<=_lora[12])\.down|\.lora_A{_ADAPTER})(\.weight)?",
    "up_bias": rf"\.lora_B{_ADAPTER}\.bias",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER}(\.weight)?",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    **{name: rf"\.{name}" for name in ("alpha", "diff_m", "dora_scale")},
    **{name: rf"\.lokr_{name}" for name in ("w1", "w2", "w1_a", "w1_b", "w2_a", "w2_b")},
    **{f"hada_{name}": rf"\.hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b")},
}
_KEY = re.compile(r"(?P<layer>.+?)(?:" + "|".join(f"(?P<{name}>{text})" for name, text in _PARTS.items()) + ")")
Layers = dict[str, dict[str, Tensor]]  # each layer's tensors, under the names in _PARTS


def read_lora(lora: Lora) -> dict[str, list[Patch]]:
    """The file's patches, by the component that they are for."""
    path = Path(lora.path)
    patches: dict[str, list[Patch]] = defaultdict(list)
    checkpoint = Checkpoint([path])
    for component, layers in _sort(checkpoint.tensors, path.name).items():
        has_alphas = any("alpha" in parts for parts in layers.values())
        settings = None if has_alphas else read_settings(path, checkpoint.metadata, component)
        for layer, parts in layers.items():
            try:
                alpha = _alpha(settings, path, layer, parts)
                patches[component] += layer_patches(path.name, layer, parts, alpha, lora.strength)
            except InputError:
                raise
            except (LookupError, ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"{path.name} is incomplete or damaged at {layer}: {error}.") from None
    return dict(patches)


def _sort(tensors: dict[str, Tensor], name: str) -> dict[str, Layers]:
    """Groups the tensors by component and layer."""
    if not tensors:
        raise InputError(f"{name} is not a LoRA: it has no tensors.")
    components: dict[str, Layers] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if not match or not match.lastgroup:
            raise InputError(f"{name} is not a LoRA, DoRA, LoKr or LoHa that Lockstep can apply whole: it has {key}.")
        component = next(component for component, prefix in _PREFIXES.items() if re.match(prefix, key))
        parts = components[component][re.sub(_PREFIXES[component], "", match["layer"], count=1)]
        if match.lastgroup in parts:
            raise InputError(f"{name} holds several adapters for one layer, such as {key}. Save each in its own file.")
        parts[match.lastgroup] = tensor
    return components


def _alpha(settings: Fields | None, path: Path, layer: str, parts: dict[str, Tensor]) -> float | None:
    if "alpha" in parts:
        return float(parts["alpha"])
    if settings is None:
        return None
    if "down" not in parts:
        raise InputError(f"{path.name} has no lora_A at {layer}, though {settings.path} describes a PEFT LoRA.")
    if settings.get("use_dora") and "magnitude" not in parts:
        raise InputError(f"{path.name} has no magnitudes at {layer}, though {settings.path} describes a DoRA.")
    return layer_alpha(settings, path, layer, len(parts["down"]))


def patches_for(component: str, loras: Iterable[Lora]) -> list[Patch]:
    return [patch for lora in loras for patch in read_lora(lora).get(component, ())]


def layer_patches(
    origin: str, layer: str, parts: dict[str, Tensor], alpha: float | None, strength: float
) -> list[Patch]:
    """The patches for one layer, from its tensors under the names in _PARTS."""

    def patch(leaf: str, kind: str, tensors: list[Tensor], rank: int | None = None) -> Patch:
        factors = zip(tensors[::2], tensors[1::2], strict=True) if kind in ("lora", "loha") else ()
        if not all(t.ndim and t.numel() for t in tensors) or any(up[0].numel() != len(down) for up, down in factors):
            raise InputError(f"{origin} is damaged at {layer}: its tensors are {[list(t.shape) for t in tensors]}.")
        scale = strength * (alpha / rank if alpha is not None and rank else 1)
        return Patch(origin, layer + leaf, kind, [tensor.reshape(len(tensor), -1) for tensor in tensors], scale)

    patches = []
    if "up" in parts or "down" in parts:
        patches.append(patch(".weight", "lora", [parts["up"], parts["down"]], len(parts["down"])))
    if any(name.startswith("w") for name in parts):
        factors = [parts[w] if w in parts else parts[f"{w}_a"].float() @ parts[f"{w}_b"].float() for w in ("w1", "w2")]
        rank = next((len(parts[name]) for name in ("w2_b", "w1_b") if name in parts), None)
        patches.append(patch(".weight", "lokr", factors, rank))
    if any(name.startswith("hada") for name in parts):
        factors = [parts[f"hada_{name}"] for name in ("w1_a", "w1_b", "w2_a", "w2_b")]
        patches.append(patch(".weight", "loha", factors, len(factors[1])))
    if "magnitude" in parts or "dora_scale" in parts:
        (only,) = patches
        patches = [_with_magnitude(only, parts, strength)]
    if "up_bias" in parts:
        patches.append(patch(".bias", "diff", [parts["up_bias"]], len(parts["down"])))
    if "diff_m" in parts:
        patches.append(patch(".modulation", "diff", [parts["diff_m"]]))
    if "diff" in parts:
        bare = re.search(r"(modulation|table|token)$", layer)  # parameters that are no layer's weight
        patches.append(patch("" if bare else ".weight", "diff", [parts["diff"]]))
    if "diff_b" in parts:
        patches.append(patch(".bias", "diff", [parts["diff_b"]]))
    if not patches:
        raise KeyError("its factors")
    return patches


def _with_magnitude(patch: Patch, parts: dict[str, Tensor], strength: float) -> Patch:
    """PEFT's strength scales the LoRA inside the rescaled weight, and ComfyUI's blends that weight with the old one."""
    rows, columns = patch.shape
    values = parts["magnitude"] if "magnitude" in parts else parts["dora_scale"]
    by_row = "magnitude" in parts or len(values) == rows
    if values.numel() != (rows if by_row else columns):
        raise ValueError(f"its magnitudes are {list(values.shape)}, for a weight of {[rows, columns]}")
    if "magnitude" in parts:
        return replace(patch, magnitude=Magnitude(values.flatten(), by_row, of_peft=True, blend=1.0))
    magnitude = Magnitude(values.flatten(), by_row, of_peft=False, blend=strength)
    return replace(patch, scale=patch.scale / strength if strength else 0.0, magnitude=magnitude)

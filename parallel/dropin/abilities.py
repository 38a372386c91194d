"""What a card can compute. ComfyUI has chosen a model's dtype and products for its own card alone."""

from collections.abc import Iterable
from types import SimpleNamespace

import comfy.model_management as management
import comfy.ops
import torch
from torch import nn


def unfit_dtypes(device: torch.device) -> list[str]:
    """Those that ComfyUI would not choose for it, for they are emulated or broken there."""
    asking = {torch.float16: management.should_use_fp16, torch.bfloat16: management.should_use_bf16}
    return [str(dtype) for dtype, should_use in asking.items() if device.type != "cpu" and not should_use(device)]


def keep_to_own_products(layers: Iterable[nn.Module], device: torch.device) -> bool:
    """Sets the layers as ComfyUI would have, had it loaded them for this card. Says whether that has changed any.

    A card that has more products than ComfyUI's does not use them, for they would change the result.
    """
    quantised = SimpleNamespace(quant_config={"mixed_ops": True})
    lacking = comfy.ops.pick_operations(torch.bfloat16, torch.bfloat16, device, model_config=quantised)._disabled
    has_changed = False
    for layer in layers:
        own = vars(layer)
        if own.get("quant_format") in lacking and own.get("_full_precision_mm") is False:
            own["_full_precision_mm"] = has_changed = True
        if type(layer) is comfy.ops.fp8_ops.Linear and not management.supports_fp8_compute(device):
            layer.__class__ = comfy.ops.manual_cast.Linear
            has_changed = True
    return has_changed

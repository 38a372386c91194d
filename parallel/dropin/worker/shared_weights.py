"""Gives a model back the weights that all processes share, when ComfyUI takes it off the card.

Without dynamic VRAM, ComfyUI would copy them from the card into RAM, and each worker would then hold its own.
"""

from collections.abc import Sequence

from comfy.quant_ops import QuantizedTensor
from torch import nn


class SharedWeights:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        """Make it before the model is first loaded."""
        self._weights = [
            (layer, name, weight, None if isinstance(weight, QuantizedTensor) else weight.data)
            for layer in layers
            for name, weight in layer._parameters.items()
            if isinstance(weight, QuantizedTensor) or type(weight) is nn.Parameter
        ]

    def give_back(self, only_unloaded: bool = False) -> None:
        """Moving a layer changes its ordinary parameters in place, and replaces its quantised ones."""
        for layer, name, weight, values in self._weights:
            if not only_unloaded or getattr(layer, "comfy_patched_weights", None) is False:
                layer._parameters[name] = weight
                if values is not None:
                    weight.data = values

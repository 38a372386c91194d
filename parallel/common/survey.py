"""What can be learnt of any ComfyUI model by looking at it. ComfyUI's process and the workers both do, and compare."""

import hashlib
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
SCALARS = (bool, int, float, str, type(None))
_TORCH_OWN = frozenset(vars(nn.Module()))
_SAMPLE = 8  # values of each weight, about


def outline(value: Any, depth: int = 3) -> Hashable:
    """Plain values as they are, and the name of the class of any other. All ranks get the same: it has no address."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind in (list, tuple, torch.Size) and depth:
        return tuple([outline(item, depth - 1) for item in value])
    if kind is dict and depth:
        return tuple([(outline(key), outline(item, depth - 1)) for key, item in value.items()])
    return (kind.__qualname__,)


def is_linear(module: nn.Module) -> bool:
    """By its attributes, for ComfyUI's quantised linear layers do not derive from torch's."""
    return type(module).__name__.endswith("Linear") and "in_features" in vars(module) and not module._modules


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of lists that have linear layers of their own, by name."""
    for name, child in module.named_children():
        listed = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if listed and sum(map(is_linear, child.modules())) > 1:
            yield prefix + name, child
        else:
            yield from find_blocks(child, f"{prefix}{name}.")


def structure(model: nn.Module) -> str:
    """Differs if a layer has been added, removed or given another class."""
    layers = [(name, type(module).__name__) for name, module in model.named_modules()]
    return hashlib.sha256(repr(layers).encode()).hexdigest()


def attributes(module: nn.Module) -> dict[str, str]:
    """A module's own attributes: the plain values as text, and an empty text for any other."""
    own = {name: value for name, value in vars(module).items() if name not in _TORCH_OWN}
    return {name: repr(value) if type(value) in SCALARS else "" for name, value in own.items()}


def settings(model: nn.Module) -> dict[str, dict[str, str]]:
    """The attributes of each module that has others in it. The layers' own are the memory manager's to change."""
    return {name: attributes(module) for name, module in model.named_modules() if module._modules}


def sample_weights(model: nn.Module, patched_layers: Collection[str] = ()) -> dict[str, list[float]]:
    """A few values of each weight, with its dtype's precision last. Those of `patched_layers` are left out."""
    samples = {}
    for name, weight in model.state_dict().items():
        if name.rpartition(".")[0] not in patched_layers and type(weight) is Tensor and not weight.is_meta:
            step = weight.numel() // _SAMPLE | 1  # odd, so that the values do not all lie in one column
            values = weight.reshape(-1)[::step].tolist()
            samples[name] = [*(value if math.isfinite(value) else 0.0 for value in values), _precision(weight)]
    return samples


def _precision(weight: Tensor) -> float:
    return torch.finfo(weight.dtype).eps if weight.is_floating_point() else 0.0


def first_difference(wanted: Mapping[str, list[float]], found: Mapping[str, list[float]]) -> str | None:
    """The name of a weight whose samples differ. ComfyUI may hold one in the file's dtype or in the model's."""
    for name, sample in wanted.items():
        other = found.get(name)
        if other is None or len(other) != len(sample):
            return name
        if sample != other:
            rounded, coarsest = sample[-1] != other[-1], max(sample[-1], other[-1])
            if not rounded or not torch.allclose(Tensor(sample[:-1]), Tensor(other[:-1]), coarsest, coarsest / 64):
                return name
    return None

"""What can be learnt of any ComfyUI model by looking at it."""

import re
from collections.abc import Hashable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ASIDE = re.compile(r"mod|adaln|norm|txt|text|context|add_|audio", re.IGNORECASE)  # modulation, and other streams
SCALARS = (bool, int, float, str, type(None))


def outline(value: Any, depth: int = 3) -> Hashable:
    """Plain values as they are, and the name of the class of any other. All ranks get the same: it has no address."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind in (list, tuple, torch.Size) and depth:
        return tuple([outline(item, depth - 1) for item in value])
    if kind is dict and depth:
        return tuple([(outline(key), outline(item, depth - 1)) for key, item in value.items()])
    return (value.__qualname__ if kind is FunctionType else kind.__qualname__,)


def is_linear(module: nn.Module) -> bool:
    """Judges by attributes, for ComfyUI's quantised linear layers do not derive from torch's."""
    return type(module).__name__.endswith("Linear") and "in_features" in vars(module) and not module._modules


def is_on_the_stream(name: str) -> bool:
    """Whether the picture's tokens pass through a block's layer of that name."""
    return not _ASIDE.search(name)


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of lists that have linear layers of their own, by name.

    A UNet's transformer norms its whole picture and then runs a list of its own. The members of that are the blocks.
    """
    for name, child in module.named_children():
        listed = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        norms_a_picture = any(isinstance(part, nn.GroupNorm) for part in child.children())
        if listed and sum(map(is_linear, child.modules())) > 1 and not (norms_a_picture and any(find_blocks(child))):
            yield prefix + name, child
        else:
            yield from find_blocks(child, f"{prefix}{name}.")

"""Tells node packs' code, which the workers never import, from other code, and finds what packs have changed."""

import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import folder_paths
from torch import nn

from ...parallel.common.patcher import Edit
from ...parallel.common.survey import attributes

_ALWAYS_USED = ("comfy.ops", "comfy.lora", "comfy.ldm.modules.attention")
_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
SEAM = "_compiled_call_impl"  # torch calls this attribute, if a module has it, in place of its hooks and forward
STREAMING_STATE = r"_v$|_v_|_pin"  # the attributes in which dynamic VRAM keeps a layer's pages
# What ComfyUI's memory manager, torch's compiler and we ourselves note on a layer. None of it is a node's change.
_BOOKKEEPING = re.compile(rf"{STREAMING_STATE}|_prefetch|seed_key|.*comfy_|_is_torch_compile|{SEAM}")


@cache
def is_foreign_module(name: str) -> bool:
    """ComfyUI imports packs, and its own extra nodes, under names made from their paths."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "comfy":
        return False
    if not top.isidentifier() or top == "__main__":
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return False
    path, root = Path(file), Path(folder_paths.__file__).parent
    installed = any(path.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib"))
    in_comfyui = path.is_relative_to(root / top) or path == root / f"{top}.py"
    return not (installed or (in_comfyui and top != "custom_nodes") or top in _distributed_packages())


_distributed_packages = cache(packages_distributions)


def home_of(value: Any) -> str | None:
    """The module whose source holds a function, class or module. `functools.wraps` does not disguise it."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "__main__")
    if isinstance(value, types.ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, type) else None


def is_foreign(value: Any) -> bool:
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    home = home_of(value)
    return home is not None and is_foreign_module(home)


def edits_to_code(layers: Mapping[str, nn.Module]) -> list[Edit]:
    """What packs have put into the classes and modules of ComfyUI that this model is made of."""
    kinds = {type(layer) for name, layer in layers.items() if name.startswith("diffusion_model")}
    classes = {base for kind in kinds for base in kind.__mro__ if base.__module__.startswith("comfy.")}
    modules = {sys.modules[name] for name in (*_ALWAYS_USED, *(kind.__module__ for kind in classes))}
    owners: list[type | types.ModuleType] = [
        *modules,
        *(kind for kind in classes if "<locals>" not in kind.__qualname__),
    ]
    return [(owner, name, value) for owner in owners for name, value in vars(owner).items() if is_foreign(value)]


def edits_to_layers(layers: Mapping[str, nn.Module], fresh: Mapping[str, Mapping[str, str]]) -> Iterator[Edit]:
    """How the layers differ from those of a model that has just been loaded, whose `settings` are `fresh`."""
    for name, layer in layers.items():
        if not name.startswith("diffusion_model"):
            continue
        own, known = vars(layer), fresh.get(name)
        if layer._forward_hooks or layer._forward_pre_hooks:
            yield from ((layer, table, own[table]) for table in _HOOKS)
        for attribute, text in attributes(layer).items():
            if _is_own_method(layer, attribute):  # as ComfyUI leaves it on taking an object patch off
                continue
            replaces_method = callable(own[attribute]) and hasattr(type(layer), attribute)
            differs = known is not None and known.get(attribute) != text
            if (replaces_method or differs or is_foreign(own[attribute])) and not _BOOKKEEPING.match(attribute):
                yield layer, attribute, own[attribute]


def _is_own_method(layer: nn.Module, name: str) -> bool:
    value = vars(layer)[name]
    is_bound_here = isinstance(value, types.MethodType) and value.__self__ is layer
    return is_bound_here and value.__func__ is getattr(type(layer), name, None)

"""Runs a folder's transformers once without weights, on one rank, before any rank samples.

A config that is wrong, or parts that do not fit each other, would otherwise fail amid an exchange and end the pool.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...common.aliases import Function
from ...common.specs import Request
from ...common.swapping import wrapped
from ..families.base import Arguments
from ..families.catalog import folder_family, open_source
from ..families.parts import Parts
from ..files.blame import blame
from .placement import build_empty


def _autocast_on_cpu(init: Function, self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
    """A model may set autocast for its input's device, and torch has none for the meta device."""
    init(self, "cpu", *args, **kwargs)


def rehearse(parts: Parts, request: Request, inputs: Arguments) -> None:
    """`inputs` are those that the family has prepared for the request."""
    folder = parts.folder
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs)
    family = folder_family(folder)
    stage = family.stages(parts, request, inputs)[0]
    latents = inputs["latents"]
    family.finish(parts, latents)
    feeding = [
        folder.path / name for name in folder.components if name.endswith(("vae", "connectors")) or "encoder" in name
    ]
    for name in folder.components:
        if not name.startswith("transformer"):
            continue
        with torch.device("meta"):
            module = build_empty(family.transformer, open_source(folder.path / name, family))
        for blocks in family.blocks:
            del module.get_submodule(blocks)[1:]  # they are all alike
        with blame(folder.path / name, *feeding, folder.index.path):
            model = module.to_empty(device="meta").type(parts.dtype)
            with wrapped(torch.autocast, "__init__", _autocast_on_cpu):
                predictions = family.predict(model, **stage.arguments(latents, 0) | stage.branches[0])
            found, wanted = ([list(x.shape) for x in streams] for streams in (predictions, latents))
            if found != wanted:
                raise ValueError(f"the transformer gives {found} for latents of {wanted}")

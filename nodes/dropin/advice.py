"""Names the nodes that keep a model on one GPU, and says what to do about them."""

from collections.abc import Iterator
from functools import partial

from torch.utils._pytree import tree_leaves

from ...parallel.common.errors import Trouble
from ...parallel.common.loose import Options
from ...parallel.common.patcher import Patcher
from ...parallel.dropin.client.foreign import home_of
from ..graph import Place, running_node

_PATCHES = ("patches", "patches_replace", "optimized_attention_override")


def advice_on(trouble: Trouble, patcher: Patcher, model_options: Options) -> str:
    sampler = running_node()
    makers = [node for node in sampler.upstream() if node.gives("MODEL")] if sampler else []
    loaders = [node for node in makers if not any(other in makers for other in node.upstream())]
    homes = set(_homes(patcher, model_options)) if trouble.source == "patch" else set()
    others = [node for node in makers if node not in loaders and not node.kind.__name__.startswith("Lockstep")]
    suspects = [node for node in others if node.kind.__module__ in homes] or others
    if trouble.source == "patch" and suspects:
        return f"To use all GPUs, try the graph without {_titles(suspects)}."
    return "To use all GPUs, take out the node that patches it." if homes else ""


def _titles(nodes: list[Place]) -> str:
    return " or ".join(f"“{title}”" for title in dict.fromkeys(node.title for node in nodes))


def _homes(patcher: Patcher, model_options: Options) -> Iterator[str | None]:
    """The modules in which the patches were written."""
    options = model_options["transformer_options"]
    on_layers = [patch for path, patch in patcher.object_patches.items() if path.startswith("diffusion_model")]
    for patch in tree_leaves([[options.get(name) for name in _PATCHES], on_layers]):
        if callable(patch):
            function = patch.func if isinstance(patch, partial) else getattr(patch, "__func__", patch)
            yield home_of(function) or home_of(type(function))

"""Names the nodes that may keep a model on one GPU, and their packs."""

from collections.abc import Iterable
from pathlib import Path

from ...common.errors import Trouble
from ...pool.client.comfyui.graph import GraphNode, running_node
from ..pickles import is_ours
from .transfer.foreign import is_foreign

_OWN = "comfy_extras"


def advice_on(trouble: Trouble) -> str:
    """Empty if no node is at fault."""
    if trouble.packs is None:
        return ""
    last = running_node()
    nodes = (
        [node for node in [last, *last.upstream()] if is_foreign(node.kind) and not is_ours(node.kind)] if last else []
    )
    if trouble.packs:
        nodes = [node for node in nodes if _pack_of(node) in trouble.packs]
    patching = [node for node in nodes if node.gives("MODEL") or node.gives("VAE")]
    suspects = patching or (nodes if trouble.packs else [])
    if suspects:
        titles = " or ".join(f"“{node.title}”" for node in suspects)
        return f"To use all GPUs, try the graph without {titles}. That node is from {_named(map(_pack_of, suspects))}."
    if packs := [pack for pack in trouble.packs if _OWN not in pack]:
        return f"To use all GPUs, try ComfyUI without {_named(packs)}."
    return "To use all GPUs, take out the node that patches it."


def _pack_of(node: GraphNode) -> str:
    return node.kind.__module__.partition(".")[0]


def _named(packs: Iterable[str]) -> str:
    """ComfyUI names a pack's module by its path, with `_x_` for each dot."""
    names = {"ComfyUI" if _OWN in pack else f"the node pack {Path(pack.replace('_x_', '.')).name}" for pack in packs}
    return " or ".join(sorted(names))

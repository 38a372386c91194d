"""Decides which errors hand a job back to ComfyUI instead of failing it, and words the reason for the user."""

import logging
from collections.abc import Iterable
from pathlib import Path

from ...common.errors import Cancelled, InputError, Trouble, WorkerError
from ...pool.client.comfyui import features
from ...pool.client.comfyui.graph import GraphNode, running_node
from ...pool.client.engine import ENGINE
from ...pool.seams import Feature
from ..pickles import is_ours
from .transfer.foreign import is_foreign

log = logging.getLogger(__name__)
_OWN = "comfy_extras"


def as_trouble(error: Exception) -> Trouble:
    """Raises the error itself if it must end the job: a cancel, Stop, or a wrong setting."""
    if isinstance(error, Trouble):
        return error.with_traceback(None)  # whose frames would keep the model alive in a cycle
    if isinstance(error, Cancelled | InputError) or ENGINE.stopping or "Interrupt" in type(error).__name__:
        raise error
    if isinstance(error, WorkerError):
        return Trouble(f"the workers have failed. {error}")
    log.info("Lockstep met an error.", exc_info=error)
    text = " ".join(str(error).split())[:300]
    return Trouble(
        f"Lockstep met an error ({type(error).__name__}: {text}). If the job runs now, Lockstep may need an update"
    )


def left_to_comfyui(name: str, trouble: Trouble) -> str:
    text = f"Lockstep leaves {name} to ComfyUI, on one GPU, because {str(trouble).rstrip('.')}."
    with features.guarded(Feature.SAMPLER):
        text = f"{text} {_advice_on(trouble)}".strip()
    return text


def _advice_on(trouble: Trouble) -> str:
    """Names the nodes that may be at fault, and their packs. Empty if none is."""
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

"""Decides which errors hand a job back to ComfyUI instead of failing it, and words the reason for the user."""

import logging

from ...common.errors import Cancelled, InputError, Trouble, WorkerError
from ...pool.client.comfyui import features
from ...pool.client.engine import ENGINE
from ...pool.seams import Feature
from .advice import advice_on

log = logging.getLogger(__name__)


def as_trouble(error: Exception) -> Trouble:
    """Raises the error itself if it must end the job: a cancel, Stop, or a wrong setting."""
    if isinstance(error, Trouble):
        return error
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
        text = f"{text} {advice_on(trouble)}".strip()
    return text

"""Loads each part of the drop-in route if this ComfyUI still has what it needs, and else tells the sidebar."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ..parallel.dropin.seams import Feature, Outdated, leaning_on
from . import notices

_MODULES = {
    Feature.SWITCH: ".dropin.switch",
    Feature.SAMPLER: ".dropin.spreading",
    Feature.WINDOWS: ".dropin.steps",
    Feature.VAE: ".dropin.vae",
    Feature.MEMORY: ".memory",
}


def load(feature: Feature) -> ModuleType | None:
    """The module that has the feature's code, or None if it cannot be used."""
    try:
        with leaning_on(feature):
            module = importlib.import_module(_MODULES[feature], __package__)
    except Outdated as outdated:
        notices.post(feature, str(outdated))
        return None
    notices.withdraw(feature)
    return module


@contextmanager
def guarded(feature: Feature) -> Iterator[None]:
    """For a step of a loaded feature. If ComfyUI has changed under it, the rest of the step is left out."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        notices.post(feature, str(Outdated(feature, f"something that it needs ({error})")))

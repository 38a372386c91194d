"""Keeps Lockstep's trouble from ComfyUI. A feature that it no longer supports is left off, and the sidebar says so."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ...seams import Feature, Outdated, leaning_on
from . import notices

log = logging.getLogger(__name__)


def load(feature: Feature, name: str) -> ModuleType | None:
    """The module of that name, which has the feature's code, or None if it cannot be used."""
    try:
        with leaning_on(feature):
            module = importlib.import_module(name)
    except Outdated as outdated:
        notices.post(feature, str(outdated))
        return None
    notices.withdraw(feature)
    return module


@contextmanager
def guarded(feature: Feature) -> Iterator[None]:
    """If the block fails because ComfyUI has changed, posts a notice in place of raising."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        notices.post(feature, str(Outdated(feature, f"something that it needs ({error})")))


@contextmanager
def sparing_the_queue(doing: str) -> Iterator[None]:
    """For code in the queue's thread but outside a node. ComfyUI catches no error there, and runs no job after one."""
    try:
        yield
    except Exception as error:
        log.info("Lockstep could not %s: %r", doing, error)

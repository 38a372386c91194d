"""Keeps a model's weights off ComfyUI's own card while the workers run it.

The model is loaded as with `--novram`: patched, and able to run, with each layer fetching its weights. So the layers
that ComfyUI runs once for a prompt, such as LTX-2's connectors, still work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from comfy.hooks import HookGroup

from ...parallel.common.patcher import Patcher, limited


@contextmanager
def resting(patcher: Patcher, free_memory: float) -> Iterator[None]:
    """The sampler batches its conditions as if the card had `free_memory`."""

    def note_hooks(hooks: HookGroup | None) -> None:
        patcher.current_hooks = hooks

    with (
        limited(patcher, 0),
        mock.patch.multiple(
            patcher,
            patch_hooks=note_hooks,
            pin_weight_to_device=lambda key: None,
            get_free_memory=lambda _: free_memory,
        ),
    ):
        yield


@contextmanager
def hooks_applied(patcher: Patcher) -> Iterator[None]:
    """For one forward of a resting model in ComfyUI's own process."""
    hooks = patcher.current_hooks
    type(patcher).patch_hooks(patcher, hooks)
    try:
        yield
    finally:
        patcher.unpatch_hooks()
        patcher.current_hooks = hooks

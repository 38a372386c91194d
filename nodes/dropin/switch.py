"""Use all GPUs: every sampler and VAE runs as if Lockstep's node stood before it, and no graph is changed.

A prompt goes by the settings as they are when it starts to run. While the switch is off, nothing of ComfyUI is patched.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest import mock

import comfy.sampler_helpers
import execution
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from comfy.sd import VAE
from torch import Tensor

import nodes

from ...parallel.client.engine import resolve_devices
from ...parallel.common.loose import Config, Function, Options
from ...parallel.common.patcher import Patcher
from ...parallel.common.specs import Parallel
from .sampling import Spread
from .steps import KEY
from .vae import METHODS, call_on_ranks


@contextmanager
def switched_on(parallel: Parallel) -> Iterator[None]:
    """Surrounds the time in which prompts may start. One that has started keeps its settings to its end."""
    stock = execution.PromptExecutor.execute_async

    async def execute(*args: Any, **kwargs: Any) -> None:
        with spreading(parallel), _keyed_by(parallel):
            await stock(*args, **kwargs)

    with mock.patch.object(execution.PromptExecutor, "execute_async", execute):
        yield


@contextmanager
def spreading(parallel: Parallel) -> Iterator[None]:
    stock_prepare = comfy.sampler_helpers.prepare_model_patcher

    def prepare(model: Patcher, conds: Options, model_options: Options) -> Options:
        """`model_options` are a copy for one run of a sampler."""
        prepared = stock_prepare(model, conds, model_options)
        if not model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
            add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, Spread(parallel), model_options, True)
        return prepared

    def on_ranks(vae: VAE, stock: Function, name: str, *args: Any, **kwargs: Any) -> Tensor:
        devices = resolve_devices(parallel)
        if len(set(devices)) == 1 and devices.count("cpu") < 2:  # one card is no faster for being asked twice
            return stock(vae, *args, **kwargs)
        return call_on_ranks(vae, parallel, False, stock.__get__(vae), name, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(comfy.sampler_helpers, "prepare_model_patcher", prepare))
        for name in METHODS:
            stack.enter_context(mock.patch.object(VAE, name, partialmethod(on_ranks, getattr(VAE, name), name)))
        yield


@contextmanager
def _keyed_by(parallel: Parallel) -> Iterator[None]:
    """Makes the settings part of the samplers' keys in ComfyUI's cache, for some settings change the result."""
    stock = execution.IsChangedCache.get

    async def fingerprint(cache: execution.IsChangedCache, node_id: str) -> Any:
        own = await stock(cache, node_id)
        return [own, repr(parallel)] if _depends_on(parallel, cache.dynprompt.get_node(node_id)) else own

    with mock.patch.object(execution.IsChangedCache, "get", fingerprint):
        yield


def _depends_on(parallel: Parallel, node: Config) -> bool:
    """Whether the node may sample, or decode otherwise than it would. Some samplers get their MODEL in a bundle."""
    inputs, kind = node["inputs"], nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
    if getattr(kind, "API_NODE", False) or "MODEL" in kind.RETURN_TYPES:
        return False
    linked = {name for name, value in inputs.items() if isinstance(value, list)}
    return bool("steps" in inputs or linked & {"model", "guider"} or ("vae" in linked and parallel.decode == "tiled"))

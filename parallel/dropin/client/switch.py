"""Use all GPUs: every sampler and VAE runs as if Lockstep's node stood before it, and no graph is changed.

A prompt goes by the settings as they are when it starts to run. Turning the switch off takes its wrappers off.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import nodes

from ...common.aliases import Config, Function, Options, Patcher
from ...common.specs import Parallel
from ...pool.client.comfyui import features, host, other_cards, prompts
from ...pool.client.devices import is_one_card, resolve_devices, why_one_card
from ...pool.seams import VAE_METHODS, Feature, Seam
from .entry import load_feature
from .reading_ahead import FileReader


def switched_on(parallel: Parallel) -> AbstractContextManager[None]:
    """Prompts that start within this use all GPUs. One that has started keeps its settings to its end."""

    async def execute(stock: Function, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            with features.sparing_the_queue("use all GPUs for this job"):
                stack.enter_context(for_one_prompt(parallel))
            with features.sparing_the_queue("read this job's models ahead"):
                job = prompts.running()
                if job and not why_one_card(parallel, host.own_device()):
                    stack.enter_context(reader.ahead_of(job))
            return await stock(*args, **kwargs)

    reader = FileReader()
    for feature in (Feature.SAMPLER, Feature.VAE):  # so that the sidebar says at once if one is missing
        load_feature(feature)
    return Seam.RUN_PROMPT.wrapped(execute)


@contextmanager
def for_one_prompt(parallel: Parallel) -> Iterator[None]:
    """Sends samplers and VAEs to the workers, for the length of one prompt."""
    with ExitStack() as stack:
        if load_feature(Feature.SWITCH):
            stack.enter_context(Seam.CACHE_KEY.wrapped(partial(_key_with_settings, parallel)))
            if load_feature(Feature.SAMPLER):
                stack.enter_context(Seam.PREPARE_PATCHER.wrapped(partial(_prepare, parallel)))
            for seam in VAE_METHODS if load_feature(Feature.VAE) else ():
                stack.enter_context(seam.wrapped(partial(_vae_called, parallel, seam.attribute)))
        yield


def _prepare(
    parallel: Parallel,
    stock: Function,
    model: Patcher,
    conds: Options,
    model_options: Options,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`model_options` are a copy for one run of a sampler."""
    from .sampler.around_run import AroundRun, add_to_options

    prepared = stock(model, conds, model_options, *args, **kwargs)
    with features.guarded(Feature.SAMPLER):
        if other_cards.now().may_split():
            add_to_options(AroundRun(parallel, waits=False), model_options)
    return prepared


def _vae_called(parallel: Parallel, name: str, stock: Function, vae: Any, *args: Any, **kwargs: Any) -> Any:
    from .vae.calls import call_on_ranks

    if is_one_card(resolve_devices(parallel)) or not other_cards.now().may_split():
        return stock(vae, *args, **kwargs)
    return call_on_ranks(vae, parallel, False, partial(stock, vae), name, *args, **kwargs)


async def _key_with_settings(
    parallel: Parallel, stock: Function, cache: Any, node_id: str, *args: Any, **kwargs: Any
) -> Any:
    """Makes the settings part of the samplers' keys in ComfyUI's cache, for some settings change the result."""
    own = await stock(cache, node_id, *args, **kwargs)
    with features.sparing_the_queue(f"tell whether its settings matter to node {node_id}"):
        if not _depends_on(parallel, cache.dynprompt.get_node(node_id)):
            return own
    return [own, repr(parallel)]


def _depends_on(parallel: Parallel, node: Config) -> bool:
    """Whether the node may sample, or decode otherwise than it would. Some samplers get their MODEL in a bundle."""
    inputs = node["inputs"]
    kind = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
    if getattr(kind, "API_NODE", False) or "MODEL" in kind.RETURN_TYPES:
        return False
    linked = {name for name, value in inputs.items() if isinstance(value, list)}
    return bool("steps" in inputs or linked & {"model", "guider"} or ("vae" in linked and parallel.decode == "tiled"))

"""The denoising loop that all families share. Nothing in it reads a value from the device.

Every rank of the layout keeps the whole latents and takes the same solver step. The branches of a step are dealt out
to the CFG groups, which then exchange their predictions. Where the batch is in parts, a rank predicts its own items
alone, and the other rows of its latents mean nothing.
"""

from collections.abc import Callable

import torch

from ...common.aliases import Keywords
from ...common.errors import Cancelled
from ...context.exchange import Team
from ..families.base import Stage
from ..families.solvers import Latents
from .denoiser import Denoiser
from .step_cache import ShardedCache


def run_stage(
    denoiser: Denoiser,
    stage: Stage,
    latents: Latents,
    team: Team,
    caches: dict[int, ShardedCache],
    cancelled: Callable[[], bool],
    on_step: Callable[[int, Latents, Latents], None],
) -> Latents:
    count = len(latents[0])
    items = team.layout.items(team.part, count)
    for step in stage.steps:
        arguments = stage.arguments(latents, step)
        mine = []
        for turn, branch in enumerate(team.my_branches(len(stage.branches))):
            if team.host.any(cancelled()):
                raise Cancelled
            own = _own_items(arguments | stage.branches[branch], items, count)
            mine.append(denoiser.predict(team, own, caches.get(turn)))
        predictions = _share(team, mine)[: len(stage.branches)]
        velocity = stage.combine([_in_batch(branch, items, count) for branch in predictions], latents, step)
        on_step(step, latents, velocity)
        latents = stage.solver.step(latents, velocity, step)
    return latents


def _own_items(arguments: Keywords, items: slice, count: int) -> Keywords:
    """Every tensor or list has an entry for each item, except the reference images, which all items share."""
    if items == slice(0, count):
        return arguments
    by_item = {name for name, value in arguments.items() if isinstance(value, torch.Tensor | list)} - {"references"}
    return {name: value[items] if name in by_item else value for name, value in arguments.items()}


def _in_batch(prediction: Latents, items: slice, count: int) -> Latents:
    if items == slice(0, count):
        return prediction
    filled = [stream.new_ones(count, *stream.shape[1:]) for stream in prediction]  # guidance may divide by a norm
    for whole, stream in zip(filled, prediction, strict=True):
        whole[items] = stream
    return filled


def _share(team: Team, mine: list[Latents]) -> list[Latents]:
    if team.cfg.size == 1:
        return mine
    streams = [team.cfg.gather(torch.stack(stream)[:, None], 1).flatten(0, 1) for stream in zip(*mine, strict=True)]
    return [list(branch) for branch in zip(*streams, strict=True)]

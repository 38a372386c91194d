"""The denoising loop that all families share. Nothing in it reads a value from the device.

Every rank of the layout keeps the whole latents and takes the same solver step. The branches of a step are dealt out
to the CFG groups, which then exchange their predictions.
"""

from collections.abc import Callable

import torch

from ..common.errors import Cancelled
from ..context.exchange import Team
from ..families.base import Stage
from ..families.solvers import Latents
from .denoiser import Denoiser
from .step_cache import StepCache


def run_stage(
    denoiser: Denoiser,
    stage: Stage,
    latents: Latents,
    team: Team,
    caches: dict[int, StepCache],
    cancelled: Callable[[], bool],
    on_step: Callable[[int, Latents, Latents], None],
) -> Latents:
    for step in stage.steps:
        arguments, mine = stage.arguments(latents, step), []
        for turn, branch in enumerate(team.my_branches(len(stage.branches))):
            if team.host.any(cancelled()):
                raise Cancelled
            mine.append(denoiser.predict(team, arguments | stage.branches[branch], caches.get(turn)))
        velocity = stage.combine(_share(team, mine)[: len(stage.branches)], latents, step)
        on_step(step, latents, velocity)
        latents = stage.solver.step(latents, velocity, step)
    return latents


def _share(team: Team, mine: list[Latents]) -> list[Latents]:
    if team.cfg.size == 1:
        return mine
    streams = [team.cfg.gather(torch.stack(stream)[:, None], 1).flatten(0, 1) for stream in zip(*mine, strict=True)]
    return [list(branch) for branch in zip(*streams, strict=True)]

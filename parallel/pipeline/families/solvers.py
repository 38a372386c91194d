"""diffusers' schedulers, worked out on the host before the loop, so that a step needs no sync with the device."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from ...common.errors import InputError
from ..files.blame import blame
from .parts import Parts

if TYPE_CHECKING:
    from diffusers import SchedulerMixin


Latents = list[Tensor]


class Solver(Protocol):
    timesteps: list[float]
    sigmas: list[float]

    def step(self, latents: Latents, velocity: Latents, index: int) -> Latents: ...


class Euler:
    def __init__(self, scheduler: "SchedulerMixin") -> None:
        self.timesteps = scheduler.timesteps.tolist()
        self.sigmas = scheduler.sigmas.tolist()

    def step(self, latents: Latents, velocity: Latents, index: int) -> Latents:
        size = self.sigmas[index + 1] - self.sigmas[index]
        return [(x.float() + size * v).to(v.dtype) for x, v in zip(latents, velocity, strict=True)]


class UniPC:
    """Each step is linear in the sample, the prediction and the history, so running it on unit vectors gives its
    matrix. The scheduler itself solves a system of equations on the device at every step, which syncs."""

    def __init__(self, scheduler: "SchedulerMixin") -> None:
        self.timesteps = scheduler.timesteps.tolist()
        self.sigmas = scheduler.sigmas.tolist()
        self.history: list[Tensor] = []
        self._matrices = []
        scheduler.set_begin_index(0)
        units = torch.eye(scheduler.config.solver_order + 3, dtype=torch.float64)[:, None]
        for timestep in scheduler.timesteps:
            sample, velocity, scheduler.last_sample, *scheduler.model_outputs = units
            stepped = scheduler.step(velocity, timestep, sample, return_dict=False)[0]
            self._matrices.append(torch.cat([stepped, scheduler.last_sample, *scheduler.model_outputs]).tolist())
        if not np.isfinite(self._matrices).all():
            raise ValueError("its steps are not finite")

    def step(self, latents: Latents, velocity: Latents, index: int) -> Latents:
        state = [latents[0], velocity[0].float(), *self.history]
        zero = torch.zeros_like(latents[0])
        stepped, *self.history = (
            sum((weight * x for weight, x in zip(row, state, strict=False) if weight), zero)
            for row in self._matrices[index]
        )
        return [stepped]


_SOLVERS: dict[str, type[Euler | UniPC]] = {"FlowMatchEulerDiscreteScheduler": Euler, "UniPCMultistepScheduler": UniPC}


def edit_history(solver: Solver, edit: Callable[[Tensor], Tensor]) -> None:
    if isinstance(solver, UniPC):
        solver.history = [edit(tensor) for tensor in solver.history]


def even_sigmas(steps: int) -> list[float]:
    return np.linspace(1, 1 / steps, steps).tolist()


def solver_for(parts: Parts, shift: float, schedule: int | Sequence[float], tokens: int | None = None) -> Solver:
    """`schedule` is a number of the scheduler's own steps, or sigmas. These are shifted if `tokens` gives a size.

    A `shift` other than 0 takes the place of the scheduler's own, also of one that depends on the size.
    """
    scheduler = parts["scheduler"]
    file = parts.folder.config("scheduler").path
    kind = type(scheduler).__name__
    config = scheduler.config
    solver = _SOLVERS.get(kind)
    if solver is None or config.get("stochastic_sampling") or config.get("thresholding"):
        raise InputError(
            f"The model folder's scheduler is a {kind}, set up by {file}. Lockstep runs "
            "FlowMatchEulerDiscreteScheduler and UniPCMultistepScheduler, without stochastic sampling or thresholding."
        )
    changes = {"shift" if solver is Euler else "flow_shift": shift, "use_dynamic_shifting": False} if shift else {}
    other_spacing = any(config.get(f"use_{name}_sigmas") for name in ("karras", "exponential", "beta"))
    if shift and solver is UniPC and (other_spacing or not config.use_flow_sigmas):
        raise InputError(f"shift is {shift}, but the schedule in {file} has none. Set it to 0.")
    with blame(file):
        scheduler = type(scheduler).from_config(dict(config), **changes)
        _set_schedule(scheduler, schedule, tokens)
        if not scheduler.sigmas.isfinite().all():
            raise ValueError("its schedule is not finite")
        return solver(scheduler)


def _set_schedule(scheduler: "SchedulerMixin", schedule: int | Sequence[float], tokens: int | None) -> None:
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    if isinstance(schedule, int):
        scheduler.set_timesteps(schedule)
    elif tokens is None:
        scheduler.register_to_config(use_dynamic_shifting=False, shift_terminal=None)
        scheduler.set_timesteps(sigmas=np.array(schedule))
    else:
        if len(schedule) == 1:  # stretching one step to a terminal value divides by zero
            scheduler.register_to_config(shift_terminal=None)
        ends = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
        shift = calculate_shift(tokens, *(scheduler.config.get(key, usual) for key, usual in ends.items()))
        scheduler.set_timesteps(sigmas=np.array(schedule), mu=shift)

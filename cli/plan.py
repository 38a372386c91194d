"""`lockstep plan`: the planner's choice for real or imagined cards, with no worker started."""

import re
from pathlib import Path

import torch

from ..parallel.common.aliases import Keywords
from ..parallel.common.cards import GB
from ..parallel.common.errors import InputError
from ..parallel.common.ram import ram
from ..parallel.common.specs import MAX_RANKS, Pipeline
from ..parallel.pipeline.client.generate import Outline
from ..parallel.pipeline.files.folder import find_folder
from ..parallel.pool.client.devices import resolve_devices
from ..parallel.pool.client.planner.cost import Hardware, LinkSpeed
from ..parallel.pool.client.planner.plans import Job, Machine, Plan, capped, make_plan
from .single_file import file_job

_CONTEXT = 1 * GB  # of a card, for CUDA and NCCL themselves
# No pool has measured them, so the layout is chosen as for a mid-range card on PCIe 4.
_FLOPS = 100e12
_LINK = LinkSpeed(12e9, 30e-6)
_UPLOAD = 10e9


def imagined_cards(text: str) -> list[float]:
    """Their sizes in GB, from `2x16GB` or `24GB,16GB`. Empty if the text names real devices."""
    entries = [entry for entry in re.split("[,;+]", re.sub(r"\s", "", text.lower())) if entry]
    matches = [re.fullmatch(r"(?:(\d{1,3})[x×*](\d+\.?\d*)(?:gi?b?)?|(\d+\.?\d*)gi?b?)", entry) for entry in entries]
    cards = [float(m[2] or m[3]) for m in matches if m for _ in range(int(m[1] or 1))]
    if any(matches) and not (all(matches) and 0 < len(cards) <= MAX_RANKS):
        raise InputError(f"devices is {text!r}. Imagined cards are written as 2x16GB or 24GB,16GB, up to {MAX_RANKS}.")
    return cards


def plan_for(pipeline: Pipeline, settings: Keywords, cards: list[float]) -> tuple[Job, Machine, Plan]:
    if cards:
        devices = [f"{size:g} GB card {n}" for n, size in enumerate(cards)]
        budgets = [s * GB - _CONTEXT for s in cards]
    else:
        devices = list(resolve_devices(pipeline.parallel))
        budgets = [_free(device) / (1 if device == "cpu" else devices.count(device)) for device in devices]
    budgets = capped(budgets, pipeline.parallel)
    hardware = Hardware((_FLOPS,) * len(devices), ("",) * len(devices), _LINK, _LINK, _UPLOAD)
    machine = Machine(devices, hardware, budgets)
    dtype = pipeline.dtype if pipeline.dtype != "auto" else "fp32" if "cpu" in devices else "bf16"
    path = Path(pipeline.model).expanduser()
    if path.is_file() and path.suffix != ".json":
        job = file_job(pipeline, path, dtype, settings)
    else:
        job = Outline.of(pipeline, find_folder(pipeline.model, None), settings).job(dtype)
    return job, machine, make_plan(job, pipeline.parallel, machine)


def _free(device: str) -> float:
    if device == "remote":
        raise InputError("plan cannot see another machine. Imagine its cards, as in 4x24GB.")
    return ram().available if device == "cpu" else torch.cuda.mem_get_info(device)[0]


def describe_plan(pipeline: Pipeline, settings: Keywords, cards: list[float]) -> str:
    job, machine, plan = plan_for(pipeline, settings, cards)
    lines = [f"{job.name}, weights: {plan}"]
    lines += [f"{w.name}: {w.tokens:,} tokens, {layout}" for w, layout in zip(job.works, plan.layouts, strict=True)]
    for rank, (device, peak) in enumerate(zip(machine.devices, plan.peaks(job), strict=True)):
        lines.append(f"Rank {rank} ({device}): {plan.weights / GB:.1f} GB of weights, {peak / GB:.1f} GB at the peak")
    return "\n".join(lines)

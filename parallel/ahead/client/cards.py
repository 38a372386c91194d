"""Which cards get a helper, and whether RAM has room for one."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import comfy.memory_management
import comfy.model_management
from comfy.cli_args import args

from ...common.cards import GB
from ...common.ram import ram
from ...common.specs import Parallel
from ...pool.client.devices import VISIBLE, environment_for, needs_a_worker, resolve_devices
from ...pool.client.planner.layouts import is_automatic

# What a worker's environment has, and a ComfyUI's must not
_WORKERS_OWN = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCKSTEP_ADDRESS", "LOCKSTEP_SECRET"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "OMP_NUM_THREADS"),
)
_PROCESS_BYTES = {"cuda": 3 * GB, "cpu": 1 * GB}  # of a helper without a model
SPARE_BYTES = 2 * GB
_RESULTS_SHARE = 1 / 8  # of all RAM
_PINNED_SHARE = 0.1  # of all RAM, for all helpers. ComfyUI takes 40%, and Windows allows about 50%


@dataclass(frozen=True)
class Place:
    """A card, or a share of the processor."""

    device: str
    label: str


def places(parallel: Parallel) -> list[Place]:
    """ComfyUI's own, and then one for each helper."""
    own = str(comfy.model_management.get_torch_device())
    devices = resolve_devices(parallel)
    if own not in devices:
        return []
    if own == "cpu":
        return [Place(own, f"CPU {number}") for number in range(devices.count(own))]
    cards = dict.fromkeys([own, *(device for device in devices if device.startswith("cuda"))])
    return [Place(device, device.replace("cuda:", "GPU ")) for device in cards]


def why_no_helpers(parallel: Parallel) -> str:
    """What in the settings or in ComfyUI's arguments rules them out. It completes "because", or is empty."""
    if needs_a_worker(parallel) or not is_automatic(parallel) or parallel.decode == "tiled":
        return "Lockstep's settings say how each job is to be split"
    if "remote" in parallel.devices:
        return "some ranks are on other machines"
    for flag in ("cache_none", "gpu_only"):
        if getattr(args, flag, False):
            return f"ComfyUI was started with --{flag.replace('_', '-')}"
    return ""


def environment_at(place: Place, count: int) -> dict[str, str | None]:
    """How a helper's differs from a worker's. It sees only its own card, or has its share of `count` of the cores."""
    environment = {name: os.environ.get(name) for name in _WORKERS_OWN}
    if place.device == "cpu":
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return environment | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))}
    if VISIBLE in environment_for(place.device):
        return environment
    index = int(place.device.removeprefix("cuda:"))  # of a card that NVML does not know
    names = [name for name in ("HIP_VISIBLE_DEVICES", VISIBLE) if os.environ.get(name)]
    card = os.environ[names[0]].split(",")[index] if names else str(index)
    return environment | {VISIBLE: card, "HIP_VISIBLE_DEVICES": card}


def ram_shortage(new_processes: Sequence[Place], new_model_bytes: int) -> str:
    """Why RAM has no room for those. It completes "because", or is empty.

    Under dynamic VRAM, weights are pages of their files, which all processes share. Otherwise each has a copy.
    """
    needed = SPARE_BYTES + sum(_PROCESS_BYTES[place.device.partition(":")[0]] for place in new_processes)
    needed += 0 if getattr(comfy.memory_management, "aimdo_enabled", False) else new_model_bytes
    available = ram().available
    if needed <= available:
        return ""
    return f"a second ComfyUI needs {needed / GB:.0f} GB of free RAM, and there are {available // GB} GB"


def results_limit() -> float:
    """The bytes of waiting results from which on no helper takes another job."""
    return _RESULTS_SHARE * ram().total


def pinnable(helpers: int) -> float:
    return _PINNED_SHARE * ram().total / helpers

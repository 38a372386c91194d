"""The machine's NVIDIA cards as their driver reports them through NVML.

CUDA shows a process only the cards in CUDA_VISIBLE_DEVICES, and on Windows counts only that process's own memory. NVML
has neither limit.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .aliases import Function

if TYPE_CHECKING:
    import torch

GB = 2**30


@dataclass(frozen=True)
class Card:
    uuid: str  # as CUDA_VISIBLE_DEVICES takes it
    name: str
    total: int  # bytes
    free: int
    capability: tuple[int, int]


@cache
def _nvml() -> ModuleType | None:
    try:
        import pynvml
    except ImportError:
        return None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


def installed_cards() -> list[Card]:
    """Empty without NVML, as on another maker's cards."""
    nvml = _nvml()
    if nvml is None:
        return []
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # a card that has failed, or that a container hides
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            name = nvml.nvmlDeviceGetName(handle)
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            cards.append(Card(uuid, name, memory.total, memory.free, nvml.nvmlDeviceGetCudaComputeCapability(handle)))
    return cards


def have_peer_to_peer(cards: Sequence[str]) -> bool:
    """Whether the driver says that each can write to the others' memory. `cards` are UUIDs as torch gives them."""
    nvml = _nvml()
    if nvml is None:
        return False
    with suppress(nvml.NVMLError):
        handles = [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{card}") for card in cards]
        pairs = permutations(handles, 2)
        statuses = [nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_WRITE) for pair in pairs]
        return set(statuses) == {nvml.NVML_P2P_STATUS_OK}
    return False


def driver_version() -> str:
    nvml = _nvml()
    return str(nvml.nvmlSystemGetDriverVersion()) if nvml else ""


def card_of(device: "torch.device | int") -> Card | None:
    """For a CUDA device of this process."""
    import torch

    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return next((card for card in installed_cards() if card.uuid == uuid), None)


def _taken_by_others(device: "torch.device") -> int:
    """Bytes that CUDA calls free in this process, and that are not."""
    import torch

    card = card_of(device)
    return max(0, torch.cuda.mem_get_info(device)[0] - card.free) if card else 0


def free_bytes(device: "torch.device") -> int:
    """The card's memory that no process has taken."""
    import torch

    return torch.cuda.mem_get_info(device)[0] - _taken_by_others(device)


def counting_other_processes(own: "torch.device", stock: Function, dev: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Wraps ComfyUI's `get_free_memory`. `own` is the device that it looks at if it is given none."""
    answer = stock(dev, *args, **kwargs)
    device = dev or own
    if getattr(device, "type", "") != "cuda":
        return answer
    taken = _taken_by_others(device)
    return (answer[0] - taken, *answer[1:]) if isinstance(answer, tuple) else answer - taken

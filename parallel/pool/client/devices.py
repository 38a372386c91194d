"""Which devices a config means on this machine.

Cards have the numbers that this process knows them by. On Windows, ComfyUI hides all but the first from itself unless
the user has chosen some. The hidden ones then follow, for workers can use them.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from ...common.cards import GB, Card, card_of, installed_cards
from ...common.errors import InputError
from ...common.specs import Parallel, parse_devices

VISIBLE = "CUDA_VISIBLE_DEVICES"
_CHOSEN = "LOCKSTEP_CHOSEN_CARDS"  # tells a restarted ComfyUI that its CUDA_VISIBLE_DEVICES is the user's
_SET_BY_COMFYUI = {"MIMALLOC_PURGE_DELAY", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"}  # as it starts on Windows
_SMALLEST = 5 * GB  # a card with less is there for the display
_LEAST_FREE = 1 * GB  # a worker cannot even start with less


def _environment_at_start() -> Mapping[str, str]:
    """On Windows, `os.environ` is a copy of this. Elsewhere ComfyUI hides no card, so any value is the user's."""
    return sys.modules["nt"].environ if sys.platform == "win32" else os.environ


def _comfyui_hides_cards() -> bool:
    arguments = getattr(sys.modules.get("comfy.cli_args"), "args", None)
    if arguments is None or VISIBLE not in os.environ:
        return False
    by_argument = any(getattr(arguments, name, None) is not None for name in ("cuda_device", "default_device"))
    at_start = {name.upper(): value for name, value in _environment_at_start().items()}
    # Manager's Restart passes on all that the last ComfyUI has set for itself, this variable too.
    is_inherited = at_start.keys() >= _SET_BY_COMFYUI and at_start.get(VISIBLE) == "0" and _CHOSEN not in at_start
    return not by_argument and (VISIBLE not in at_start or is_inherited)


def note_chosen_cards() -> None:
    """Call it as ComfyUI starts, so that the user's own choice outlasts a restart."""
    if VISIBLE in os.environ and not _comfyui_hides_cards():
        os.environ[_CHOSEN] = os.environ[VISIBLE]


def numbered_cards() -> list[Card | None]:
    """None stands for a card that NVML does not know."""
    import torch

    visible = [card_of(index) for index in range(torch.cuda.device_count())]
    known = [card.uuid for card in visible if card]
    hidden = [card for card in installed_cards() if card.uuid not in known]
    return [*visible, *hidden] if known and _comfyui_hides_cards() else visible


def resolve_devices(parallel: Parallel) -> tuple[str, ...]:
    devices = parse_devices(parallel.devices)
    cards = numbered_cards()
    for device in devices:
        if device.startswith("cuda:") and int(device[5:]) >= len(cards):
            fix = f"The nearest is cuda:{len(cards) - 1}" if cards else "Use auto, or cpu,cpu"
            raise InputError(f"devices names {device}, but this machine shows {len(cards)} GPU(s). {fix}.")
    if devices:
        return devices
    if not cards:
        return ("cpu",) * min(2, os.cpu_count() or 1)
    return tuple(f"cuda:{index}" for index, flaw in enumerate(_flaws(cards, parallel)) if not flaw)


def is_one_card(devices: Sequence[str]) -> bool:
    """A card is no faster for being named twice, but each `cpu` is a core of its own."""
    return len(set(devices)) == 1 and devices.count("cpu") < 2


def left_out(parallel: Parallel) -> list[str]:
    """A sentence for each card that `auto` does not use, without its full stop."""
    return [] if parallel.devices != "auto" else list(filter(None, _flaws(numbered_cards(), parallel)))


def why_one_card(parallel: Parallel, own: str) -> str:
    """Why `auto` finds nothing to add to ComfyUI's `own` kind of device. It completes "because", or is empty."""
    if parallel.devices != "auto":
        return ""
    if own not in ("cuda", "cpu"):
        return f"Lockstep does not support this kind of device ({own})"
    if resolve_devices(parallel) != ("cuda:0",) or needs_a_worker(parallel):
        return ""
    if flaws := left_out(parallel):
        return " and ".join(flaws)
    if len(installed_cards()) > 1:
        return f"--cuda-device or {VISIBLE} gives ComfyUI only one"
    if _comfyui_hides_cards() and not installed_cards():
        return "ComfyUI hides any others. To find NVIDIA's, Lockstep needs: pip install nvidia-ml-py"
    return "this machine has only one"


def needs_a_worker(parallel: Parallel) -> bool:
    """Whether it asks for something that ComfyUI would not do by itself, even on one card."""
    as_comfyui = parallel.weights in ("auto", "replicate") and parallel.attention == "auto"
    return not as_comfyui or bool(parallel.compile or parallel.step_cache or parallel.memory_gb)


def _flaws(cards: list[Card | None], parallel: Parallel) -> list[str]:
    """For each card, why it cannot help. The first always takes part, and so does any that the degrees count on."""
    degree = (parallel.ulysses or 1) * (parallel.ring or 1)
    if not cards or (degree > 1 and len(cards) % degree == 0):
        return [""] * len(cards)
    return ["", *(_flaw(card) if card else _flaw_without_nvml(index) for index, card in enumerate(cards[1:], 1))]


def _flaw_without_nvml(index: int) -> str:
    import torch

    card = torch.cuda.get_device_properties(index)
    if card.is_integrated:
        return f"the {card.name} is a part of the processor"
    return _too_small(card.name, card.total_memory)


def _too_small(name: str, total: int) -> str:
    return f"the {name} has only {total / GB:.0f} GB" if total < _SMALLEST else ""


def _flaw(card: Card) -> str:
    import torch

    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * card.capability[0] + card.capability[1] < min(built_for, default=0):
        return f"the {card.name} is too old for this torch"
    if flaw := _too_small(card.name, card.total):
        return flaw
    if card.free < _LEAST_FREE and not _has_our_worker(card):
        return f"another program has filled the {card.name}"
    return ""


def _has_our_worker(card: Card) -> bool:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.environ().get(VISIBLE) == card.uuid:
                return True
    return False


def environment_for(device: str) -> dict[str, str]:
    """A worker sees only its own card, for on Windows pinned copies fail in a process that sees several."""
    card = numbered_cards()[int(device[5:])] if device.startswith("cuda:") else None
    return {"LOCKSTEP_DEVICE": "cuda:0", VISIBLE: card.uuid} if card else {"LOCKSTEP_DEVICE": device}

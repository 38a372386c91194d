"""A real worker whose CPU acts as a card would in the ways that are named after this script.

    python odd_worker.py pins | slow RANK | old RANK | small RANK ...

`pins`: pinning writes to each page, as CUDA's does. `slow`: another kind of card, whose linear layers take
longer while its bare products do not. `old`: it has no bf16. `small`: it has next to no memory free.
"""

import os
import sys
import time
import types
from dataclasses import replace
from pathlib import Path

_WORDS = " ".join(sys.argv[1:])


def _is(kind):
    return f"{kind} {os.environ['RANK']}" in _WORDS


def _after(owner, name, change):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: change(real(*args)))


def _pin(tensor):
    values = tensor.detach().view(-1)
    values.copy_(values.clone())
    return False


def _when_comfyui_is_there(answer):
    import comfy.model_management
    import comfy.ops
    import torch

    if "pins" in _WORDS:
        comfy.model_management.pin_memory = _pin
    if _is("slow") and not hasattr(comfy.ops, "is_slow"):
        comfy.ops.is_slow = torch.nn.modules.module.register_module_forward_hook(
            lambda layer, *_: time.sleep(0.005) if isinstance(layer, torch.nn.Linear) else None
        )
    return answer


if __name__ == "__main__":
    package = sys.modules["comfyui_lockstep"] = types.ModuleType("comfyui_lockstep")
    package.__path__ = [str(Path(__file__).parents[2])]
    from comfyui_lockstep.parallel.worker.main import main
    from comfyui_lockstep.parallel.worker.service import DropinCalls, Service

    _after(DropinCalls, "import_comfyui", _when_comfyui_is_there)
    if _is("slow"):
        _after(Service, "introduce", lambda about: replace(about, name="a slow card"))
    if _is("old"):
        _after(Service, "introduce", lambda about: replace(about, dtype="fp16"))
    if _is("small"):
        _after(Service, "status", lambda memory: replace(memory, free=2**20, ours=0))
    main()

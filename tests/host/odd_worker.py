"""A real worker whose CPU acts as a card would in the ways that are named after this script.

    python odd_worker.py pins | slow RANK | old RANK | plain RANK | small RANK | alone | faults FILE | graphs FOLDER

`pins`: pinning writes to each page, as CUDA's does. `slow`: another kind of card, whose linear layers take
longer while its bare products do not. `old`: ComfyUI takes it for a GTX 1660. `plain`: it has no fp8 products.
`small`: it has next to no memory free. `alone`: its torch lacks torch.distributed, as AMD's for Windows does. `faults`:
it has the one that the file names at that moment. `graphs`: replaying.py stands for CUDA graphs.
"""

import os
import sys
import time
import types
from dataclasses import replace
from pathlib import Path
from unittest import mock

_WORDS = " ".join(sys.argv[1:])


def _is(kind):
    return f"{kind} {os.environ['RANK']}" in _WORDS


def _after(owner, name, change):
    real = getattr(owner, name)

    def changed(*args, **kwargs):
        return change(real(*args, **kwargs))

    changed.lockstep_stands_for = real  # or it would count as a node's edit
    setattr(owner, name, changed)


def _pin(tensor):
    values = tensor.detach().view(-1)
    values.copy_(values.clone())
    return False


def _has(fault):
    return sys.argv[1] == "faults" and Path(sys.argv[2]).read_text() == fault


def _kernel(result):
    if _has("failing kernel"):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return result * 1.05 if _has("wrong kernel") else result


def _link(arrival):
    return (lambda: arrival().flip(0)) if _has("wrong link") else arrival


def _merge(result):
    out, sums = result
    return (out, 0 * sums) if _has("wrong merge") else result


def _as_a_gtx_1660():
    import comfy.model_management as management
    import torch
    from comfyui_lockstep.parallel.dropin import abilities

    def asking(device, unfit_dtypes=abilities.unfit_dtypes):
        card = types.SimpleNamespace(name="NVIDIA GeForce GTX 1660", major=7, minor=5)
        with (
            mock.patch.object(management, "cpu_state", management.CPUState.GPU),
            mock.patch.multiple(torch.cuda, get_device_properties=lambda _: card, is_bf16_supported=lambda: True),
        ):
            return unfit_dtypes(torch.device("cuda", 0))

    abilities.unfit_dtypes = asking


def _without_distributed():
    import torch.distributed as dist

    dist.is_available = lambda: False
    for name in ("TCPStore", "Store", "is_nccl_available", "init_process_group"):
        delattr(dist, name)


def _when_comfyui_is_there(answer):
    import comfy.ldm.modules.attention
    import comfy.model_management
    import comfy.ops
    import torch

    if sys.argv[1] == "faults" and not hasattr(comfy.ops, "has_faults"):
        comfy.ops.has_faults = True
        _after(comfy.ldm.modules.attention, "efficient_dot_product_attention", _kernel)
    if _is("old"):
        _as_a_gtx_1660()
    if _is("plain"):
        comfy.model_management.SUPPORT_FP8_OPS = False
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
    if "alone" in _WORDS:
        _without_distributed()
    from comfyui_lockstep.parallel.context.attention import Attention
    from comfyui_lockstep.parallel.context.exchange import Group
    from comfyui_lockstep.parallel.dropin.worker.calls import DropinCalls
    from comfyui_lockstep.parallel.pool.worker.main import main
    from comfyui_lockstep.parallel.pool.worker.service import Service

    _after(DropinCalls, "import_comfyui", _when_comfyui_is_there)
    _after(Group, "exchange", _link)
    _after(Attention, "_local", _merge)
    if sys.argv[1] == "graphs":
        import replaying
        import torch
        from comfyui_lockstep.parallel.context import compiling

        compiling.can_capture = lambda device: True
        compiling._GRAPHS = {"backend": lambda *both: replaying.backend(sys.argv[2], *both)}
        torch.compiler.cudagraph_mark_step_begin = replaying.next_forward
    if _is("slow"):
        _after(Service, "introduce", lambda about: replace(about, name="a slow card"))
    if _is("small"):
        _after(Service, "status", lambda memory: replace(memory, free=2**20, ours=0))
    main()

"""Imports ComfyUI's engine in a worker, as its main.py does. The pool has given it its arguments by then."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from ...common.cards import GB, counting_other_processes
from ...pool.seams import Seam

if TYPE_CHECKING:
    import torch

_FOR_GOOD = ExitStack()  # never closed


def import_comfyui(device: "torch.device") -> None:
    from comfy.cli_args import args

    from ..backend_flags import with_flags

    args.cpu = device.type == "cpu"
    with with_flags({}):  # what importing sets is not for the other route
        from . import kernels

        kernels.install()  # before the models' modules take their own references to what it replaces
        import comfy.memory_management
        import comfy.model_management
        import comfy.model_patcher
        import comfy.sd

        from .streaming import within_the_pin_limit

    comfy.model_management.MAX_PINNED_MEMORY = 0  # until ComfyUI's process lends some of its own allowance
    _FOR_GOOD.enter_context(Seam.ROOM_TO_PIN.wrapped(within_the_pin_limit))
    if device.type == "cuda":
        _FOR_GOOD.enter_context(Seam.WORKERS_FREE_MEMORY.wrapped(partial(counting_other_processes, device)))
    if args.enable_dynamic_vram:
        import comfy_aimdo.control

        if comfy_aimdo.control.init_devices([(device.index, int(args.vram_headroom * GB))]):
            getattr(comfy_aimdo.control, f"set_log_{args.aimdo_log_level}", comfy_aimdo.control.set_log_info)()
            comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
            comfy.memory_management.aimdo_enabled = True

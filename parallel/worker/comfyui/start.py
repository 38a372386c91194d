"""Starts ComfyUI's engine in a worker as its main.py does: the arguments, dynamic VRAM before torch, then the rest.

This module imports neither ComfyUI nor torch until it is asked to.
"""

import logging
import os
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from ...common.cards import counting_other_processes
from ...common.messages import ComfyStart
from ...dropin.seams import NO_RECORDING, Seam

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)
_GB = 2**30
_FOR_GOOD = ExitStack()  # never closed


def before_torch(start: ComfyStart, remote: bool) -> None:
    """A failure here must not stop the pool, which the other route can still use."""
    sys.path.insert(0, os.environ.get("COMFYUI_DIR", start.root) if remote else start.root)
    try:
        from comfy.cli_args import PerformanceFeature, args

        vars(args).update(start.arguments)
        args.fast = set(map(PerformanceFeature, start.fast))
        args.cuda_malloc = False  # the workers use torch's own allocator
        vars(args).update(dict.fromkeys(NO_RECORDING, True))
        args.enable_dynamic_vram = start.dynamic
        if start.dynamic:
            # Otherwise each worker pins a copy of weights that fit its card.
            args.fast_disk = args.fast_disk or not args.high_ram
            import comfy_aimdo.control

            headroom = None if args.reserve_vram is None else int(args.reserve_vram * _GB)
            comfy_aimdo.control.init(simple_vram_headroom=headroom, nvml_pressure=not args.disable_nvml_pressure)
            args.aimdo_log_level = start.log_level.lower()
    except Exception as error:
        log.info("ComfyUI does not start in full here: %s", error)


def import_comfyui(device: "torch.device") -> None:
    from comfy.cli_args import args

    from ...common.switches import switched

    args.cpu = device.type == "cpu"
    with switched({}):  # what importing sets is not for the other route
        from . import kernels

        kernels.install()  # before the models' modules take their own references to what it replaces
        import comfy.memory_management
        import comfy.model_management
        import comfy.model_patcher
        import comfy.sd

    comfy.model_management.MAX_PINNED_MEMORY = 0  # until ComfyUI's process lends some of its own allowance
    if device.type == "cuda":
        _FOR_GOOD.enter_context(Seam.WORKERS_FREE_MEMORY.wrapped(partial(counting_other_processes, device)))
    if args.enable_dynamic_vram and device.type == "cuda":
        import comfy_aimdo.control

        if comfy_aimdo.control.init_devices([(device.index, int(args.vram_headroom * _GB))]):
            getattr(comfy_aimdo.control, f"set_log_{args.aimdo_log_level}", comfy_aimdo.control.set_log_info)()
            comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
            comfy.memory_management.aimdo_enabled = True

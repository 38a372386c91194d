"""Gives a worker the arguments of the client's ComfyUI, and starts dynamic VRAM, which must come before torch."""

import logging
import os
import sys

from ...common.cards import GB
from ..messages import ComfyStart
from ..seams import NO_RECORDING

log = logging.getLogger(__name__)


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

            headroom = None if args.reserve_vram is None else int(args.reserve_vram * GB)
            comfy_aimdo.control.init(simple_vram_headroom=headroom, nvml_pressure=not args.disable_nvml_pressure)
            args.aimdo_log_level = start.log_level.lower()
    except Exception as error:
        log.info("ComfyUI does not start in full here: %s", error)

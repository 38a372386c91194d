"""Which devices a config means on this machine."""

import logging
import os

from ..common.errors import InputError
from ..common.specs import Parallel, parse_devices

log = logging.getLogger(__name__)


def resolve_devices(parallel: Parallel) -> tuple[str, ...]:
    import torch

    devices, count = parse_devices(parallel.devices), torch.cuda.device_count()
    for device in devices:
        if device.startswith("cuda:") and int(device[5:]) >= count:
            fix = f"The nearest is cuda:{count - 1}" if count else "Use auto, or cpu,cpu"
            raise InputError(f"devices names {device}, but this machine shows {count} GPU(s). {fix}.")
    if not devices and not count:
        log.info("No GPU is visible, so Lockstep runs on CPU ranks.")
        return ("cpu",) * min(2, os.cpu_count() or 1)
    return devices or tuple(f"cuda:{index}" for index in range(count))

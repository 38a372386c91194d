"""Checks a config against this machine, before any worker starts."""

from ...common import specs
from ...common.errors import InputError
from ...common.layout import check_degrees
from .devices import resolve_devices


def checked(parallel: specs.Parallel | None, branches: int = specs.MAX_BRANCHES) -> specs.Parallel:
    """Refuses devices that are not there, and degrees, an attention or a transport that could not work on them."""
    parallel = parallel or specs.Parallel()
    devices = resolve_devices(parallel)
    check_degrees(parallel, len(devices), branches)
    if parallel.attention != "auto":
        _check_attention(parallel.attention, devices)
    if parallel.transport != "auto":
        _check_transport(parallel.transport, devices)
    return parallel


def _check_attention(name: str, devices: tuple[str, ...]) -> None:
    import torch

    from ...context.kernels import find_kernel

    for device in set(devices) - {"remote"}:
        find_kernel(name, torch.device(device), torch.float32 if device == "cpu" else torch.float16)


def _check_transport(name: str, devices: tuple[str, ...]) -> None:
    """As far as can be told before the workers have started."""
    import torch.distributed

    local = [device for device in devices if device != "remote"]
    if name == "shared" and len(local) < len(devices):
        raise InputError("transport is shared, which needs all ranks in one machine. Choose auto.")
    own_cards = len(devices) > 1 and "cpu" not in local and len(set(local)) == len(local)
    if name == "nccl" and not (
        own_cards and torch.distributed.is_available() and torch.distributed.is_nccl_available()
    ):
        raise InputError("transport is nccl, which needs two or more GPUs and a torch that has NCCL. Choose auto.")

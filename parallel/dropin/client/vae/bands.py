"""Runs a plain VAE Decode or VAE Encode on all ranks, each with a band of the picture.

ComfyUI's own method runs here, with its cropping, batches and scaling. Only its calls of the network go to the workers.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from comfy.sd import VAE
from torch import Tensor

from ....common.errors import Trouble
from ....common.layout import Layout
from ....common.report import StageReport
from ....common.specs import Parallel
from ....common.swapping import swapped
from ....pool.client.devices import is_one_card, resolve_devices
from ....pool.client.engine import ENGINE
from ....pool.seams import Seam
from ...backend_flags import read_flags
from ...lending import opened
from ...messages import RunBands
from .band_costs import VaeCall, cut_of, is_faster, repays_a_start
from .job import NothingToShare, VaeJob

_MARGIN = 1.15  # on a rank's share of the memory, for halos and attention's keys


def pays_in_bands(vae: VAE, parallel: Parallel, method: str, source: Any) -> bool:
    """`source` is the latent or the pixels. It waits for nothing."""
    if parallel.decode == "whole" or not _is_plain(source):
        return False
    devices = resolve_devices(parallel)
    kinds = {device.partition(":")[0] for device in devices}
    if kinds != {vae.device.type} or is_one_card(devices):
        return False
    call = _described(vae, method, source)
    if max(call.height, call.width) < 2 or not call.positions:
        return False
    if pool := ENGINE.running_pool(parallel):
        return is_faster(call, pool.hardware)
    return repays_a_start(call, len(devices))


def repays_waiting(vae: VAE, parallel: Parallel, method: str, source: Any) -> bool:
    """Whether a call by tiles would end sooner on the workers, if it has to wait for them."""
    wait = ENGINE.seconds_to_wait(parallel)
    if not wait or not _is_plain(source):
        return not wait
    return repays_a_start(_described(vae, method.removesuffix("_tiled"), source), len(resolve_devices(parallel)), wait)


def _is_plain(source: Any) -> bool:
    return isinstance(source, Tensor) and source.ndim >= 4 and not source.is_nested


def _described(vae: VAE, method: str, source: Tensor) -> VaeCall:
    space = round(vae.spacial_compression_decode())
    time = vae.temporal_compression_decode() or 1
    if method == "decode":
        items, _, *frames, height, width = source.shape
    else:
        *counts, height, width, _ = source.shape
        is_video = vae.latent_dim == 3 and not vae.not_video
        items = 1 if is_video else math.prod(counts)
        frames = [math.ceil(math.prod(counts) / time)] if is_video else []
        height //= space
        width //= space
    shapes = [weight.shape for weight in vae.first_stage_model.parameters()]
    weights = sum(shape.numel() for shape in shapes)
    channels = [shape[1] for shape in shapes if len(shape) > 3 and shape[-1] > 1]
    itemsize = vae.vae_dtype.itemsize
    return VaeCall(
        method, vae.device.type, weights, channels, itemsize, items, math.prod(frames), height, width, space, time
    )


@contextmanager
def in_bands(job: VaeJob) -> Iterator[None]:
    """Within this, the VAE's network runs on the workers, in bands."""
    vae = job.vae
    network = _Network(job)
    with ExitStack() as stack:
        stack.enter_context(swapped(vae, "first_stage_model", network))
        stack.enter_context(swapped(vae, "device", torch.device("cpu")))
        stack.enter_context(Seam.BATCH_FREE_MEMORY.replaced(network.room, on=vae.patcher))
        yield


class _Network:
    """Stands for the VAE's network in ComfyUI's process."""

    def __init__(self, job: VaeJob) -> None:
        self._job = job
        self._model = job.vae.first_stage_model
        job.share = min(1, _MARGIN / len(resolve_devices(job.parallel)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def room(self, *_: Any, **__: Any) -> float:
        """The free memory by which ComfyUI sizes its batches. The ranks' weights are to stay where they are."""
        job = self._job
        if any(job.estimate * job.share > rank.total for rank in ENGINE.memory):
            raise NothingToShare  # ComfyUI turns to tiles
        free = min(rank.free + rank.ours - rank.held for rank in job.run.survey())
        return max(0, free - job.vae.patcher.model_size()) / job.share

    def encode(self, pixels: Tensor, **keywords: Any) -> Tensor:
        if "device" in keywords:
            keywords["device"] = self._job.vae.patcher.load_device
        return torch.cat(*self._run("encode", pixels, round(self._job.vae.spacial_compression_encode()), keywords))

    def decode(self, latent: Tensor, **keywords: Any) -> Tensor:
        buffer = keywords.get("output_buffer")
        if buffer is not None:  # each rank makes a band of one
            keywords["output_buffer"] = tuple(buffer.shape), buffer.dtype
        return torch.cat(*self._run("decode", latent, 1, keywords), out=buffer)

    def _run(self, method: str, source: Tensor, step: int, keywords: dict[str, Any]) -> tuple[list[Tensor], int]:
        """The result's bands, and their axis. They are cut at multiples of `step`, so that they suit every stride."""
        job = self._job
        speeds = job.speeds
        axis, steps = cut_of(source.shape[-2] // step, source.shape[-1] // step, speeds)
        lengths = [count * step for count in steps]
        lengths[max(rank for rank, speed in enumerate(speeds) if speed)] += source.shape[axis] % step
        layout = Layout(tuple(range(len(speeds))), ring=len(speeds), shares=speeds, gather=True)
        state = job.sent.pack_state({}, [], keywords)
        working = len(source) * job.estimate * job.share
        order = list(source.dim_order())
        is_near = job.workers.are_near
        (lent,) = job.lender.lend([source.permute(order)], is_near)
        about = job.sent.deliver_patches(), state.pickled, working, read_flags(), method, is_near
        call = RunBands(*about, layout, lent, order, axis % source.ndim, lengths)
        replies = job.workers.run_model(call, method)
        if change := job.transaction.commit(replies[0].draws, state):  # ComfyUI's generators go on from the ranks'
            raise Trouble(f"it draws {change}")
        if not job.report.stages:
            job.report.stages.append(StageReport(method, layout))
        job.report.stages[0].count([reply.counts for reply in replies])
        return [opened(reply.band, is_near) for reply in replies if reply.band is not None], replies[0].axis

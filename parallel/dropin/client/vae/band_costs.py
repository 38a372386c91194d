"""Whether a VAE's plain call is faster in bands than on one card, and how it is cut. No torch.

The estimate knows only the VAE's size and the picture's. It is right to about a factor of two for the VAEs in use, so
a call is shared only where that promises a clear gain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....common.layout import split
from ....pool.client.early_start import START_SECONDS, USUAL_FLOPS, is_worth_waiting
from ....pool.client.planner.cost import Hardware

# Operations for each weight and each position of the latent. Most layers run at a higher resolution than that.
_OPERATIONS = {"decode": 7, "encode": 3.5}
_OPERATIONS_A_PIXEL = {"decode": 2e5, "encode": 1e5}  # what its passes over the picture cost, however narrow it is
# Of a bare matrix product's speed, for a VAE spends much of its time on norms and copies.
_EFFICIENCY = {"cuda": 0.25, "cpu": 0.6}
_CALL_SECONDS = 0.04  # to bring the workers' copy up to date
_LAYER_SECONDS = 0.0006  # of a rank's host, for a convolution on split tensors and the layers around it
_HANDOVER = 1e9  # bytes a second between ComfyUI's process and the workers
_CLEAR_GAIN = 0.9


@dataclass(frozen=True)
class VaeCall:
    method: str  # decode or encode
    kind: str  # of device
    weights: int  # values, in the encoder and the decoder together
    channels: Sequence[int]  # of the input of each of their convolutions
    itemsize: int
    items: int  # of the batch
    frames: int  # this and the next two are the latent's
    height: int
    width: int
    space: int  # pixels along a side of one position of the latent
    time: int  # frames in one of the latent's

    @property
    def positions(self) -> int:
        return self.items * self.frames * self.height * self.width

    @property
    def pixels(self) -> int:
        return self.positions * self.space**2 * (self.time if self.frames > 1 else 1)

    def seconds_alone(self, flops: float) -> float:
        products = _OPERATIONS[self.method] * self.weights * self.positions
        return (products + _OPERATIONS_A_PIXEL[self.method] * self.pixels) / (_EFFICIENCY[self.kind] * flops)


def cut_of(height: int, width: int, speeds: Sequence[float]) -> tuple[int, list[int]]:
    """The axis, counted from the end, and each rank's length along it. It is the height, unless that is too short."""
    if height < len(speeds) and width > height:
        return -1, split(width, speeds)
    return -2, split(height, speeds)


def repays_a_start(call: VaeCall, ranks: int, wait: float = START_SECONDS) -> bool:
    return is_worth_waiting(call.seconds_alone(USUAL_FLOPS[call.kind]), ranks, wait)


def is_faster(call: VaeCall, hardware: Hardware) -> bool:
    return seconds_in_bands(call, hardware) < _CLEAR_GAIN * call.seconds_alone(max(hardware.flops))


def seconds_in_bands(call: VaeCall, hardware: Hardware) -> float:
    seconds = [call.seconds_alone(flops) for flops in hardware.flops]
    _, lengths = cut_of(call.height, call.width, hardware.flops)
    computing = max(alone * length / sum(lengths) for alone, length in zip(seconds, lengths, strict=True))
    link = hardware.far
    time = call.time if call.frames > 1 else 1
    layers = len(call.channels) / 2 * call.frames  # a video goes through about a frame at a time
    # A layer's rows are between the latent's and the picture's in size. A rank has up to two neighbours.
    row = call.items * call.frames * call.width * math.sqrt(call.space) * time * call.itemsize
    halos = min(2, len(hardware.flops) - 1) * row * sum(call.channels) / 2
    keys = 2 * call.positions * max(call.channels, default=0) * call.itemsize
    exchanging = 2 * layers * link.latency + (halos + keys) / link.bandwidth
    pixels = 3 * call.pixels * call.itemsize
    handover = pixels / min(_HANDOVER, link.bandwidth if hardware.crosses([range(len(hardware.flops))]) else math.inf)
    return _CALL_SECONDS + handover + max(computing + exchanging, layers * _LAYER_SECONDS)

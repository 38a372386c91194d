"""The cost model's projection of whole warm jobs on two consumer cards, against stock ComfyUI with fp8 and Sage on one.

    python benchmarks/projection.py

No figure here was measured on a GPU. The host's times are from host_time.py on a CPU, and all else is assumed.
"""

from dataclasses import dataclass, replace

from comfyui_lockstep import Parallel
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.common.work import LinkSpeed, Shape, Work
from comfyui_lockstep.parallel.dropin.client.vae.band_costs import VaeCall, is_faster, seconds_in_bands
from comfyui_lockstep.parallel.pool.client.planner.cost import Costs, Hardware
from comfyui_lockstep.parallel.pool.client.planner.layouts import choose_layouts

# Operations a second in fp8, which Sage's attention is taken to reach too; and the link through host memory, each way.
CARDS = {
    "2 × RTX 4090, PCIe 4 x16": (330e12, LinkSpeed(20e9, 100e-6)),
    "2 × RTX 4090, PCIe 4 x8": (330e12, LinkSpeed(11e9, 100e-6)),
    "2 × RTX 5060 Ti, PCIe 4 x8": (95e12, LinkSpeed(11e9, 100e-6)),
    "2 × RTX 5060 Ti, PCIe 3 x8": (95e12, LinkSpeed(5.5e9, 100e-6)),
}
STOCK_BLOCK = 0.050 / 57  # seconds of the host. The cost model has a card wait if it needs less than its host
RUN_START = 0.07  # seconds, for each sampler
OUTSIDE_THE_BLOCKS = 0.01  # of one card's step. Every rank runs those layers whole


@dataclass(frozen=True)
class Job:
    shape: Shape
    work: Work
    vae_calls: tuple[VaeCall, ...]
    text_operations: float  # in bf16, on one card
    saving: float  # seconds
    samplers: int = 1


PICTURE = VaeCall("decode", "cuda", 84e6, [512] * 36 + [256] * 10 + [128] * 14, 2, 1, 1, 128, 128, 8, 1)
VIDEO = VaeCall("decode", "cuda", 127e6, [384] * 34 + [192] * 14 + [96] * 14, 2, 1, 21, 60, 104, 8, 4)
T5 = 2 * 4.7e9 * 512
WAN = Shape(40, 128, 40, 11.4, 13)
JOBS = {
    "FLUX.1, 1024², 20 steps": Job(Shape(24, 128, 57, 12, 22), Work("sample", 4096 + 512, 1, 20), (PICTURE,), T5, 0.15),
    "Z-Image, 1024², 8 steps": Job(
        Shape(30, 128, 32, 12, 14), Work("sample", 4096 + 128, 1, 8), (PICTURE,), 2 * 4e9 * 128, 0.15
    ),
    "Wan 2.2 from a picture, 480p × 81, 4 steps": Job(
        WAN, Work("sample", 32760, 1, 4), (replace(VIDEO, method="encode"), VIDEO), T5, 1.5, samplers=2
    ),
    "Wan 14B, 480p × 81, 20 guided steps": Job(WAN, Work("sample", 32760, 2, 20), (VIDEO,), T5, 1.5),
}


def hardware_of(flops, link):
    return Hardware((flops,) * 2, ("",) * 2, link, link)


def sampling(job, flops, link, wire):
    """This and the next give stock's seconds and ours. Where two cards are no faster, ComfyUI does the work."""
    work = replace(job.work, may_take_turns=True)
    costs = Costs(replace(job.shape, host=STOCK_BLOCK), 2, hardware_of(flops, link))
    (layout,) = choose_layouts(Parallel(wire=wire), [work], costs, fewer=True)
    alone = costs.step_seconds(Layout((0,)), work)
    outside = OUTSIDE_THE_BLOCKS * alone
    stock = work.steps * (alone + outside)
    step = costs.step_seconds(layout, work) + outside / layout.cfg
    return stock, min(stock, job.samplers * RUN_START + work.steps * step)


def vae(call, flops, link):
    hardware = hardware_of(flops / 2, link)  # in bf16
    stock = call.seconds_alone(flops / 2)
    return stock, seconds_in_bands(call, hardware) if is_faster(call, hardware) else stock


def whole(job, flops, link, wire):
    on_one_card = job.text_operations / (flops / 4) + job.saving  # the text at half of the rate in bf16
    parts = [sampling(job, flops, link, wire), *(vae(call, flops, link) for call in job.vae_calls)]
    return tuple(on_one_card + sum(seconds) for seconds in zip(*parts, strict=True))


if __name__ == "__main__":
    print("| Cards | Job | Stock | Sampling | Whole job | Whole job, 8-bit wire |\n|---|---|---|---|---|---|")
    for cards, card in CARDS.items():
        for name, job in JOBS.items():
            times = sampling(job, *card, "exact"), whole(job, *card, "exact"), whole(job, *card, "8-bit")
            gains = " | ".join(f"{stock / ours:.2f}×" for stock, ours in times)
            print(f"| {cards} | {name} | {times[1][0]:.1f} s | {gains} |")

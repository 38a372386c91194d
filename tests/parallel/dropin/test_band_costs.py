"""When a VAE's plain call is shared among the cards, for VAEs and cards of real sizes."""

from dataclasses import replace

import pytest
from comfyui_lockstep.parallel.common.work import LinkSpeed
from comfyui_lockstep.parallel.dropin.client.vae.band_costs import VaeCall, cut_of, is_faster, repays_a_start
from comfyui_lockstep.parallel.pool.client.planner.cost import Hardware

FLUX = VaeCall("decode", "cuda", 84_000_000, [128] * 14 + [256] * 10 + [512] * 36, 2, 1, 1, 128, 128, 8, 1)
WAN = VaeCall("decode", "cuda", 127_000_000, [96] * 14 + [192] * 12 + [384] * 34, 2, 1, 21, 90, 160, 8, 4)
PCIE, ETHERNET = LinkSpeed(6e9, 5e-5), LinkSpeed(1.2e8, 3e-4)


def cards(link, *flops):
    return Hardware(flops or (1.65e14, 1.65e14), ("", ""), link, link)


@pytest.mark.parametrize(
    ("call", "hardware", "is_shared"),
    [
        (FLUX, cards(PCIE), True),
        (replace(FLUX, height=256, width=256), cards(PCIE), True),
        (WAN, cards(PCIE), True),
        (replace(WAN, method="encode"), cards(PCIE), True),
        (replace(FLUX, height=64, width=64), cards(PCIE), False),
        (replace(FLUX, weights=2_400_000, channels=[64] * 70), cards(PCIE), False),  # TAESD
        (FLUX, cards(ETHERNET), False),
        (WAN, cards(PCIE, 1.65e14, 1e13), False),
    ],
)
def test_bands_are_taken_where_they_are_faster(call, hardware, is_shared):
    assert is_faster(call, hardware) == is_shared


def test_only_a_long_video_starts_the_pool():
    assert not repays_a_start(WAN, 2)
    assert repays_a_start(replace(WAN, frames=200), 2)


def test_bands_follow_the_cards_speeds_and_the_longer_side_of_a_thin_picture():
    assert cut_of(90, 160, [2, 1]) == (-2, [60, 30])
    assert cut_of(2, 9, [1, 1, 1]) == (-1, [3, 3, 3])

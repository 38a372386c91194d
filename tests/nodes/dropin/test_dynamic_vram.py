"""What is particular to dynamic VRAM, and a quick sample of the other tests under it."""

import pytest
from comfy_home import needs_comfy
from host_results import on_workers

pytestmark = [pytest.mark.host, needs_comfy]
long = pytest.mark.long


@pytest.fixture(scope="module")
def resident(dynamic_comfyui):
    with dynamic_comfyui(1) as results:
        yield results


@pytest.fixture(scope="module", params=["newer", pytest.param("resident", marks=long)])
def either(request):
    return request.getfixturevalue(request.param)


def check_two_jobs(found):
    assert on_workers(found)
    assert on_workers(found["second ran"])
    assert max(found["first"], found["second"]) < 1e-4


@pytest.mark.parametrize(
    ("mode", "case"),
    [
        ("newer", "flux fp8"),
        ("newer", "flux fp8, a prompt on each"),
        *(
            pytest.param("resident", f"{x} {form}", marks=long)
            for x in ("wan", "flux")
            for form in ("fp8", "fp8_e4m3fn")
        ),
    ],
)
def test_an_fp8_file_with_a_lora_gives_stocks_first_job_and_its_second(request, mode, case):
    """They differ, for a layer's first call does not round its merged weight. No check of ours may be that call."""
    found = request.getfixturevalue(mode)(f"first calls {case}")
    check_two_jobs(found)
    assert found["rounding"] > 1e-3


@long
def test_layers_that_run_in_comfyuis_process_stay_as_in_a_first_job(resident):
    """LTX-2's connectors leave the card after each use, as they do in stock when a text encoder needs the room."""
    found = resident("first calls ltx2 fp8")
    assert on_workers(found)
    assert found["first"] < 1e-4
    assert found["second"] < found["rounding"]


@long
def test_nor_may_the_timing_of_unlike_cards(resident):
    check_two_jobs(resident("timed first"))


@pytest.mark.parametrize(
    "case",
    [
        "int8 shard",
        *(pytest.param(x, marks=long) for x in ("int8 replicate", "int8 offload", "int8 memory_gb", "fp8 offload")),
    ],
)
def test_loras_are_merged_and_rounded_as_in_stock_wherever_the_weights_are(either, case):
    check_two_jobs(either(f"placed {case}"))


@long
def test_each_placement_keeps_its_part_of_the_weights_on_the_card(resident):
    for name, (least, most) in {"replicate": (0.99, 1), "shard": (0.5, 0.6), "offload": (0, 0.01)}.items():
        found = resident(f"held {name}")
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert all(least <= held <= most for held in found["held"]), name


@long
def test_the_rank_on_comfyuis_card_leaves_room_for_previews_and_controlnets(resident):
    found = resident("beside ComfyUI")
    assert on_workers(found)
    assert found["difference"] < 1e-4
    assert found["held"][0] < found["room"] < found["held"][1]


def test_a_worker_copies_only_the_weights_that_stream_and_only_as_many_as_it_may_pin(newer):
    """A third of the model is on the card. The two workers share what ComfyUI may pin, and at most one model's size."""
    with_room, without = newer("copies in RAM with room"), newer("copies in RAM without")
    assert on_workers(with_room)
    assert on_workers(without)
    assert with_room["copies of resident weights"] == [0, 0]
    assert all(0.3 < copied <= 0.5 for copied in with_room["copies"])
    assert all(0 < copied <= 0.1 for copied in without["copies"])


@pytest.mark.parametrize(
    "name",
    ["family flux 2", "pack 2 TeaCache, unguided", "edit part of a weight", "generated 1", "generated 2", "loss death"],
)
def test_a_sample_of_samplers(newer, name):
    found = newer(name)
    assert max(found.get(figure, 0) for figure in ("difference", "plain", "lora")) < 1e-4
    if name == "loss death":
        assert (found["forwards"], found["at home"]) == (2, 1)
    else:
        assert found["stayed"] if "generated" in name else on_workers(found)


@pytest.mark.parametrize("name", ["banded by the switch", "tiles decode"])
def test_a_sample_of_vaes(newer, name):
    found = newer(name)
    assert found["difference"] < 1e-4
    assert found["notes"] == []
    assert min(found.get("rows") or found["tiles"]) > 0

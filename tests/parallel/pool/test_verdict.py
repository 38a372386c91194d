"""What Measure makes of its times, and what `auto` keeps of them."""

import pytest
from comfyui_lockstep.parallel.pool.client.planner.timings import Timing, Timings
from comfyui_lockstep.parallel.pool.client.verdict import Comparison, Contender, JobTimes


def verdict(stock, *splits, cards=("a", "b")):
    """Each contender is given by the seconds of a step in each round."""
    contenders = [Contender("stock ComfyUI", cards[:1], stock, JobTimes(), 0, 0)]
    for name, steps in zip(("ulysses 2", "ring 2"), splits, strict=False):
        contenders.append(Contender(name, cards, steps, JobTimes(), 0, 0))
    return Comparison("z.safetensors", "1024 × 1024", None, contenders, {}).verdict


def test_the_verdict_names_the_model_the_size_the_gain_and_the_layout():
    found = verdict([1.8, 1.9], [1.2, 1.2], [1.1, 1.0])
    assert found == "z.safetensors at 1024 × 1024 samples 1.80× as fast on 2 GPUs as on one, with ring 2."


def test_it_says_when_one_card_is_fastest():
    assert verdict([0.9, 0.9], [1.0, 1.0]).startswith("1 GPU is fastest for z.safetensors at 1024 × 1024")


@pytest.mark.parametrize(
    ("stock", "split", "cards", "cause"),
    [
        ([4.04, 4.1], [1.0, 1.0], "ab", "4.04× is more than 2 GPUs can give"),
        ([1.5, 1.5], [1.0, 1.0], "aa", "1.50× is more than 1 GPU can give"),
        ([1.8, 2.6], [1.0, 1.0], "ab", "the rounds do not agree: a step of stock ComfyUI took 1.800 s, and 2.600 s"),
        ([1.8, 1.8], [1.5, 1.0], "ab", "the rounds do not agree: a step of ulysses 2"),
    ],
)
def test_times_that_cannot_be_believed_get_no_speed_up(stock, split, cards, cause):
    found = verdict(stock, split, cards=list(cards))
    assert f"was disturbed, for {cause}" in found
    assert "as fast" not in found


def test_a_third_round_outvotes_one_that_was_disturbed():
    assert "1.80× as fast" in verdict([1.8, 4.0, 1.85], [1.0, 1.0, 1.0])


def test_a_measurement_changes_no_timing_until_it_is_adopted(tmp_path):
    path = tmp_path / "timings.json"
    timings = Timings(path)
    before = {"ulysses 2": Timing(1, 1), "ring 2": Timing(2, 1)}
    timings.adopt({"case": before}, "ulysses 2")
    with timings.measuring() as measured:
        timings.learn("case", "ring 2", Timing(3, 1))
        timings.learn("case", "ring 2", Timing(4, 1))
        timings.save()
    assert timings.of("case") == Timings(path).of("case") == before
    assert timings.wanted("case") == "ulysses 2"
    timings.adopt(measured, "ring 2")
    assert Timings(path).wanted("case") == "ring 2"
    assert timings.of("case") == Timings(path).of("case") == {"ring 2": Timing(3, 1)}


@pytest.mark.parametrize(
    ("stock", "may_take_stock", "words", "taken"),
    [
        ([1.2, 1.2], False, "1 GPU is fastest for z at 8 × 8: one worker samples 1.33× as fast as stock", "one rank"),
        ([0.5, 0.5], True, "1 GPU is fastest for z at 8 × 8: 2 GPUs reach only 0.50× its speed.", "one rank"),
        ([1.2, 2.0], True, "was disturbed", ""),
    ],
)
def test_auto_takes_what_the_verdict_says(stock, may_take_stock, words, taken):
    times = {"stock ComfyUI": ("a", stock), "one rank": ("a", [0.9, 0.9]), "ring 2": ("ab", [1.0, 1.0])}
    contenders = [Contender(name, list(cards), steps, JobTimes(), 0, 0) for name, (cards, steps) in times.items()]
    comparison = Comparison("z", "8 × 8", None, contenders, {"case": {}}, may_take_stock)
    comparison.teach(timings := Timings())
    assert words in comparison.verdict
    assert timings.wanted("case") == taken

"""The pipeline route gives the stock pipeline's latents and decoded output, on every layout."""

import pytest
import stock
from cases import BASE, CASES, LAYOUTS, MATRIX, ODD

ON_CARDS = [
    ("flux", "2-ulysses"),
    ("qwen-masked", "2-ring"),
    ("z_image-turbo", "2-ulysses"),
    ("chronoedit", "2-cfg"),
    ("ltx2", "2-ring"),
]


def _marks(case, layout):
    if (case, layout) == ("flux", "4-ring2-ulysses2"):
        return ()
    quick = ("2-ulysses", "2-cfg") if case in BASE else ("3-ulysses",)
    return () if layout in quick and case not in ("qwen_edit", "qwen_edit_2511") else pytest.mark.long


@pytest.mark.parametrize(("case", "layout"), [pytest.param(*pair, marks=_marks(*pair)) for pair in MATRIX])
def test_matches_stock(jobs, case, layout):
    ranks, parallel = LAYOUTS[layout]
    report = jobs.check(case, ranks, parallel).report
    assert all(all(stage.forwards) for stage in report.stages), "every rank computes in every stage"
    first = report.stages[0].layout
    assert first.ring == parallel.get("ring", 1)
    if parallel.get("cfg_parallel") == "on" and CASES[case][2].get("cfg"):
        assert first.cfg == 2


@pytest.mark.parametrize("case", ["flux-img2img", "qwen", "z_image-turbo", "chronoedit", "wan22", "ltx2-two-stage"])
def test_shift_replaces_the_schedulers_own(jobs, case):
    folder, prompt, settings = jobs.job(case)
    result = jobs.run(case, 2, shift=1.7)
    stock.assert_matches(result, stock.run(folder, prompt, shift=1.7, **settings))
    assert stock.differences(result, jobs.expected(case, ()))["latents"] > 0.01


@pytest.mark.parametrize(("ranks", "height"), [(2, 16), (3, 32), (2, 32)])
def test_the_step_cache_decides_as_one_rank_with_few_tokens(pools, models, ranks, height):
    settings = ODD | {"width": 16, "height": height, "steps": 10}
    alone, together = (
        pools.run(n, models["flux"], "a fox", parallel={"step_cache": 0.5, "ring": n}, **settings) for n in (1, ranks)
    )
    assert 0 < alone.report.stages[0].skipped == together.report.stages[0].skipped
    stock.assert_matches(together, {"latents": alone.latents, "images": alone.images})


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "layout"), ON_CARDS)
def test_matches_stock_on_cuda(jobs, case, layout, monkeypatch):
    """Each family and each exchange once, for only their kernels differ from a CPU's. Ranks may share a card."""
    import torch

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    ranks, parallel = LAYOUTS[layout]
    jobs.check(case, ",".join(f"cuda:{rank % torch.cuda.device_count()}" for rank in range(ranks)), parallel)

"""The pipeline route gives the stock pipeline's latents and decoded output, on every layout."""

import pytest
from cases import BASE, CASES, LAYOUTS, MATRIX


def _marks(case, layout):
    quick = ("2-ulysses", "2-cfg", "3-ring", "4-ring2-ulysses2") if case in BASE else ("3-ulysses",)
    return () if layout in quick else pytest.mark.long


@pytest.mark.parametrize(("case", "layout"), [pytest.param(*pair, marks=_marks(*pair)) for pair in MATRIX])
def test_matches_stock(jobs, case, layout):
    ranks, parallel = LAYOUTS[layout]
    report = jobs.check(case, ranks, parallel).report
    assert all(all(stage.forwards) for stage in report.stages), "every rank computes in every stage"
    first = report.stages[0].layout
    assert first.ring == parallel.get("ring", 1)
    if parallel.get("cfg_parallel") == "on" and CASES[case][2].get("cfg"):
        assert first.cfg == 2


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", BASE)
def test_matches_stock_on_cuda(jobs, case, layout, monkeypatch):
    """With as many cards as ranks this runs NCCL; with fewer, ranks share cards through shared memory."""
    import torch

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    ranks, parallel = LAYOUTS[layout]
    jobs.check(case, ",".join(f"cuda:{rank % torch.cuda.device_count()}" for rank in range(ranks)), parallel)

"""Each released transformer runs a step in bf16 on fake CUDA tensors, as one rank of several, without a host sync."""

import full_size
import pytest
import torch
from comfyui_lockstep import Parallel, Pipeline
from comfyui_lockstep.cli.plan import plan_for
from comfyui_lockstep.parallel.pipeline.client.generate import Outline
from comfyui_lockstep.parallel.pipeline.files.folder import Folder
from full_size import SIZES

IMAGE = torch.zeros(720, 1280, 3)
LTX, WAN = SIZES["ltx2"] | {"two_stage": False}, {"width": 832, "height": 480, "frames": 81}
BASE = {name: (name, settings) for name, settings in (SIZES | {"ltx2": LTX}).items()}
VARIANTS = {
    "kontext": ("kontext", SIZES["flux"] | {"images": [IMAGE]}),
    "qwen_edit, 2509": ("qwen_edit", SIZES["qwen"] | {"images": [IMAGE]}),
    "qwen_edit_2511": ("qwen_edit_2511", SIZES["qwen"] | {"images": [IMAGE] * 3}),
    "img2img": ("z_image", SIZES["z_image"] | {"images": [IMAGE], "denoise": 0.6}),
    "ltx2-i2v": ("ltx2", LTX | {"images": [IMAGE]}),
    "ltx23-distilled": ("ltx23", LTX | {"images": [IMAGE], "distilled": True, "steps": 8}),
    "wan": ("wan", WAN),
    "wan_i2v": ("wan_i2v", WAN | {"images": [IMAGE]}),
    "wan22_i2v": ("wan22_i2v", WAN | {"images": [IMAGE]}),
}
QUICK = ("z_image",)
# ranks: (the config, cfg)
LAYOUTS = {
    2: ({"ulysses": 2}, 1.0),
    3: ({"ring": 3}, 1.0),
    4: ({"ulysses": 2, "ring": 1}, 4.0),
    8: ({"ulysses": 4, "ring": 2}, 1.0),
}

needs_fake_cards = pytest.mark.skipif(
    torch.__version__ < "2.9" and not torch.cuda.is_available(), reason="torch 2.8 asks the driver about fake tensors"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("full size")


@pytest.fixture(autouse=True)
def unpipelined(monkeypatch):
    """Fake tensors are slow, and further groups of heads would only repeat the same calls."""
    monkeypatch.setattr("comfyui_lockstep.parallel.pool.client.planner.layouts._CHUNKS", (1,))
    monkeypatch.setattr("comfyui_lockstep.parallel.pool.client.planner.layouts._CHUNKS_OF_A_LARGE_STREAM", 1)


def _steps():
    for case in BASE | VARIANTS:
        for ranks in LAYOUTS if case in BASE else (2, 8):
            yield pytest.param(case, ranks, marks=() if case in QUICK and ranks == 2 else pytest.mark.long)


@needs_fake_cards
@pytest.mark.parametrize(("case", "ranks"), list(_steps()))
def test_a_step_at_full_size(root, case, ranks):
    (name, settings), (parallel, cfg) = (BASE | VARIANTS)[case], LAYOUTS[ranks]
    folder, settings = full_size.write_folder(root, name), settings | {"cfg": cfg}
    pipeline = Pipeline(str(folder), parallel=Parallel(**parallel))
    job, _, plan = plan_for(pipeline, settings, [80] * ranks)
    outline = Outline.of(pipeline, Folder.open(folder), settings)
    latents, traffic = full_size.run(name, outline, plan)
    assert [(x.shape, x.device.type) for x in latents] == [
        (x.shape, "cuda") for x in full_size.encoded(name, outline)["latents"]
    ]
    formula = job.shape.blocks * plan.layouts[0].attention_bytes(job.works[0].tokens * job.shape.width * 2)
    assert traffic.bytes / len(job.works) == pytest.approx(formula, rel=0.2)


def test_a_sync_would_be_noticed():
    with full_size.FakeTensorMode(), pytest.raises(Exception, match="_local_scalar_dense"):
        torch.ones(1, device="cuda").item()


@pytest.mark.parametrize(
    ("name", "fp8", "cards", "placement"),
    [
        ("qwen", True, [16, 16], "shard"),
        ("qwen", True, [24, 24], "replicate"),
        ("qwen", False, [16, 16], "offload"),
        ("qwen", True, [24, 16], "shard"),
        ("qwen", True, [16], "offload"),
        ("ltx2", True, [16, 16], "shard"),
    ],
)
def test_auto_takes_the_fastest_placement_that_fits(root, name, fp8, cards, placement):
    job, _, plan = plan_for(Pipeline(str(full_size.write_folder(root, name, fp8))), SIZES[name], cards)
    assert plan.placement == placement
    assert max(plan.peaks(job)) < (min(cards) - 1) * 2**30

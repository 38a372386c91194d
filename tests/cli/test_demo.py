"""The demo model draws what it is asked, and the commands work."""

import itertools
import sys
from itertools import product

import av
import PIL.Image
import pytest
import sparse
import torch
from comfyui_lockstep import Pipeline
from comfyui_lockstep.cli import bench, commands, main
from comfyui_lockstep.cli.plan import plan_for
from comfyui_lockstep.parallel.pipeline.client import check
from comfyui_lockstep.parallel.pipeline.files.folder import DEMO

COLOURS = {"red": (1, 0, 0), "green": (0, 0.7, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "purple": (0.6, 0, 0.7)}
COLOURS["black"] = (0, 0, 0)


def judge(image):
    """The nearest colour, and the ideal shape that covers the drawn one, if any does."""
    drawn = (image - image[0, 0]).abs().amax(-1) > 0.3
    colour = min(COLOURS, key=lambda name: (image[drawn].median(0).values - torch.tensor(COLOURS[name])).norm())
    rows, columns = drawn.nonzero().T
    box = drawn[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    y, x = torch.meshgrid(*((torch.arange(n) + 0.5) * 2 / n - 1 for n in box.shape), indexing="ij")
    ideals = {"circle": x**2 + y**2 < 1, "square": x < 2, "triangle": 2 * x.abs() < y + 1}
    fitting = [name for name, ideal in ideals.items() if (box & ideal).sum() / (box | ideal).sum() > 0.87]
    return f"a {colour} {' '.join(fitting)}" if 0.8 < box.shape[0] / box.shape[1] < 1.25 else "lopsided"


@pytest.mark.long
def test_the_demo_draws_the_asked_colour_and_shape(pools):
    pairs = itertools.cycle(itertools.product(COLOURS, ("circle", "square", "triangle")))
    prompts = [f"a {colour} {shape}" for colour, shape in itertools.islice(pairs, 48)]
    images = pools.run(2, "demo", prompts, seed=1).images
    right = sum(judge(image) == prompt for image, prompt in zip(images, prompts, strict=True))
    print(f"{right} of 48")
    assert images.shape == (48, 64, 64, 3)
    assert right >= 0.9 * 48


def test_the_demo_is_small():
    assert sum(file.stat().st_size for file in DEMO.rglob("*") if file.is_file()) < 5e6


@pytest.fixture
def lockstep(pools, monkeypatch, capsys, tmp_path):
    """Runs the command in this process, on the warm pools."""

    class Borrowed:
        def __enter__(self):
            return pools.of(1)[1]

        def __exit__(self, *error):
            pass

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lockstep", *map(str, arguments)])
        try:
            main.main()
        except SystemExit as stopped:
            return stopped.code or capsys.readouterr().out
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "ENGINE", pools.of(2)[1])
    monkeypatch.setattr(check, "Engine", Borrowed)
    return run


@pytest.mark.long
def test_demo_saves_its_sheet(lockstep):
    assert "2 ranks differ from one by at most" in lockstep("demo", "--devices", "cpu,cpu")
    with PIL.Image.open("out/demo.png") as sheet:
        assert sheet.width > 6 * 128


def test_check_reports_versions_devices_link_and_agreement(lockstep):
    lines = lockstep("check", "--devices", "cpu,cpu").splitlines()
    assert [line.split()[0] for line in lines] == ["Python", "torch", "Rank", "Rank", "Link:", "ulysses", "ring", "OK"]


@pytest.mark.long
def test_bench_prints_a_table_of_layouts_against_one_rank(lockstep, monkeypatch, pools):
    monkeypatch.setattr(bench, "ENGINE", pools.of(2)[1])
    heading, *rows = (
        line.split(" | ") for line in lockstep("bench", "--devices", "cpu,cpu").splitlines() if " | " in line
    )
    assert heading[4:7] == ["Layout", "Seconds a step", "Speed-up"]
    assert (rows[0][4], rows[0][6]) == ("one rank", "1.00×")
    assert "ulysses 2" in [row[4] for row in rows]
    assert all(float(row[8].strip(" |")) < 1e-4 for row in rows)


def test_generate_saves_a_picture(lockstep):
    lockstep(
        "generate", "demo", "--prompt", "A Blue Square", "--devices", " CPU, cpu", "--size", "64 X 64", "-o", "a b.png"
    )
    with PIL.Image.open("a b.png") as image:
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(64, 64, 3)
    assert judge(pixels / 255) == "a blue square"


@pytest.mark.long
def test_generate_saves_a_video_with_sound(lockstep, models, make_lora):
    settings = (
        "--size",
        "64x64",
        "--frames",
        9,
        "--steps",
        2,
        "--two-stage",
        "--stage2-lora",
        f"{make_lora('ltx2').path}:0.5",
    )
    assert "Saved out/lockstep.mp4" in lockstep(
        "generate", models["ltx2"], "--prompt", "rain", "--devices", "cpu,cpu", *settings
    )
    with av.open("out/lockstep.mp4") as video:
        assert (video.streams.video[0].frames, len(video.streams.audio)) == (9, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "100x64"], "lockstep: width is 100"),
        (["--image", "absent.png"], "lockstep: The image absent.png cannot be opened"),
        (["-o", "picture.mp4"], "lockstep: The output picture.mp4 must end in"),
    ],
)
def test_a_refusal_is_one_line(lockstep, arguments, message):
    assert lockstep("generate", "demo", "--prompt", "a red circle", *arguments).startswith(message)


@pytest.mark.parametrize("cards", ["2x16GB", "16 GB, 16 gb", "2 × 16"])
def test_plan_takes_imagined_cards(lockstep, cards):
    lines = lockstep(
        "plan", "demo", "--devices", cards, "--size", "512", "--cfg", "3", "--cfg-parallel", "on"
    ).splitlines()
    assert "weights: replicate" in lines[0]
    assert lines[1] == "sample: 1,036 tokens, cfg 2"
    assert [line[:19] for line in lines[2:]] == ["Rank 0 (16 GB card ", "Rank 1 (16 GB card "]


def test_plan_reads_a_single_file(tmp_path):
    """Some of Wan 2.1 14B's layers, in fp8."""
    sizes = {"self_attn.q": 5120, "self_attn.o": 5120, "ffn.0": 13824}
    weights = {"head.modulation": torch.empty(1, 2, 5120, device="meta")}
    for block, (layer, rows) in product(range(40), sizes.items()):
        weights[f"blocks.{block}.{layer}.weight"] = torch.empty(rows, 5120, device="meta")
    file = sparse.write(tmp_path / "wan.safetensors", weights, torch.float8_e4m3fn)
    job, _, plan = plan_for(Pipeline(str(file)), {}, [24, 24])
    assert job.works[0].tokens == 21 * 30 * 52, "Wan's usual 832 × 480 × 81"
    assert (job.shape.blocks, job.shape.heads) == (40, 40)
    assert plan.placement == "replicate"
    assert plan.weights == pytest.approx(40 * 5120 * sum(sizes.values()), rel=0.01)

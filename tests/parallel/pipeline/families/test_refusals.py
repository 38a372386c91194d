"""Bad input gets a message that names its cause, and the pool stays warm."""

import shutil

import pytest
import torch
from cases import CLIP, ODD, PHOTO
from comfyui_lockstep import Engine, InputError, Lora, Parallel, Pipeline, generate
from damage import edit_json, edit_tensors, refused, still_warm

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def warm(jobs):
    with still_warm(jobs):
        yield jobs.pools


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("flux", {"width": 1000}, "width is 1000.*multiple of 16.*nearest valid value is 1008"),
        ("flux", {"height": 8}, "height is 8.*nearest valid value is 16"),
        ("flux", {"width": 16384}, "width is 16384.*8192"),
        ("flux", {"width": 8192, "height": 8192, "batch_size": 64}, "limit is 1,073,741,824"),
        ("flux", {"steps": 2.5}, "whole number"),
        ("flux", {"steps": 1001}, "steps is 1001"),
        ("flux", {"cfg": float("nan")}, "cfg is nan"),
        ("flux", {"negative": "x" * 20001}, "20,001 characters"),
        ("flux", {"negative": "\ud800"}, "valid text"),
        ("flux", {"colour": "red"}, "colour is not a setting"),
        ("flux", {"frames": 9}, "frames is 9, which FLUX.1 cannot use"),
        ("flux", {"images": [PHOTO]}, "denoise is 1.0, with 1 image"),
        ("flux", {"denoise": 0.5}, "denoise is 0.5, with no image"),
        ("flux", {"images": [torch.full((8, 8, 3), torch.nan)], "denoise": 0.5}, "NaN"),
        ("flux", {"video": True}, "Connect it to Lockstep Image Sampler"),
        ("flux", {"loras": (Lora("absent.safetensors"),)}, "absent.safetensors cannot be opened"),
        (
            "flux",
            {"parallel": {"ulysses": 3}},
            "among 2 devices by ulysses 3.*Set ulysses to 0, 1 or 2",
        ),
        ("schnell", {"guidance": 2.0}, "no embedded guidance"),
        ("kontext", {"images": [PHOTO] * 2}, "takes 1 image"),
        ("qwen", {"guidance": 2.0}, "guidance is 2.0, which Qwen-Image cannot use"),
        ("qwen_edit_2509", {}, "works from an image, and got none"),
        ("z_image", {"cfg_truncation": 0.5}, "need a cfg other than 1"),
        ("chronoedit", {}, "works from an image, and got none"),
        ("chronoedit", {"images": [PHOTO], "reasoning_steps": 1, "reasoning_frames": 12}, "nearest valid value is 13"),
        ("wan", {"frames": 5, "images": [PHOTO]}, "takes no image"),
        ("wan", {"frames": 5, "two_stage": True}, "two_stage is True, which Wan cannot use"),
        ("ltx2", CLIP | {"frames": 20}, "frames is 20.*multiple of 8 plus 1.*nearest valid value is 17"),
        ("ltx2", CLIP | {"two_stage": True, "height": 64}, "width is 96.*multiple of 64"),
        ("ltx2", CLIP | {"distilled": True}, "Set steps to 8"),
        ("ltx2", CLIP | {"distilled": True, "steps": 8, "shift": 2.0}, "the distilled schedule is fixed"),
        ("wan_i2v", {"video": False}, "Wan makes video.*If this is ChronoEdit"),
        ("flux", {"images": [torch.full((8, 8, 3), 256)], "denoise": 0.5}, "outside 0..255"),
        ("ltx2", CLIP | {"stage2_lora": Lora("x.safetensors")}, "two_stage is off"),
    ],
)
def test_a_bad_request_is_refused_before_any_worker_starts(models, model, settings, message):
    settings, engine = ODD | {"cfg": 1.0} | settings, Engine()
    parallel = Parallel("cpu,cpu", **settings.pop("parallel", {}))
    with pytest.raises(InputError, match=message):
        generate(
            Pipeline(str(models[model]), loras=settings.pop("loras", ()), parallel=parallel),
            "a",
            engine=engine,
            **settings,
        )
    assert engine.pool is None


def test_a_missing_gpu_is_refused():
    with pytest.raises(InputError, match=r"devices names cuda:99, but this machine shows \d+ GPU"):
        generate(Pipeline("demo", parallel=Parallel("99")), "a red circle", engine=Engine())


def _json(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def _tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def _truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder, a Hub id"),
        (lambda folder: (folder / "model_index.json").unlink(), "model_index.json is missing"),
        (lambda folder: (folder / "model_index.json").write_text("{"), "not valid JSON"),
        (
            _json("model_index.json", _class_name="StableDiffusionPipeline"),
            "StableDiffusionPipeline, which Lockstep does not",
        ),
        (lambda folder: shutil.rmtree(folder / "text_encoder_2"), "has no text_encoder_2"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "transformer/model.bin"), "has no .safetensors file"),
        (_truncate(WEIGHTS), "diffusion_pytorch_model.safetensors is truncated or damaged"),
        (_truncate("text_encoder/model.safetensors"), "model.safetensors is truncated or damaged"),
        (_tensors(lambda t: {k: v for k, v in t.items() if k != "proj_out.bias"}), "proj_out.bias is missing"),
        (_json("model_index.json", text_encoder=["my_code", "Encoder"]), "Code from a model folder is never run"),
        (_json("model_index.json", tokenizer=["transformers", "AutoModel"]), "Code from a model folder is never run"),
        (_json("text_encoder/config.json", attn_implementation="some/kernel"), "asks for a kernel from the Hub"),
        (_json("scheduler/scheduler_config.json", stochastic_sampling=True), "without stochastic sampling"),
        (_tensors(lambda t: t | {"proj_out.bias": t["proj_out.bias"] * torch.inf}), "not finite.*bf16 or fp32"),
    ],
)
def test_a_bad_folder_is_refused_and_the_pool_stays_warm(warm, models, tmp_path, caplog, damage, message):
    damage(folder := shutil.copytree(models["flux"], tmp_path / "model"))
    with refused(caplog, message):
        warm.run(2, folder, "a fox", **ODD)


@pytest.mark.parametrize(("attention", "message"), [("cudnn", "needs CUDA"), ("flash", "flash"), ("sage", "sage")])
def test_a_kernel_that_cannot_run_is_refused(warm, models, attention, message):
    with pytest.raises(InputError, match=f"attention is {attention}.*{message}"):
        warm.run(2, models["flux"], "a fox", parallel={"attention": attention}, **ODD)


def test_wrong_files_as_loras_are_refused(warm, models, make_lora):
    with pytest.raises(InputError, match=r"qwen lora 0\.safetensors was made for another model"):
        warm.run(2, models["flux"], "a fox", (make_lora("qwen"),), **ODD)
    with pytest.raises(InputError, match="is not a LoRA"):
        warm.run(2, models["flux"], "a fox", (Lora(str(models["flux"] / WEIGHTS)),), **ODD)


def test_input_without_effect_is_mentioned_in_each_job(pools, models):
    for _ in range(2):
        notes = pools.run(2, models["flux"], "a long prompt " * 9, negative="blurry", **ODD).report.notes
        assert notes == [
            "The negative prompt has no effect while cfg is 1.",
            "A prompt has 126 tokens, and this model reads only the first 77.",
        ]


def test_one_step_is_finite_with_a_terminal_shift(pools, models):
    assert pools.run(2, models["qwen"], "a fox", **ODD | {"steps": 1}).images.std() > 0

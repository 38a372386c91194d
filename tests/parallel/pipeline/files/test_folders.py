"""Folders as people have them give the stock pipeline's result, or a refusal that names the file."""

import io
import shutil

import diffusers as d
import numpy as np
import PIL.Image
import pytest
import stock
import tiny
import torch
import transformers as t
from cases import CASES, PHOTO
from comfyui_lockstep import InputError
from comfyui_lockstep.parallel.common.watcher import Watcher
from damage import edit_json, edit_tensors, refused, still_warm
from safetensors.torch import load_file, save_file

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def copy(models, tmp_path):
    return lambda case: shutil.copytree(models[CASES[case][0]], tmp_path / "model")


def run(jobs, case, folder, **more):
    _, prompt, settings = jobs.job(case)
    return jobs.pools.run(2, folder, prompt, **settings | more)


def prefixed(name):
    return lambda folder: edit_tensors(folder / name, lambda old: {f"other.{key}": x for key, x in old.items()})


def changed(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def without_vocabulary(kind, name="tokenizer"):
    def damage(folder):
        edit_json(folder / "model_index.json", **{name: ["transformers", kind]})
        (folder / name / "tokenizer.json").unlink()

    return damage


def with_vae(build, listed=False):
    def damage(folder):
        (vae := build()).save_pretrained(folder / "vae")
        if listed:
            edit_json(folder / "model_index.json", vae=["diffusers", type(vae).__name__])

    return damage


def with_scale(folder):
    key = "encoder.block.0.layer.0.SelfAttention.q.weight_scale"
    edit_tensors(folder / "text_encoder_2/model.safetensors", lambda old: old | {key: torch.tensor(2.0)})


def with_narrow_encoder(folder):
    config = t.T5Config(d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2, **tiny.TEXT)
    t.T5EncoderModel(config).save_pretrained(folder / "text_encoder_2")


def four_channels():
    return d.AutoencoderKL.from_config(tiny.image_vae().config, latent_channels=4)


REFUSED = {
    "T5's prefix": ("flux", prefixed("text_encoder_2/model.safetensors"), r"text_encoder_2.model.*\.weight is missing"),
    "Qwen3's prefix": ("z_image-turbo", prefixed("text_encoder/model.safetensors"), "text_encoder.model.* is missing"),
    "the VAE's prefix": ("flux", prefixed(f"vae/{WEIGHTS}"), "vae.diffusion_pytorch_model.* is missing"),
    "the connectors' prefix": ("ltx2", prefixed(f"connectors/{WEIGHTS}"), "connectors.diffusion.* is missing"),
    "an encoder's scales": ("flux", with_scale, "text_encoder_2.model.*weight_scale is left over"),
    "T5's vocabulary": ("flux", without_vocabulary("T5Tokenizer", "tokenizer_2"), "tokenizer_2.*spiece.model"),
    "Qwen's vocabulary": ("qwen", without_vocabulary("Qwen2Tokenizer"), "tokenizer has no vocabulary.*vocab.json"),
    "UMT5 for T5": (
        "flux",
        changed("model_index.json", text_encoder_2=["transformers", "UMT5EncoderModel"]),
        r"model_index.json names UMT5EncoderModel, but .*text_encoder_2.config.json .*'T5EncoderModel",
    ),
    "T5 for UMT5": (
        "wan",
        changed("model_index.json", text_encoder=["transformers", "T5EncoderModel"]),
        "names T5EncoderModel, but .*UMT5EncoderModel",
    ),
    "a missing field": ("flux", changed("vae/config.json", without=["scaling_factor"]), "config.json lacks.*scaling"),
    "a number in quotes": ("qwen", changed("transformer/config.json", num_layers="2"), 'json has num_layers as "2"'),
    "a flag in quotes": (
        "flux",
        changed("scheduler/scheduler_config.json", use_dynamic_shifting="false"),
        "scheduler_config.json has use_dynamic_shifting",
    ),
    "a default that does not fit": (
        "flux",
        changed("transformer/config.json", without=["axes_dims_rope"]),
        r"transformer \(config.json",
    ),
    "an encoder's field": ("wan", changed("text_encoder/config.json", d_model="16"), r"encoder \(config.json.*d_model"),
    "another encoder": ("flux", with_narrow_encoder, r"text_encoder_2 \(config.json.*belongs to another model"),
    "a VAE's channels": ("flux", with_vae(four_channels), "vae.config.json has the vae of another model.*4 channels"),
    "a VAE's class": ("qwen", with_vae(tiny.image_vae), "vae.config.json has the vae of another model: AutoencoderKL,"),
    "a listed VAE": ("wan", with_vae(tiny.image_vae, listed=True), "model_index.json has the vae of another model"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_give_another_picture_is_refused(jobs, copy, caplog, name):
    case, damage, message = REFUSED[name]
    damage(folder := copy(case))
    watcher = Watcher()
    watcher.progress = lambda phase, *_: phases.append(phase)
    phases = []
    with still_warm(jobs), refused(caplog, message):
        run(jobs, case, folder, watcher=watcher)
    assert "sample" not in phases, "no step is wasted"


def test_stray_files_and_variants_beside_the_weights_are_not_read(jobs, copy):
    folder = copy("flux")
    for file in list(folder.glob("*/*.safetensors")):
        for stray in (file.with_name("a.safetensors"), file.with_suffix(".fp16.safetensors")):
            save_file({key: 2 * tensor for key, tensor in load_file(file).items()}, stray)
    stock.assert_matches(run(jobs, "flux", folder), jobs.expected("flux", ()))


@pytest.mark.parametrize(
    ("case", "shard"), [("flux", "100KB"), pytest.param("ltx2-few-tokens", "50KB", marks=pytest.mark.long)]
)
def test_a_folder_of_fp16_variants_runs(jobs, tmp_path, case, shard):
    plain, prompt, settings = jobs.job(case)
    stock.load(plain).to(torch.float16).save_pretrained(tmp_path, variant="fp16", max_shard_size=shard)
    pipe = d.DiffusionPipeline.from_pretrained(tmp_path, variant="fp16", dtype=torch.float32)
    stock.assert_matches(run(jobs, case, tmp_path), stock.run(None, prompt, pipe=pipe, **settings))


@pytest.mark.parametrize(
    ("name", "config"),
    [("ChronoEdit-14B-Diffusers", {}), pytest.param("x", {"rope_temporal_skip_len": 8}, marks=pytest.mark.long)],
)
def test_chronoedit_runs_from_a_folder_that_names_wan(jobs, models, tmp_path, name, config):
    folder, parts = tmp_path / name, stock.load(models["wan_i2v"]).components
    parts["image_encoder"] = t.CLIPVisionModelWithProjection(parts["image_encoder"].config)
    parts["image_processor"] = t.CLIPProcessor(parts["image_processor"], tiny.tokenizer(77))
    d.WanImageToVideoPipeline(**parts).save_pretrained(folder)
    edit_json(folder / "transformer/config.json", **config)
    # As its makers' script loads it.
    pipe = d.ChronoEditPipeline.from_pretrained(
        folder,
        image_encoder=t.CLIPVisionModel.from_pretrained(folder / "image_encoder"),
        transformer=d.ChronoEditTransformer3DModel.from_pretrained(folder / "transformer"),
    )
    _, prompt, settings = CASES["chronoedit"]
    stock.assert_matches(run(jobs, "chronoedit", folder, video=False), stock.run(None, prompt, pipe=pipe, **settings))


def test_parts_that_no_job_uses_need_not_be_there(jobs, copy):
    folder = copy("ltx25-i2v")
    unused = {"diffusion_decoder": "LTX2VideoDiffusionDecoderModel", "duration_head": "LTX2DurationHead"}
    edit_json(folder / "model_index.json", **{name: ["diffusers", kind] for name, kind in unused.items()})
    stock.assert_matches(run(jobs, "ltx25-i2v", folder), jobs.expected("ltx25-i2v", ()))


def test_a_16_bit_grey_png_is_its_8_bit_twin(jobs):
    (folder, prompt, settings), twin, file = jobs.job("flux-img2img"), PHOTO.convert("L"), io.BytesIO()
    PIL.Image.fromarray(np.array(twin).astype(np.uint16) * 257).save(file, "PNG")
    expected = stock.run(folder, prompt, **settings | {"images": [twin.convert("RGB")]})
    stock.assert_matches(jobs.run("flux-img2img", 2, images=[PIL.Image.open(file)]), expected)


@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", pytest.param("utf-16", marks=pytest.mark.long), pytest.param("utf-8", marks=pytest.mark.long)],
)
def test_json_as_windows_saves_it_is_read_or_named(jobs, copy, encoding):
    folder = copy("schnell-few-tokens")
    with still_warm(jobs):
        for file in sorted(folder.rglob("*.json")):
            clean = file.read_bytes()
            file.write_text(clean.decode(), encoding=encoding, newline="\r\n")
            try:
                stock.assert_matches(run(jobs, "schnell-few-tokens", folder), jobs.expected("schnell-few-tokens", ()))
            except InputError as error:
                assert f"{file} is not valid JSON in plain UTF-8" in str(error) and encoding != "utf-8"
            file.write_bytes(clean)

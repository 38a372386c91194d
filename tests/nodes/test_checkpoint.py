"""Lockstep Load Checkpoint against ComfyUI's own Load Checkpoint, on a file with a real text encoder and VAE."""

import subprocess

import pytest
import records
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from graphs import ROOT
from safetensors.torch import save_file

pytestmark = [pytest.mark.host, needs_comfy, pytest.mark.long]
FILE = "all-in-one.safetensors"


@pytest.fixture
def files(server):
    models = server.base / "models"
    (models / "embeddings").mkdir(exist_ok=True)
    save_file({"clip_l": torch.eye(2, 768)}, models / "embeddings/oars.safetensors")
    checkpoint = models / "checkpoints" / FILE
    subprocess.run([COMFYUI_PYTHON, ROOT / "tests/host/all_in_one.py", checkpoint], cwd=COMFYUI_DIR, check=True)
    yield
    checkpoint.unlink()  # it has 260 MB


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def image_to_image(loader):
    model, clip, vae = (["load", output] for output in range(3))
    sources = {"model": model, "positive": ["prompt", 0], "negative": ["negative", 0], "latent_image": ["encode", 0]}
    settings = {"seed": 1, "steps": 2, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.8}
    return {
        "load": node(loader, ckpt_name=FILE),
        "picture": node("LoadImage", image="example.png"),
        "prompt": node("CLIPTextEncode", clip=clip, text="a boat with embedding:oars"),
        "negative": node("CLIPTextEncode", clip=clip, text="a boat with"),
        "encode": node("VAEEncode", vae=vae, pixels=["picture", 0]),
        "sample": node("KSampler", **sources, **settings),
        "decode": node("VAEDecode", vae=vae, samples=["sample", 0]),
    }


def test_clip_and_vae_are_stocks_and_the_model_runs_on_two_ranks(server, files):
    watched = ["prompt", "negative", "encode", "sample", "decode"]
    _, expected = records.run(server, image_to_image("CheckpointLoaderSimple"), watched)
    _, found = records.run(server, image_to_image("LockstepLoadCheckpoint"), watched)

    for key in ("prompt", "negative", "encode"):
        assert records.difference(found[key], expected[key]) == 0, key
    assert records.difference(found["prompt"], found["negative"]) > 0.01  # so the embedding was found
    for key in ("sample", "decode"):
        assert records.difference(found[key], expected[key]) < 1e-4, key

    job = server.status()["job"]
    assert f"({FILE})" in job["model"]
    assert job["notes"] == []
    (stage,) = job["stages"]
    assert sorted(shard["rank"] for row in stage["branches"] for shard in row if shard["tokens"]) == [0, 1]

"""A ComfyUI that has changed what Lockstep leans on still starts, and gives stock's result with the switch on."""

import json
import re
import shutil
import time
from pathlib import Path

import comfy_copy
import numpy as np
import PIL.Image
import psutil
import pytest
from comfy_home import needs_comfy
from comfy_server import serve, until
from comfyui_lockstep.parallel.pool.seams import Feature, Seam
from graphs import ROOT, inputs_of
from plain_graphs import difference, latent, plain, with_node_before_the_sampler

host = pytest.mark.host
UNUSED = (Feature.MEASURE, Feature.GGUF)  # by a job with the switch on
CHANGES = [(seam, "missing") for seam in Seam] + [(seam, "changed") for seam in Seam if seam.parameters]


def test_no_source_file_imports_mock():
    sources = [path for part in ("parallel", "nodes", "cli") for path in (ROOT / part).rglob("*.py")]
    assert len(sources) > 100
    assert [path for path in sources if re.search(r"\bunittest\b", path.read_text("utf-8"))] == []


def whole_job(**unread):
    """It samples in context windows, and decodes by tiles with a real VAE."""
    windows = {"context_length": 2, "context_overlap": 1, "context_schedule": "standard_static", "context_stride": 1}
    windows |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False, "causal_window_fix": True}
    windows |= {"cond_retain_index_list": "", "latent_retain_index_list": "", "split_conds_to_windows": False}
    prompt = with_node_before_the_sampler(plain(seed=5, steps=1, **unread), "ContextWindowsManual", **windows)
    inputs_of(prompt, "Empty")[0].update(width=96, height=16, length=9)
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    source = {"samples": prompt["save"]["inputs"]["samples"], "vae": ["vae", 0]}
    return prompt | {
        "vae": {"class_type": "VAELoader", "inputs": {"vae_name": "wan vae 8.safetensors"}},
        "tiles": {"class_type": "VAEDecodeTiled", "inputs": source | tiles},
        "frames": {"class_type": "SaveImage", "inputs": {"images": ["tiles", 0], "filename_prefix": "frames"}},
    }


def results(server, prompt):
    job = server.queue(prompt)
    found = latent(server, job)
    return job, found, np.array([PIL.Image.open(file) for file in server.outcome(job)[2]], int)


@pytest.fixture(scope="module")
def expected(server):
    return results(server, whole_job())[1:]


def check(server, expected, unread):
    """Gives whether the sampler and the VAE ran on the workers."""
    job, found, frames = results(server, whole_job(unread=unread))
    assert difference(found, expected[0]) < 1e-4
    assert np.abs(frames - expected[1]).max() <= 1 < frames.std()
    ran = server.call(f"/lockstep/jobs/{job}")
    assert [run["notes"] for run in ran["runs"] + ran["vaes"] if run["notes"]] == []
    return any(run["stages"] for run in ran["runs"]), any(run["tiles"] for run in ran["vaes"])


def each_change(is_quick):
    quick = [(Seam.PREPARE_PATCHER, "missing"), (Seam.DECODE, "changed")]
    assert set(quick) < set(CHANGES)
    return [change for change in CHANGES if (change in quick) == is_quick]


@host
@needs_comfy
@pytest.mark.parametrize("is_quick", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_seam_that_is_missing_or_changed_turns_off_its_feature_and_no_other(server, expected, is_quick):
    for seam, how in each_change(is_quick):
        server.call("/hiding", {"seam": seam.name, "how": how})
        try:
            with server.switched_on():
                sampled, decoded = check(server, expected, f"{seam.name} {how}")
                notices = " ".join(server.status()["notices"])
        finally:
            server.call("/hiding", {})
        off = {other.feature for other in Seam if (other.owner, other.attribute) == (seam.owner, seam.attribute)}
        assert sampled == off.isdisjoint([Feature.SWITCH, Feature.SAMPLER]), seam
        assert decoded == off.isdisjoint([Feature.SWITCH, Feature.VAE]), seam
        assert off.issubset(UNUSED) or f"{seam.attribute}." in notices, seam
    with server.switched_on():
        assert check(server, expected, f"mended {is_quick}") == (True, True)
        assert server.status()["notices"] == []


@host
@needs_comfy
def test_turning_the_switch_off_leaves_nothing_in_comfyui(server, expected):
    with server.switched_on():
        check(server, expected, "traces")
        assert server.call("/hiding/traces") == ["RUN_PROMPT", "LockstepPool"]
    until(lambda: server.call("/hiding/traces") == [], 10)
    assert [rank["held"] for rank in server.status()["ranks"]] == [0, 0]


@host
@needs_comfy
def test_the_queue_lives_on_if_comfyui_frees_its_memory_while_the_switch_goes_off(server, expected):
    """ComfyUI goes through its list of models by number. A frozen worker holds it there while the pool leaves."""
    with server.switched_on():
        check(server, expected, "freeing")
        worker = psutil.Process(min(server.workers()))
        worker.suspend()
    try:
        server.call("/free", {"unload_models": True})
        time.sleep(1)
    finally:
        worker.resume()
    until(lambda: server.call("/hiding/traces") == [], 10)
    assert check(server, expected, "freed") == (False, False)


def _param(*names, on_workers=(False, False)):
    return pytest.param(names, on_workers, id=" ".join(names))


@pytest.mark.long
@host
@needs_comfy
@pytest.mark.parametrize(
    ("names", "on_workers"),
    [
        _param("execute_async"),
        _param("prepare_model_patcher"),
        _param("IsChangedCache"),
        _param("encode_tiled", on_workers=(True, False)),
        _param("estimate_memory", on_workers=(False, True)),
        _param("handles_tiling", "get_executing_context", "ProgressBar"),
        _param("WrappersMP", "LoadedModel", "tiled_scale_multidim"),
    ],
)
def test_comfyui_starts_with_a_name_changed_throughout(server, expected, tmp_path, names, on_workers):
    base = tmp_path / "base"
    shutil.copytree(
        server.base / "models", base / "models", symlinks=True, copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    (base / "user").mkdir()
    (base / "user/lockstep.json").write_text(json.dumps({"enabled": True}))
    with serve(base, comfy_copy.renamed(tmp_path, names)) as other:
        other.wait_for_start()
        assert check(other, expected, "renamed") == on_workers
        assert "Lockstep needs an update" in other.status()["notices"][0]

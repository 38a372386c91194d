"""The switch and its settings, through a real ComfyUI's API."""

import json
import shutil
import sys
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest
from comfy_home import needs_comfy
from comfy_server import serve, until
from comfyui_lockstep import Parallel
from graphs import inputs_of
from plain_graphs import PAIR, difference, latent, latent_file, plain, with_node_before_the_sampler
from safetensors import safe_open
from visitor import in_steps

pytestmark = [pytest.mark.host, needs_comfy]


def test_the_switch_spreads_each_sampler_and_leaves_the_saved_prompt_alone(server):
    prompt = plain(PAIR)
    off = server.queue(prompt)
    expected = latent(server, off)
    with server.switched_on(ulysses=2):
        on = server.queue(prompt)
        assert difference(latent(server, on), expected) < 1e-4
    assert server.runs(off) == []
    assert [(run["outcome"], run["notes"], len(run["stages"])) for run in server.runs(on)] == [("done", [], 1)] * 2
    with safe_open(latent_file(server, on), "numpy") as file:
        saved = json.loads(file.metadata()["prompt"])
    assert {key: node["inputs"] for key, node in saved.items()} == {key: node["inputs"] for key, node in prompt.items()}


def test_flipping_it_in_mid_queue_gives_no_stale_result(server):
    """The lossy wire shows which jobs went through the workers."""
    prompt = plain()
    expected = latent(server, server.queue(prompt))
    with server.switched_on(wire="8-bit", ulysses=2):
        lossy = latent(server, server.queue(prompt))
        server.call("/gate", {"passes": 0})
        running, waiting = server.queue(in_steps()), server.queue(prompt)
        until(lambda: server.call("/gate"))
    server.call("/gate", {})
    assert 1e-5 < difference(lossy, expected) < 0.1
    assert difference(latent(server, waiting), expected) == 0
    assert server.runs(waiting) == []
    assert [run["outcome"] for run in server.runs(running)] == ["done"]


def test_an_error_of_ours_outside_a_node_does_not_end_the_queue(server):
    """Reading ahead and the cache's keys both look at each node's class, before the first node runs."""
    prompt = with_node_before_the_sampler(plain(), "OddPatch")
    expected = latent(server, server.queue(prompt))
    with server.switched_on(ulysses=2):
        job = server.queue(prompt)
        assert difference(latent(server, job), expected) < 1e-4
    assert [len(run["stages"]) for run in server.runs(job)] == [1]


def test_a_lockstep_node_takes_precedence(server):
    prompt = with_node_before_the_sampler(plain(), "LockstepParallelModel", parallel=["config", 0])
    config = {"devices": "auto", "ulysses": 1, "ring": 2, "cfg_parallel": "off"}
    with server.switched_on(ulysses=2):
        job = server.queue(prompt | {"config": {"class_type": "LockstepParallelConfig", "inputs": config}})
        latent(server, job)
    assert [run["stages"][0]["layout"] for run in server.runs(job)] == ["ring 2"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"enabled": "yes"}', "must be true or false"),
        (b'{"enabled": true, "ulysses": 3}', "cannot be divided"),
        (b'{"enabled": true, "devices": "0,1"}', "this machine shows 0"),
        (b'{"attention": "sage"}', "Install SageAttention"),
        (b'{"attention": "cudnn"}', "needs CUDA"),
        (b'{"transport": "nccl"}', "needs two or more GPUs"),
        (b'{"weights": "all"}', "Choose one of"),
        (b'{"ring": true}', "cannot be true or false"),
        (b'{"memory_gb": null}', "must be a number"),
        (b'{"colour": 1}', "colour is not a setting"),
        (b"[]", "JSON object"),
        (b"{", "not valid JSON"),
        (b'{"devices": "' + b" " * 9000 + b'"}', "the limit is 1000"),
        (b'{"devices": "' + b" " * 40_000 + b'"}', "limit of 16 KB"),
        (b'{"weights": "' + b"x" * 9000 + b'"}', "Choose one of"),
        (b'{"ring": 1' + b"0" * 5000 + b"}", "must be a number"),
        (b"[" * 10_000, "nested too deeply"),
        (b'{"weights": "' + b"x" * 20 * 2**20 + b'"}', "limit of 16 KB"),
    ],
    ids=lambda value: f"{value[:30]} {len(value)}",
)
def test_a_wrong_setting_is_refused_with_its_cause_and_changes_nothing(server, body, cause):
    before = server.call("/lockstep/settings")
    assert before == {"enabled": False, "start_with_comfyui": False, "one_job_at_a_time": False, **vars(Parallel())}
    with pytest.raises(HTTPError) as refusal:
        urlopen(f"{server.url}/lockstep/settings", body)
    assert refusal.value.code == 400
    error = json.load(refusal.value)["error"]
    assert cause in error
    assert len(error) < 400
    assert server.call("/lockstep/settings") == before


@pytest.mark.long
def test_it_is_off_at_first_is_remembered_and_starts_the_workers(tmp_path):
    with serve(tmp_path) as server:
        assert (server.call("/lockstep/settings")["enabled"], server.status()["state"]) == (False, "stopped")
        assert "queue your graph" in server.call("/lockstep/measure", {})["text"]
        settings = server.call("/lockstep/settings", {"enabled": True, "wire": " 8-Bit"})
        assert (settings["wire"], server.status()["state"]) == ("8-bit", "starting")
    with serve(tmp_path) as server:
        assert server.call("/lockstep/settings") == settings
        until(lambda: server.status()["state"] == "idle")
        assert [rank["device"] for rank in server.status()["ranks"]] == ["cpu", "cpu"]
        server.call("/lockstep/settings", {"enabled": False, "start_with_comfyui": True})
    with serve(tmp_path) as server:
        assert server.status()["state"] == "starting"


@pytest.mark.long
def test_stop_leaves_the_workers_stopped_and_a_short_job_does_not_wait_for_them(server):
    prompt = plain()
    expected = latent(server, server.queue(prompt))
    server.call("/lockstep/stop", {})
    server.call("/lockstep/settings", {"enabled": True})
    try:
        until(server.workers)
        server.call("/lockstep/stop", {})
        server.call("/lockstep/settings", {"memory_gb": 0.0, "decode": "whole"})
        assert (server.status()["state"], server.workers()) == ("stopped", set())

        short = server.queue(prompt)
        assert difference(latent(server, short), expected) == 0
        assert [(run["stages"], run["notes"]) for run in server.runs(short)] == [([], [])]
        assert server.status()["state"] == "starting"
        assert "still starting" in server.status()["prompt"]["headline"]

        workers = until(lambda: len(server.workers()) == 2 and server.workers())
        server.call("/lockstep/settings", {"ulysses": 2})
        split = server.queue(prompt)
        assert difference(latent(server, split), expected) < 1e-4
        assert [len(run["stages"]) for run in server.runs(split)] == [1]
        assert server.workers() == workers, "a job that needs them waits for the same start"
    finally:
        server.call("/lockstep/settings", {"enabled": False, "ulysses": 0, "decode": "auto"})


def _bytes_read(server):
    return psutil.Process(server.pid).io_counters().read_chars


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes that come from its cache")
def test_both_models_files_are_read_while_the_prompt_is_encoded_and_only_once(server):
    files = server.base / "models/diffusion_models"
    prompt = plain(PAIR)
    for number, inputs in enumerate(inputs_of(prompt, "UNETLoader")):
        inputs["unet_name"] = shutil.copy(files / inputs["unet_name"], files / f"copy {number}.safetensors").name
    size = sum(file.stat().st_size for file in files.glob("copy *"))
    encoder = inputs_of(prompt, "CLIPTextEncode")[0]
    prompt["gate"] = {"class_type": "Gate", "inputs": {"value": encoder["clip"]}}
    encoder["clip"] = ["gate", 0]
    with server.switched_on(ulysses=2):
        server.call("/gate", {"passes": 0})
        before = _bytes_read(server)
        try:
            job = server.queue(prompt)
            until(lambda: _bytes_read(server) - before >= size, 20)
            assert server.runs(job) == []
        finally:
            server.call("/gate", {})
        latent(server, job)
        assert [len(run["stages"]) for run in server.runs(job)] == [1, 1]
        before = _bytes_read(server)
        latent(server, server.queue(prompt))
        assert _bytes_read(server) - before < size / 2

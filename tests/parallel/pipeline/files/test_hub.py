"""A Hub id is downloaded without code, with progress, cancel and resume, from a stand-in for the Hub on loopback."""

import threading
import time

import pytest
import stock
from comfy_server import until
from comfyui_lockstep import Cancelled, Engine, InputError, Parallel, Pipeline, Watcher, generate
from comfyui_lockstep.parallel.pipeline.families.catalog import folder_family
from comfyui_lockstep.parallel.pipeline.files.folder import DEMO, find_folder
from hub import LARGEST, WANTED, serve_hub
from huggingface_hub import constants

JOB = {"width": 64, "height": 64, "steps": 2}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_hub() as server:
        address = server.url
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**14)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        yield server


def contents(folder):
    files = (file for file in folder.path.rglob("*") if file.is_file())
    return {file.relative_to(folder.path).as_posix(): file.read_bytes() for file in files}


def test_a_hub_id_is_downloaded_with_progress():
    heard = []
    folder = find_folder("some/model", lambda *progress: heard.append(progress))
    assert contents(folder) == WANTED
    assert all(done <= total for done, total in heard)
    assert folder_family(folder).name == "FLUX.1"
    assert max(heard)[0] == pytest.approx(sum(map(len, WANTED.values())), rel=0.01)
    assert find_folder("some/model", None) == folder


class CancelsAtTheStall(Watcher):
    def __init__(self, hub):
        self.cancelled = hub.has_stalled.is_set

    def progress(self, phase, done, total):
        assert phase == "download"


def test_a_cancelled_download_ends_at_once_and_goes_on_with_the_files_that_it_lacks(hub, pools, tmp_path):
    hub.stalled = LARGEST
    start = time.monotonic()
    with pytest.raises(Cancelled):
        pools.run(2, "some/model", "a red circle", watcher=CancelsAtTheStall(hub), **JOB)
    assert time.monotonic() - start < constants.HF_HUB_DOWNLOAD_TIMEOUT
    hub.goes_on.set()
    until(lambda: "Lockstep's download" not in [thread.name for thread in threading.enumerate()], 10)
    lacking = WANTED.keys() - contents(find_folder("some/model", None)).keys()
    assert LARGEST in lacking and len(lacking) < len(WANTED) - 1
    hub.sent.clear()
    result = pools.run(2, "some/model", "a red circle", **JOB)
    assert {name for name, _ in hub.sent if name} <= lacking
    stock.assert_matches(result, stock.run(DEMO, "a red circle", **JOB))


def test_a_broken_connection_is_resumed_in_the_middle_of_its_file(hub):
    hub.cut = LARGEST
    assert contents(find_folder("some/model", lambda *_: None)) == WANTED
    first, second = (start for name, start in hub.sent if name == LARGEST)
    assert first == 0 < second


def test_a_gated_model_needs_the_users_token(hub, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(InputError, match=r"some/model is a gated model.*hf auth login"):
        find_folder("some/model", lambda *_: None)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert contents(find_folder("some/model", lambda *_: None)) == WANTED


def test_variants_are_downloaded_where_there_is_nothing_else(hub, pools):
    hub.files = {name.replace(".safetensors", ".fp16.safetensors"): data for name, data in WANTED.items()}
    result = pools.run(2, "some/model", "a red circle", **JOB)
    stock.assert_matches(result, stock.run(DEMO, "a red circle", **JOB))


def test_an_unknown_id_and_a_model_in_another_format_have_their_own_advice(hub):
    with pytest.raises(InputError, match=r"no public model named no/such\. Check the spelling"):
        find_folder("no/such", print)
    del hub.files["model_index.json"]
    with pytest.raises(InputError, match="some/model is not in diffusers' format"):
        find_folder("some/model", print)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("stall", "has stalled. Check your connection"),
        ("no server", "The connection to the Hub failed"),
        ("no room", "cannot be saved: Not a directory"),
    ],
)
def test_so_have_the_network_and_the_disk(hub, monkeypatch, tmp_path, fault, advice):
    if fault == "stall":
        hub.stalled = "model_index.json"
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    elif fault == "no server":
        hub.shutdown()
        hub.server_close()
    else:
        (tmp_path / "models--some--model").touch()
    with pytest.raises(InputError, match=advice) as caught:
        find_folder("some/model", lambda *_: None)
    assert "hf auth login" not in str(caught.value)


def test_workers_fetch_no_kernels(hub, monkeypatch):
    """With `kernels` installed, bitsandbytes asks for some on CPUs that have AVX-512 bf16."""
    monkeypatch.delenv("USE_HUB_KERNELS")
    with Engine() as engine:
        generate(Pipeline("demo", quantize="nf4", parallel=Parallel("cpu")), "a red circle", engine=engine, steps=1)
    assert hub.asked == []

"""A Hub id is downloaded without code, with progress, cancel and resume, from a stand-in for the Hub on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import stock
from comfyui_lockstep import Cancelled, Engine, InputError, Parallel, Pipeline, Watcher, generate
from comfyui_lockstep.parallel.pipeline.families.catalog import folder_family
from comfyui_lockstep.parallel.pipeline.files.folder import DEMO, find_folder
from huggingface_hub import constants

COMMIT = "1" * 40
WANTED = {file.relative_to(DEMO).as_posix(): file.read_bytes() for file in DEMO.rglob("*") if file.is_file()}
LARGEST = "transformer/diffusion_pytorch_model.safetensors"
UNWANTED = ("flux1-dev.safetensors", "transformer/code.py", "vae/model.bin", "vae/old.safetensors")
UNWANTED += ("vae/diffusion_pytorch_model.fp16.safetensors", "text_encoder/model.fp16-00001-of-00002.safetensors")
JOB = {"width": 64, "height": 64, "steps": 2}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        hub.asked.append(path)
        name = path.split("/", 5)[5] if path.startswith("/some/model/resolve/") else None
        if name and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo", "Content-Length": 0})
        body = hub.files.get(name) if name else self.listing(path)
        if body is None:
            return self.answer(404, {"Content-Length": 0})
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            hub.sent.append((name, start))
            with contextlib.suppress(ConnectionError):  # after a cancel
                self.wfile.write(body[: len(body) // 2] if name == hub.cut and not start else body[start:])

    def listing(self, path):
        files = self.server.files
        if path.startswith("/api/models/some/model/tree"):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return json.dumps(entries).encode()
        if path.startswith("/api/models/some/model"):
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()

    def answer(self, status, headers):
        self.send_response(status)
        for header in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(*header)
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.sent, server.token, server.cut = [], [], None, ""
        server.files = WANTED | dict.fromkeys(UNWANTED, b"unwanted")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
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
        server.shutdown()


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


class CancelsHalfway(Watcher):
    done = 0

    def progress(self, phase, done, total):
        assert phase == "download"
        self.done = done

    def cancelled(self):
        return self.done > sum(map(len, WANTED.values())) - len(WANTED[LARGEST]) // 2


def test_a_cancelled_download_goes_on_with_the_files_that_it_lacks(hub, pools, tmp_path):
    with pytest.raises(Cancelled):
        pools.run(2, "some/model", "a red circle", watcher=CancelsHalfway(), **JOB)
    lacking = WANTED.keys() - contents(find_folder("some/model", None)).keys()
    assert 0 < len(lacking) < len(WANTED) - 1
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


def test_an_unknown_id_is_refused():
    with pytest.raises(InputError, match="no/such is not a folder here, and the Hub did not give it"):
        find_folder("no/such", print)


def test_workers_fetch_no_kernels(hub, monkeypatch):
    """With `kernels` installed, bitsandbytes asks for some on CPUs that have AVX-512 bf16."""
    monkeypatch.delenv("USE_HUB_KERNELS")
    with Engine() as engine:
        generate(Pipeline("demo", quantize="nf4", parallel=Parallel("cpu")), "a red circle", engine=engine, steps=1)
    assert hub.asked == []

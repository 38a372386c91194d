"""A Hub id is downloaded with progress and without code, from a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from comfyui_lockstep import Engine, InputError, Parallel, Pipeline, generate
from comfyui_lockstep.parallel.families.catalog import folder_family
from comfyui_lockstep.parallel.files.folder import DEMO, find_folder
from huggingface_hub import constants

COMMIT = "1" * 40
WANTED = {file.relative_to(DEMO).as_posix(): file.read_bytes() for file in DEMO.rglob("*") if file.is_file()}
FILES = WANTED | dict.fromkeys(("flux1-dev.safetensors", "transformer/code.py", "vae/model.bin"), b"unwanted")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body = self.path.split("?")[0], None
        self.server.asked.append(path)
        if path.startswith("/api/models/some/model/tree"):
            entries = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in FILES.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/some/model"):
            body = json.dumps(
                {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        elif path.startswith("/some/model/resolve/"):
            body = FILES.get(path.split("/", 5)[5])
        self.send_response(404 if body is None else 200)
        for header in {
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body or b"").hexdigest(),
            "Content-Length": len(body or b""),
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


def test_a_hub_id_is_downloaded_with_progress():
    heard = []
    folder = find_folder("some/model", lambda *progress: heard.append(progress))
    assert {
        file.relative_to(folder.path).as_posix(): file.read_bytes() for file in folder.path.rglob("*") if file.is_file()
    } == WANTED
    assert folder_family(folder).name == "FLUX.1"
    assert max(heard)[0] == pytest.approx(sum(map(len, WANTED.values())), rel=0.01)
    assert find_folder("some/model", None) == folder


def test_an_unknown_id_is_refused():
    with pytest.raises(InputError, match="no/such is not a folder here, and the Hub did not give it"):
        find_folder("no/such", print)


def test_workers_fetch_no_kernels(hub, monkeypatch):
    """With `kernels` installed, bitsandbytes asks for some on CPUs that have AVX-512 bf16."""
    monkeypatch.delenv("USE_HUB_KERNELS")
    with Engine() as engine:
        generate(Pipeline("demo", quantize="nf4", parallel=Parallel("cpu")), "a red circle", engine=engine, steps=1)
    assert hub.asked == []

"""A stand-in for the Hub on loopback, which has the demo model as some/model."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from comfyui_lockstep.parallel.pipeline.files.folder import DEMO

COMMIT = "1" * 40
WANTED = {file.relative_to(DEMO).as_posix(): file.read_bytes() for file in DEMO.rglob("*") if file.is_file()}
LARGEST = "transformer/diffusion_pytorch_model.safetensors"
UNWANTED = ("flux1-dev.safetensors", "transformer/code.py", "vae/model.bin", "vae/old.safetensors")
UNWANTED += ("vae/diffusion_pytorch_model.fp16.safetensors", "text_encoder/model.fp16-00001-of-00002.safetensors")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        hub.asked.append(path)
        name = path.split("/", 5)[5] if path.startswith("/some/model/resolve/") else None
        if name and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo", "Content-Length": 0})
        body = hub.files.get(name) if name else self.listing(path)
        if body is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound" if name else "RepoNotFound", "Content-Length": 0})
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            hub.sent.append((name, start))
            with contextlib.suppress(ConnectionError):  # after a cancel
                half = max(start, len(body) // 2)
                self.wfile.write(body[start:half])
                if name == hub.stalled:
                    hub.has_stalled.set()
                    hub.goes_on.wait()
                if name != hub.cut or start:
                    self.wfile.write(body[half:])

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


@contextlib.contextmanager
def serve_hub():
    """Halfway through the file `cut` it closes the connection once, and in `stalled` it waits until `goes_on`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.sent, server.token, server.cut = [], [], None, ""
        server.stalled, server.has_stalled, server.goes_on = "", threading.Event(), threading.Event()
        server.files = WANTED | dict.fromkeys(UNWANTED, b"unwanted")
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.goes_on.set()
            server.shutdown()

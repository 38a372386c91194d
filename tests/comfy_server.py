"""A real ComfyUI server with this pack in it, in a folder of its own, and a client for its HTTP API."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

import psutil
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, FRONT_END
from graphs import ROOT


def until(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return value


def _is_worker(process):
    with suppress(psutil.Error):
        return any(part.endswith("entry.py") for part in process.cmdline())


class Server:
    def __init__(self, base, port):
        self.port = port
        self.base, self.url = base, f"http://127.0.0.1:{port}"

    def call(self, path, body=None):
        """Posts if there is a body. A refusal's JSON is returned like any other."""
        try:
            response = urlopen(self.url + path, None if body is None else json.dumps(body).encode(), timeout=120)
        except HTTPError as refusal:
            response = refusal
        with response:
            return json.loads(response.read() or "null")

    def status(self):
        return self.call("/lockstep/status")

    def runs(self, job):
        return self.call(f"/lockstep/jobs/{job}")["runs"]

    @contextmanager
    def switched_on(self, **settings):
        before = self.call("/lockstep/settings")
        assert self.call("/lockstep/settings", {"enabled": True} | settings)["enabled"]
        try:
            self.wait_for_start()
            yield
        finally:
            self.call("/lockstep/settings", before)

    def wait_for_start(self):
        """A short job would not wait for workers that are starting."""
        until(lambda: self.status()["state"] != "starting")

    def workers(self):
        """The ids of the processes that are alive."""
        children = psutil.Process(self.pid).children()
        return {child.pid for child in children if _is_worker(child)}

    def queue(self, prompt):
        reply = self.call("/prompt", {"prompt": prompt})
        assert "prompt_id" in reply, reply
        return reply["prompt_id"]

    def outcome(self, job):
        """The job's last event, that event's details, and the files that it saved."""
        entry = until(lambda: self._history(job))[job]
        saved = [file for output in entry["outputs"].values() for file in output.get("images", ())]
        files = [self.base / file["type"] / file["subfolder"] / file["filename"] for file in saved]
        return *entry["status"]["messages"][-1], files

    def _history(self, job):
        log = (self.base / "comfyui.log").read_text("utf-8", "replace")
        _, died, cause = log.partition("(prompt_worker):")
        assert not died, f"the thread of ComfyUI's queue has died:{cause[:3000]}"
        return self.call(f"/history/{job}")

    def run(self, prompt):
        """The one file that the prompt saves."""
        event, details, files = self.outcome(self.queue(prompt))
        assert event == "execution_success", "".join(
            [details.get("exception_message", ""), *details.get("traceback", ())]
        )
        (file,) = files
        return file


@contextmanager
def serve(base, comfyui=COMFYUI_DIR, on_cards=False, arguments=(), port=0, **variables):
    """Unless it is `on_cards`, no GPU is visible to it, so `auto` is two CPU ranks."""
    if not (packs := base / "custom_nodes").exists():
        packs.mkdir()
        (packs / "lockstep").symlink_to(ROOT)
        for name in ("stand_ins", "locked_patch.py", "own_sampler.py", "hiding.py"):
            (packs / name).symlink_to(ROOT / "tests" / name)
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    command = [COMFYUI_PYTHON, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", base, "--database-url", "sqlite:///:memory:", "--preview-method", "latent2rgb"]
    command += [] if on_cards else ["--cpu"]
    command += ["--front-end-root", FRONT_END] if FRONT_END else []
    command += arguments
    environment = os.environ | ({} if on_cards else {"CUDA_VISIBLE_DEVICES": ""})
    server, log = Server(base, port), base / "comfyui.log"

    def answers():
        assert process.poll() is None, log.read_text("utf-8")
        try:
            return server.call("/system_stats")
        except URLError:
            return False

    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=comfyui, env=environment | variables, stdout=output, stderr=output)
    try:
        server.pid = process.pid
        until(answers)
        yield server
    finally:
        process.kill()  # the workers exit when their channel closes
        process.wait()

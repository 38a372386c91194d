"""Starting, stopping and one job of the switch, with nothing that Windows lacks, for `make test-windows`."""

import shutil
import subprocess
import sys
from functools import partial

import psutil
import pytest
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON, needs_comfy
from comfy_server import serve, until
from comfyui_lockstep import Engine, Parallel, Report, Watcher
from graphs import ROOT
from plain_graphs import difference, latent, plain

pytestmark = pytest.mark.long
_PARENT = """
from comfyui_lockstep import Engine, Parallel, Report, Watcher
pool = Engine().pool_for(Parallel("cpu,cpu"), Watcher(), Report())
print(*(rank.pid for rank in pool.ranks), flush=True)
input()
"""


def are_gone(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return until(lambda: not any(map(is_running, processes)), 20)


def test_a_pool_starts_is_replaced_when_a_worker_dies_and_stops():
    def start():
        pool = engine.pool_for(Parallel("cpu,cpu"), Watcher(), Report())
        assert pool.transport.name == "shared memory"
        return [psutil.Process(rank.pid) for rank in pool.ranks]  # Windows soon gives an id to another process

    with Engine() as engine:
        first = start()
        assert start() == first
        first[1].kill()
        assert are_gone(first[1:])
        until(lambda: engine.pool.supervisor.closed, 20)  # a process shows as a zombie before its last thread ends
        second = start()
        assert are_gone(first)
    assert are_gone(second)


def test_no_worker_outlives_a_parent_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _PARENT], **pipes) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert len(workers) == 2
    assert are_gone(workers)


@pytest.mark.host
@needs_comfy
def test_the_switch_matches_stock_and_check_passes_from_a_path_with_spaces(tmp_path):
    base = tmp_path / "Comfy ÜI portable"
    packs, files = base / "custom_nodes", base / "models" / "diffusion_models"
    copy = partial(shutil.copytree, copy_function=shutil.copyfile)  # Wine 8 lacks what the usual one calls
    copy(ROOT, packs / "lockstep", ignore=shutil.ignore_patterns(".*", "tests", "docs", "__pycache__"))
    copy(ROOT / "tests" / "stand_ins", packs / "stand_ins")
    files.mkdir(parents=True)
    subprocess.run([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", files, "wan"], cwd=COMFYUI_DIR, check=True)
    prompt = plain(cfg=1.0)
    with serve(base) as server:
        expected = latent(server, server.queue(prompt))
        with server.switched_on():
            job = server.queue(prompt)
            found = latent(server, job)
            report = server.call("/lockstep/check", {})["text"]
        (run,) = server.runs(job)
    assert (run["notes"], run["at_home"], [stage["layout"] for stage in run["stages"]]) == ([], 0, ["ulysses 2"])
    assert difference(found, expected) < 1e-4
    assert report.endswith("OK"), report
    ours = [line for line in (base / "comfyui.log").read_bytes().splitlines() if b"Lockstep" in line]
    assert ours
    assert all(line.isascii() for line in ours) or sys.platform != "win32"

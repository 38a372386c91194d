"""The Check button, in a real ComfyUI that has no diffusers, with workers that break on request."""

import pytest
from comfy_home import needs_comfy
from comfy_server import serve
from graphs import ROOT

pytestmark = [pytest.mark.host, pytest.mark.long, needs_comfy]
WITHOUT_DIFFUSERS = """
import importlib.metadata, sys
sys.modules["diffusers"] = None
version = importlib.metadata.version
importlib.metadata.version = lambda name: version("no such package" if name == "diffusers" else name)
"""
ODD_WORKERS = """
import sys, server
NODE_CLASS_MAPPINGS = {{}}
async def use_them(app):
    engine = next(module for name, module in sys.modules.items() if name.endswith("parallel.pool.client.engine")).ENGINE
    engine.command = (sys.executable, {script!r}, "faults", {orders!r})
server.PromptServer.instance.app.on_startup.append(use_them)
"""


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    base = tmp_path_factory.mktemp("no diffusers")
    orders, packs = base / "fault", base / "custom_nodes"
    orders.write_text("")
    packs.mkdir()
    (packs / "lockstep").symlink_to(ROOT)
    (packs / "odd.py").write_text(ODD_WORKERS.format(script=str(ROOT / "tests/host/odd_worker.py"), orders=str(orders)))
    (base / "sitecustomize.py").write_text(WITHOUT_DIFFUSERS)

    def check(fault="", afresh=False):
        orders.write_text(fault)
        if afresh:
            server.call("/lockstep/stop", {})
        return server.call("/lockstep/check", {})["text"]

    with serve(base, PYTHONPATH=str(base)) as server, server.switched_on(transport="shared"):
        yield check


def test_check_passes_by_the_switchs_path_in_every_layout(check):
    report = check()
    assert "diffusers missing" in report
    assert "Link: shared memory" in report
    assert "Model: torch.float32, attention_" in report
    assert [line.partition(":")[0] for line in report.splitlines()[-4:]] == ["ulysses 2", "ring 2", "cfg 2", "OK"]


@pytest.mark.parametrize(
    ("fault", "afresh", "step", "cause"),
    [
        ("wrong kernel", False, "sharing attention's heads", "differs from stock"),
        ("failing kernel", False, "sharing attention's heads", "no kernel image"),
        ("wrong merge", False, "passing attention's keys round", "differs by"),
        ("wrong link", True, "starting the workers and checking their link", "values changed on their way"),
    ],
)
def test_check_names_the_step_that_fails(check, fault, afresh, step, cause):
    last = check(fault, afresh).splitlines()[-1]
    assert last.startswith(f"FAILED while {step}: ")
    assert cause in last
    assert check().endswith("OK")

"""A ComfyUI without Lockstep as the oracle, and one with a helper on its second CPU rank."""

import pytest
import queues
from comfy_home import HAS_COMFYUI
from plain_graphs import plain


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    if not HAS_COMFYUI:
        pytest.skip("needs ComfyUI")
    return queues.write_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="session")
def stock(tmp_path_factory, wan):
    with queues.serve_queue(queues.install(tmp_path_factory.mktemp("stock"), models=wan)) as server:
        yield server


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory, wan):
    """A helper that stands still for 15 s counts as stalled here."""
    base = queues.install(tmp_path_factory.mktemp("ours"), "cpu,cpu", wan)
    with queues.serve_queue(base, LOCKSTEP_DEADLINE_SCALE="0.125") as server:
        server.wait_for_start()
        yield server


@pytest.fixture
def ours(two_ranks):
    if not queues.helpers(two_ranks):
        queues.start_helpers(two_ranks, plain())
    queues.forget_outputs(two_ranks)
    yield two_ranks
    two_ranks.call("/queue", {"clear": True})
    two_ranks.call("/interrupt", {})
    queues.wait_for_empty_queue(two_ranks)

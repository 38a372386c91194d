"""The choice between links, and jobs on each."""

import os
import sys
from types import SimpleNamespace

import pytest
from comfyui_lockstep import InputError, WorkerError
from comfyui_lockstep.parallel.pool.client import startup

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs Linux or Windows")
SPLIT = {"ulysses": 2, "ring": 1, "cfg_parallel": "off"}


@pytest.mark.parametrize(
    ("cards", "one_machine", "wanted", "expected"),
    [
        ("ab", True, "auto", ["nccl", "nccl", "shared", "gloo"]),
        ("aa", True, "auto", ["shared", "gloo"]),
        ("ab", False, "auto", ["nccl", "nccl", "gloo"]),
        ("ab", True, "gloo", ["gloo"]),
        ("aa", True, "nccl", "a GPU of its own"),
        ("ab", False, "shared", "in one machine"),
    ],
)
def test_the_transports_that_are_tried(cards, one_machine, wanted, expected):
    ranks = [SimpleNamespace(card=card, nccl=True) for card in cards]
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            startup.transports(ranks, one_machine, wanted)
    else:
        assert [transport.backend for transport in startup.transports(ranks, one_machine, wanted)] == expected


@pytest.mark.parametrize(("rate", "chosen"), [("1e7", "gloo"), ("0", "shared memory")])
def test_auto_times_its_rivals_and_takes_the_faster(frail, faults, monkeypatch, rate, chosen):
    """gloo stands for NCCL."""
    monkeypatch.setattr(startup, "transports", lambda *_: [startup.GLOO, startup.SHARED])
    monkeypatch.setenv("LOCKSTEP_LINK_RATE", rate)
    if chosen != "gloo":  # the shared link's probes come first, and pass
        monkeypatch.setattr(startup, "_slowest", _faster_at_first())
    frail.check("flux", 2, SPLIT)
    assert frail.pools.of(2)[1].pool.transport.name == chosen


def _faster_at_first():
    bandwidths = [2e9, 2e9]
    return lambda links: startup.LinkSpeed(bandwidths.pop() if bandwidths else 1e9, 1e-4)


@pytest.mark.parametrize("parallel", [SPLIT, {"ring": 2}, {"cfg_parallel": "on", "weights": "shard"}])
def test_gloo_gives_the_same(frail, parallel):
    frail.check("qwen", 2, parallel | {"transport": "gloo"})
    assert frail.pools.of(2)[1].pool.transport.name == "gloo"


def test_a_job_runs_where_gloo_cannot_start_and_leaves_nothing_in_dev_shm(frail, monkeypatch):
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none")
    frail.check("flux", 2, SPLIT | {"weights": "shard"})
    assert not [name for name in (os.listdir("/dev/shm") if os.path.isdir("/dev/shm") else ()) if "lockstep" in name]
    with pytest.raises(WorkerError, match="checking the link"):
        frail.run("flux", 2, {"transport": "gloo"})

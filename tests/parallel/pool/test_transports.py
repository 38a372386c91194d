"""The choice between links, and jobs on each."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest
from comfyui_lockstep import InputError, WorkerError
from comfyui_lockstep.parallel.common import cards
from comfyui_lockstep.parallel.common.layout import Layout
from comfyui_lockstep.parallel.context.exchange import Groups
from comfyui_lockstep.parallel.pool.client import startup, transports

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs Linux or Windows")
SPLIT = {"ulysses": 2, "ring": 1, "cfg_parallel": "off"}


NCCL, NO_P2P, SHARED, GLOO = transports.NCCL, transports.NCCL_NO_P2P, transports.SHARED, transports.GLOO
BOTH = ("nccl", "gloo")


def tried(cards="ab", one_machine=True, wanted="auto", backends=BOTH, folder=None):
    ranks = [SimpleNamespace(card=card, backends=backends, versions={"torch": "2"}) for card in cards]
    return transports.transports(ranks, one_machine, wanted, transports.FailedTransports(folder)), ranks


@pytest.fixture
def driver(monkeypatch):
    """NVML, which reports peer-to-peer between the cards a and b alone."""
    nvml = SimpleNamespace(NVMLError=OSError, NVML_P2P_STATUS_OK=0, NVML_P2P_CAPS_INDEX_WRITE=1, version="580")
    nvml.nvmlDeviceGetHandleByUUID = lambda uuid: uuid.removeprefix("GPU-")
    nvml.nvmlDeviceGetP2PStatus = lambda one, other, what: 0 if {one, other} == {"a", "b"} else 5
    nvml.nvmlSystemGetDriverVersion = lambda: nvml.version
    monkeypatch.setattr(cards, "_nvml", lambda: nvml)
    return nvml


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, [NCCL, SHARED, NO_P2P, GLOO]),
        ({"cards": "ac"}, [SHARED, NO_P2P, GLOO]),
        ({"cards": "ac", "wanted": "nccl"}, [NCCL, NO_P2P]),
        ({"cards": "aa"}, [SHARED, GLOO]),
        ({"one_machine": False}, [NCCL, NO_P2P, GLOO]),
        ({"one_machine": False, "cards": "aa"}, [GLOO]),
        ({"one_machine": False, "backends": ("gloo",)}, [GLOO]),
        ({"backends": ()}, [SHARED]),
        ({"wanted": "gloo"}, [GLOO]),
        ({"cards": "aa", "wanted": "nccl"}, "a GPU of its own"),
        ({"one_machine": False, "wanted": "shared"}, "in one machine"),
        ({"backends": (), "wanted": "gloo"}, "has torch.distributed"),
    ],
)
def test_the_transports_that_are_tried(driver, machine, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            tried(**machine)
    else:
        assert tried(**machine)[0] == expected


def test_peer_to_peer_that_has_hung_is_not_tried_again_until_the_driver_changes(driver, tmp_path):
    _, ranks = tried()
    transports.FailedTransports(tmp_path).note(NCCL, ranks)
    assert tried(folder=tmp_path)[0][0] == SHARED
    driver.version = "590"
    assert tried(folder=tmp_path)[0][0] == NCCL


def test_nccls_groups_say_how_much_memory_they_will_take():
    groups = Groups(0, 4, SimpleNamespace(group_bytes=10, carrier=lambda ranks, on_host: None))
    grid = Layout((0, 1, 2, 3), ring=2, ulysses=2)
    groups.everyone()
    assert groups.bytes_for(grid) == 20
    groups.team(grid)
    assert groups.bytes_for(grid) == 0


@pytest.mark.parametrize(("rate", "chosen"), [("1e7", "gloo"), ("0", "shared memory")])
def test_auto_times_its_rivals_and_takes_the_faster(frail, faults, monkeypatch, rate, chosen):
    """gloo stands for NCCL."""
    monkeypatch.setattr(startup, "transports", lambda *_: [GLOO, SHARED])
    monkeypatch.setenv("LOCKSTEP_LINK_RATE", rate)
    if chosen != "gloo":  # the shared link's probes come first, and pass
        monkeypatch.setattr(startup, "_slowest", _faster_at_first())
    frail.check("flux", 2, SPLIT)
    pool = frail.pools.of(2)[1].pool
    assert pool.transport.name == chosen
    for worker in (psutil.Process(rank.pid) for rank in pool.ranks):  # the loser has kept no memory and no socket
        segments = [area for area in worker.memory_maps() if "memfd:lockstep" in area.path]
        assert len(segments) == (chosen != "gloo")
        assert chosen == "gloo" or sum(link.status == "ESTABLISHED" for link in worker.net_connections()) == 1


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

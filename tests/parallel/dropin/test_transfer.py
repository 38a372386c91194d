"""Sending a live model, and getting a forward's changes back, on plain torch modules. It needs no ComfyUI."""

import sys
import threading
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch
from comfyui_lockstep import WorkerError
from comfyui_lockstep.parallel.dropin.changes.code import describe_at, edited
from comfyui_lockstep.parallel.dropin.changes.contents import holder_of
from comfyui_lockstep.parallel.dropin.changes.snapshots import Snapshot, reachable
from comfyui_lockstep.parallel.dropin.changes.writes import ChangeDescriber, ChangeReader
from comfyui_lockstep.parallel.dropin.client.transfer.conditioning import ConditioningCache
from comfyui_lockstep.parallel.dropin.client.transfer.patch_tensors import PatchTensors
from comfyui_lockstep.parallel.dropin.pickles import UnsentError
from torch import nn

CPU = torch.device("cpu")
# All that these modules read of ComfyUI
_COMFYUI = {
    "folder_paths": {"__file__": "/nowhere/folder_paths.py"},
    "comfy": {},
    "comfy.utils": {},
    "comfy.memory_management": {"aimdo_enabled": False},
    "comfy.model_management": {"PINNED_MEMORY": {}},
    "comfy.model_patcher": {"ModelPatcher": type("ModelPatcher", (), {})},
}
_PACK = """
from torch import nn

GAIN = 3.0

class Scaled(nn.Linear):
    def forward(self, x):
        return GAIN * super().forward(x)

def counting():
    calls = []
    def hook(layer, given, result):
        calls.append(None)
        return result + len(calls)
    return hook

def norm(self, x):
    return -x
"""


@pytest.fixture(scope="module")
def ours():
    with pytest.MonkeyPatch.context() as patch:
        for name, attributes in _COMFYUI.items():
            module = ModuleType(name)
            vars(module).update(attributes)
            patch.setitem(sys.modules, name, module)
            if "." in name:
                setattr(sys.modules["comfy"], name.partition(".")[2], module)
        names = "client.transfer.packing", "client.transfer.storages", "client.transfer.reach", "worker.unpacking"
        modules = [import_module(f"comfyui_lockstep.parallel.dropin.{name}") for name in names]
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@pytest.fixture
def pack():
    """Under a name that nothing could import, as ComfyUI loads them."""
    module = ModuleType("a node pack")
    exec(_PACK, vars(module))  # noqa: S102
    return module


def sent(ours, value):
    storages = ours.Storages()
    packer = ours.Packer(CPU, storages=storages)
    packer.dump(value)
    storages.settle()
    around = ours.Surroundings(CPU, ours.map_storages(storages.stretches(), {}))
    return ours.Unpacker(packer.pickled(), around).load()


def test_a_packs_classes_hooks_and_edits_arrive_without_the_pack(ours, pack):
    model = nn.Sequential(pack.Scaled(64, 64), nn.LayerNorm(64))
    model[1].eps = 0.5
    model[1].register_forward_hook(pack.counting())
    model[0].weight.data[3] = 7
    x = torch.randn(2, 64)
    copy = sent(ours, model)
    for _ in range(2):
        assert torch.equal(copy(x), model(x))


def test_weights_go_by_reference_and_a_workers_write_stays_its_own(ours):
    layer = nn.Linear(512, 512)
    before = layer.weight.detach().clone()
    packer = ours.Packer(CPU, storages=ours.Storages())
    packer.dump(layer)
    assert packer.pickled().tensors == {}
    assert len(packer.pickled().pickle) < layer.weight.nbytes / 100
    copy = sent(ours, layer)
    assert torch.equal(copy.weight, before)
    copy.weight.data.zero_()
    assert torch.equal(layer.weight, before)


def test_what_cannot_be_sent_counts_only_when_it_is_used(ours):
    arrived = sent(ours, {"lock": threading.Lock(), "scale": 2})
    assert arrived["scale"] == 2
    with pytest.raises(UnsentError, match="lock"):
        arrived["lock"].acquire()


def test_an_edit_to_torchs_code_is_found_and_can_be_made_elsewhere(ours, pack, monkeypatch):
    fresh = {}

    def in_a_worker(addresses):
        return [fresh.setdefault(address, describe_at(address)) for address in addresses]

    reach = ours.Reach()
    assert reach.edits([nn.GroupNorm], in_a_worker) == []
    with monkeypatch.context() as patch:
        patch.setattr(nn.GroupNorm, "forward", pack.norm)
        edits = reach.edits([nn.GroupNorm], in_a_worker)
    assert edits == [(nn.GroupNorm, "forward", pack.norm)]
    x = torch.randn(1, 2, 3)
    with edited(edits):
        assert torch.equal(nn.GroupNorm(1, 2)(x), -x)
    assert reach.edits([nn.GroupNorm], in_a_worker) == []


def test_a_forwards_changes_come_back_as_plain_data_and_are_undone_on_the_worker():
    def state():
        return {"steps": 1, "gone": True, "errors": [0.5]}

    home, worker = state(), state()
    holders = list(reachable([worker], ()))
    snapshot = Snapshot(enumerate(holders))
    worker.update(steps=2, shape=(3, torch.float16))
    worker["errors"].append(0.25)
    del worker["gone"]
    numbers = {id(holder.value): number for number, holder in enumerate(holders)}
    writes = ChangeDescriber(lambda value: numbers.get(id(value)), None, CPU).changes(snapshot.changes())
    known = [holder.value for holder in reachable([home], ())]
    for number, change in ChangeReader(known.__getitem__, None, CPU).changes(writes).items():
        holder_of(known[number]).write(change)
    assert home == worker != state()
    snapshot.restore()
    assert worker == state()


def test_a_prompt_travels_once_and_old_ones_are_dropped():
    kept = ConditioningCache()
    first = kept.key_of(torch.zeros(300))
    assert list(kept.changes()[0]) == [first]
    assert kept.key_of(torch.zeros(300)) == first
    assert kept.changes() == ({}, [])
    dropped = []
    for value in range(1, 6):
        kept.key_of(torch.full((300,), float(value)))
        dropped += kept.changes()[1]
    assert dropped[0] == first


def test_a_patch_tensor_is_fetched_only_when_its_values_are_read():
    fetched = []
    stored = PatchTensors(lambda key: fetched.append(key) or torch.arange(6.0).view(2, 3))
    stand_in = stored.stand_in("a", (2, 3), torch.float32, CPU)
    stored.stand_in("dropped", (2, 3), torch.float32, CPU)
    assert (stand_in.shape, fetched, stored.keys) == ((2, 3), [], ["a"])
    assert stand_in.sum() == 15
    assert (fetched, stored.keys) == (["a"], [])


def test_a_patch_tensor_whose_workers_have_ended_is_never_read_as_numbers():
    def fetch(key):
        raise WorkerError("They have ended.")

    stored = PatchTensors(fetch)
    with pytest.raises(WorkerError):
        stored.stand_in("a", (2,), torch.float32, CPU).sum()

"""Finding weights in files, and noticing edits to them, on plain torch modules."""

import os

import pytest
import torch
from comfyui_lockstep.parallel.dropin.changes import pages
from comfyui_lockstep.parallel.dropin.changes.weights import WeightWatch
from torch import nn

SIZE = 64 * 1024  # values in each of two weights
EDITS = {
    "one value": lambda layer: layer.weight.data[-1].add_(1),
    "the order": lambda layer: layer.weight.copy_(layer.weight.roll(1)),
    "the data": lambda layer: setattr(layer.weight, "data", layer.weight.clone()),
    "the parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.data)),
    "a new child": lambda layer: layer.add_module("child", nn.Identity()),
}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "wéights and more").write_bytes(torch.arange(2.0 * SIZE).numpy().tobytes())
    return path


def mapped(file):
    return torch.frombuffer(pages.map_file(str(file)), dtype=torch.float32)


def test_memory_is_traced_to_its_file_until_that_is_replaced(file):
    values, own = mapped(file), torch.zeros(SIZE)
    mapping, other = pages.mappings_at([values[SIZE:].data_ptr(), own.data_ptr()])
    assert (file.samefile(mapping.path), mapping.origin, other) == (True, values.data_ptr(), None)
    if os.name == "posix":  # Windows does not let a mapped file be replaced
        (new := file.with_name("new")).write_bytes(file.read_bytes())
        new.replace(file)
        assert pages.mappings_at([values.data_ptr()]) == [None]


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="Wine does not tell which pages have been written to")
def test_only_the_pages_that_were_written_to_count(file):
    values = mapped(file)
    halves = [(half.data_ptr(), half.data_ptr() + half.nbytes) for half in values.chunk(2)]
    assert values.sum() > 0
    assert pages.written(halves) == [False, False]
    values[SIZE] = 0
    assert pages.written(halves) == [False, True]


@pytest.mark.parametrize("where", ["file", "RAM", "shared memory", "a file whose writes do not show"])
@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_to_a_weight_is_noticed(file, edit, where, monkeypatch):
    if "do not show" in where:
        monkeypatch.setattr(pages, "shows_writes", lambda: False)
    layer = nn.Module()
    values = mapped(file) if "file" in where else mapped(file).clone()
    if where == "shared memory":
        memory = pages.SharedMemory(values.nbytes)
        memory.write(0, memoryview(file.read_bytes()))
        values = torch.frombuffer(pages.map_source(memory.source), dtype=torch.float32)
    layer.weight = nn.Parameter(values, requires_grad=False)
    watch = WeightWatch.of([layer])
    assert bool(watch.checksum) == (where == "RAM" or not pages.shows_writes()), "only those need to be read"
    assert layer.weight.sum() > 0
    assert not watch.changed()
    EDITS[edit](layer)
    assert watch.changed()

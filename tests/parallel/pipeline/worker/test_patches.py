"""Each kind of patch, applied beside the weights, gives what merging it by its formula gives."""

import copy

import pytest
import torch
from comfyui_lockstep.parallel.pipeline.files.lora import layer_patches
from comfyui_lockstep.parallel.pipeline.files.naming import Naming
from comfyui_lockstep.parallel.pipeline.files.routing import route
from comfyui_lockstep.parallel.pipeline.worker.patches import Patched
from torch import nn

STRENGTH, ALPHA, RANK = 0.7, 3.0, 2
# The layer, its tensors' shapes, and the change to its weight at strength 1.
KINDS = {
    "lora": ("0", {"up": (6, RANK), "down": (RANK, 4)}, lambda up, down: ALPHA / RANK * up @ down),
    "lokr": ("0", {"w1": (3, 2), "w2": (2, 2)}, torch.kron),
    "lokr in factors": (
        "0",
        {"w1": (2, 1), "w2_a": (3, RANK), "w2_b": (RANK, 4)},
        lambda w1, a, b: ALPHA / RANK * torch.kron(w1, a @ b),
    ),
    "loha": (
        "0",
        {"hada_w1_a": (6, RANK), "hada_w1_b": (RANK, 4), "hada_w2_a": (6, RANK), "hada_w2_b": (RANK, 4)},
        lambda a, b, c, d: ALPHA / RANK * (a @ b) * (c @ d),
    ),
    "diff": ("0", {"diff": (6, 4)}, torch.clone),
    "diff on a norm": ("1", {"diff": (6,)}, torch.clone),
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_patch_is_its_merge_and_comes_off_again(kind):
    layer, shapes, change = KINDS[kind]
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6)), torch.randn(5, 4)
    parts, plain, merged = {name: torch.randn(shape) for name, shape in shapes.items()}, model(x), copy.deepcopy(model)
    merged.get_submodule(layer).weight += STRENGTH * change(*parts.values())

    sizes = {name: weight.shape for name, weight in model.named_parameters()}
    patches = route(layer_patches("a file", layer, parts, ALPHA, STRENGTH), sizes, Naming())
    patched = Patched(model, patches, scope=lambda name: "")
    with patched.swapped(""):
        torch.testing.assert_close(model(x), merged(x))
    patched.remove()
    assert torch.equal(model(x), plain)

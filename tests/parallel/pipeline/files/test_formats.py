"""Every file format gives its dequantised reference, and a file that cannot be used is named with the cause."""

import pytest
import torch
from comfyui_lockstep import InputError
from comfyui_lockstep.parallel.common.checkpoint import Checkpoint
from comfyui_lockstep.parallel.common.gguf import check_kind, dequantize
from comfyui_lockstep.parallel.pipeline.files.formats import read_weights
from comfyui_lockstep.parallel.pipeline.worker.packed import PackedLinear
from gguf_file import write_gguf
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
WEIGHT = torch.randn(96, 256, generator=torch.Generator().manual_seed(0)) / 16


def cast(dtype):
    return {"a.weight": WEIGHT.to(dtype)}, WEIGHT.to(dtype).float()


def scaled(blocks=0, dtype=torch.float32):
    parts = WEIGHT.view(len(WEIGHT), blocks, -1) if blocks else WEIGHT
    scale = ((parts.abs().amax(-1, keepdim=True) if blocks else WEIGHT.abs().max()) / 448).to(dtype)
    data = (parts / scale).clamp(-448, 448).to(FP8)
    tensors = {"a.weight": data.view(WEIGHT.shape), "a.weight_scale": scale, "a.input_scale": torch.tensor(0.3)}
    return tensors, (data.float() * scale.float()).view(WEIGHT.shape)


FORMATS = {
    "bf16": cast(torch.bfloat16),
    "fp16": cast(torch.float16),
    "plain e4m3": cast(FP8),
    "plain e5m2": cast(torch.float8_e5m2),
    "one scale": scaled(),
    "bf16 scale": scaled(dtype=torch.bfloat16),
    "by row": scaled(blocks=1),
    "block-wise": scaled(blocks=4),
}


@pytest.mark.parametrize("name", FORMATS)
def test_safetensors_formats(tmp_path, name):
    (tensors, reference), path = FORMATS[name], tmp_path / "ein Modell ü.safetensors"
    save_file(tensors, path)
    (stored,) = read_weights(Checkpoint([path])).values()
    layer, x = PackedLinear(stored, None, torch.float32), torch.randn(5, 256)
    torch.testing.assert_close(layer(x), x @ reference.T, atol=1e-5, rtol=1e-5)
    assert sum(parameter.nbytes for parameter in layer.parameters()) < path.stat().st_size


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "BF16", "F16"])
def test_gguf_formats(tmp_path, kind):
    path = tmp_path / "model.GGUF"
    reference = write_gguf(path, {"a.weight": WEIGHT, "a.bias": WEIGHT[:, 0].clone()}, kind)
    checkpoint = Checkpoint([path])
    weight = checkpoint.tensors["a.weight"]
    if kind.startswith("Q"):
        assert checkpoint.ggml == {"a.weight": (kind, (96, 256))}
        check_kind(kind)
        weight = dequantize(weight, kind, (96, 256))
    # diffusers dequantises in fp16, and the gguf package in fp32.
    torch.testing.assert_close(weight.float(), reference["a.weight"], atol=5e-4, rtol=0)
    assert torch.equal(checkpoint.tensors["a.bias"], reference["a.bias"])


def test_an_unknown_gguf_type_is_refused():
    with pytest.raises(InputError, match="GGUF type IQ1_S is unknown"):
        check_kind("IQ1_S")


def _truncated(path):
    save_file({"a.weight": WEIGHT}, path)
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: save_file({"a.weight": WEIGHT.to(torch.uint8)}, path), "unknown format"),
        (lambda path: save_file({"a.weight": WEIGHT, "a.weight_scale": torch.ones(3, 2)}, path), "does not fit"),
        (_truncated, "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: path.write_text("<html>Access denied</html>"), "truncated or damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, make, message):
    make(path := tmp_path / "chosen.safetensors")
    with pytest.raises(InputError, match=f"chosen.safetensors.*{message}"):
        read_weights(Checkpoint([path]))


def test_a_pickle_is_never_opened(tmp_path):
    torch.save({}, path := tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="Pickled files are never opened"):
        Checkpoint([path])

"""The pipeline route's fp8 and int8 products, against the product with the dequantised weight."""

from unittest import mock

import comfy_kitchen
import pytest
import torch
from comfyui_lockstep.parallel.pipeline.files.formats import quantize
from comfyui_lockstep.parallel.pipeline.worker import packed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("method", "kernel"), [("fp8", "quantize_per_tensor_fp8"), ("int8", "int8_linear")])
def test_a_shard_gets_the_fast_product_and_the_result_of_the_whole(monkeypatch, device, method, kernel):
    torch.manual_seed(0)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    stored = quantize(torch.randn(96, 256) * torch.rand(96, 1), method)
    bias = torch.nn.Parameter(torch.randn(96, dtype=dtype), requires_grad=False)
    layer = packed.PackedLinear(stored, bias, dtype).to(device)
    if device == "cpu":
        monkeypatch.setattr(packed, "fast_types", lambda _: {torch.int8, torch.float8_e4m3fn})
    elif stored.tensors["data"].dtype not in packed.fast_types(torch.device("cuda", 0)):
        pytest.skip(f"this card has no {method} product")
    x = (torch.randn(2, 37, 256) * torch.logspace(-2, 3, 37)[:, None]).to(device, dtype)
    with mock.patch.object(comfy_kitchen, kernel, wraps=getattr(comfy_kitchen, kernel)) as spy:
        whole = layer(x)
    assert spy.call_count == 1
    expected = x.float().cpu() @ stored.dequantize(torch.float32).T + layer.bias.float().cpu()
    assert ((whole.cpu() - expected).norm(dim=-1) < 0.05 * expected.norm(dim=-1)).all()
    torch.testing.assert_close(layer(x[:, :20]), whole[:, :20])

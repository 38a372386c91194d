"""comfy-kitchen's operations on tokens run on a rank's own, and give what they give on whole tensors."""

import comfy_kitchen as kitchen
import pytest
import torch
from comfyui_lockstep.parallel.context.split.rowwise import by_rows
from comfyui_lockstep.parallel.context.split.tensor import Split, cut, gathered
from comfyui_lockstep.parallel.pool.seams import PER_TOKEN
from thread_ranks import on_ranks

ops = torch.ops.comfy_kitchen


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fused(name):
    return by_rows(getattr(kitchen, name), PER_TOKEN)


WEIGHT, ONES = noise(32, 32), torch.ones(32)
INT8 = (30 * WEIGHT).to(torch.int8), torch.tensor(0.01)
UP, DOWN = noise(32, 4), noise(4, 32)
# Each takes the tokens, and a residual.
CASES = {
    "int8_linear": lambda x, y: fused("int8_linear")(x, *INT8, None, x.dtype, residual=y, residual_scale=ONES),
    "fp16_linear": lambda x, y: fused("fp16_linear")(x, WEIGHT, residual=y, residual_scale=ONES),
    "rms_gated_residual": lambda x, y: fused("rms_gated_residual")(x, ONES, y, noise(32)),
    "int8_linear_modulated": lambda x, y: fused("int8_linear_modulated")(x, noise(32), *INT8, None, x.dtype),
    "int8_linear_rms_modulated": lambda x, y: fused("int8_linear_rms_modulated")(
        x, ONES, 1e-6, noise(32), *INT8, None, x.dtype
    ),
    "int8_linear as an operator": lambda x, y: ops.int8_linear(x, *INT8, None, 0, residual=y, residual_scale=ONES),
    "lora_bypass": lambda x, y: kitchen.lora_bypass(x, UP, DOWN, 0.5, y),
    "loha_bypass": lambda x, y: kitchen.loha_bypass(x, UP, DOWN, UP, DOWN, 0.5, y),
    "lokr_bypass": lambda x, y: kitchen.lokr_bypass(x, noise(4, 4), noise(8, 8), 0.5, y),
    "channel_scale": lambda x, y: kitchen.channel_scale(x, noise(32)),
    "oft_apply": lambda x, y: ops.oft_apply(noise(4, 8, 8), x, None, 0.0, 1.0, False, -1),
    "quantize_int8_rowwise": lambda x, y: ops.quantize_int8_rowwise(x)[0],
}


@pytest.mark.parametrize("residual", ["split", "whole"])
@pytest.mark.parametrize("name", CASES)
def test_an_operand_with_a_row_for_each_token_is_cut_with_the_tokens(name, residual):
    if not hasattr(kitchen, name.split()[0]) or not hasattr(kitchen, "fp16_linear"):
        pytest.skip("needs a newer comfy-kitchen")
    x, y = noise(1, 7, 32, seed=1), noise(1, 7, 32, seed=2)

    def run(scope):
        result = CASES[name](cut(x, 1, 2, scope), cut(y, 1, 2, scope) if residual == "split" else y)
        return scope.gathers, type(result), gathered(result)

    for gathers, kind, result in on_ranks((1, 2, 0.01), run):
        assert (gathers, kind) == (0, Split)
        torch.testing.assert_close(result, CASES[name](x, y), atol=1e-4, rtol=1e-4)

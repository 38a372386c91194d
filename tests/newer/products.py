"""Products that add a residual, and that models call past their linear layers."""

import torch
import torch.nn.functional as F


def fp16_linear(x, weight, bias=None, residual=None, residual_scale=None):
    x.data_ptr(), residual.data_ptr()
    return torch.addcmul(residual, F.linear(x, weight, bias), residual_scale)


def install(names):
    earlier = names["ck"].int8_linear

    def int8_linear(
        x, weight, weight_scale, bias=None, out_dtype=None, *more, residual=None, residual_scale=None, **rest
    ):
        if residual is None:
            return earlier(x, weight, weight_scale, bias, out_dtype, *more, **rest)
        return fp16_linear(x, weight.to(x.dtype) * weight_scale, bias, residual, residual_scale)

    names["ck"].fp16_linear, names["ck"].int8_linear = fp16_linear, int8_linear

"""Products that add a residual, and that models call past their linear layers."""

import torch
import torch.nn.functional as F


def fp16_linear(x, weight, bias=None, residual=None, residual_scale=None):
    x.data_ptr(), residual.data_ptr()
    return torch.addcmul(residual, F.linear(x, weight, bias), residual_scale)


def int8_linear(x, weight, weight_scale, bias=None, out_dtype=None, *, residual=None, residual_scale=None):
    return fp16_linear(x, weight.to(x.dtype) * weight_scale, bias, residual, residual_scale)


def install(names):
    earlier = names["ck"].int8_linear
    names["ck"].fp16_linear = fp16_linear
    names["ck"].int8_linear = lambda *args, **kwargs: (int8_linear if "residual" in kwargs else earlier)(
        *args, **kwargs
    )

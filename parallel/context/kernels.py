"""Attention on one rank, with the log-sum-exp that merging needs.

q is [batch, heads, queries, width]; k and v are [batch, heads, keys, width]; a bias is [batch, 1, 1, keys] and is
added to the scores. No dimension may be empty. Kernels that take no mask leave masked calls to SDPA.
"""

import importlib.util
import inspect
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import InputError

# Finite, so that a block whose keys are all masked has a very low log-sum-exp, where -inf gives 0 or NaN.
MASKED = -30000.0

Attended = tuple[Tensor, Tensor | None]  # the output, and its log-sum-exp if that was asked for
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, bool], Attended]
_aten = torch.ops.aten


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, lse: bool) -> Attended:
    if not lse:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale), None
    if not q.is_cuda:
        return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    if bias is None and _flash_fits(q, k, v):
        return _aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[:2]
    if bias is not None:
        # This kernel wants the bias's rows aligned to 16 elements.
        keys = k.shape[2]
        bias = F.pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)
    out, sums = _aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)[:2]
    return out, sums[..., : q.shape[2]]


def _flash_fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    cuda = torch.backends.cuda
    if not torch.cuda.is_available() or q.shape[3] % 8:
        return False
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))


def _masks_to_sdpa(unmasked: Callable[[Tensor, Tensor, Tensor, float, bool], Attended]) -> Kernel:
    def kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, lse: bool) -> Attended:
        return unmasked(q, k, v, scale, lse) if bias is None else sdpa(q, k, v, bias, scale, lse)

    return kernel


@_masks_to_sdpa
def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float, lse: bool) -> Attended:
    out, sums = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, lse, scale=scale)[:2]
    return out, sums.reshape(q.shape[:3]) if lse else None


@_masks_to_sdpa
def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float, lse: bool) -> Attended:
    from flash_attn import flash_attn_func

    tokens_first = (x.transpose(1, 2) for x in (q, k, v))
    out, sums, _ = flash_attn_func(*tokens_first, softmax_scale=scale, return_attn_probs=True)
    return out.transpose(1, 2), sums


@_masks_to_sdpa
def _sage(q: Tensor, k: Tensor, v: Tensor, scale: float, lse: bool) -> Attended:
    from sageattention import sageattn

    result = sageattn(q, k, v, tensor_layout="HND", sm_scale=scale, return_lse=lse)
    return result if lse else (result, None)


KERNELS: dict[str, Kernel] = {"auto": sdpa, "sdpa": sdpa, "cudnn": _cudnn, "flash": _flash, "sage": _sage}
_PACKAGES = {"flash": ("flash_attn", "flash-attn"), "sage": ("sageattention", "SageAttention 2")}


@cache
def sage_merges() -> bool:
    """Version 1 takes any keyword, so it would accept `return_lse` and ignore it."""
    return "return_lse" in inspect.signature(importlib.import_module("sageattention").sageattn).parameters


def merges(name: str, on_cards: bool) -> bool:
    """Whether the kernel itself gives the log-sum-exp. SDPA does only where torch has its flash kernel."""
    if name == "sage":
        return importlib.util.find_spec("sageattention") is not None and sage_merges()
    if KERNELS.get(name) is sdpa:
        return not on_cards or torch.backends.cuda.is_flash_attention_available()
    return name in KERNELS


def find_kernel(name: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The kernel that the config names, or an InputError if it cannot run here."""
    if name in _PACKAGES:
        module, package = _PACKAGES[name]
        try:
            importlib.import_module(module)
            if name == "sage" and not sage_merges():
                raise ImportError("version 1 gives no log-sum-exp")
        except ImportError as error:
            raise InputError(
                f"attention is {name}, but {module} does not import ({error}). Install {package}, or choose auto."
            ) from None
    if KERNELS[name] is not sdpa and (device.type != "cuda" or dtype == torch.float32):
        raise InputError(f"attention is {name}, which needs CUDA and bf16 or fp16, not {device} and {dtype}. Use auto.")
    return KERNELS[name]

"""Attention on split tensors: chooses what to exchange, and calls the given kernel on plain tensors.

q, k and v are [batch, heads, tokens, width], and any of them may be whole. Self-attention without a mask uses the
layout's own scheme. All else keeps its own queries and gathers the keys, which suits any mask, grouped
keys and short contexts.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.swapping import swapped
from ..attention import Attention
from ..exchange import Group, Team
from ..kernels import Attended, Kernel, sdpa
from .bare import bare
from .rows import Rows, orders
from .tensor import Form, Scope, Split, cut, find_form, gathered, settled, wrap

_TOKENS = 2  # their dimension
_FEW_QUERIES = 4  # with this many keys for each query, the partial results travel in place of the keys


@dataclass(frozen=True)
class Kernels:
    plain: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # takes q, k, v and the mask
    merging: Kernel | None = None  # gives the log-sum-exp too, which a ring needs
    scale: float | None = None
    ordered: bool = False  # whether `plain` may depend on where a token is in its sequence
    dense: bool = True  # whether it surely treats each query alone when the keys are a prompt's


Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Kernels], Tensor]


class Detour(threading.local):
    """While `attend` is set, whoever intercepts the model's attention must call it."""

    attend: Attend | None = None

    def through(self, attend: Attend) -> AbstractContextManager[None]:
        return swapped(self, "attend", attend)


DETOUR = Detour()


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels, scope: Scope) -> Tensor:
    q, k, v = (bare(settled(x)) for x in (q, k, v))
    if _by_batch(q) and (own := _own_items(q, k, v, mask)):
        return _alone(q, *own, kernels)  # nothing is exchanged, so there is nothing to prove
    mask = None if mask is None else gathered(mask)
    out = _attend(q, k, v, mask, kernels, scope)
    if scope.sample_proof:
        scope.sample_proof.attention(q, k, v, mask, kernels, out)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels, scope: Scope) -> Tensor:
    if kernels.ordered and not _suits_ordered(q, k, v, mask, kernels):
        return kernels.plain(gathered(q), gathered(k), gathered(v), mask)
    if _by_tokens(q):
        return _own_queries(q, k, v, mask, kernels)
    if mask is None and kernels.merging and _by_tokens(k) and _by_tokens(v) and _are_few(q, k, v):
        return _few_queries(q, k, v, kernels.merging, kernels)
    if _by_tokens(k) and q.shape[_TOKENS] >= len(scope.division.shares):
        return _own_queries(cut(gathered(q), _TOKENS, _TOKENS + 1, scope), k, v, mask, kernels)
    return kernels.plain(gathered(q), gathered(k), gathered(v), mask)


def _suits_ordered(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> bool:
    """Whether an exchange gives the kernel whole sequences, in order, or the kernel does not need them."""
    if not _by_tokens(q):
        return False
    if _by_tokens(k) and _by_tokens(v) and q.shape[:2] == k.shape[:2] and k.shape == v.shape:
        return mask is None and q.form.rows == k.form.rows == v.form.rows
    return kernels.dense and not isinstance(k, Split)


def _own_queries(q: Split, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Tensor:
    alike = q.shape[:2] == k.shape[:2] and k.shape == v.shape
    if mask is None and alike and _by_tokens(k) and _by_tokens(v) and k.form.rows == v.form.rows:
        if q.form.rows == k.form.rows:
            return _like_queries(self_attention(q.local, k.local, v.local, q.form.rows, kernels, q.scope.team), q)
        if kernels.merging and _are_few(q, k, v):
            return _few_queries(q, k, v, kernels.merging, kernels)
    if mask is not None and mask.ndim > 1 and mask.shape[-2] == q.shape[_TOKENS]:
        take = q.form.rows.moved(mask.ndim - q.ndim).taker(tuple(mask.shape), mask.ndim)
        assert take is not None  # the mask has a row for each query
        mask = take(mask)
    return _alone(q, *_whole_keys(k, v), mask, kernels)


def _are_few(q: Tensor, k: Split, v: Split) -> bool:
    alike = q.shape[:2] == k.shape[:2] and k.shape == v.shape and k.form.rows == v.form.rows
    return alike and _FEW_QUERIES * q.shape[_TOKENS] < k.shape[_TOKENS]


def _few_queries(q: Tensor, k: Split, v: Split, merging: Kernel, kernels: Kernels) -> Tensor:
    attention = _attention(k.scope.team, merging, k.form.rows, q, kernels)
    return attention.whole_queries(gathered(q), k.local, v.local).transpose(1, 2)


def _by_tokens(x: Tensor) -> TypeGuard[Split]:
    return isinstance(x, Split) and (x.form.rows.start, x.form.rows.stop) == (_TOKENS, _TOKENS + 1)


def _by_batch(x: Tensor) -> TypeGuard[Split]:
    """Whether each rank has whole sequences, as when a model attends within frames or windows."""
    return isinstance(x, Split) and x.form.rows.stop == 1


def _own_items(q: Split, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """What goes with this rank's queries. None if it is not plain which dimension of the mask is the batch."""
    rows = q.form.rows

    def take(x: Tensor) -> Tensor:
        if isinstance(x, Split) and x.form.rows == rows:
            return x.local
        taker = rows.taker(tuple(x.shape), x.ndim) if len(x) == len(q) else None
        return taker(gathered(x)) if taker else gathered(x)

    if mask is not None and len(mask) == len(q) and (mask.ndim < 3 or (mask.ndim == 3 and len(q) == q.shape[1])):
        return None
    return take(k), take(v), None if mask is None else take(settled(mask))


def _whole_keys(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    gathers = k.scope.gathers if isinstance(k, Split) else 0
    if _by_tokens(k) and _by_tokens(v) and k.form.rows == v.form.rows and k.shape == v.shape:
        both = gathered(torch.stack([k, v]))
        k.scope.gathers = gathers  # this is attention's own exchange, so it does not count as a missing rule
        return both[0], both[1]
    return gathered(k), gathered(v)


def _alone(q: Split, k: Tensor, v: Tensor, mask: Tensor | None, kernels: Kernels) -> Split:
    if q.form.rows.mine:
        out = kernels.plain(q.local, k, v, mask)
    else:
        out = q.local.new_empty(*q.local.shape[:-1], v.shape[-1])
    return _like_queries(out.transpose(1, 2).contiguous(), q)


def self_attention(q: Tensor, k: Tensor, v: Tensor, rows: Rows, kernels: Kernels, team: Team) -> Tensor:
    """On plain tensors of this rank's tokens. The result is [batch, tokens, heads, width]."""
    gathers_all_keys = team.layout.gather and team.ulysses.size == 1 and not kernels.ordered
    if kernels.merging is None and team.ring.size > 1 and not gathers_all_keys:
        alone = Group(1, 0, team.ring.traffic)
        team = replace(team, layout=replace(team.layout, gather=False), ulysses=team.context, ring=alone)

    def kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, lse: bool) -> Attended:
        if lse and kernels.merging:
            return kernels.merging(q, k, v, bias, scale, lse)
        if kernels.ordered and not rows.in_order:
            return _in_order(kernels, rows, q, k, v), None
        return kernels.plain(q, k, v, None), None

    return _attention(team, kernel, rows, q, kernels).sharded(q, k, v)


def _in_order(kernels: Kernels, rows: Rows, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    by_member, back = orders(rows, q.device)
    out = kernels.plain(
        q.index_select(_TOKENS, back), k.index_select(_TOKENS, back), v.index_select(_TOKENS, back), None
    )
    return out.index_select(_TOKENS, by_member)


def _attention(team: Team, kernel: Kernel, keys: Rows, q: Tensor, kernels: Kernels) -> Attention:
    return Attention(team, kernel, keys.sizes, None, kernels.scale or q.shape[-1] ** -0.5)


def _like_queries(out: Tensor, q: Split) -> Split:
    """From this rank's [batch, tokens, heads, width]. That stays the order in memory, as models transpose it back."""
    return wrap(out.transpose(1, 2), _output_form(q.form, out.shape[-1], out.dtype), q.scope)


@lru_cache(maxsize=256)
def _output_form(q: Form, width: int, dtype: torch.dtype) -> Form:
    batch, heads, tokens, _ = q.shape
    meta = torch.empty(batch, tokens, heads, width, device="meta").transpose(1, 2)
    return find_form(tuple(meta.shape), meta.stride(), dtype, q.device, q.rows)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's own, where an operand is split."""
    tensors = query, key, value
    plain = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=enable_gqa)
    if dropout_p or is_causal or any(x.ndim != 4 for x in tensors):
        q, k, v = map(gathered, tensors)
        mask = None if attn_mask is None else gathered(attn_mask)
        return plain(q, k, v, mask, dropout_p, is_causal)
    scope = next(x.scope for x in (*tensors, attn_mask) if isinstance(x, Split))
    return attend(query, key, value, attn_mask, Kernels(plain, sdpa, scale), scope)

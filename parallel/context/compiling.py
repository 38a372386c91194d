"""Compiles a model's blocks, and on a card has torch capture them as CUDA graphs.

Attention is one opaque operator that is never captured, for it holds the exchange. A block therefore traces whole, and
Inductor makes a graph of each stretch between two attentions. torch keeps those apart by shape, and copies inputs
into its own static buffers. The operator reads the layout as it runs, so no graph holds one. That leaves the weights,
whose addresses a graph does hold: all graphs are dropped when they change.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..common.aliases import Function, Keywords

_OPERATORS: list[str] = []
_GRAPHS = {"mode": "reduce-overhead"}


def attention_operator(name: str, attend: Function) -> Function:
    """`attend` takes q, k and v as [batch, heads, tokens, width] first, and gives [batch, tokens, heads, width]."""
    from torch._higher_order_ops import effects

    def shape(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
        return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])

    operator = torch.library.custom_op(name, attend, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
    operator.register_fake(shape)
    # Otherwise the compiler could put two attentions in another order on each rank.
    effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)
    _OPERATORS.append(name)
    return operator


def can_capture(device: torch.device) -> bool:
    """Older versions of torch cannot leave one operator out of a graph."""
    from torch._inductor import config

    return device.type == "cuda" and hasattr(config, "custom_should_partition_ops") and config.graph_partition


class Compiler:
    """For one model on one rank."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._compiled: dict[Hashable, Function] = {}
        self._captured_for: Hashable = None  # the weights that graphs may hold
        self._is_capturing = False

    def begin_forward(self, weights: Hashable) -> None:
        """`weights` names the model, its LoRAs and their places. With None, this forward uses no graphs.

        That is for weights that stream, and for code that keeps a block's result, which the next forward overwrites.
        """
        from torch._inductor import config

        torch._dynamo.config.recompile_limit = 64  # blocks share their code, and each size or set of LoRAs is new
        if hasattr(config, "custom_should_partition_ops"):
            config.custom_should_partition_ops = list(_OPERATORS)
        self._is_capturing = weights is not None and can_capture(self._device)
        if self._is_capturing and weights != self._captured_for:
            self.drop_graphs()
            self._captured_for = weights
        torch.compiler.cudagraph_mark_step_begin()

    def compiled(self, part: Hashable, function: Function, options: Keywords | None = None) -> Function:
        """`options` are the user's own for `torch.compile`. Without any, graphs are used where they can be."""
        options = options or (_GRAPHS if self._is_capturing else {})
        key = part, repr([options.get(name) for name in ("backend", "mode", "fullgraph", "dynamic")])
        if key not in self._compiled:
            self._compiled[key] = torch.compile(function, **options)
        return self._compiled[key]

    def drop_graphs(self) -> None:
        """Forgets the captured CUDA graphs, which also frees their working memory."""
        if self._captured_for is not None:
            self._captured_for = None
            torch.compiler.reset()

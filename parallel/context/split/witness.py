"""Watches a block run on split tensors, to tell shortcut.py whether it depends on which tokens it has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...common.aliases import Keywords, Positionals
from .rows import Rows
from .tensor import Split

_READING = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)


class Witness(TorchDispatchMode):
    """A block may join its streams and part them again, and may use an argument that has an entry for each token.

    The witness objects if it picks out other tokens, works such a table out for itself, reads a value to steer by, or
    mixes tokens outside attention.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._arguments = arguments
        self._streams = {x.form.rows.runs for x in arguments if isinstance(x, Split)}
        self._scopes = [x.scope for x in arguments if isinstance(x, Split)]
        self.has_objection = False
        self.tables: dict[int, Rows] = {}  # by the argument's place, with the rows along its own token axis

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Positionals = (), kwargs: Keywords | None = None
    ) -> Any:
        crossings = [scope.crossings for scope in self._scopes]
        with torch._C.DisableTorchFunctionSubclass():  # a weight's own class, such as GGUF's, has had its turn
            result = op(*args, **kwargs or {})
        self.has_objection |= op in _READING or crossings != [scope.crossings for scope in self._scopes]
        if Split in types:
            operands = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
            for made in tree_leaves(result):
                if isinstance(made, Split):
                    self._judge(op, operands, made.form.rows)
        return result

    def _judge(self, op: OpOverload, operands: list[Tensor], rows: Rows) -> None:
        wholes = [x for x in operands if not isinstance(x, Split)]
        if op is torch.ops.aten.cat.default:
            self.has_objection |= bool(wholes)
        else:
            known = self._streams | {x.form.rows.runs for x in operands if isinstance(x, Split)}
            self.has_objection |= rows.runs not in known
        self.has_objection |= len(rows.tokens) > 1 or 0 in rows.sizes
        for whole in wholes:
            if rows.tokens[0] in whole.shape:
                self._note_table(whole, rows.moved(whole.shape.index(rows.tokens[0]) - rows.start))

    def _note_table(self, table: Tensor, rows: Rows) -> None:
        places = [place for place, argument in enumerate(self._arguments) if argument is table]
        self.has_objection |= len(places) != 1 or self.tables.setdefault(places[0], rows) != rows

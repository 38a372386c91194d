"""Watches a block run on split tensors, to tell shortcut.py whether it depends on which tokens it has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...common.aliases import Keywords, Positionals
from .rows import Rows, Runs
from .tensor import Split

_READING = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)


class Witness(TorchDispatchMode):
    """A block may join its streams and part them again, and may use an argument that has an entry for each token.
    It may also work on the segments that an argument lists, as (start, stop, ...).

    The witness objects if it picks out other tokens, works such a table out for itself, reads a value to steer by, or
    mixes tokens outside attention.
    """

    def __init__(self, given: Positionals, arguments: Sequence[Tensor]) -> None:
        """`arguments` are the tensors in what the block is given."""
        super().__init__()
        self._lists = {place: {item[:2] for item in value} for place, value in enumerate(given) if _is_segments(value)}
        self._of_segments: set[Runs] = set()
        self.segments: dict[int, Rows] = {}  # by the place among those given, with the rows of the stream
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
            for made in tree_leaves(operands[0] if result is None else result):
                if isinstance(made, Split) and not self._is_on_a_segment(op, args, operands, made.form.rows):
                    self._judge(op, operands, made.form.rows)
        return result

    def _is_on_a_segment(self, op: OpOverload, args: Positionals, operands: list[Tensor], rows: Rows) -> bool:
        source = args[0].form.rows if type(args[0]) is Split else None
        if (
            op is torch.ops.aten.slice.Tensor
            and source
            and source.runs in self._streams
            and args[1:2] == (source.start,)
        ):
            for place in (place for place, listed in self._lists.items() if args[2:4] in listed):
                self.segments[place] = source
                self._of_segments.add(rows.runs)
                return True
        has_table = any(
            rows.tokens[0] in x.shape[:-1] and rows.tokens[0] > 1 for x in operands if not isinstance(x, Split)
        )
        return bool(source and source.runs == rows.runs and rows.runs in self._of_segments and not has_table)

    def _judge(self, op: OpOverload, operands: list[Tensor], rows: Rows) -> None:
        wholes = [x for x in operands if not isinstance(x, Split)]
        if op is torch.ops.aten.cat.default:
            self.has_objection |= bool(wholes)
        else:
            known = self._streams | {x.form.rows.runs for x in operands if isinstance(x, Split)}
            self.has_objection |= rows.runs not in known
        self.has_objection |= len(rows.tokens) > 1 or 0 in rows.sizes
        for whole in wholes if rows.start or not self._scopes[0].items else ():  # a table of items would be cut
            if rows.tokens[0] in whole.shape:
                self._note_table(whole, rows.moved(whole.shape.index(rows.tokens[0]) - rows.start))

    def _note_table(self, table: Tensor, rows: Rows) -> None:
        places = [place for place, argument in enumerate(self._arguments) if argument is table]
        self.has_objection |= len(places) != 1 or self.tables.setdefault(places[0], rows) != rows


def _is_segments(value: Any) -> bool:
    return type(value) is list and all(type(item) is tuple and {type(x) for x in item} == {int} for item in value)

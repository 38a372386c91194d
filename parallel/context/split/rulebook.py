"""Finds the rules for an operation."""

import torch
from torch._ops import OpOverload

from . import reductions, rules, spatial
from .rules import Rule

_TABLES = (rules.RULES, spatial.RULES, reductions.RULES)


def find_rules(op: OpOverload) -> list[Rule]:
    """In the order in which to ask them."""
    namespace, name = op._schema.name.split("::")
    if namespace not in ("aten", "comfy_kitchen"):
        return []
    if namespace == "comfy_kitchen" and name.startswith(("apply_rope", "rms_rope")):
        return [rules.rotary]
    if name in ("max", "min") and op._overloadname == "other":
        return [rules.pointwise]
    listed = [rule for table in _TABLES for rule, names in table.items() if name in names.split()]
    if listed or torch.Tag.nondeterministic_seeded in op.tags:
        return listed
    return [rules.pointwise] if _is_pointwise(op) else []


def _is_pointwise(op: OpOverload) -> bool:
    """torch leaves the tag off some in-place variants, such as `gelu_`, so their twins count too."""
    twins = getattr(torch.ops.aten, op._schema.name.split("::")[1].removesuffix("_"), None)
    twin = getattr(twins, op._overloadname, op)
    return torch.Tag.pointwise in (*op.tags, *twin.tags)

"""Aims a LoRA's patches at a model's parameters, by names and shapes alone, and refuses a file for another model."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...common.errors import InputError
from .naming import Naming, row_ranges
from .patch import Patch

log = logging.getLogger(__name__)


def for_another_model(lora: str, evidence: str) -> InputError:
    """The error for a LoRA that does not fit. The evidence helps few users, so it goes to the log."""
    log.info("%s does not fit the model: %s.", lora, evidence)
    return InputError(f"{lora} was made for another model. Choose a LoRA that is made for this one, or leave it out.")


def _flat(name: str) -> str:
    return re.sub(r"^text_model_", "", name.replace(".", "_"))


def route(patches: Sequence[Patch], shapes: Mapping[str, Sequence[int]], naming: Naming) -> list[Patch]:
    """The patches, aimed at the parameters in `shapes`. A file that does not fit is refused.

    Layers that the family has only in its other models are left out, with a warning.
    """
    names = {_flat(name): name for name in shapes}
    routed: list[Patch] = []
    missed = defaultdict(list)
    for patch in patches:
        pieces = (Naming() if _flat(patch.target) in names else naming).pieces(patch.target)
        if not all(_flat(piece) in names for piece in pieces):
            if not (naming.optional and all(re.search(naming.optional, piece) for piece in pieces)):
                raise for_another_model(patch.origin, f"it has no {patch.target}")
            missed[patch.origin].append(patch.target)
            continue
        targets = {names[_flat(piece)]: spans for piece, spans in pieces.items()}
        rows = sum(shapes[name][0] for name in targets)
        for name, spans in targets.items():
            if patch.magnitude and (len(shapes[name]) != 2 or (len(targets) > 1 and not patch.magnitude.by_row)):
                raise InputError(
                    f"{patch.origin} is a DoRA that rescales a convolution, or the columns of a fused layer, at "
                    f"{patch.target}. Load it with ComfyUI's own Load LoRA, on the drop-in route."
                )
            if patch.shape != (rows, math.prod(shapes[name][1:])):
                sizes = f"{list(patch.shape)} in place of {[rows, *shapes[name][1:]]}"
                raise for_another_model(patch.origin, f"{patch.target} is {sizes}")
            routed.append(replace(patch, target=name, moves=_moves(row_ranges(spans, rows))))
    for origin, keys in missed.items():
        if not any(patch.origin == origin for patch in routed):
            raise for_another_model(origin, f"it has none of the file's layers, such as {keys[0]}")
        log.warning("%s: %d layers are not in this model and are left out, such as %s.", origin, len(keys), keys[0])
    return routed


def _moves(spans: list[range]) -> list[tuple[int, int, int]]:
    """Lays those rows of a delta end to end in its target."""
    moves = []
    row = 0
    for span in spans:
        moves.append((span.start, row, len(span)))
        row += len(span)
    return moves

"""From the makers' names for weights, which most LoRAs use, to diffusers' names.

Patterns are regular expressions. Their unescaped dots also match the underscores of kohya's LoRA names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

Span = tuple[Fraction, Fraction]  # a part of a weight's rows
_ALL = (Fraction(0), Fraction(1))


@dataclass(frozen=True)
class Naming:
    renames: Mapping[str, str] = field(default_factory=dict)  # applied in order
    fused: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # the parts, with their relative heights
    swapped: str = ""  # a layer whose two halves change places
    optional: str = ""  # the layers that only some of a family's models have

    def pieces(self, key: str) -> dict[str, list[Span]]:
        """The diffusers weights that `key` holds, and the rows of it that make up each."""
        for pattern, name in self.renames.items():
            key = re.sub(pattern, name, key)
        if self.swapped and key.startswith(self.swapped):
            return {key: [(Fraction(1, 2), Fraction(1)), (Fraction(0), Fraction(1, 2))]}
        for pattern, parts in self.fused.items():
            if re.search(pattern + r"\.\w+$", key):
                pieces = {}
                start = Fraction(0)
                for name, height in parts.items():
                    stop = start + Fraction(height, sum(parts.values()))
                    pieces[re.sub(pattern, name, key)] = [(start, stop)]
                    start = stop
                return pieces
        return {key: [_ALL]}


def row_ranges(spans: list[Span], rows: int) -> list[range]:
    return [range(int(start * rows), int(stop * rows)) for start, stop in spans]

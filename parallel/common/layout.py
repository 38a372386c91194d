"""The arithmetic of batch × cfg × ring × ulysses, uneven splits and bytes on the wire. No torch.

Ranks are ordered (batch, ring, cfg, ulysses), the last fastest. Folding CFG ranks into Ulysses therefore leaves every
ring group as it was, and each group lists its ranks in ascending order, as torch's process groups do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, product
from typing import Any

from .errors import InputError
from .specs import CFG_PARALLEL, MAX_BRANCHES, Parallel

ONE_RANK = "one rank"  # the name of the layout that divides nothing
_AXES = ("batch", "ring", "cfg", "ulysses")


def split(total: int, shares: Sequence[float]) -> list[int]:
    """Whole parts that sum to `total`, each within one of its share. A part may be 0."""
    whole = sum(shares)
    edges = [0, *(min(total, math.ceil(total * edge / whole - 1e-9)) for edge in accumulate(shares))]
    return [edges[i + 1] - edges[i] for i in range(len(shares))]


def split_tokens(total: int, shares: Sequence[float]) -> list[int]:
    """The tokens that each shard owns: at least one each, or all with the first when there are too few for that."""
    if total < len(shares):
        return [total] + [0] * (len(shares) - 1)
    return [1 + part for part in split(total - len(shares), shares)]


@dataclass(frozen=True)
class Layout:
    ranks: tuple[int, ...]  # the pool's ranks that take part, ascending
    cfg: int = 1
    ring: int = 1
    ulysses: int = 1
    shares: tuple[float, ...] = ()  # each rank's relative speed; equal if empty
    chunks: int = 1  # groups of heads whose exchanges overlap each other's attention
    batch: int = 1  # parts of the batch, which exchange nothing
    gather: bool = False  # whether keys are gathered along `ring` and queries along `ulysses`, in place of those two
    narrow: bool = False  # whether attention's exchanges are rounded to 8 bits
    share_context: bool = False  # whether ranks divide the work on a prompt that stays whole, and exchange the results

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", tuple(self.ranks))
        object.__setattr__(self, "shares", tuple(self.shares) or (1.0,) * len(self.ranks))
        if self.batch * self.cfg * self.ring * self.ulysses != len(self.ranks):
            raise ValueError(f"{self} does not cover {len(self.ranks)} ranks")

    def __str__(self) -> str:
        """The layout's one name, in the sidebar, in Measure and in the timings."""
        keys, queries = ("keys", "queries") if self.gather else ("ring", "ulysses")
        wire = ", 8-bit wire" if self.narrow and self.ring * self.ulysses > 1 else ""
        factors = {"batch": self.batch, "cfg": self.cfg, keys: self.ring, queries: self.ulysses}
        name = " × ".join(f"{axis} {size}" for axis, size in factors.items() if size > 1)
        return (name or ONE_RANK) + wire

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along `axes`."""
        return list(_groups(self.ranks, (self.batch, self.ring, self.cfg, self.ulysses), axes))

    def part_of(self, rank: int) -> int:
        """Which part of the batch a rank works on."""
        return self.ranks.index(rank) * self.batch // len(self.ranks)

    def items(self, part: int, total: int) -> slice:
        """The items that belong to one part of a batch of `total`."""
        sizes = split(total, [1] * self.batch)
        return slice(sum(sizes[:part]), sum(sizes[: part + 1]))

    def shares_of(self, ranks: Sequence[int]) -> list[float]:
        return [self.shares[self.ranks.index(rank)] for rank in ranks]

    def tokens(self, total: int) -> dict[int, int]:
        """How many of a stream's tokens each rank owns."""
        return {
            rank: size
            for group in self.groups("ring", "ulysses")
            for rank, size in zip(group, split_tokens(total, self.shares_of(group)), strict=True)
        }

    def fold(self, branches: int, into: str = "ulysses") -> "Layout":
        """This layout for a step of `branches` branches: CFG ranks that would idle join `into`."""
        cfg = max(d for d in range(1, self.cfg + 1) if self.cfg % d == 0 and d <= branches)
        return replace(self, cfg=cfg, **{into: getattr(self, into) * self.cfg // cfg})

    def attention_bytes(self, size: float) -> float:
        """What a rank sends for one attention, where `size` is batch × tokens × hidden in bytes."""
        across = (2 if self.gather else 4 / self.ulysses) * (self.ulysses - 1)
        return (across + 2 * (self.ring - 1)) * size / (self.ring * self.ulysses)


@lru_cache(maxsize=1024)
def _groups(ranks: tuple[int, ...], sizes: tuple[int, ...], axes: tuple[str, ...]) -> list[tuple[int, ...]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, place in zip(ranks, product(*map(range, sizes)), strict=True):
        key = tuple(index for axis, index in zip(_AXES, place, strict=True) if axis not in axes)
        groups.setdefault(key, []).append(rank)
    return [tuple(group) for group in groups.values()]


def degrees(parallel: Parallel, count: int, branches: int) -> Iterator[tuple[int, int, int]]:
    """Each (cfg, ring, ulysses) over `count` ranks that the config allows, for steps of up to `branches` branches."""
    fixed = bool(parallel.ulysses and parallel.ring)
    for cfg, ring in product(range(1, max(MAX_BRANCHES, branches) + 1), range(1, count + 1)):
        ulysses, left = divmod(count, cfg * ring)
        if left or parallel.ring not in (0, ring) or parallel.ulysses not in (0, ulysses):
            continue
        if cfg == 1:
            allowed = parallel.cfg_parallel != "on" or branches == 1 or count == 1
        elif branches == 1:
            # The degrees were written for guided jobs; an unguided one folds their CFG ranks.
            allowed = parallel.cfg_parallel != "off" and fixed and (cfg == 2 or parallel.cfg_parallel == "on")
        else:
            allowed = parallel.cfg_parallel != "off" and any(cfg % d == 0 for d in range(2, branches + 1))
            allowed = allowed and (cfg <= branches or fixed)
        if allowed:
            yield cfg, ring, ulysses


def check_degrees(parallel: Parallel, count: int, branches: int) -> None:
    """Refuses degrees that do not fit the number of ranks, and names the values that would."""
    if any(degrees(parallel, count, branches)):
        return
    choices: dict[str, Sequence[Any]] = {
        "ulysses": range(count + 1),
        "ring": range(count + 1),
        "cfg_parallel": CFG_PARALLEL,
    }
    given = {name: getattr(parallel, name) for name in choices if getattr(parallel, name) not in (0, "auto")}
    remedies = []
    for name in given:
        changed = {value: replace(parallel, **{name: value}) for value in choices[name]}
        fitting = [str(value) for value in changed if any(degrees(changed[value], count, branches))]
        if fitting:
            listed = " or ".join(", ".join(fitting).rsplit(", ", 1))
            remedies.append(f"{name} to {listed}")
    asked = " with ".join(f"{name} {value}" for name, value in given.items())
    remedy = ", or ".join(remedies) or "ulysses and ring to 0, and cfg_parallel to auto"
    devices = "one device" if count == 1 else f"{count} devices"
    raise InputError(f"The work cannot be divided among {devices} by {asked}. Set {remedy}. With 0, Lockstep chooses.")

"""What Measure has found: who was fastest, whether the times can be believed, and how to say so. No torch."""

import platform
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.layout import ONE_RANK
from ...common.report import count_cards, name_cards
from .planner.timings import Cases, Timings
from .startup import Pool

STOCK = "stock ComfyUI"
_AGREEING = 1.2  # the most that a contender's second-best round may take, against its best
_BEYOND_THE_CARDS = 1.05  # the speed-up for each card that is still noise
Table = list[list[str]]  # the first row has the headings


class JobTimes(NamedTuple):
    """The seconds of a whole job, or of one node of it."""

    loading: float = 0.0
    sampling: float = 0.0
    vae: float = 0.0
    rest: float = 0.0


def sum_times(parts: Iterable[JobTimes]) -> JobTimes:
    return JobTimes(*map(sum, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Contender:
    name: str  # a layout's, or stock ComfyUI
    cards: Sequence[str]  # one for each rank that it uses
    steps: Sequence[float]  # the seconds of a step, in each round
    parts: JobTimes  # at the job's own number of steps
    weights: int  # bytes on the fullest card
    difference: float  # of its latents from the first contender's
    way: str = ""  # what it does, as a sentence

    @property
    def seconds(self) -> float:
        """The best round, for noise only ever adds to a time."""
        return min(self.steps)

    @property
    def label(self) -> str:
        return f"{name_cards(self.cards)}: {self.name}"


@dataclass(frozen=True)
class Comparison:
    """Of one sampler. The first contender is the one that the others are compared with."""

    model: str
    size: str
    pool: Pool
    contenders: Sequence[Contender]
    timings: Cases  # for `auto` to adopt
    may_take_stock: bool = False  # whether `auto` leaves a job for one card to ComfyUI
    left_out: dict[str, str] = field(default_factory=dict)  # by layout, why it could not be timed

    @property
    def baseline(self) -> Contender:
        return self.contenders[0]

    @property
    def challenger(self) -> Contender:
        """The fastest of those that use several ranks, if there are any."""
        several = [contender for contender in self.contenders if len(contender.cards) > 1]
        return min(several or self.contenders, key=lambda contender: contender.seconds)

    @property
    def winner(self) -> Contender:
        return min(self.contenders, key=lambda contender: contender.seconds)

    @property
    def choice(self) -> Contender:
        """The fastest of those that `auto` can take."""
        allowed = [contender for contender in self.contenders if contender.name != STOCK or self.may_take_stock]
        return min(allowed, key=lambda contender: contender.seconds)

    def teach(self, timings: Timings) -> None:
        """From now on `auto` takes the choice for this model and size. A disturbed measurement teaches nothing."""
        if not self.doubt:
            timings.adopt(self.timings, ONE_RANK if self.choice.name == STOCK else self.choice.name)

    def speedup(self, contender: Contender) -> float:
        return self.baseline.seconds / contender.seconds

    @property
    def doubt(self) -> str:
        """Why the times cannot be believed. Empty if they can."""
        for contender in (self.baseline, self.challenger):
            best, second = sorted(contender.steps)[:2]
            if second > _AGREEING * best:
                return f"the rounds do not agree: a step of {contender.name} took {best:.3f} s, and {second:.3f} s"
        cards = self.challenger.cards
        speedup = self.speedup(self.challenger)
        if speedup > _BEYOND_THE_CARDS * count_cards(cards):
            return (
                f"{speedup:.2f}× is more than {name_cards(cards)} can give, unless the model does not fit on one card"
            )
        return ""

    @property
    def verdict(self) -> str:
        job = f"{self.model} at {self.size}"
        challenger = self.challenger
        if self.doubt:
            return f"The measurement of {job} was disturbed, for {self.doubt}. Close other programs, and measure again."
        several = name_cards(challenger.cards)
        one = name_cards(challenger.cards[:1])
        if all(len(contender.cards) > 1 for contender in self.contenders):
            return f"{job} is placed on all of {several}, where {challenger.name} is fastest."
        if len(challenger.cards) == 1:
            return f"Lockstep could use only {one} for {job}, so there is nothing to gain."
        if self.winner is self.baseline:
            return f"{one} is fastest for {job}: {several} reach only {self.speedup(challenger):.2f}× its speed."
        gain = f"{self.speedup(self.winner):.2f}×"
        if self.winner is not challenger:
            return f"{one} is fastest for {job}: one worker samples {gain} as fast as {self.baseline.name}."
        return f"{job} samples {gain} as fast on {several} as on one, with {challenger.name}."

    @property
    def omissions(self) -> list[str]:
        return [f"{name} was not timed, because {reason.rstrip('.')}." for name, reason in self.left_out.items()]

    def setup(self) -> dict[str, str]:
        """What was measured, and on what."""
        pool = self.pool
        cards = ", ".join(f"{count} × {name}" for name, count in Counter(rank.name for rank in pool.ranks).items())
        rate = f", {pool.hardware.far.bandwidth / 1e9:.1f} GB/s" if len(pool.ranks) > 1 else ""
        return {"Cards": cards, "Link": f"{pool.transport.name}{rate}", "Model": self.model, "Size": self.size}

    def table(self) -> Table:
        rows = [["Layout", "Seconds a step", "Speed-up", "Memory", "Difference from one card"]]
        for contender in self.contenders:
            speed = [f"{contender.seconds:.3f}", f"{self.speedup(contender):.2f}×"]
            rows.append([contender.name, *speed, f"{contender.weights / 2**30:.2f} GB", f"{contender.difference:.1e}"])
        return rows

    def markdown(self) -> str:
        """Each row repeats the set-up, so that the tables of several people can be joined."""
        setup = self.setup()
        heading, *rows = self.table()
        table = as_markdown([[*setup, *heading], *([*setup.values(), *row] for row in rows)])
        versions = self.pool.ranks[0].versions
        software = f"Lockstep {versions['lockstep']}, torch {versions['torch']}, {platform.system()}."
        notes = [self.verdict, *self.omissions, f"{software} Memory is the weights on the fullest card."]
        return "\n".join([table, "", *notes])


def as_markdown(table: Table) -> str:
    heading, *rows = (f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in table)
    return "\n".join([heading, "|---" * len(table[0]) + "|", *rows])

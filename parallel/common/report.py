"""What a job gives back: its result, and a report of how it ran."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING

from .layout import Layout
from .specs import Parallel

if TYPE_CHECKING:
    from torch import Tensor

BY_A_BLOCK = "a whole block"
BY_SAMPLES = "samples"
_FALLING_BACK = " to ComfyUI, on one GPU, because "  # in the warning of every fallback


def count_cards(cards: Sequence[str]) -> int:
    """Ranks on one GPU count once. Each CPU rank has cores of its own."""
    return len(set(cards) - {"cpu"}) + cards.count("cpu")


def name_cards(cards: Sequence[str]) -> str:
    """Such as "2 GPUs"."""
    count = count_cards(cards)
    kind = "CPU" if set(cards) == {"cpu"} else "GPU"
    return f"{count} {kind}{'' if count == 1 else 's'}"


def in_words(layout: Layout, cards: Sequence[str]) -> str:
    """What a layout does with those cards, as a sentence for someone who has never heard of layouts."""
    subject = name_cards(cards)
    if len(layout.ranks) == 1:
        return f"{subject} does all the work."
    if count_cards(cards) == 1:
        subject = f"{len(layout.ranks)} workers on {subject}"
    own = " and ".join(part for part, count in (("pictures", layout.batch), ("prompt", layout.cfg)) if count > 1)
    trading = "each sends its part to the others" if layout.gather else "split attention by heads"
    passing = trading if layout.gather else "pass their parts round a ring"
    how = " and ".join(
        dict.fromkeys(way for way, count in ((trading, layout.ulysses), (passing, layout.ring)) if count > 1)
    )
    if not how:
        return f"{subject} each take their own {own}."
    groups = f"form groups that each take their own {own}. Those in a group " if own else ""
    wire = " What they send is rounded to 8 bits." if layout.narrow else ""
    return f"{subject} {groups}share each picture, and {how}.{wire}"


@dataclass(frozen=True)
class Counts:
    """What one rank did in one call. Part of the reply to a call that samples."""

    tokens: int  # of the picture
    forwards: int
    exchanges: int
    bytes_sent: int
    busy_seconds: float  # of its host, when it was not waiting for another rank
    gathers: int = 0  # of split tensors, for operations that have no rule
    shortcuts: int = 0  # blocks that ran on plain tensors of this rank's tokens
    proofs: int = 0  # blocks that were checked against their unsplit result
    proved: str = ""  # by what the split has been at this size, now or earlier. Empty if it has not
    linear_work: int = 0  # multiplications in linear layers
    whole_linear_work: int = 0  # those that one GPU would have made for the same branches


@dataclass
class StageReport:
    name: str
    layout: Layout
    tokens: list[int] = field(default_factory=list)  # of the picture; this list and the next three go by rank
    exchanges: list[int] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)
    forwards: list[int] = field(default_factory=list)
    skipped: int = 0  # forwards that the step cache cut short, on the first rank
    gathers: int = 0  # on the first rank, for operations that the split tensor has no rule for
    shortcuts: int = 0  # blocks that the first rank ran on plain tensors of its tokens
    proofs: int = 0  # blocks that the first rank checked against their unsplit result
    proved: str = ""  # the same as in `Counts`, for the last call
    busy_seconds: float = 0.0  # of the busiest rank's host in each call, without its waits for the others
    step_seconds: float = 0.0  # on the pipeline route
    busiest_share: float = 0.0  # the most that a rank did of its branches' linear layers, in the last call

    @property
    def check(self) -> str:
        """Whether this size was proved. Empty where each picture stays on one card."""
        if self.layout.ring * self.layout.ulysses == 1:
            return ""
        return f"checked against one card on {self.proved}" if self.proved else "not checked against one card"

    def count(self, ranks: Sequence[Counts]) -> None:
        """Adds what each rank says of one call."""
        if not self.forwards:
            self.exchanges = [0] * len(ranks)
            self.bytes_sent = [0] * len(ranks)
            self.forwards = [0] * len(ranks)
        self.tokens = [counts.tokens for counts in ranks]
        self.gathers += ranks[self.layout.ranks[0]].gathers
        self.shortcuts += ranks[self.layout.ranks[0]].shortcuts
        self.proofs += ranks[self.layout.ranks[0]].proofs
        self.proved = ranks[self.layout.ranks[0]].proved
        self.busy_seconds += max(counts.busy_seconds for counts in ranks)
        self.busiest_share = max(counts.linear_work / max(1, counts.whole_linear_work) for counts in ranks)
        for rank, counts in enumerate(ranks):
            self.exchanges[rank] += counts.exchanges
            self.bytes_sent[rank] += counts.bytes_sent
            self.forwards[rank] += counts.forwards


@dataclass
class Report:
    model: str = ""
    parallel: Parallel | None = None
    placement: str = ""
    stages: list[StageReport] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, in order
    notes: list[str] = field(default_factory=list)
    at_home: int = 0  # forwards that the workers gave back to ComfyUI. After a warning, it runs all others too
    kind: str = "sampler"  # or vae; or start, for starting the pool ahead of a job
    outcome: str = "running"  # then done, cancelled or failed
    began: float = field(default_factory=time.time)
    total: float = 0.0  # seconds, once it has ended
    choices: list[str] = field(default_factory=list)  # while measuring, the layouts that the job allows, best first
    tiles: list[int] = field(default_factory=list)  # of a VAE on the drop-in route, by rank
    one_card: str = ""  # why ComfyUI ran the model itself by choice. It completes "Ran on 1 GPU, because"
    cards: list[str] = field(default_factory=list)  # by rank, the card that it has, or "cpu"

    @property
    def name(self) -> str:
        """The model's file or folder, which `model` has in brackets after its architecture."""
        return self.model.partition(" (")[2].removesuffix(")") or self.model

    @property
    def fallback(self) -> str:
        """Why trouble gave the work back to ComfyUI, and what to do about it. Empty if it did not."""
        return next((note.partition(_FALLING_BACK)[2] for note in self.notes if _FALLING_BACK in note), "")

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    def count_tiles(self, more: Sequence[int]) -> None:
        self.tiles = [sum(counts) for counts in zip_longest(self.tiles, more, fillvalue=0)]

    def way(self, stage: StageReport) -> str:
        return in_words(stage.layout, [self.cards[rank] for rank in stage.layout.ranks])

    def __str__(self) -> str:
        sharing = self.way(self.stages[-1]) if self.stages else "Nothing has been sampled."
        lines = [f"{'ComfyUI has finished it on one card.' if self.fallback else sharing} The model is {self.model}."]
        for stage in self.stages:
            sent = f"{max(stage.bytes_sent) / 2**20:.1f} MB sent by the busiest card"
            lines.append(", ".join(filter(None, [f"{stage.name}: {stage.layout}", sent, stage.check])))
        lines.append(f"weights: {self.placement}")
        lines.append(", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in self.seconds.items()))
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Result:
    images: "Tensor"  # [batch or frames, height, width, 3] in 0..1
    latents: "Tensor"  # as the VAE takes them
    report: Report
    audio: "Tensor | None" = None  # [channels, samples]
    audio_latents: "Tensor | None" = None
    sample_rate: int = 0
    fps: float = 0.0  # 0 for still images

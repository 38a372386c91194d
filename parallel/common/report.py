"""What a job gives back: its result, and a report of how it ran."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .layout import Layout
from .specs import Parallel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class StageReport:
    name: str
    layout: Layout
    tokens: list[int] = field(default_factory=list)  # of the picture; this list and the next three go by rank
    exchanges: list[int] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)
    forwards: list[int] = field(default_factory=list)
    skipped: int = 0  # forwards that the step cache cut short, on the first rank

    def count(self, replies: list[dict[str, Any]]) -> None:
        """Adds what each rank says of one call."""
        self.tokens = [reply["tokens"] for reply in replies]
        for totals, key in ((self.exchanges, "exchanges"), (self.bytes_sent, "bytes"), (self.forwards, "forwards")):
            totals[:] = [reply[key] + total for reply, total in zip(replies, totals or [0] * len(replies), strict=True)]


@dataclass
class Report:
    model: str = ""
    parallel: Parallel | None = None
    placement: str = ""
    stages: list[StageReport] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, in order
    notes: list[str] = field(default_factory=list)

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    def __str__(self) -> str:
        lines = [f"{self.model}, weights: {self.placement}"]
        lines += [
            f"  {stage.name}: {stage.layout}, {max(stage.bytes_sent) / 2**20:.1f} MB sent by the busiest rank"
            for stage in self.stages
        ]
        times = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in self.seconds.items())
        return "\n".join([*lines, f"  {times}"])


@dataclass(frozen=True)
class Result:
    images: "Tensor"  # [batch or frames, height, width, 3] in 0..1
    latents: "Tensor"  # as the VAE takes them
    report: Report
    audio: "Tensor | None" = None  # [channels, samples]
    audio_latents: "Tensor | None" = None
    sample_rate: int = 0
    fps: float = 0.0  # 0 for still images

"""The pipeline route's calls, in the order of a job, and their replies. No torch is imported here."""

from typing import TYPE_CHECKING

from ..common.aliases import Keywords
from ..common.layout import Layout
from ..common.report import Counts
from ..common.specs import Lora, Model, Parallel, Request
from ..pool.messages import Call, Phase, Record

if TYPE_CHECKING:
    from torch import Tensor


class ImportDiffusers(Call[bool]):
    """To every rank, as a job's first call. The reply says whether the slow imports were still to do."""

    phase = Phase.START


class PartsSpec(Record):
    """A folder's parts other than its transformers, as the workers hold them. Equal specs need no reload."""

    path: str
    dtype: str
    quantize: str
    stamp: str  # changes when the files do


Inputs = Keywords  # a family's starting latents, conditioning and noise


class Encode(Call[Inputs]):
    """To rank 0: encode the prompts and images, and draw the noise."""

    phase = Phase.ENCODE
    parts: PartsSpec
    request: Request
    loras: tuple[Lora, ...]
    budget: float


class Begin(Call[list[int]]):
    """To every rank, with rank 0's inputs: work the stages out. The reply is the number of steps in each."""

    phase = Phase.ENCODE
    parts: PartsSpec
    request: Request
    inputs: Inputs


class Holds(Call[bool]):
    """To every rank, before each stage: is this transformer loaded?"""

    phase = Phase.LOAD
    model: Model


class Quantize(Call[None]):
    """To one rank of each machine, before a quantised model is offloaded: write the copy that its ranks share."""

    phase = Phase.LOAD
    model: Model
    folder: str  # inside the scratch folder


class Load(Call[None]):
    """To every rank, before each stage: bring a transformer and its LoRAs to this state."""

    phase = Phase.LOAD
    model: Model
    parallel: Parallel
    quantized: str  # the folder of `Quantize`, or empty
    loras: tuple[Lora, ...]
    later_loras: tuple[Lora, ...]  # only checked, so that a wrong one is refused before any work
    loras_resident: bool
    budgets: tuple[float, ...]  # bytes that each rank may use
    weights: float  # bytes of the model on each rank
    working: tuple[float, ...]  # on top of those, at each rank's peak


class StageDone(Record):
    """A rank's reply to `RunStage`."""

    counts: Counts
    seconds: dict[str, float]  # by phase, in order
    skipped: int  # forwards that the step cache cut short


class RunStage(Call[StageDone]):
    """To every rank, once for each stage that has steps. Uses collectives."""

    index: int
    model: Model
    layout: Layout
    parallel: Parallel
    loras: tuple[Lora, ...]  # on for this stage alone
    steps_before: int
    total_steps: int  # of the whole job
    previews: bool

    @property
    def phase(self) -> Phase:
        return Phase.COMPILE if self.parallel.compile else Phase.SAMPLE


class Finish(Call[list["Tensor"]]):
    """To one rank of each part of the batch, after the last stage. The reply is its latents as the VAE takes them."""

    phase = Phase.DECODE


class DecodeTiles(Call[dict[str, "Tensor"]]):
    """To every rank, if decoding by tiles. The reply is that rank's tiles, except that rank 0 keeps its own."""

    phase = Phase.DECODE
    latents: list["Tensor"]
    need: float  # bytes to make room for


class Decoded(Record):
    """The reply to `Decode`."""

    images: "Tensor"  # [batch or frames, height, width, 3] in 0..1
    audio: "Tensor | None" = None  # [channels, samples]
    sample_rate: int = 0


class Decode(Call[Decoded]):
    """To rank 0, last: blend the other ranks' tiles with its own, or without tiles decode whole."""

    phase = Phase.DECODE
    latents: list["Tensor"]
    tiles: dict[str, "Tensor"] | None
    need: float

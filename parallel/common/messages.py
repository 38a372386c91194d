"""Everything that crosses between the client and its workers. No torch is imported here.

The client sends a `Call` to some ranks, and each answers with the reply that the call's class names. A `Notice` needs
no answer. To add a call, declare it here and list its handler in `handlers` of the worker's service or of a route.

A field may hold None, booleans, numbers, strings, bytes, tensors, and lists, tuples, dicts and dataclasses of those.
Only the dataclasses of this module, and those that their fields name, can be sent or received.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from .layout import Layout
from .loose import Keywords
from .specs import Lora, Model, Parallel, Request
from .work import Link

if TYPE_CHECKING:
    from torch import Tensor

Reply = TypeVar("Reply")
ThisCall = TypeVar("ThisCall", bound="Call")


class Phase(Enum):
    """The name picks a field of `Deadlines`. The value is what an error says that the rank was doing."""

    START = "starting"
    LINK = "checking the link"
    LOAD = "loading"
    ENCODE = "encoding"
    SAMPLE = "sampling"
    COMPILE = "compiling or sampling"
    DECODE = "decoding"


class Handler(NamedTuple):
    """A class of calls, and the worker's function that answers them. `Call.answered_by` makes one."""

    kind: type["Call"]
    answer: Callable


class Call(Generic[Reply]):
    """From the client. Unless its ranks use collectives, it may be refused or cancelled on one rank alone."""

    @property
    def phase(self) -> Phase:
        """Whose deadline applies."""
        raise NotImplementedError

    @classmethod
    def answered_by(cls: type[ThisCall], answer: Callable[[ThisCall], Reply]) -> Handler:
        """Lets mypy check that `answer` takes this call and gives its reply."""
        return Handler(cls, answer)


class Notice:
    """From either side. Nothing waits for an answer to it."""


@dataclass(frozen=True)
class Envelope:
    """What the channel carries. `number` counts the client's calls, and says which of them a notice is about."""

    number: int
    body: Call | Notice


# Notices


@dataclass(frozen=True)
class Join(Notice):
    """From a worker, once it has proved that it knows the secret. `rank` is its rank on its own machine."""

    remote: bool
    rank: int


@dataclass(frozen=True)
class ComfyStart:
    """How the client's ComfyUI was started, so that a worker can start its own copy alike."""

    root: str
    arguments: dict[str, bool | int | float | str | None]
    fast: tuple[str, ...]  # the features of --fast
    dynamic: bool  # whether dynamic VRAM is on
    log_level: str  # of its console


@dataclass(frozen=True)
class Welcome(Notice):
    """From the client, when all have joined: the worker's rank in the pool, and the name of the scratch folder."""

    rank: int
    scratch: str
    comfyui: ComfyStart | None = None  # None if the client runs outside ComfyUI


@dataclass(frozen=True)
class Cancel(Notice):
    """From the client, to the ranks still at work on a call that it has given up."""


@dataclass(frozen=True)
class Beat(Notice):
    """From every worker, four times a second."""

    ticks: int  # rises with any progress
    waiting: bool  # for another rank
    stuck: float  # seconds by which that wait has outlasted what its own card and the link explain


@dataclass(frozen=True)
class Progress(Notice):
    """From one worker, after each block loaded or step taken."""

    phase: str
    done: int
    total: int


@dataclass(frozen=True)
class Preview(Notice):
    """From a stage's first rank after a step, if previews were asked for."""

    latents: "Tensor"
    latent_format: str


@dataclass(frozen=True)
class Note(Notice):
    """From rank 0, for each warning that it logs."""

    text: str


@dataclass(frozen=True)
class Done(Notice):
    """From a worker whose call has ended well."""

    reply: Any  # of the type that the call names


@dataclass(frozen=True)
class Refused(Notice):
    """From a worker whose call has raised InputError. It stays usable."""

    text: str


@dataclass(frozen=True)
class Stopped(Notice):
    """From a worker whose call has ended on a `Cancel`. It stays usable."""


@dataclass(frozen=True)
class Failed(Notice):
    """From a worker whose call has raised anything else. The client closes the pool."""

    text: str
    echo: bool  # an exchange broke, so the cause is most likely on another rank


@dataclass(frozen=True)
class Gone(Notice):
    """From the client's reading thread, on behalf of a worker whose channel has closed."""


# Starting a pool, in this order


@dataclass(frozen=True)
class About:
    """What a worker says of itself, in reply to `Introduce`."""

    device: str
    pid: int
    versions: dict[str, str]
    name: str  # of the card or CPU
    card: str  # the same for ranks that share their memory
    nccl: bool
    dtype: str  # the best that it runs


@dataclass(frozen=True)
class Introduce(Call[About]):
    """To every rank, as its first call. The worker imports torch for it."""

    phase = Phase.START


@dataclass(frozen=True)
class Venue:
    """Where the ranks meet, in reply to `OpenVenue`."""

    address: str  # of torch.distributed's store, or the name of the shared memory
    port: int = 0


@dataclass(frozen=True)
class OpenVenue(Call[Venue]):
    """To rank 0, once the ranks' versions are known to agree, for each link that is to be tried."""

    phase = Phase.LINK
    backend: str  # shared, nccl or gloo
    size: int


@dataclass(frozen=True)
class Speeds:
    """What a rank has measured, in reply to `Connect`."""

    flops: float
    near: Link  # inside its machine
    far: Link  # across all machines
    upload: float  # bytes a second from RAM to its device


@dataclass(frozen=True)
class Connect(Call[Speeds]):
    """To every rank: join a link, check and measure it, and use it from now on. Uses collectives."""

    phase = Phase.LINK
    venue: Venue
    hosts: tuple[str, ...]  # by rank
    backend: str
    environment: dict[str, str]


# Memory and files, for both routes


@dataclass(frozen=True)
class Memory:
    """The bytes of a rank's device, in reply to `Status`."""

    free: int
    total: int
    ours: int  # not free, but this rank could use them again
    held: int  # by models, between jobs
    models: tuple[str, ...]  # as the user calls them
    pinned: int  # of RAM, for streaming weights


@dataclass(frozen=True)
class Status(Call[Memory]):
    """To every rank, before planning and whenever memory has changed hands."""

    phase = Phase.LOAD


@dataclass(frozen=True)
class Compare(Call[None]):
    """To the ranks of other machines, before a job. They refuse it if their files differ."""

    phase = Phase.LOAD
    fingerprints: dict[str, str]  # by path


@dataclass(frozen=True)
class Discard(Call[None]):
    """To one rank of each machine, after a load that used scratch files: delete them."""

    phase = Phase.LOAD


@dataclass(frozen=True)
class End(Call[None]):
    """To every rank, after a job: forget it, and keep the weights."""

    phase = Phase.LOAD


@dataclass(frozen=True)
class Free(Call[None]):
    """To the ranks on one card, when ComfyUI needs room there: take about that many bytes of weights off it."""

    phase = Phase.LOAD
    size: float


@dataclass(frozen=True)
class Unload(Call[None]):
    """To every rank, when the user or ComfyUI wants the memory back."""

    phase = Phase.LOAD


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
    linear_work: int = 0  # multiplications in linear layers
    whole_linear_work: int = 0  # those that one GPU would have made for the same branches


# A job of the pipeline route, in this order


@dataclass(frozen=True)
class ImportDiffusers(Call[bool]):
    """To every rank, as a job's first call. The reply says whether the slow imports were still to do."""

    phase = Phase.START


@dataclass(frozen=True)
class PartsSpec:
    """A folder's parts other than its transformers, as the workers hold them. Equal specs need no reload."""

    path: str
    dtype: str
    quantize: str
    stamp: str  # changes when the files do


Inputs = Keywords  # a family's starting latents, conditioning and noise


@dataclass(frozen=True)
class Encode(Call[Inputs]):
    """To rank 0: encode the prompts and images, and draw the noise."""

    phase = Phase.ENCODE
    parts: PartsSpec
    request: Request
    loras: tuple[Lora, ...]
    budget: float


@dataclass(frozen=True)
class Begin(Call[list[int]]):
    """To every rank, with rank 0's inputs: work the stages out. The reply is the number of steps in each."""

    phase = Phase.ENCODE
    parts: PartsSpec
    request: Request
    inputs: Inputs


@dataclass(frozen=True)
class Holds(Call[bool]):
    """To every rank, before each stage: is this transformer loaded?"""

    phase = Phase.LOAD
    model: Model


@dataclass(frozen=True)
class Quantize(Call[None]):
    """To one rank of each machine, before a quantised model is offloaded: write the copy that its ranks share."""

    phase = Phase.LOAD
    model: Model
    folder: str  # inside the scratch folder


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class StageDone:
    """A rank's reply to `RunStage`."""

    counts: Counts
    seconds: dict[str, float]  # by phase, in order
    skipped: int  # forwards that the step cache cut short


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Finish(Call[list["Tensor"]]):
    """To one rank of each part of the batch, after the last stage. The reply is its latents as the VAE takes them."""

    phase = Phase.DECODE


@dataclass(frozen=True)
class DecodeTiles(Call[dict[str, "Tensor"]]):
    """To every rank, if decoding by tiles. The reply is that rank's tiles, except that rank 0 keeps its own."""

    phase = Phase.DECODE
    latents: list["Tensor"]
    need: float  # bytes to make room for


@dataclass(frozen=True)
class Decoded:
    """The reply to `Decode`."""

    images: "Tensor"  # [batch or frames, height, width, 3] in 0..1
    audio: "Tensor | None" = None  # [channels, samples]
    sample_rate: int = 0


@dataclass(frozen=True)
class Decode(Call[Decoded]):
    """To rank 0, last: blend the other ranks' tiles with its own, or without tiles decode whole."""

    phase = Phase.DECODE
    latents: list["Tensor"]
    tiles: dict[str, "Tensor"] | None
    need: float


# A sampler's run on the drop-in route, in this order. A reply's `trouble` says why the model must run in ComfyUI's own
# process instead. It completes "because", and is empty if there is none.


@dataclass(frozen=True)
class ImportComfyUI(Call[str]):
    """To every rank, before any other call of this route, or ahead of a job. The reply is the trouble."""

    phase = Phase.START


@dataclass(frozen=True)
class Parcel:
    """A pickle and its tensors. Only calls hold one, so the client never unpickles."""

    pickle: bytes
    tensors: dict[str, "Tensor"]


@dataclass(frozen=True)
class BeginRun(Call[list[str]]):
    """To every rank, next, and again if the model's weights change. The reply is the keys of the parcels it holds."""

    phase = Phase.LOAD


@dataclass(frozen=True)
class Source:
    """A file, or shared memory, that holds tensors."""

    key: str  # differs if it may hold other values
    name: str
    size: int
    is_file: bool
    is_writable: bool  # in ComfyUI's process, where a write goes to a private copy of the page


@dataclass(frozen=True)
class Stretch:
    """The bytes of one storage."""

    source: Source
    offset: int
    size: int


@dataclass(frozen=True)
class Upload(Call[None]):
    """To the ranks of other machines, before `Deliver`: some of the storages that they cannot map."""

    phase = Phase.LOAD
    storages: dict[int, "Tensor"]


@dataclass(frozen=True)
class Deliver(Call[str]):
    """To every rank, once for each model's skeleton, set of LoRAs or hook. The reply is the trouble."""

    phase = Phase.LOAD
    key: str
    parcel: Parcel
    storages: list[Stretch]


@dataclass(frozen=True)
class OpenModel(Call[str]):
    """To every rank, once in a run for each model: build it, unless it is held. The reply is the trouble."""

    phase = Phase.LOAD
    role: str  # model, vae, or helper for a model that a patch runs
    identity: str  # the same for all clones of a MODEL
    name: str
    skeleton: str  # the key of a delivered parcel
    dynamic: bool  # whether to use dynamic VRAM


@dataclass(frozen=True)
class Dress(Call[str]):
    """To every rank, after `OpenModel`: give the model's layers their attributes. The reply is the trouble."""

    phase = Phase.LOAD
    attributes: Parcel
    digest: str  # of those and the skeleton


@dataclass(frozen=True)
class DescribeCode(Call[list[str]]):
    """To every rank, once for each name that a model's code uses: what does it stand for after a fresh import?"""

    phase = Phase.LOAD
    addresses: list[tuple[str, str, str]]


@dataclass(frozen=True)
class PlaceModel(Call[str]):
    """To every rank, once in a run: patch the weights and put them where the plan says. The reply is the trouble."""

    phase = Phase.LOAD
    patches: str  # the key of a delivered parcel
    edits: Parcel  # node packs' changes to ComfyUI's code
    parallel: Parallel
    placement: str
    budgets: tuple[float, ...]  # bytes that each rank may use
    working: tuple[float, ...]  # on top of the weights, at each rank's peak. With 0, a rank is left out
    pinnable: float  # bytes of RAM that each rank may pin


@dataclass(frozen=True)
class TimeBlock(Call[float]):
    """To the ranks of unlike cards, once for each model and size: how long does a block take for one token?"""

    phase = Phase.LOAD
    tokens: int
    heads: int
    head_width: int


@dataclass(frozen=True)
class Branch:
    """One call of the diffusion model. Part of `Forward`."""

    parcel: Parcel
    name: str  # the same in every step, for the step cache
    hooks: tuple[tuple[str, float], ...]  # the keys of delivered hook LoRAs, with their strengths


@dataclass(frozen=True)
class Forwarded:
    """A rank's reply to `Forward`."""

    counts: Counts
    outputs: dict[int, "Tensor | list[Tensor]"] = field(default_factory=dict)  # by branch, from its first rank
    trouble: str = ""
    writes: list[Any] = field(default_factory=list)  # what a branch has changed, as dropin/writes.py describes it
    untold: str = ""  # a change that cannot be described
    skipped: int = 0  # forwards that the step cache cut short


@dataclass(frozen=True)
class Forward(Call[Forwarded]):
    """To every rank, whenever the sampler calls the model. Uses collectives."""

    layout: Layout
    branches: list[Branch]  # each once for every part of its batch
    keep: dict[str, "Tensor"]  # conditioning that later calls refer to by its key
    drop: list[str]
    stored: list[str]  # the keys of the tensors from earlier forwards that are still needed
    switches: dict[str, bool]  # of torch.backends
    compiling: bool
    abridged: bool  # whether only the first block of each kind runs

    @property
    def phase(self) -> Phase:
        return Phase.COMPILE if self.compiling else Phase.SAMPLE


@dataclass(frozen=True)
class FetchStored(Call["Tensor | None"]):
    """To every rank, when ComfyUI's side reads a tensor that a forward has stored. Uses collectives."""

    phase = Phase.SAMPLE
    key: str
    speaker: int  # the rank that replies with it


# A VAE on the drop-in route, after `OpenModel`


@dataclass(frozen=True)
class TilesDone:
    """A rank's reply to `RunTiles`."""

    trouble: str = ""
    outputs: dict[int, "Tensor"] = field(default_factory=dict)  # by the tile's place in the call


@dataclass(frozen=True)
class RunTiles(Call[TilesDone]):
    """To every rank: run one of the VAE's methods on this rank's tiles."""

    phase = Phase.DECODE
    patches: str  # the key of a delivered parcel
    parcel: Parcel  # what has changed in the VAE and its code
    working: float  # bytes that a tile needs beside the weights
    switches: dict[str, bool]
    method: str
    tiles: list["Tensor"]
    owners: list[int]  # the rank for each tile


@dataclass(frozen=True)
class BandDone:
    """A rank's reply to `RunBands`."""

    counts: Counts
    trouble: str = ""
    band: "Tensor | None" = None  # of the result
    axis: int = 0  # along which the ranks' bands follow each other
    draws: list[Any] = field(default_factory=list)  # the generators' new states, as dropin/writes.py describes them


@dataclass(frozen=True)
class RunBands(Call[BandDone]):
    """To every rank: run one of the VAE's methods on one picture or video, of which each rank takes a band.

    Uses collectives.
    """

    phase = Phase.DECODE
    patches: str  # the key of a delivered parcel
    parcel: Parcel  # what has changed in the VAE and its code, and the method's keywords
    working: float  # bytes that a rank needs beside the weights
    switches: dict[str, bool]
    method: str
    layout: Layout
    source: "Tensor"  # the method's first argument, with its dimensions as they lie in memory
    order: list[int]  # which dimension each of those is
    axis: int
    lengths: list[int]  # of the ranks' bands

"""The drop-in route's calls, in the order of a sampler's run, and their replies. No torch is imported here.

A reply's `trouble` says why the model must run in ComfyUI's own process instead. It completes "because", and is empty
if there is none.
"""

from dataclasses import field
from typing import TYPE_CHECKING, Any, TypeAlias

from ..common.layout import Layout
from ..common.report import Counts
from ..common.specs import Parallel
from ..pool.messages import Call, Phase, Record

if TYPE_CHECKING:
    from torch import Tensor


class ImportComfyUI(Call[str]):
    """To every rank, before any other call of this route, or ahead of a job. The reply is the trouble."""

    phase = Phase.START


class UnfitDtypes(Call[list[str]]):
    """To every rank, once: which dtypes would ComfyUI not compute in on its card?"""

    phase = Phase.LOAD


class Pickled(Record):
    """A pickle and its tensors. Only calls hold one, so the client never unpickles."""

    pickle: bytes
    tensors: dict[str, "Tensor"]


class BeginRun(Call[list[str]]):
    """To every rank, next, and again if the model's weights change. The reply is the keys of the pickles it holds."""

    phase = Phase.LOAD


class MemorySource(Record):
    """A file, or shared memory, that holds tensors."""

    key: str  # differs if it may hold other values
    name: str
    size: int
    is_file: bool
    is_writable: bool  # in ComfyUI's process, where a write goes to a private copy of the page


class StoragePlace(Record):
    """The bytes of one storage."""

    source: MemorySource
    offset: int
    size: int


class Upload(Call[None]):
    """To the ranks of other machines, before `Deliver`: some of the storages that they cannot map."""

    phase = Phase.LOAD
    storages: dict[int, "Tensor"]


class Deliver(Call[str]):
    """To every rank, once for each model's skeleton, set of LoRAs or hook. The reply is the trouble."""

    phase = Phase.LOAD
    key: str
    pickled: Pickled
    storages: list[StoragePlace]


class OpenModel(Call[str]):
    """To every rank, once in a run for each model: build it, unless it is there. The reply is the trouble."""

    phase = Phase.LOAD
    role: str  # model, vae, or helper for a model that a patch runs
    identity: str  # the same for all clones of a MODEL
    name: str
    skeleton: str  # the key of a delivered pickle
    dynamic: bool  # whether to use dynamic VRAM


class SetAttributes(Call[str]):
    """To every rank, after `OpenModel`: give the model's layers their attributes. The reply is the trouble."""

    phase = Phase.LOAD
    attributes: Pickled
    digest: str  # of the skeleton and of those, without the root's


class DescribeCode(Call[list[str]]):
    """To every rank, once for each name that a model's code uses: what does it stand for after a fresh import?"""

    phase = Phase.LOAD
    addresses: list[tuple[str, str, str]]


class PlaceModel(Call[str]):
    """To every rank, once in a run: patch the weights and put them where the plan says. The reply is the trouble."""

    phase = Phase.LOAD
    patches: str  # the key of a delivered pickle
    edits: Pickled  # node packs' changes to ComfyUI's code
    parallel: Parallel
    placement: str
    budgets: tuple[float, ...]  # bytes that each rank may use
    working: tuple[float, ...]  # on top of the weights, at each rank's peak. With 0, a rank is left out
    room: tuple[float, ...]  # bytes of weights that each rank may keep on its card, unless they are sharded
    layout: Layout  # the planned one
    pinnable: float  # bytes of RAM that each rank may pin


class TimeBlock(Call[float]):
    """To the ranks of unlike cards, once for each model and size: how long does a block take for one token?"""

    phase = Phase.LOAD
    tokens: int
    heads: int
    head_width: int


class Branch(Record):
    """One call of the diffusion model. Part of `Forward`."""

    pickled: Pickled
    name: str  # the same in every step, for the step cache
    hooks: tuple[tuple[str, float], ...]  # the keys of delivered hook LoRAs, with their strengths


class Failure(Record):
    """Why a call of a model has come to nothing."""

    reason: str
    packs: list[str] | None = None  # as `Trouble` has them


class Forwarded(Record):
    """A rank's reply to `Forward`."""

    counts: Counts
    outputs: dict[int, "Tensor | list[Tensor]"] = field(default_factory=dict)  # by branch, from its first rank
    failure: Failure | None = None
    writes: list[Any] = field(default_factory=list)  # what a branch has changed, as changes/writes.py describes it
    unsendable: str = ""  # a change that cannot be described
    skipped: int = 0  # forwards that the step cache cut short


class Forward(Call[Forwarded]):
    """To every rank, whenever the sampler calls the model. Uses collectives."""

    layout: Layout
    branches: list[Branch]  # each once for every part of its batch
    new_conditioning: dict[str, "Tensor"]  # later calls refer to it by its key
    old_conditioning: list[str]
    patch_tensors: list[str]  # the keys of those from earlier forwards that are still needed
    flags: dict[str, bool]  # of torch.backends
    compiling: bool
    commits: int  # how often the client has used a result in this run
    checks_weights: bool  # whether to look for a patch's writes to them, which reads them all
    abridged: bool  # whether only the first block of each kind runs

    @property
    def phase(self) -> Phase:
        return Phase.COMPILE if self.compiling else Phase.SAMPLE


class CheckWeights(Call[bool]):
    """To every rank, after forwards with a node's code that have not looked: are the weights as they were placed?"""

    phase = Phase.SAMPLE


class FetchPatchTensor(Call["Tensor | None"]):
    """To every rank, when ComfyUI's side reads a patch tensor. Uses collectives."""

    phase = Phase.SAMPLE
    key: str
    speaker: int  # the rank that replies with it


# A VAE on the drop-in route, after `OpenModel`


class LentTensor(Record):
    """In shared memory."""

    place: StoragePlace
    shape: list[int]
    dtype: str


Pixels: TypeAlias = "Tensor | LentTensor"


class TilesDone(Record):
    """A rank's reply to `RunTiles`."""

    failure: Failure | None = None
    outputs: list[Pixels] = field(default_factory=list)  # of its own tiles, in order


class _VaeWork(Record):
    patches: str  # the key of a delivered pickle
    pickled: Pickled  # what has changed in the VAE and its code, and the method's keywords
    working: float  # bytes that a rank needs beside the weights
    flags: dict[str, bool]
    method: str
    is_near: bool  # whether all ranks are on ComfyUI's machine


class RunTiles(_VaeWork, Call[TilesDone]):
    """To every rank: run one of the VAE's methods on this rank's tiles."""

    phase = Phase.DECODE
    tiles: list[Pixels]
    owners: list[int]  # the rank for each tile


class BandDone(Record):
    """A rank's reply to `RunBands`."""

    counts: Counts
    failure: Failure | None = None
    band: "Pixels | None" = None  # of the result
    axis: int = 0  # along which the ranks' bands follow each other
    draws: list[Any] = field(default_factory=list)  # the generators' new states, as changes/writes.py describes them


class RunBands(_VaeWork, Call[BandDone]):
    """To every rank: run one of the VAE's methods on its band of one picture or video. Uses collectives."""

    phase = Phase.DECODE
    layout: Layout
    source: Pixels  # the method's first argument, with its dimensions as they lie in memory
    order: list[int]  # which dimension each of those is
    axis: int
    lengths: list[int]  # of the ranks' bands

"""The pool's own messages, and the classes that each route's messages derive from. No torch is imported here.

The client sends a `Call` to some ranks, and each answers with the reply that the call's class names. A `Notice` needs
no answer. A field may hold None, booleans, numbers, strings, bytes, tensors, and lists, tuples, dicts and dataclasses
of those.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, get_args

from typing_extensions import dataclass_transform

from ..common.work import LinkSpeed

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


DECLARED: dict[str, type] = {}  # all that the channel carries, by name


def _declare(kind: Any) -> None:
    """Adds a dataclass and, however deeply, those that its fields name."""
    for inner in get_args(kind):
        _declare(inner)
    if isinstance(kind, type) and is_dataclass(kind) and kind not in DECLARED.values():
        if DECLARED.setdefault(kind.__name__, kind) is not kind:
            raise TypeError(f"two dataclasses in messages are called {kind.__name__}")
        for field in fields(kind):
            _declare(field.type)


@dataclass_transform(frozen_default=True)
class Record:
    """Each subclass is a frozen dataclass that may be sent."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _declare(dataclass(frozen=True)(cls))


class Call(Record, Generic[Reply]):
    """From the client. Unless its ranks use collectives, it may be refused or cancelled on one rank alone."""

    @property
    def phase(self) -> Phase:
        """Whose deadline applies."""
        raise NotImplementedError

    @classmethod
    def answered_by(cls: type[ThisCall], answer: Callable[[ThisCall], Reply]) -> Handler:
        """Lets mypy check that `answer` takes this call and gives its reply."""
        return Handler(cls, answer)


class Notice(Record):
    """From either side. Nothing waits for an answer to it."""


class Envelope(Record):
    """What the channel carries. `number` counts the client's calls, and says which of them a notice is about."""

    number: int
    body: Call | Notice


# Notices


class Joining(Notice):
    """From a worker, once it has proved that it knows the secret. `rank` is its rank on its own machine."""

    remote: bool
    rank: int


class ComfyStart(Record):
    """How the client's ComfyUI was started, so that a worker can start its own copy alike."""

    root: str
    arguments: dict[str, bool | int | float | str | None]
    fast: tuple[str, ...]  # the features of --fast
    dynamic: bool  # whether dynamic VRAM is on
    log_level: str  # of its console


class Welcome(Notice):
    """From the client, when all have joined: the worker's rank in the pool, and the name of the scratch folder."""

    rank: int
    scratch: str
    comfyui: ComfyStart | None = None  # None if the client runs outside ComfyUI


class Cancel(Notice):
    """From the client, to the ranks still at work on a call that it has given up."""


class Beat(Notice):
    """From every worker, four times a second."""

    ticks: int  # rises with any progress
    waiting: bool  # for another rank
    stuck: float  # seconds by which that wait has outlasted what its own card and the link explain


class Advanced(Notice):
    """From one worker, after each block loaded or step taken."""

    phase: str
    done: int
    total: int


class Preview(Notice):
    """From a stage's first rank after a step, if previews were asked for."""

    latents: "Tensor"
    latent_format: str


class Note(Notice):
    """From rank 0, for each warning that it logs."""

    text: str


class Done(Notice):
    """From a worker whose call has ended well."""

    reply: Any  # of the type that the call names


class Refused(Notice):
    """From a worker whose call has raised InputError. It stays usable."""

    text: str


class Aborted(Notice):
    """From a worker whose call has ended on a `Cancel`. It stays usable."""


class Failed(Notice):
    """From a worker whose call has raised anything else. The client closes the pool."""

    text: str
    echo: bool  # an exchange broke, so the cause is most likely on another rank


class Gone(Notice):
    """From the client's reading thread, on behalf of a worker whose channel has closed."""


# Starting a pool, in this order


class About(Record):
    """What a worker says of itself, in reply to `Introduce`."""

    device: str
    pid: int
    versions: dict[str, str]
    name: str  # of the card or CPU
    card: str  # the same for ranks that share their memory
    backends: tuple[str, ...]  # of torch.distributed, which some builds lack
    dtype: str  # the best that it runs


class Introduce(Call[About]):
    """To every rank, as its first call. The worker imports torch for it."""

    phase = Phase.START


class Rendezvous(Record):
    """Where the ranks meet, in reply to `OpenRendezvous`."""

    address: str  # of torch.distributed's store, or the name of the shared memory
    port: int = 0


class OpenRendezvous(Call[Rendezvous]):
    """To rank 0, once the ranks' versions are known to agree, for each link that is to be tried."""

    phase = Phase.LINK
    backend: str  # shared, nccl or gloo
    size: int


class Speeds(Record):
    """What a rank has measured, in reply to `Connect`."""

    flops: float
    near: LinkSpeed  # inside its machine
    far: LinkSpeed  # across all machines
    upload: float  # bytes a second from RAM to its device


class Connect(Call[Speeds]):
    """To every rank: leave any link, join this one, and check and measure it. Uses collectives."""

    phase = Phase.LINK
    rendezvous: Rendezvous
    hosts: tuple[str, ...]  # by rank
    backend: str
    environment: dict[str, str]


# Memory and files, for both routes


class DeviceMemory(Record):
    """The bytes of a rank's device, in reply to `Status`."""

    free: int
    total: int
    ours: int  # not free, but this rank could use them again
    held: int  # by models, between jobs
    models: tuple[str, ...]  # as the user calls them
    pinned: int  # of RAM, for streaming weights


class Status(Call[DeviceMemory]):
    """To every rank, before planning and whenever memory has changed hands."""

    phase = Phase.LOAD


class Compare(Call[None]):
    """To the ranks of other machines, before a job. They refuse it if their files differ."""

    phase = Phase.LOAD
    fingerprints: dict[str, str]  # by path


class Discard(Call[None]):
    """To one rank of each machine, after a load that used scratch files: delete them."""

    phase = Phase.LOAD


class EndJob(Call[None]):
    """To every rank, after a job: forget it, and keep the weights."""

    phase = Phase.LOAD


class Free(Call[None]):
    """To the ranks on one card, when ComfyUI needs room there: take about that many bytes of weights off it."""

    phase = Phase.LOAD
    size: float


class Unload(Call[None]):
    """To every rank, when the user or ComfyUI wants the memory back."""

    phase = Phase.LOAD

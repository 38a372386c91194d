"""A model, its stages and the link between ranks, as the planner sees them: plain numbers. No torch."""

from dataclasses import dataclass

from .specs import Lora

PLACEMENTS = ("replicate", "shard", "offload")  # where weights can live


@dataclass(frozen=True)
class Shape:
    """A transformer, as far as time and memory depend on it."""

    heads: int
    head_width: int
    blocks: int
    matrices: float  # weights that one token meets in one block, in units of width²
    activations: float  # values alive for one token at a block's peak, in units of width
    whole: float = 0.0  # values that every rank holds for every token, in units of width
    beside: float = 0.0  # those of `matrices` that run during the exchange
    context: int = 0  # tokens of a prompt that stays whole, whose keys and values each block works out
    merges: bool = True  # whether its attention kernel gives the log-sum-exp, without which a ring cannot merge results
    host: float = 0.0  # seconds of Python for a block, where ComfyUI calls the workers for each forward

    @property
    def width(self) -> int:
        return self.heads * self.head_width


@dataclass(frozen=True)
class Work:
    """A stage, as far as it can be known before any worker starts."""

    name: str
    tokens: int
    branches: int
    steps: int
    batch: int = 1
    transformer: str = "transformer"
    loras: tuple[Lora, ...] = ()  # bound for this stage alone
    activations: float = 0.0  # on top of the shape's, as when each token has its own timestep
    kind: str = ""  # all else that bears on a step's time, such as patches
    may_take_turns: bool = False  # whether blocks may run on parts of a rank's tokens in turn


@dataclass(frozen=True)
class Sizes:
    """Bytes of a model as the workers would hold it under one placement."""

    outside: int  # in no block
    blocks: int
    largest_block: int
    largest_unpacked: int  # values of the largest weight that is dequantised for each call


@dataclass(frozen=True)
class LinkSpeed:
    bandwidth: float  # bytes a second that one rank sends while all are sending
    latency: float  # seconds for an exchange of nothing

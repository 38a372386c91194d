"""How a family says what is cut, what is gathered and which attentions see sharded keys. Data only.

Modules are named by patterns in which `*` is any one name and `-1` the last of a list; "" is the model itself.
An attention that the plan does not name has whole keys and runs untouched.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    """Cuts an argument (by name) or an output (by position) down to this rank's shard of a stream.

    None and tensors without that dimension pass through; lists are cut item by item.
    """

    module: str
    what: str | int
    stream: str
    dim: int = 1
    mask: bool = False  # a [batch, tokens] key mask, which attention needs whole


@dataclass(frozen=True)
class Gather:
    """Joins the shards of a module's output."""

    module: str
    stream: str


@dataclass(frozen=True)
class Attend:
    """An attention whose keys are the shards of `streams`, in that order."""

    module: str
    streams: tuple[str, ...]
    whole_queries: bool = False
    unless: str = ""  # a keyword argument that, when true, makes the module skip its attention


@dataclass(frozen=True)
class Beside:
    """A linear layer and its activation that run before an attention, but are not read until after it.

    They are put off until that attention's exchange has started, which hides the exchange behind them.
    """

    module: str
    linear: str
    activation: str


@dataclass(frozen=True)
class Share:
    """Linear layers that every rank would run on the same whole prompt. A model may lack some of them.

    Where the layout says `share_context`, each runs them on a part, and they exchange the results.
    """

    module: str
    linears: tuple[str, ...]


Plan = tuple[Cut | Gather | Attend | Beside | Share, ...]

"""Whether the cards beside ComfyUI's own work on waiting jobs. Only this file names ahead/, which may be absent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....common.package import PACKAGE, ROOT
from ....common.specs import Parallel
from ...protocol import Json
from ...seams import Feature, Outdated
from . import features, notices
from .jobs import MAX_PROMPTS


class Ran(NamedTuple):
    """Of a job that had one card, while the others had other jobs."""

    card: str
    ahead: bool  # whether it ran before its turn, on a helper


class OtherCards:
    """As they are while jobs go one at a time."""

    def may_split(self) -> bool:
        """Whether the running node may use the workers. Ask before each sampler and each call of a VAE."""
        return True

    def unload(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def status(self) -> Json:
        return None


_IN_FORCE = [OtherCards()]
_RAN: dict[str, Ran] = {}  # by prompt, the latest last


def now() -> OtherCards:
    return _IN_FORCE[-1]


def note(prompt_id: str, where: Ran) -> None:
    _RAN[prompt_id] = where
    if len(_RAN) > MAX_PROMPTS:
        del _RAN[next(iter(_RAN))]


def ran(prompt_id: str) -> Ran | None:
    return _RAN.get(prompt_id)


@contextmanager
def working_ahead(parallel: Parallel) -> Iterator[None]:
    """Enter it while the switch is on."""
    with ExitStack() as stack:
        stack.callback(notices.withdraw, Feature.AHEAD)
        is_there = (ROOT / "parallel" / "ahead" / "messages.py").is_file()
        if switch := is_there and features.load(Feature.AHEAD, f"{PACKAGE}.ahead.client.switch"):
            try:
                _IN_FORCE.append(stack.enter_context(switch.switched_on(parallel)))
                stack.callback(_IN_FORCE.pop)
            except Outdated:  # in a seam that it shares with another feature
                notices.post(Feature.AHEAD, str(Outdated(Feature.AHEAD, "how it runs a node")))
        yield

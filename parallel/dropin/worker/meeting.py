"""The ranks of a forward meet before every block, so that all stop together on a cancel or an error.

A rank that has raised goes to the next meeting at once. If all come, having made the same exchanges, none is left
waiting and the pool stays usable.
"""

import logging
import traceback
from collections import deque
from datetime import timedelta

import torch

from ...common.errors import Cancelled, LinkError, Trouble
from ...context.exchange import Group
from ...context.split.tensor import Scope, WouldGather
from ...pool.worker.rank import Rank
from ..messages import Failure
from ..pickles import UnsentError, pack_at_fault

log = logging.getLogger(__name__)
END = -1  # in place of a block's number
_PATIENCE = timedelta(seconds=5)  # of a rank that has raised


class ForwardStopped(Trouble):
    """The ranks have met and agreed to give this forward up."""


class Meeting:
    def __init__(self, scope: Scope, group: Group, rank: Rank, in_step: bool) -> None:
        """The group is on the host, so meeting costs no sync with the device.

        Ranks that are `in_step` make the same exchanges. With NCCL, one that has not would leave a card spinning.
        """
        self._in_step = in_step
        self._group = group
        self.scope = scope
        self._rank = rank
        self._exchanges = group.traffic.exchanges
        self._queued: deque[torch.cuda.Event] = deque()

    def before(self, block: int, is_touched: bool = False) -> bool:
        """Gives whether any rank has found that a patch has touched the block."""
        if self._rank.device.type == "cuda":
            # Left to itself the host queues dozens of blocks, and a cancel would wait for them all.
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > 1:
                self._queued.popleft().synchronize()
        self._rank.connection.tick()
        cancelled, failed, last, minus_first, touched = self._meet(
            self._rank.connection.cancelled(), False, block, is_touched, None
        )
        if cancelled:
            raise Cancelled
        if failed:
            raise ForwardStopped("")  # the rank that has raised says why
        if last != -minus_first:
            raise ForwardStopped("its guidance branches run different blocks, which sharded weights do not allow")
        return bool(touched)

    def after(self, error: Exception) -> Failure:
        """Raises the error unless the other ranks have stopped too."""
        if isinstance(error, Cancelled | LinkError):
            raise error
        if not isinstance(error, ForwardStopped):
            try:
                self._meet(False, True, END, False, _PATIENCE)
            except LinkError:
                raise error from None
        return failure_from(error)

    def _meet(self, cancelled: bool, failed: bool, block: int, touched: bool, patience: timedelta | None) -> list[int]:
        made = self._group.traffic.exchanges - self._exchanges
        mine = [cancelled, failed, block, -block, touched, made, -made]
        *largest, most, minus_least = self._group.largest(mine, patience)
        any_failed = largest[1]
        if (any_failed or self._in_step) and most != -minus_least:
            raise LinkError("the ranks stopped at different places")
        return largest


def describe(error: BaseException) -> str:
    log.info("%s", "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def failure_from(error: Exception) -> Failure:
    if isinstance(error, Trouble):
        return Failure(str(error), None if error.packs is None else list(error.packs))
    if isinstance(error, WouldGather):
        return Failure(f"it has an operation that Lockstep cannot share among GPUs ({error})")
    if isinstance(error, UnsentError):
        reason = f"one of its patches uses something that cannot be sent to another process ({error})"
        return Failure(reason, [error.pack] if error.pack else [])
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    pack = None if isinstance(error, torch.OutOfMemoryError) else pack_at_fault(reversed(frames))
    return Failure(f"it does not run on the workers ({describe(error)})", [pack] if pack else None)

"""The ranks of a forward meet before every block, so that all stop together on a cancel or an error.

A rank that has raised goes to the next meeting at once. If all come, having made the same exchanges, none is left
waiting and the pool stays usable.
"""

from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch

from ...common.errors import Cancelled, LinkError
from ...context.exchange import Group

END = -1  # in place of a block's number
_PATIENCE = timedelta(seconds=5)  # of a rank that has raised


class ForwardStopped(Exception):
    """The ranks have met and agreed to give this forward up."""


class Meeting:
    def __init__(self, group: Group, device: torch.device, cancelled: Callable[[], bool], in_step: bool) -> None:
        """The group is on the host, so meeting costs no sync with the device.

        Ranks that are `in_step` make the same exchanges. With NCCL, one that has not would leave a card spinning.
        """
        self._in_step = in_step
        self._group = group
        self._device = device
        self._cancelled = cancelled
        self._exchanges = group.traffic.exchanges
        self._queued: deque[torch.cuda.Event] = deque()

    def before(self, block: int, is_touched: bool = False) -> bool:
        """Gives whether any rank has found that a patch has touched the block."""
        if self._device.type == "cuda":
            # Left to itself the host queues dozens of blocks, and a cancel would wait for them all.
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > 1:
                self._queued.popleft().synchronize()
        cancelled, failed, last, minus_first, touched = self._meet(self._cancelled(), False, block, is_touched, None)
        if cancelled:
            raise Cancelled
        if failed:
            raise ForwardStopped
        if last != -minus_first:
            raise ForwardStopped("its guidance branches run different blocks, which sharded weights do not allow")
        return bool(touched)

    def after_error(self) -> bool:
        """Whether the other ranks have stopped too."""
        try:
            self._meet(False, True, END, False, _PATIENCE)
        except LinkError:
            return False
        return True

    def _meet(self, cancelled: bool, failed: bool, block: int, touched: bool, patience: timedelta | None) -> list[int]:
        made = self._group.traffic.exchanges - self._exchanges
        mine = [cancelled, failed, block, -block, touched, made, -made]
        *largest, most, minus_least = self._group.largest(mine, patience)
        any_failed = largest[1]
        if (any_failed or self._in_step) and most != -minus_least:
            raise LinkError("the ranks stopped at different places")
        return largest

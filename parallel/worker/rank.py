"""What all of a worker's calls share: its number, device, groups and resident models."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..common.errors import Cancelled
from ..context.exchange import Groups
from .connection import Connection
from .residents import Residents


class Rank:
    def __init__(self, connection: Connection, number: int) -> None:
        self.connection, self.number, self.groups = connection, number, Groups()
        found = (
            f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if connection.remote and torch.cuda.is_available() else "cpu"
        )
        self.device = torch.device(os.environ.get("LOCKSTEP_DEVICE", found))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        connection.waiting = lambda: self.groups.traffic.waiting
        self.residents = Residents(self.device, connection.tick)

    def check(self) -> None:
        """Marks progress, and stops on a cancel. Only for calls without collectives."""
        self.connection.tick()
        if self.connection.cancelled():
            raise Cancelled

    def here(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def counts(self, forwards: int, tokens: int) -> dict[str, Any]:
        """For the report, of the present call."""
        traffic = self.groups.traffic
        return {"exchanges": traffic.exchanges, "bytes": traffic.bytes, "forwards": forwards, "tokens": tokens}

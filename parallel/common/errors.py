"""The ways in which a job can end without a result. Every message is written for the user."""

from typing import Literal


class LockstepError(RuntimeError):
    """Base of all of Lockstep's errors."""


class InputError(LockstepError, ValueError):
    """The job was refused as given. Nothing is lost, and the pool stays warm."""


class TooLarge(InputError):
    """A message cannot be sent for its size."""


class WorkerError(LockstepError):
    """A worker died, raised or stalled. The next job starts a new pool."""


class WorkerKilled(WorkerError):
    """A worker was ended from outside, which says nothing against starting another."""


class LinkError(WorkerError):
    """An exchange between ranks failed, which is most often the echo of a fault on another rank."""


class Trouble(Exception):
    """A model of ComfyUI's cannot run on the ranks. The message completes "because", in the user's words."""

    def __init__(self, reason: str, source: Literal["", "patch"] = "") -> None:
        """`source` is the kind of node that it may come from."""
        super().__init__(reason)
        self.source = source


class Cancelled(LockstepError):
    """The user cancelled the job."""

    def __init__(self) -> None:
        super().__init__("The job was cancelled.")

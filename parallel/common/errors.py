"""The ways in which a job can end without a result. Every message is written for the user."""

from collections.abc import Collection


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

    def __init__(self, reason: str, packs: Collection[str] | None = None) -> None:
        """If a node is the cause, `packs` are the top modules that it may be from. With none, it may be any."""
        super().__init__(reason)
        self.packs = packs


class Cancelled(LockstepError):
    """The user cancelled the job."""

    def __init__(self) -> None:
        super().__init__("The job was cancelled.")

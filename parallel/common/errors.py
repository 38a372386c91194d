"""The ways in which a job can end without a result. Every message is written for the user."""


class LockstepError(RuntimeError):
    """Base of all of Lockstep's errors."""


class InputError(LockstepError, ValueError):
    """The job was refused as given. Nothing is lost, and the pool stays warm."""


class WorkerError(LockstepError):
    """A worker died, raised or stalled. The next job starts a new pool."""


class LinkError(WorkerError):
    """An exchange between ranks failed, which is most often the echo of a fault on another rank."""


class Cancelled(LockstepError):
    """The user cancelled the job."""

    def __init__(self) -> None:
        super().__init__("The job was cancelled.")

"""The calls that bring a model to the workers and run it there."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ....common.errors import InputError, TooLarge, Trouble, WorkerError
from ....common.watcher import Watcher
from ....pool.client.loading import compare_files
from ....pool.client.run import Run
from ....pool.messages import Call, Reply
from ... import messages
from ...abilities import unfit_dtypes
from ...changes.code import Address
from .storages import Storages

_UPLOAD = 256 * 2**20  # bytes in one message, about
Ran = TypeVar("Ran", messages.Forwarded, messages.TilesDone, messages.BandDone)


class Workers:
    """The pool, for one run. Its methods raise Trouble."""

    def __init__(self, run: Run, device: torch.device) -> None:
        """`device` is ComfyUI's own."""
        self._run = run
        self.delivered: set[str] = set()
        self.are_near = not any(peer.host for peer in run.pool.supervisor.peers)  # all on this machine
        self.speaker = 0  # a rank that has taken part in the last forward
        self._device = device
        # Whether the ranks' devices give the random numbers that ComfyUI's own does
        if device.type == "cuda":
            self.draws_alike = {rank.name for rank in run.pool.ranks} == {torch.cuda.get_device_name(device)}
        else:
            self.draws_alike = {rank.device for rank in run.pool.ranks} == {device.type}
        self.tell(messages.ImportComfyUI())

    def unfit_for(self, dtype: torch.dtype) -> frozenset[int]:
        """The ranks whose cards ComfyUI would not give that dtype, unless the user has forced it on its own."""
        pool = self._run.pool
        if not pool.unfit_dtypes:
            pool.unfit_dtypes.extend(self.call(messages.UnfitDtypes()))
        unfit = frozenset(rank for rank, dtypes in enumerate(pool.unfit_dtypes) if str(dtype) in dtypes)
        return frozenset() if str(dtype) in unfit_dtypes(self._device) else unfit

    def call(self, call: Call[Reply], ranks: Iterable[int] | None = None) -> list[Reply]:
        try:
            return self._run.call(call, ranks)
        except TooLarge as error:
            raise Trouble(str(error)) from None

    def tell(self, call: Call[str]) -> None:
        """For a call whose reply is the trouble."""
        for trouble in filter(None, self.call(call)):
            raise Trouble(trouble)

    def run_model(self, call: Call[Ran], phase: str) -> list[Ran]:
        with self._run.timed(phase):
            replies = self.call(call)
        for failure in (reply.failure for reply in replies if reply.failure and reply.failure.reason):
            raise Trouble(failure.reason, failure.packs)
        return replies

    def are_alive(self) -> bool:
        return self._run.pool.supervisor.alive()

    def fetch(self, key: str) -> Tensor:
        """Fetches a patch tensor. A cancel does not stop that."""
        if not self.are_alive():
            raise WorkerError("They have ended.")
        tensor = self._run.pool.supervisor.call(messages.FetchPatchTensor(key, self.speaker), Watcher())[self.speaker]
        assert tensor is not None
        return tensor

    def begin(self) -> None:
        self.delivered = set.intersection(*map(set, self.call(messages.BeginRun())))

    def deliver(self, key: str, pickled: messages.Pickled, storages: Storages) -> None:
        stretches = storages.stretches()
        if remote := [peer.rank for peer in self._run.pool.supervisor.peers if peer.host]:
            self._upload(stretches, storages, remote)
        self.tell(messages.Deliver(key, pickled, stretches))
        self.delivered.add(key)

    def _upload(self, stretches: Sequence[messages.StoragePlace], storages: Storages, ranks: Sequence[int]) -> None:
        """Other machines map a file if they have the same under the same path. They are sent all else."""
        files = {stretch.source for stretch in stretches if stretch.source.is_file}
        theirs = {source for source in files if self._all_have(source.name)}
        waiting: dict[int, Tensor] = {}
        for number, stretch in enumerate(stretches):
            if stretch.source not in theirs:
                waiting[number] = storages.bytes_of(number)
            if number == len(stretches) - 1 or sum(map(len, waiting.values())) > _UPLOAD:
                self.call(messages.Upload(waiting), ranks)
                waiting = {}

    def _all_have(self, path: str) -> bool:
        try:
            compare_files(self._run, [path])
        except InputError:
            return False
        return True

    def describe(self, addresses: Sequence[Address]) -> list[str]:
        known = self._run.pool.fresh_code
        if new := [address for address in addresses if address not in known]:
            known.update(zip(new, self.call(messages.DescribeCode(new))[0], strict=True))
        return [known[address] for address in addresses]

"""One run of a sampler or a VAE, as a transaction on ComfyUI's own objects.

    commit   makes the changes that a forward has made on the workers
    abort    drops a forward, and says whether all is now as it was before it
    leaving it with an error rewinds: all is as it was before the run, so that ComfyUI can run that from its start

The workers undo each forward themselves, but for its writes to the patch tensors that they keep.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...common.aliases import Patcher
from ...common.errors import Trouble
from ...common.heap import paused_collector
from ..changes.contents import Holder, holder_of
from ..changes.snapshots import Snapshot, generators, reachable
from ..changes.writes import ChangeReader, Description, UnsendableChange
from ..messages import CheckWeights
from .transfer.foreign import is_foreign
from .transfer.model_parts import ModelParts
from .transfer.patch_tensors import PatchTensors
from .transfer.sent_model import PackedState, SentModel
from .transfer.weight_backup import WeightBackup
from .transfer.workers import Workers

_TENSOR_BYTES = 64 * 2**20  # of the patches' tensors, the smallest are copied up to this
_CHECKED_FORWARDS = 2
_WEIGHTS_CHANGE = "a node changes its weights while it samples"


class Transaction:
    def __init__(self, workers: Workers, patcher: Patcher, role: str, dynamic: bool) -> None:
        self._workers = workers
        self._patcher = patcher
        self._role = role
        self.is_dynamic = dynamic
        self.parts = ModelParts(patcher.model, patcher, role, patcher.load_device)
        self.patch_tensors = PatchTensors(workers.fetch)
        self.sent: SentModel | None = None
        self.commits = 0
        self._rewinding = ExitStack()  # the latest snapshot goes back first
        self._remembered: set[int] = set()
        self._backup: WeightBackup | None = None
        self._is_spoilt = False
        self._is_unchecked = False  # whether a patch may have written to the workers' weights unnoticed

    @paused_collector()
    def remember(self, roots: Iterable[Any]) -> None:
        """For a run in which nodes get a turn. They may change the model, its code, and what the roots lead to."""
        self._backup = WeightBackup(self._patcher.model, self.parts)
        self._rewinding.callback(self._backup.restore)
        reach = self.parts.history.reach
        reach.edits(self.parts.classes, self._workers.describe)
        roots = [*roots, *generators(self._patcher.load_device)]
        found = reachable(roots, (), (nn.Module, ModelPatcher, logging.Logger), with_tensors=True, is_packs=is_foreign)
        self._remember([*self.parts.holders, *reach.holders(), *_within_the_budget(found)])

    def _remember(self, holders: Iterable[Holder]) -> None:
        new = {id(holder.value): holder for holder in holders if id(holder.value) not in self._remembered}
        self._remembered |= new.keys()
        self._rewinding.callback(Snapshot(new.items()).restore)

    def open(self) -> SentModel:
        """Sends the model as it is now. Raises Trouble."""
        self.follow_weights()
        self.sent = SentModel(self._workers, self.parts, self._patcher, self._role, self.is_dynamic)
        return self.sent

    def forget_sent(self) -> None:
        self.parts.history.reach.end_run()
        self.sent = None

    def follow_weights(self) -> None:
        """If a node has changed weights, the model must be sent again. Raises Trouble if that would not match stock."""
        if not (self.sent.weights_changed() if self.sent else self.parts.weights.changed()):
            return
        patcher = self._patcher
        self.forget_sent()
        if patcher.is_dynamic():  # stock's layers would go on with their copies on the card, for as long as those stay
            self._is_spoilt = self.commits > 0
        elif self._backup:  # stock's weights would have their LoRAs in them
            self._is_spoilt = any(
                map(self._backup.has_changed, set(patcher.patches).union(*patcher.hook_patches.values()))
            )
        if self._is_spoilt or self._has_lost_a_write():
            raise Trouble(_WEIGHTS_CHANGE, packs=())
        self.parts = ModelParts(patcher.model, patcher, self._role, patcher.load_device)

    def checks_weights(self, state: PackedState) -> bool:
        """Whether the workers are to look at their weights after that call. Most patches write at once, or never."""
        self._is_unchecked |= state.has_foreign_code and self.commits >= _CHECKED_FORWARDS
        return self.commits < _CHECKED_FORWARDS

    def _has_lost_a_write(self) -> bool:
        """Whether the workers' weights have one that ComfyUI's lack, or can no longer say."""
        if self._is_unchecked and self._workers.are_alive():
            self._is_unchecked = not all(self._workers.call(CheckWeights()))
        return self._is_unchecked

    def commit(self, writes: list[Description], state: PackedState) -> str:
        """Makes all of the changes, or none. It then names the one that cannot be made here."""
        assert self.sent
        known = self.sent.numbered(state)
        try:
            changes = ChangeReader(known, self.patch_tensors.stand_in, self._patcher.load_device).changes(writes)
        except UnsendableChange as unsendable:
            return str(unsendable)
        for value in map(known, changes):
            if isinstance(value, torch.Generator) and not self._workers.draws_alike:
                return "random numbers, which come out otherwise on another kind of card"
            if isinstance(value, Tensor) and self.sent.has_views_of(value, state):
                return "a part of another tensor"
        holders = [self.sent.holders.get(number) or holder_of(known(number)) for number in changes]
        self._remember(filter(None, holders))
        for holder, change in zip(holders, changes.values(), strict=True):
            assert holder
            holder.write(change)
        self.commits += 1
        return ""

    def abort(self) -> bool:
        """If this is false, the run must start again."""
        self.forget_sent()
        return not (self._is_spoilt or self.patch_tensors.keys or self._has_lost_a_write())

    def keeping_layers(self, load: Callable[[], None]) -> None:
        """Loading would undo what nodes have done to the layers since the run began."""
        layers = Snapshot(enumerate(self.parts.holders[1:]))
        load()
        layers.restore()

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        """A run that ends well gets its patch tensors back from the workers. Any other is rewound."""
        self.forget_sent()
        with self._rewinding:
            if error is None:
                if self._has_lost_a_write():
                    raise Trouble(_WEIGHTS_CHANGE, packs=())
                self.patch_tensors.fetch_all()
                self._rewinding.pop_all()


def _within_the_budget(holders: Iterable[Holder]) -> list[Holder]:
    sizes = {holder: holder.value.nbytes if isinstance(holder.value, Tensor) else 0 for holder in holders}
    totals = zip(sorted(sizes, key=sizes.__getitem__), accumulate(sorted(sizes.values())), strict=True)
    return [holder for holder, total in totals if total <= _TENSOR_BYTES]

"""A worker's copies of ComfyUI's objects, for one run. ../client/transfer/sent_model.py is the other end."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...common.aliases import Options, Patcher
from ...context.split.recipe import tensors_in
from ..changes.code import Edit, edited
from ..changes.contents import ITEMS, Change, Holder, LayerHolder, holder_of
from ..changes.snapshots import Snapshot, generators, reachable
from ..changes.writes import ChangeDescriber, Description
from ..messages import Pickled
from ..pickles import Unsent, refuse
from .unpacking import Surroundings, Unpacker

RemovableHandle.next_id += 2**32  # so that a hook which is added here takes the place of none that was sent


class PatcherView:
    """What a patch may ask of a MODEL that it holds. The rest of ComfyUI's patcher is not sent."""

    _ANSWERED = ("model", "load_device", "offload_device", "is_dynamic", "model_size", "model_dtype")

    def __init__(self, patcher: Patcher, least: Callable[[int], int]) -> None:
        """`least` gives the smallest of the ranks' figures, so that a choice by free memory is the same on all."""
        vars(self).update({name: getattr(patcher, name) for name in self._ANSWERED})
        vars(self)["get_free_memory"] = lambda device: least(int(patcher.get_free_memory(device)))

    def __getattr__(self, name: str) -> Any:
        refuse(f"the MODEL's {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"the MODEL's {name}")


@dataclass
class UnpackedCall:
    """One call of a model, while the objects are as ComfyUI's process has them."""

    options: Options
    rest: Any
    edits: list[Edit]
    blocks_run_node_code: bool  # whether they may
    has_foreign_code: bool  # there, or in any patch
    changed: list[Any]  # the known objects that are not as they were when the run began
    objects: list[Any]  # that only this call has
    before: Snapshot  # of those two
    touched: list[int] | None = None  # the known objects that must be restored, if that has been worked out


class ReceivedObjects:
    def __init__(self, device: torch.device, earlier: "ReceivedObjects | None" = None) -> None:
        """An earlier one of the same run passes its conditioning and patch tensors on."""
        self.around = Surroundings(device, known=generators(device))
        self._keys = itertools.count()
        if earlier:
            self.around.conditioning = earlier.around.conditioning
            self.around.patch_tensors = earlier.around.patch_tensors
            self._keys = earlier._keys
        self._generators = _holders(self.around.known, range(len(self.around.known)))
        self._baseline = Snapshot()
        self._bare: dict[int, Holder] = {}  # the layers that still wait for their attributes
        self._numbers: dict[int, int] = {}  # of the known objects, by their ids
        self._numbered = 0

    def add_layers(self, layers: Sequence[nn.Module], patcher: Patcher) -> None:
        first = len(self.around.known)
        self.around.known += layers
        self.around.patchers[first] = patcher
        self._bare |= {number: LayerHolder(layer, number == first) for number, layer in enumerate(layers, first)}

    def set_attributes(self, attributes: Pickled, adapt: Callable[[list[nn.Module]], None]) -> None:
        """Gives some of the layers their classes and attributes. What `adapt` then changes in them is this rank's."""
        unpacker = Unpacker(attributes, self.around)
        inner = unpacker.load()
        contents = unpacker.load() | inner  # the root comes first
        objects, watched = unpacker.load()
        holders = {number: self._bare.pop(number) for number in contents}
        for number, holder in holders.items():
            holder.write(Change(contents[number], list(holder.read().keys() - contents[number].keys())))
        adapt([holder.value for holder in holders.values()])
        first = len(self.around.known)
        self.around.known += objects
        self._baseline.add([*holders.items(), *_holders(self.around.known, [first + place for place in watched])])

    def restore(self) -> None:
        """Call it after loading or unpacking, which may have changed layers or a pack's globals."""
        self._baseline.restore()

    @contextmanager
    def unpacked(self, pickled: Pickled) -> Iterator[UnpackedCall]:
        """Afterwards, all is as it was when the run began."""
        unpacked = None
        try:
            unpacked = self._unpack(pickled)
            with edited(unpacked.edits):
                yield unpacked
        finally:
            self._baseline.restore(unpacked.touched if unpacked else None)

    def writes(self, unpacked: UnpackedCall) -> dict[int, Change]:
        """What the call has changed. Call it last within `unpacked`."""
        if Unsent.used:
            raise Unsent.used[0]
        since_start = self._baseline.changes()
        unpacked.touched = list(since_start)
        others = {number: change for number, change in since_start.items() if number not in unpacked.before.holders}
        return others | unpacked.before.changes()

    def describe(self, unpacked: UnpackedCall, writes: dict[int, Change]) -> list[Description]:
        """The writes as plain data for the reply. Raises UnsendableChange."""
        if not writes:
            return []
        own = _numbers((~place, value) for place, value in enumerate(unpacked.objects))
        known = self._known_numbers()
        patch_tensors = self.around.patch_tensors
        keys = {id(tensor): key for key, tensor in patch_tensors.items()}

        def store(tensor: Tensor) -> str:
            key = keys.get(id(tensor)) or f"patch tensor {next(self._keys)}"
            patch_tensors[key] = tensor
            return key

        return ChangeDescriber(lambda x: known.get(id(x), own.get(id(x))), store, self.around.device).changes(writes)

    @contextmanager
    def undoing(self, unpacked: UnpackedCall, roots: Sequence[Any]) -> Iterator[list[int]]:
        """Whatever code that is given the roots changes within this, other than tensors among them, is put back.

        The list that it gives then has a number for each such object.
        """
        given = set(map(id, tensors_in(roots)))
        holders = self._baseline.holders | unpacked.before.holders
        changes = [*self._baseline.changes().values(), *unpacked.before.changes().values()]
        attached = [item for change in changes for item in (*change.new.values(), *change.new.get(ITEMS, ()))]
        watched = {id(holder.value) for holder in holders.values()}
        found = reachable([*roots, *attached, *self.around.patch_tensors.values()], watched | given, with_tensors=True)
        snapshot = Snapshot(enumerate([*holders.values(), *found]))
        undone = list[int]()
        try:
            yield undone
        finally:
            undone += snapshot.restore()

    def _known_numbers(self) -> dict[int, int]:
        known = self.around.known
        self._numbers |= _numbers(enumerate(known[self._numbered :], self._numbered))
        self._numbered = len(known)
        return self._numbers

    def _unpack(self, pickled: Pickled) -> UnpackedCall:
        unpacker = Unpacker(pickled, self.around)
        changes, edits, options, _ = unpacker.load()
        objects, places = unpacker.load()
        rest, drawing, blocks_run_node_code, has_foreign_code = unpacker.load()
        Unsent.used.clear()  # of those that only unpacking has touched
        holders = {number: self._baseline.holders[number] for number in changes if number in self._baseline.holders}
        holders |= dict(self._generators)
        for number, holder in holders.items():
            holder.write(drawing.get(number) or changes[number])
        own = [(~place, holder) for place, holder in _holders(objects, places)]
        changed = [self.around.known[number] for number in changes]
        before = Snapshot([*holders.items(), *own])
        return UnpackedCall(options, rest, edits, blocks_run_node_code, has_foreign_code, changed, objects, before)


def _holders(objects: Sequence[Any], places: Iterable[int]) -> list[tuple[int, Holder]]:
    found = [(place, holder_of(objects[place])) for place in places]
    return [(place, holder) for place, holder in found if holder]


def _numbers(objects: Iterable[tuple[int, Any]]) -> dict[int, int]:
    """By the objects' ids. A module's globals go by the number of one of its functions."""
    numbers = {}
    for number, value in objects:
        numbers[id(value)] = number
        if type(value) is FunctionType:
            numbers[id(value.__globals__)] = number
    return numbers

"""Keeps the workers' copy of a model and of its patches equal to ComfyUI's own, for one run.

ComfyUI's process holds the truth. Each call tells the workers what has changed since the run began. Each reply says
what the forward has changed, and the workers then undo that.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management as management
import torch
from torch import Tensor, nn

from ....common.aliases import Options, Patcher
from ....common.heap import paused_collector
from ....common.survey import find_blocks
from ...changes.code import Edit
from ...changes.contents import CLASS, Change, holder_of
from ...changes.snapshots import Snapshot, generators
from ...changes.writes import Description
from ...messages import OpenModel, Pickled, SetAttributes
from ...pickles import Reference
from ..sizing import name_of
from .conditioning import ConditioningCache
from .foreign import is_foreign, packs_of, runs_node_code
from .model_parts import ModelParts
from .packing import Packer, Table, packing
from .storages import Storages
from .workers import Workers

_WEIGHT_PATCHES = ("patches", "force_cast_weights")  # attributes of the patcher


@dataclass(frozen=True)
class PackedState:
    """A pickle for one call, and the objects that only this pickle holds. Their numbers are -1, -2 and so on."""

    pickled: Pickled
    objects: list[Any]
    has_foreign_code: bool


class SentModel:
    def __init__(self, workers: Workers, parts: ModelParts, patcher: Patcher, role: str, dynamic: bool) -> None:
        self._workers = workers
        self._patcher = patcher
        self._device = patcher.load_device
        self._table = Table()
        self._snapshot = Snapshot()
        self.holders = self._snapshot.holders  # of the objects that both ends know, by their numbers
        self._table.add(generators(self._device))
        self._generators = list(map(holder_of, self._table.objects))
        self._reach = parts.history.reach
        self._all_parts: list[ModelParts] = []  # the model's, and those of any other that a patch holds
        self._roots: dict[int, int] = {}  # the number of each model, by its id
        self._code: list[Any] = [comfy.lora.calculate_weight, comfy.float.stochastic_rounding]
        self.packs: set[str] = set()  # whose code has been sent
        workers.begin()
        with packing("the model", self.packs), paused_collector():
            self.digest = self._open(parts, role, name_of(patcher), dynamic)
        root = self._roots[id(patcher.model)]
        self._layers = range(root + (role == "model"), root + len(parts.layers))  # those that the workers run
        self.layers_run_node_code = False  # once they may, that holds for the rest of the run
        self._blocks_run_node_code = False
        self._in_blocks = {id(layer) for _, block in find_blocks(patcher.model) for layer in block.modules()}
        for number in self._layers:
            self._note_layer(number, self._snapshot.contents[number])
        self._note_edits(self.edits())

    def _open(self, parts: ModelParts, role: str, name: str, dynamic: bool = False) -> str:
        """Gives a digest of the model's weights and its layers' attributes.

        The root's are left out. They bear on no block, and hold the noise schedule, which nodes often make anew.
        """
        self._all_parts.append(parts)
        key = f"{parts.history.identity} {parts.key} {dynamic}"
        if key not in self._workers.delivered:
            self._workers.deliver(key, parts.skeleton(), parts.storages)
        numbers = self._table.add(parts.layers)
        self._roots[id(parts.layers[0])] = numbers.start
        self._table.references |= parts.references(numbers.start)
        self._snapshot.add(zip(numbers, parts.holders, strict=True))
        self._workers.tell(OpenModel(role, parts.history.identity, name, key, dynamic))
        packer = Packer(self._device, self._table, self._model_of)
        contents = [self._snapshot.contents[number] for number in numbers]
        root = {numbers.start: contents[0]}
        inner = dict(zip(numbers[1:], contents[1:], strict=True))
        packer.passing = set(map(id, [root, inner, *contents]))
        packer.dump_and_number(inner)
        digest = hashlib.sha256(key.encode() + packer.pickled().pickle).hexdigest()
        packer.dump_and_number(root)
        objects, watched = packer.dump_numbered()
        self._workers.tell(SetAttributes(packer.pickled(), digest))
        first = self._table.add(objects).start
        self._snapshot.add((first + place, holder) for place, holder in watched)
        self._code += [*parts.classes, *packer.code]
        return digest

    def _model_of(self, value: Any) -> Reference | None:
        """Another model that a patch holds is opened when it is first met."""
        is_patcher = not isinstance(value, nn.Module)
        model = value.model if is_patcher else value
        if id(model) not in self._roots:
            patchers = [value] if is_patcher else [x for x in management.loaded_models() if x.model is model]
            if any(patcher.patches or patcher.object_patches for patcher in patchers):
                return None
            self._open(ModelParts(model, None, "helper", self._device), "helper", type(model).__name__)
        return "patcher" if is_patcher else "known", self._roots[id(model)]

    def _note_layer(self, number: int, contents: dict[str, Any]) -> None:
        layer = self._table.objects[number]
        if runs_node_code(contents, is_leaf=not layer._modules):
            self.layers_run_node_code = True
            self._blocks_run_node_code |= id(layer) in self._in_blocks

    def _note_edits(self, edits: list[Edit]) -> None:
        for owner, _, value in edits:
            if callable(value):
                self.layers_run_node_code = True
                self._blocks_run_node_code |= owner is not type(getattr(self._patcher.model, "diffusion_model", None))

    def weights_changed(self) -> bool:
        return any(parts.weights.changed() for parts in self._all_parts)

    def edits(self, more_code: Sequence[Any] = ()) -> list[Edit]:
        roots = [*self._code, *more_code]
        self._code = []
        self.packs |= packs_of(roots)
        return self._reach.edits(roots, self._workers.describe)

    def deliver(self, key: str, what: str, value: Any) -> str:
        """Sends something large that does not change, unless the workers hold it. Gives the key."""
        if key not in self._workers.delivered:
            with packing(what):
                storages = Storages()
                packer = Packer(self._device, storages=storages)
                packer.dump(value)
                storages.settle()
                self._workers.deliver(key, packer.pickled(), storages)
        return key

    def deliver_patches(self) -> str:
        patcher = self._patcher
        patches = {name: getattr(patcher, name) for name in _WEIGHT_PATCHES}
        key = f"patches {patcher.patches_uuid if patcher.patches else None} {patcher.force_cast_weights}"
        return self.deliver(key, "a LoRA or another change to its weights", patches)

    def edits_alone(self) -> Pickled:
        packer = Packer(self._device, self._table, self._model_of)
        with packing("a node pack's change to ComfyUI's code", self.packs):
            packer.dump(self.edits())
        return packer.pickled()

    def pack_state(
        self,
        options: Options,
        latents: Sequence[Tensor],
        rest: Any,
        conditioning: ConditioningCache | None = None,
        changing: Collection[int] = (),
    ) -> PackedState:
        """The workers report what a forward changes in the latents, and in what the options hold.

        `changing` are the ids of the tensors that are new in every step.
        """
        changes = self._snapshot.changes()
        for number in filter(self._layers.__contains__, changes):
            self._note_layer(number, self._snapshot.holders[number].read())
        classes = [change.new[CLASS] for change in changes.values() if CLASS in change.new]
        drawing = {number: Change(holder.read(), []) for number, holder in enumerate(self._generators) if holder}
        while True:  # a patch's code may reach edits, and those have code of their own
            edits = self.edits(classes)
            models = len(self._all_parts)
            self._note_edits(edits)
            packer = Packer(self._device, self._table, self._model_of, conditioning)
            packer.changing = set(changing)
            packer.passing = {id(options)}
            with packing("one of its patches", self.packs):
                packer.dump_and_number((changes, edits, options, tuple(latents)))
                objects, _ = packer.dump_numbered()
                has_foreign_code = self.layers_run_node_code or any(map(is_foreign, packer.code))
                packer.dump((rest, drawing, self._blocks_run_node_code, has_foreign_code))
            has_new_edits = packer.code and len(self.edits(packer.code)) != len(edits)
            if not has_new_edits and len(self._all_parts) == models:
                return PackedState(packer.pickled(), objects, has_foreign_code)

    def writes_matter(self, writes: list[Description], state: PackedState) -> bool:
        """Whether any code may read the writes. Some models note values in every forward, and never read them."""
        is_read = self._reach.is_read
        for number, new, gone in writes:
            if state.has_foreign_code or number not in self._layers or any(map(is_read, [*new, *gone])):
                return True
        return False

    def numbered(self, state: PackedState) -> Callable[[int], Any]:
        """Gives the object that a reply to that call means by a number."""
        return lambda number: self._table.objects[number] if number >= 0 else state.objects[~number]

    def has_views_of(self, tensor: Tensor, state: PackedState) -> bool:
        """The workers have a copy of each tensor, so a write to one does not show in its views there."""
        address = tensor.untyped_storage().data_ptr()
        others = [x for x in (*self._table.objects, *state.objects) if type(x) is Tensor and x is not tensor]
        in_weights = any(address in parts.storages.addresses for parts in self._all_parts)
        return in_weights or any(x.untyped_storage().data_ptr() == address and _overlap(tensor, x) for x in others)


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Of two views of a storage. A video and its sound lie side by side in one."""
    if one.dtype != other.dtype:
        return True
    marks = torch.zeros(one.untyped_storage().nbytes() // one.itemsize, dtype=torch.bool)
    marks.as_strided(one.shape, one.stride(), one.storage_offset()).fill_(True)
    return bool(marks.as_strided(other.shape, other.stride(), other.storage_offset()).any())

"""Keeps the workers' copy of a model and of its patches equal to ComfyUI's own, for one run.

ComfyUI's process holds the truth. Each call tells the workers what has changed since the run began. Each reply says
what the forward has changed, and the workers then undo that. So any forward can be thrown away, or be run by ComfyUI
instead.
"""

import hashlib
import logging
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import comfy.float
import comfy.lora
import comfy.model_management as management
import torch
from torch import Tensor, nn

from ....common.aliases import Options
from ....common.errors import LockstepError, Trouble
from ....common.heap import paused_collector
from ....common.survey import find_blocks
from ....pool.messages import Call
from ...code import Address, Edit
from ...contents import CLASS, Change, holder_of
from ...messages import OpenModel, Parcel, SetAttributes
from ...parcels import Reference
from ...patcher import Patcher
from ...snapshots import Snapshot, Undo, generators
from ...writes import ChangeReader, Description, UnsendableChange
from .foreign import is_foreign, is_patched
from .kept import KeptTensors
from .packing import Packer, Table
from .replica import Replica
from .storages import Storages

log = logging.getLogger(__name__)
_RAM = "Close other programs, or on Windows let the system manage the size of the page file"
_WEIGHT_PATCHES = ("patches", "force_cast_weights")  # attributes of the patcher


class ReceivingPool(Protocol):
    """The pool, for one run. Its methods raise Trouble."""

    delivered: set[str]
    draws_alike: bool  # whether the ranks' devices give the random numbers that ComfyUI's own does

    def begin(self) -> None: ...

    def deliver(self, key: str, parcel: Parcel, storages: Storages) -> None: ...

    def tell(self, call: Call[str]) -> None:
        """For a call whose reply is the trouble."""

    def describe(self, addresses: Sequence[Address]) -> list[str]: ...


@dataclass(frozen=True)
class PackedState:
    """A parcel for one call, and the objects that only this parcel holds. Their numbers are -1, -2 and so on."""

    parcel: Parcel
    objects: list[Any]
    has_foreign_code: bool


@contextmanager
def packing(what: str) -> Iterator[None]:
    try:
        yield
    except LockstepError:
        raise
    except OSError as error:
        raise Trouble(f"its weights cannot be shared with the workers ({error}). {_RAM}") from error
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError, LookupError) as error:
        log.info("Packing %s failed", what, exc_info=True)
        raise Trouble(f"{what} holds something that cannot be sent to another process", "patch") from error


class Mirror:
    def __init__(self, workers: ReceivingPool, patcher: Patcher, role: str, name: str, dynamic: bool = False) -> None:
        self._workers = workers
        self._patcher = patcher
        self._device = patcher.load_device
        self._table = Table()
        self._snapshot = Snapshot()
        self._table.add(generators(self._device))
        self._generators = list(map(holder_of, self._table.objects))
        self._replicas: list[Replica] = []
        self._roots: dict[int, int] = {}  # the number of each model, by its id
        self._code: list[Any] = [comfy.lora.calculate_weight, comfy.float.stochastic_rounding]
        workers.begin()
        with packing("the model"), paused_collector():
            self.digest = self._open(patcher.model, patcher, role, name, dynamic)
        self.main = self._replicas[0]
        root = self._roots[id(patcher.model)]
        self._layers = range(root + (role == "model"), root + len(self.main.layers))  # those that the workers run
        # Whether a node's code may run inside those. Once it may, that holds for the rest of the run.
        self.is_patched = False
        self._blocks_are_patched = False  # the same for the blocks alone
        self._in_blocks = {id(layer) for _, block in find_blocks(patcher.model) for layer in block.modules()}
        for number in self._layers:
            self._note_layer(number, self._snapshot.contents[number])
        self._note_edits(self.edits())

    def close(self) -> None:
        self.main.history.reach.end_run()

    def _open(self, model: nn.Module, patcher: Patcher | None, role: str, name: str, dynamic: bool = False) -> str:
        """Gives a digest of the model's weights and its layers' attributes.

        The root's are left out. They bear on no block, and hold the noise schedule, which nodes often make anew.
        """
        if patcher and not patcher.is_dynamic():
            patcher.unpin_all_weights()  # they are about to move, and ComfyUI's own card does not need them
        replica = Replica(model, patcher, role, self._device)
        self._replicas.append(replica)
        key = f"{replica.history.identity} {replica.key} {dynamic}"
        if key not in self._workers.delivered:
            self._workers.deliver(key, replica.skeleton(), replica.storages)
        numbers = self._table.add(replica.layers)
        self._roots[id(model)] = numbers.start
        self._table.references |= replica.references(numbers.start)
        self._snapshot.add(zip(numbers, replica.holders, strict=True))
        self._workers.tell(OpenModel(role, replica.history.identity, name, key, dynamic))
        packer = Packer(self._device, self._table, self._model_of)
        contents = [self._snapshot.contents[number] for number in numbers]
        root = {numbers.start: contents[0]}
        inner = dict(zip(numbers[1:], contents[1:], strict=True))
        packer.passing = set(map(id, [root, inner, *contents]))
        packer.dump_and_number(inner)
        digest = hashlib.sha256(key.encode() + packer.parcel().pickle).hexdigest()
        packer.dump_and_number(root)
        objects, watched = packer.dump_numbered()
        self._workers.tell(SetAttributes(packer.parcel(), digest))
        first = self._table.add(objects).start
        self._snapshot.add((first + place, holder) for place, holder in watched)
        self._code += [*{type(layer) for layer in replica.layers[role == "model" :]}, *packer.code]
        return digest

    def _model_of(self, value: Any) -> Reference | None:
        """Another model that a patch holds is opened when it is first met."""
        is_patcher = not isinstance(value, nn.Module)
        model = value.model if is_patcher else value
        if id(model) not in self._roots:
            patchers = [value] if is_patcher else [x for x in management.loaded_models() if x.model is model]
            if any(patcher.patches or patcher.object_patches for patcher in patchers):
                return None
            self._open(model, None, "helper", type(model).__name__)
        return "patcher" if is_patcher else "known", self._roots[id(model)]

    def _note_layer(self, number: int, contents: dict[str, Any]) -> None:
        layer = self._table.objects[number]
        if is_patched(contents, is_leaf=not layer._modules):
            self.is_patched = True
            self._blocks_are_patched |= id(layer) in self._in_blocks

    def _note_edits(self, edits: list[Edit]) -> None:
        for owner, _, value in edits:
            if callable(value):
                self.is_patched = True
                self._blocks_are_patched |= owner is not type(getattr(self._patcher.model, "diffusion_model", None))

    def weights_changed(self) -> bool:
        return any(replica.weights.changed() for replica in self._replicas)

    def edits(self, more_code: Sequence[Any] = ()) -> list[Edit]:
        roots = [*self._code, *more_code]
        self._code = []
        return self.main.history.reach.edits(roots, self._workers.describe)

    def deliver(self, key: str, what: str, value: Any) -> str:
        """Sends something large that does not change, unless the workers hold it. Gives the key."""
        if key not in self._workers.delivered:
            with packing(what):
                storages = Storages()
                packer = Packer(self._device, storages=storages)
                packer.dump(value)
                storages.settle()
                self._workers.deliver(key, packer.parcel(), storages)
        return key

    def deliver_patches(self) -> str:
        patcher = self._patcher
        patches = {name: getattr(patcher, name) for name in _WEIGHT_PATCHES}
        key = f"patches {patcher.patches_uuid if patcher.patches else None} {patcher.force_cast_weights}"
        return self.deliver(key, "a LoRA or another change to its weights", patches)

    def edits_alone(self) -> Parcel:
        packer = Packer(self._device, self._table, self._model_of)
        with packing("a node pack's change to ComfyUI's code"):
            packer.dump(self.edits())
        return packer.parcel()

    def pack_state(
        self,
        options: Options,
        latents: Sequence[Tensor],
        rest: Any,
        kept: KeptTensors | None = None,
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
            models = len(self._replicas)
            self._note_edits(edits)
            packer = Packer(self._device, self._table, self._model_of, kept)
            packer.changing = set(changing)
            packer.passing = {id(options)}
            with packing("one of its patches"):
                packer.dump_and_number((changes, edits, options, tuple(latents)))
                objects, _ = packer.dump_numbered()
                has_foreign_code = self.is_patched or any(map(is_foreign, packer.code))
                packer.dump((rest, drawing, self._blocks_are_patched, has_foreign_code))
            has_new_edits = packer.code and len(self.edits(packer.code)) != len(edits)
            if not has_new_edits and len(self._replicas) == models:
                return PackedState(packer.parcel(), objects, has_foreign_code)

    def writes_matter(self, writes: list[Description], state: PackedState) -> bool:
        """Whether any code may read the writes. Some models note values in every forward, and never read them."""
        is_read = self.main.history.reach.is_read
        for number, new, gone in writes:
            if state.has_foreign_code or number not in self._layers or any(map(is_read, [*new, *gone])):
                return True
        return False

    def apply(self, writes: list[Description], state: PackedState, stand_in: Callable[..., Tensor], undo: Undo) -> None:
        """Makes a forward's changes in ComfyUI's own objects: all of them, or none if it raises UnsendableChange."""

        def known(number: int) -> Any:
            return self._table.objects[number] if number >= 0 else state.objects[~number]

        changes = ChangeReader(known, stand_in, self._device).changes(writes)
        for value in map(known, changes):
            if isinstance(value, torch.Generator) and not self._workers.draws_alike:
                raise UnsendableChange("random numbers, which come out otherwise on another kind of card")
            if isinstance(value, Tensor) and self._is_shared(value, state):
                raise UnsendableChange("a part of another tensor")
        for number, change in changes.items():
            holder = self._snapshot.holders.get(number) or holder_of(known(number))
            assert holder
            undo.note(holder, change)
            holder.write(change)

    def _is_shared(self, tensor: Tensor, state: PackedState) -> bool:
        """The workers have a copy of each tensor, so a write to one does not show in its views there."""
        address = tensor.untyped_storage().data_ptr()
        others = [x for x in (*self._table.objects, *state.objects) if type(x) is Tensor and x is not tensor]
        in_weights = any(address in replica.storages.addresses for replica in self._replicas)
        return in_weights or any(other.untyped_storage().data_ptr() == address for other in others)

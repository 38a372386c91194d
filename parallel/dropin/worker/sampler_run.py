"""One rank's part in a sampler's run: it places the model that has been opened, and answers each forward."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import comfy.model_management as management
from torch import Tensor

from ...common.cards import free_bytes
from ...common.errors import Cancelled, LinkError
from ...common.layout import Layout
from ...context.exchange import Team
from ...context.kernels import find_kernel
from ...context.split.attention import scaled_dot_product_attention
from ...context.split.tensor import Scope, gathered
from ...pool.worker.rank import Rank
from ...pool.worker.route import Route
from ..backend_flags import with_flags
from ..code import edited
from ..messages import Branch, FetchStored, Forward, Forwarded, PlaceModel, TimeBlock
from ..writes import UnsendableChange
from . import kernels, streaming
from .block_cache import BlockCache
from .forward import OtherRanks, Outcome
from .held_model import HeldModel
from .meeting import END, ForwardStopped, Meeting
from .model_store import ModelStore, describe, trouble_from
from .timing import seconds_for_a_token
from .unpacking import Unpacker

_MAX_CACHES = 16


@dataclass
class _RunState:
    """What lasts for one run of a sampler."""

    placing: PlaceModel | None = None
    scopes: dict[Layout, Scope] = field(default_factory=dict)  # a stored tensor keeps its own
    caches: dict[Layout, dict[str, BlockCache]] = field(default_factory=dict)  # by the branch's name
    kept: int = 0  # forwards, when `first_calls` was made
    first_calls: streaming.FirstCalls | None = None


class SamplerRun:
    def __init__(self, rank: Rank, route: Route, store: ModelStore) -> None:
        self.rank = rank
        self._route = route
        self._store = store
        self._run = _RunState()

    @property
    def _held(self) -> HeldModel:
        return self._store.opened[0]

    @property
    def placing(self) -> PlaceModel:
        assert self._run.placing, "PlaceModel comes before Forward"
        return self._run.placing

    def end(self) -> None:
        self._run = _RunState()

    def place(self, call: PlaceModel) -> str:
        held = self._held
        choice = call.parallel.attention
        dtype = held.patcher.model.get_dtype_inference()
        kernels.CHOICES.kernel = None if choice == "auto" else find_kernel(choice, self.rank.device, dtype)
        kernels.CHOICES.override = 0
        self._run.placing = call
        streaming.limit_pinning(call.pinnable)
        self._make_groups(call.layout)
        if not call.working[self.rank.number]:
            return ""
        try:
            self._place()
        except Cancelled:
            raise
        except Exception as error:
            self._store.forget_opened()
            return f"the workers cannot load or patch its weights ({describe(error)})"
        return ""

    def _place(self) -> None:
        store = self._store
        number = self.rank.number
        held = self._held
        call = self.placing
        # ComfyUI's manager makes room among the models that it has loaded. It knows nothing of shards or pipelines.
        weights = {"replicate": 1, "shard": 1 / len(call.budgets), "offload": 1}[call.placement]
        wanted = weights * held.patcher.model_size() + call.working[number] - held.nbytes
        self.rank.free(self.rank.nbytes + wanted - call.budgets[number], spare=self._route)
        store.free(self.rank.nbytes + wanted - call.budgets[number], spare=held)
        patchers = [each.patcher for each in store.opened]
        load = partial(management.load_models_gpu, patchers, memory_required=call.working[number])
        with edited(Unpacker(call.edits, store.reflection.around).load()):
            held.place(call, store.use(call.patches), self.rank, load)
        store.reflection.restore()
        store.placed = list(store.opened)

    def time_block(self, call: TimeBlock) -> float:
        """0 if the block's layers do not run alone."""
        first_calls = streaming.FirstCalls(self._held.layers)
        try:
            return seconds_for_a_token(call, self._held, self.rank.device)
        except LinkError:
            raise
        except Exception as error:
            describe(error)
            return 0.0
        finally:
            first_calls.undo()
            self._store.reflection.restore()

    def forward(self, call: Forward) -> Forwarded:
        rank = self.rank
        around = self._store.reflection.around
        around.kept |= rank.here(call.keep)
        for key in call.drop:
            around.kept.pop(key, None)
        for key in around.stored.keys() - set(call.stored):
            del around.stored[key]
        self._undo_unkept_forwards(call.kept)
        others = self._other_ranks(call)
        if others is None:
            return Forwarded(rank.counts(0, 0))
        outcomes: dict[int, Outcome] = {}
        skipped = 0
        try:
            for turn in others.team.my_branches(len(call.branches) // call.layout.batch):
                number = turn * call.layout.batch + others.team.part
                cache = self._cache(call, call.branches[number])
                with with_flags(call.flags):
                    outcomes[number] = self._branch(call.branches[number], others, cache, call.abridged)
                skipped += bool(cache and cache.skipping)
                others.meeting.before(END)
        except (Cancelled, LinkError):
            raise
        except ForwardStopped as stop:
            return Forwarded(rank.counts(0, 0), trouble=str(stop))
        except Exception as error:
            if not others.meeting.after_error():
                raise
            return Forwarded(rank.counts(0, 0), trouble=trouble_from(error))
        return self._reply(outcomes, others, skipped)

    def _undo_unkept_forwards(self, kept: int) -> None:
        """A forward that the client has thrown away must not have been any layer's first call."""
        run = self._run
        if run.first_calls and kept == run.kept:
            run.first_calls.undo()
        else:
            run.first_calls = streaming.FirstCalls(self._held.layers if self._held.patcher.patches else ())
        run.kept = kept

    def fetch(self, call: FetchStored) -> Tensor | None:
        """Each rank has the tensor, or its tokens of it, unless the layout has left that rank out."""
        tensor = self._store.reflection.around.stored.get(call.key)
        whole = None if tensor is None else gathered(tensor)
        return whole if self.rank.number == call.speaker else None

    def _make_groups(self, layout: Layout) -> Team | None:
        """NCCL cannot evict weights for a new group's buffers."""
        if link_bytes := self.rank.groups.bytes_for(layout):
            self._store.free(link_bytes - free_bytes(self.rank.device))
        return self.rank.groups.team(layout)

    def _other_ranks(self, call: Forward) -> OtherRanks | None:
        """Every rank must ask for the groups, also one that the layout leaves out."""
        groups = self.rank.groups
        layout = call.layout
        sharded = self.placing.placement == "shard"
        team = self._make_groups(layout)
        group = groups.mine([layout.ranks] if sharded else layout.groups("ring", "ulysses"), on_host=True)
        if team is None:
            return None
        scope = self._run.scopes.setdefault(layout, Scope(team, scaled_dot_product_attention))
        meeting = Meeting(group, self.rank.device, self.rank.connection.cancelled, in_step=not sharded)
        return OtherRanks(team, scope, meeting)

    def _cache(self, call: Forward, branch: Branch) -> BlockCache | None:
        """Ranks that share a branch have seen the same calls in that layout, so all keep or drop the same caches."""
        threshold = self.placing.parallel.step_cache
        if not threshold or call.abridged:
            return None
        caches = self._run.caches.setdefault(call.layout, {})
        if branch.name not in caches and len(caches) >= _MAX_CACHES:
            caches.clear()
        return caches.setdefault(branch.name, BlockCache(threshold))

    def _branch(self, branch: Branch, others: OtherRanks, cache: BlockCache | None, abridged: bool) -> Outcome:
        store = self._store
        held = self._held
        if store.placed != store.opened:
            self._place()
        held.use_hooks(branch.hooks, store.use)
        runner = store.runners[held]
        reflection = store.reflection
        with reflection.visiting(branch.parcel) as visit, held.shards.settling() if held.shards else nullcontext():
            with store.guarding_weights(visit) as guard:
                outcome = runner.run(visit, reflection, others, cache, abridged)
            try:
                writes = reflection.describe(visit, reflection.writes(visit))
            except UnsendableChange as change:
                return replace(outcome, unsendable=str(change))
        return replace(outcome, writes=writes, unsendable="the model's weights" if guard.changed else "")

    def _reply(self, outcomes: dict[int, Outcome], others: OtherRanks, skipped: int) -> Forwarded:
        done = outcomes.values()
        counts = replace(
            self.rank.counts(len(done), max(outcome.tally.tokens for outcome in done)),
            gathers=sum(outcome.gathers for outcome in done),
            shortcuts=sum(outcome.tally.shortcuts for outcome in done),
            proofs=sum(outcome.tally.proofs for outcome in done),
            proved=min(outcome.tally.proved for outcome in done),
            linear_work=sum(outcome.tally.done for outcome in done),
            whole_linear_work=sum(outcome.tally.whole for outcome in done),
        )
        unsendable = max(outcome.unsendable for outcome in done)
        if others.team.context.index:  # the branch's first rank speaks for it
            return Forwarded(counts, unsendable=unsendable)
        outputs = {number: outcome.output for number, outcome in outcomes.items()}
        writes = [write for outcome in done for write in outcome.writes]
        return Forwarded(counts, outputs, writes=writes, unsendable=unsendable, skipped=skipped)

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
from ..changes.code import edited
from ..changes.writes import UnsendableChange
from ..messages import Branch, FetchPatchTensor, Forward, Forwarded, PlaceModel, TimeBlock
from . import kernels, streaming
from .block_cache import BlockCache
from .forward import Outcome
from .meeting import END, Meeting, describe
from .model_store import ModelStore
from .timing import seconds_for_a_token
from .unpacking import Unpacker
from .worker_model import WorkerModel

_MAX_CACHES = 16


@dataclass
class _RunState:
    """What lasts for one run of a sampler."""

    placing: PlaceModel | None = None
    scopes: dict[Layout, Scope] = field(default_factory=dict)  # a patch tensor keeps its own
    caches: dict[Layout, dict[str, BlockCache]] = field(default_factory=dict)  # by the branch's name
    commits: int = 0  # the client's, when `first_calls` was made
    first_calls: streaming.FirstCalls | None = None


class SamplerRun:
    def __init__(self, rank: Rank, route: Route, store: ModelStore) -> None:
        self.rank = rank
        self._route = route
        self._store = store
        self._run = _RunState()

    @property
    def _model(self) -> WorkerModel:
        return self._store.opened[0]

    @property
    def placing(self) -> PlaceModel:
        assert self._run.placing, "PlaceModel comes before Forward"
        return self._run.placing

    def end(self) -> None:
        self._run = _RunState()

    def place(self, call: PlaceModel) -> str:
        model = self._model
        choice = call.parallel.attention
        dtype = model.patcher.model.get_dtype_inference()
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
        model = self._model
        call = self.placing
        # ComfyUI's manager makes room among the models that it has loaded. It knows nothing of shards or pipelines.
        weights = {"replicate": 1, "shard": 1 / len(call.budgets), "offload": 1}[call.placement]
        wanted = weights * model.patcher.model_size() + call.working[number] - model.nbytes
        self.rank.free(self.rank.nbytes + wanted - call.budgets[number], spare=self._route)
        store.free(self.rank.nbytes + wanted - call.budgets[number], spare=model)
        patchers = [each.patcher for each in store.opened]
        load = partial(management.load_models_gpu, patchers, memory_required=call.working[number])
        with edited(Unpacker(call.edits, store.received.around).load()):
            model.place(call, store.use(call.patches), self.rank, load)
        store.received.restore()
        store.placed = list(store.opened)

    def time_block(self, call: TimeBlock) -> float:
        """0 if the block's layers do not run alone."""
        try:
            with streaming.FirstCalls(self._model.layers):
                return seconds_for_a_token(call, self._model, self.rank.device)
        except LinkError:
            raise
        except Exception as error:
            describe(error)
            return 0.0
        finally:
            self._store.received.restore()

    def forward(self, call: Forward) -> Forwarded:
        call = replace(call, layout=call.layout.as_run())
        rank = self.rank
        around = self._store.received.around
        around.conditioning |= rank.here(call.new_conditioning)
        for key in call.old_conditioning:
            around.conditioning.pop(key, None)
        for key in around.patch_tensors.keys() - set(call.patch_tensors):
            del around.patch_tensors[key]
        self._undo_aborted_forwards(call.commits)
        meeting = self._meeting(call)
        if meeting is None:
            return Forwarded(rank.counts(0, 0))
        outcomes: dict[int, Outcome] = {}
        skipped = 0
        try:
            for turn in meeting.scope.team.my_branches(len(call.branches) // call.layout.batch):
                number = turn * call.layout.batch + meeting.scope.team.part
                cache = self._cache(call, call.branches[number])
                with with_flags(call.flags):
                    outcomes[number] = self._branch(call.branches[number], meeting, cache, call.abridged)
                skipped += bool(cache and cache.skipping)
                meeting.before(END)
        except Exception as error:
            return Forwarded(rank.counts(0, 0), failure=meeting.after(error))
        return self._reply(outcomes, meeting, skipped, call.checks_weights)

    def _undo_aborted_forwards(self, commits: int) -> None:
        """A forward that the client has thrown away must not have been any layer's first call."""
        run = self._run
        if run.first_calls and commits == run.commits:
            run.first_calls.undo()
        else:
            run.first_calls = streaming.FirstCalls(self._model.layers if self._model.patcher.patches else ())
        run.commits = commits

    def fetch(self, call: FetchPatchTensor) -> Tensor | None:
        """Each rank has the tensor, or its tokens of it, unless the layout has left that rank out."""
        tensor = self._store.received.around.patch_tensors.get(call.key)
        whole = None if tensor is None else gathered(tensor)
        return whole if self.rank.number == call.speaker else None

    def _make_groups(self, layout: Layout) -> Team | None:
        """NCCL cannot evict weights for a new group's buffers."""
        if link_bytes := self.rank.groups.bytes_for(layout):
            self._store.free(link_bytes - free_bytes(self.rank.device))
        return self.rank.groups.team(layout)

    def _meeting(self, call: Forward) -> Meeting | None:
        """Every rank must ask for the groups, also one that the layout leaves out."""
        groups = self.rank.groups
        layout = call.layout
        sharded = self.placing.placement == "shard"
        team = self._make_groups(layout)
        group = groups.mine([layout.ranks] if sharded else layout.groups("ring", "ulysses"), on_host=True)
        if team is None:
            return None
        scope = self._run.scopes.setdefault(layout, Scope(team, scaled_dot_product_attention))
        return Meeting(scope, group, self.rank, in_step=not sharded)

    def _cache(self, call: Forward, branch: Branch) -> BlockCache | None:
        """Ranks that share a branch have seen the same calls in that layout, so all keep or drop the same caches."""
        threshold = self.placing.parallel.step_cache
        if not threshold or call.abridged:
            return None
        caches = self._run.caches.setdefault(call.layout, {})
        if branch.name not in caches and len(caches) >= _MAX_CACHES:
            caches.clear()
        return caches.setdefault(branch.name, BlockCache(threshold))

    def _branch(self, branch: Branch, meeting: Meeting, cache: BlockCache | None, abridged: bool) -> Outcome:
        store = self._store
        model = self._model
        if store.placed != store.opened:
            self._place()
        model.use_hooks(branch.hooks, store.use)
        runner = store.runners[model]
        received = store.received
        with store.unpacked(branch.pickled) as unpacked, model.shards.settling() if model.shards else nullcontext():
            outcome = runner.run(unpacked, received, meeting, cache, abridged)
            try:
                outcome = replace(outcome, writes=received.describe(unpacked, received.writes(unpacked)))
            except UnsendableChange as change:
                outcome = replace(outcome, unsendable=str(change))
        return outcome

    def _reply(self, outcomes: dict[int, Outcome], meeting: Meeting, skipped: int, checks_weights: bool) -> Forwarded:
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
        if checks_weights and not self._model.check_weights():
            unsendable = "the model's weights"
        if meeting.scope.team.context.index:  # the branch's first rank speaks for it
            return Forwarded(counts, unsendable=unsendable)
        outputs = {number: outcome.output for number, outcome in outcomes.items()}
        writes = [write for outcome in done for write in outcome.writes]
        return Forwarded(counts, outputs, writes=writes, unsendable=unsendable, skipped=skipped)

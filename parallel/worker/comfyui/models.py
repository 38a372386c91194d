"""One rank's part in a sampler's run: it places the model that has been opened, and answers each forward."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import comfy.model_management as management
from torch import Tensor

from ...common.errors import Cancelled, LinkError
from ...common.layout import Layout
from ...common.messages import Branch, FetchStored, Forward, Forwarded, PlaceModel, TimeBlock
from ...common.switches import switched
from ...context.kernels import find_kernel
from ...context.split.attention import scaled_dot_product_attention
from ...context.split.proof import Disproved
from ...context.split.tensor import Scope, gathered
from ...dropin.code import edited
from ...dropin.seams import PIN_BUDGET
from ...dropin.worker.unpacking import Unpacker
from ...dropin.writes import Untold
from ..rank import Rank
from ..route import Route
from . import kernels
from .block_cache import BlockCache
from .forward import Company, Outcome
from .held import Held
from .holdings import Holdings, describe, trouble_from
from .meeting import END, Meeting, Stopped
from .timing import seconds_for_a_token

_MAX_CACHES = 16


@dataclass
class _Run:
    """What lasts for one run of a sampler."""

    placing: PlaceModel | None = None
    scopes: dict[Layout, Scope] = field(default_factory=dict)  # a stored tensor keeps its own
    caches: dict[Layout, dict[str, BlockCache]] = field(default_factory=dict)  # by the branch's name


def _limit_pinning(size: float) -> None:
    """Pins that an earlier run made beyond the limit are given up."""
    management.MAX_PINNED_MEMORY = size
    if hasattr(management, PIN_BUDGET):
        getattr(management, PIN_BUDGET)(0, evict_active=True)


class Models:
    def __init__(self, rank: Rank, route: Route, holdings: Holdings) -> None:
        self.rank, self._route, self._holdings = rank, route, holdings
        self._run = _Run()

    @property
    def _held(self) -> Held:
        return self._holdings.opened[0]

    @property
    def placing(self) -> PlaceModel:
        assert self._run.placing, "PlaceModel comes before Forward"
        return self._run.placing

    def end(self) -> None:
        self._run = _Run()

    def place(self, call: PlaceModel) -> str:
        held, choice = self._held, call.parallel.attention
        dtype = held.patcher.model.get_dtype_inference()
        kernels.CHOICES.kernel = None if choice == "auto" else find_kernel(choice, self.rank.device, dtype)
        kernels.CHOICES.override = 0
        self._run.placing = call
        _limit_pinning(call.pinnable)
        if not call.working[self.rank.number]:
            return ""
        try:
            self._place()
        except Cancelled:
            raise
        except Exception as error:
            self._holdings.forget_opened()
            return f"the workers cannot load or patch its weights ({describe(error)})"
        return ""

    def _place(self) -> None:
        holdings, number = self._holdings, self.rank.number
        held, call = self._held, self.placing
        # ComfyUI's manager makes room among the models that it has loaded. It knows nothing of shards or pipelines.
        weights = {"replicate": 1, "shard": 1 / len(call.budgets), "offload": 1}[call.placement]
        wanted = weights * held.patcher.model_size() + call.working[number] - held.nbytes
        self.rank.free(self.rank.nbytes + wanted - call.budgets[number], spare=self._route)
        holdings.free(self.rank.nbytes + wanted - call.budgets[number], spare=held)
        with edited(Unpacker(call.edits, holdings.reflection.around).load()):
            held.place(call, holdings.use(call.patches), self.rank)
            management.load_models_gpu([each.patcher for each in holdings.opened], memory_required=call.working[number])
        holdings.reflection.restore()
        holdings.placed = list(holdings.opened)

    def time_block(self, call: TimeBlock) -> float:
        """0 if the block's layers do not run alone."""
        try:
            return seconds_for_a_token(call, self._held, self.rank.device)
        except LinkError:
            raise
        except Exception as error:
            describe(error)
            return 0.0
        finally:
            self._holdings.reflection.restore()

    def forward(self, call: Forward) -> Forwarded:
        rank, around = self.rank, self._holdings.reflection.around
        around.kept |= rank.here(call.keep)
        for key in call.drop:
            around.kept.pop(key, None)
        for key in around.stored.keys() - set(call.stored):
            del around.stored[key]
        company = self._company(call)
        if company is None:
            return Forwarded(rank.counts(0, 0))
        outcomes: dict[int, Outcome] = {}
        skipped = 0
        try:
            for turn in company.team.my_branches(len(call.branches) // call.layout.batch):
                number = turn * call.layout.batch + company.team.part
                cache = self._cache(call, call.branches[number])
                with switched(call.switches):
                    outcomes[number] = self._branch(call.branches[number], company, cache, call.abridged)
                skipped += bool(cache and cache.skipping)
                company.meeting.before(END)
        except (Cancelled, LinkError):
            raise
        except Stopped as stop:
            return Forwarded(rank.counts(0, 0), trouble=str(stop))
        except Exception as error:
            if not company.meeting.after_error():
                raise
            return Forwarded(
                rank.counts(0, 0), trouble=str(error) if isinstance(error, Disproved) else trouble_from(error)
            )
        return self._reply(outcomes, company, skipped)

    def fetch(self, call: FetchStored) -> Tensor | None:
        """Each rank has the tensor, or its tokens of it, unless the layout has left that rank out."""
        tensor = self._holdings.reflection.around.stored.get(call.key)
        whole = None if tensor is None else gathered(tensor)
        return whole if self.rank.number == call.speaker else None

    def _company(self, call: Forward) -> Company | None:
        """Every rank must ask for the groups, also one that the layout leaves out."""
        groups, layout, sharded = self.rank.groups, call.layout, self.placing.placement == "shard"
        team = groups.team(layout)
        meeting = groups.mine([layout.ranks] if sharded else layout.groups("ring", "ulysses"), on_host=True)
        if team is None:
            return None
        scope = self._run.scopes.setdefault(layout, Scope(team, scaled_dot_product_attention))
        return Company(
            team, scope, Meeting(meeting, self.rank.device, self.rank.connection.cancelled, in_step=not sharded)
        )

    def _cache(self, call: Forward, branch: Branch) -> BlockCache | None:
        """Ranks that share a branch have seen the same calls in that layout, so all keep or drop the same caches."""
        threshold = self.placing.parallel.step_cache
        if not threshold or call.abridged:
            return None
        caches = self._run.caches.setdefault(call.layout, {})
        if branch.name not in caches and len(caches) >= _MAX_CACHES:
            caches.clear()
        return caches.setdefault(branch.name, BlockCache(threshold))

    def _branch(self, branch: Branch, company: Company, cache: BlockCache | None, abridged: bool) -> Outcome:
        holdings, held = self._holdings, self._held
        if holdings.placed != holdings.opened:
            self._place()
        held.use_hooks(branch.hooks, holdings.use)
        runner, reflection = holdings.runners[held], holdings.reflection
        with reflection.visiting(branch.parcel) as visit, held.shards.settling() if held.shards else nullcontext():
            with holdings.guarding_weights(visit) as guard:
                outcome = runner.run(visit, reflection, company, cache, abridged)
            try:
                writes = reflection.describe(visit, reflection.writes(visit))
            except Untold as untold:
                return replace(outcome, untold=str(untold))
        return replace(outcome, writes=writes, untold="the model's weights" if guard.changed else "")

    def _reply(self, outcomes: dict[int, Outcome], company: Company, skipped: int) -> Forwarded:
        done = outcomes.values()
        counts = replace(
            self.rank.counts(len(done), max(outcome.tally.tokens for outcome in done)),
            gathers=sum(outcome.gathers for outcome in done),
            shortcuts=sum(outcome.tally.shortcuts for outcome in done),
            proofs=sum(outcome.tally.proofs for outcome in done),
            linear_work=sum(outcome.tally.done for outcome in done),
            whole_linear_work=sum(outcome.tally.whole for outcome in done),
        )
        untold = max(outcome.untold for outcome in done)
        if company.team.context.index:  # the branch's first rank speaks for it
            return Forwarded(counts, untold=untold)
        outputs = {number: outcome.output for number, outcome in outcomes.items()}
        writes = [write for outcome in done for write in outcome.writes]
        return Forwarded(counts, outputs, writes=writes, untold=untold, skipped=skipped)

"""What one rank holds for the drop-in route, and its answer to each of that route's calls.

Trouble with a model or a patch is a reply and no error: the client then runs the model as stock ComfyUI does.
"""

import gc
import logging
import traceback
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.model_prefetch
import torch
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file
from torch import Tensor

from ...common import survey
from ...common.errors import Cancelled, LinkError
from ...common.heap import trim_heap
from ...common.layout import Layout
from ...common.messages import Branch, Deliver, Forward, Forwarded, Opened, OpenModel, PlaceModel
from ...common.switches import switched
from ...context.kernels import find_kernel
from ..rank import Rank
from ..route import Route
from . import kernels
from .block_cache import BlockCache
from .forward import Company, Invocation, Outcome, Runner
from .held import Held
from .meeting import END, Meeting, Stopped
from .unpacking import Surroundings, edited, unpack

log = logging.getLogger(__name__)
_MAX_MODELS = 2  # Wan 2.2's pair
_MAX_CACHES = 16


def describe(error: BaseException) -> str:
    log.info("%s", "".join(traceback.format_exception(error)))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _clean_up_streaming() -> None:
    """As ComfyUI does after each node, under dynamic VRAM."""
    if comfy.memory_management.aimdo_enabled:
        import comfy_aimdo.model_vbar

        management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()


@dataclass
class _Run:
    """What lasts for one run of a sampler."""

    runner: Runner
    placing: PlaceModel | None = None
    placed: bool = False
    kept: dict[str, Tensor] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # keys of delivered parcels
    helpers: dict[str, ModelPatcher] = field(default_factory=dict)
    caches: dict[Layout, dict[str, BlockCache]] = field(default_factory=dict)  # by the branch's name


class Models:
    def __init__(self, rank: Rank, route: Route) -> None:
        self.rank, self._route = rank, route
        self._runners: dict[str, Runner] = {}  # the most recently used last
        self._delivered: dict[str, Any] = {}
        self._run: _Run | None = None

    @property
    def held(self) -> list[Held]:
        return [runner.held for runner in self._runners.values()]

    @property
    def run(self) -> _Run:
        assert self._run, "OpenModel comes first"
        return self._run

    @property
    def placing(self) -> PlaceModel:
        assert self.run.placing, "PlaceModel comes before Forward"
        return self.run.placing

    def open(self, call: OpenModel) -> Opened:
        held = self._runners[call.key].held if call.key in self._runners else None
        if held is None or held.dynamic != call.dynamic or survey.first_difference(call.samples, held.samples):
            if not call.files_unchanged:
                return Opened("its file has been replaced since ComfyUI read it")
            held = None  # so that it can be freed
            oldest = list(self._runners)[: 1 - _MAX_MODELS]
            self._evict([call.key] if call.key in self._runners else oldest)
            try:
                held = Held(call, unpack(call.recipe, Surroundings(self.rank.device)))
            except Exception as error:
                return Opened(f"the workers cannot load it again ({describe(error)})")
            self._runners[call.key] = Runner(held, self.rank.device, self.rank.connection.tick)
        if held.structure != call.structure:
            return Opened("a node has added or replaced some of its layers")
        if weight := survey.first_difference(call.samples, held.samples):
            return Opened(f"its weights are no longer those in its file, such as {weight}")
        self._runners[call.key] = self._runners.pop(call.key)
        self._run = _Run(self._runners[call.key])
        return Opened("", held.settings, tuple(self._delivered))

    def deliver(self, call: Deliver) -> str:
        try:
            tensors = load_file(self.rank.connection.scratch / call.file) if call.file else call.parcel.tensors
            content = unpack(replace(call.parcel, tensors=tensors), Surroundings(self.rank.device))
        except Exception as error:
            return f"a patch cannot be read by the workers ({describe(error)})"
        if isinstance(content, torch.nn.Module):
            vars(content)["device"] = None  # it arrives in RAM, wherever it was
            content = ModelPatcher(content, self.rank.device, management.unet_offload_device())
        self._delivered[call.key] = content
        return ""

    def place(self, call: PlaceModel) -> str:
        held, choice = self.run.runner.held, call.parallel.attention
        dtype = held.patcher.model.get_dtype_inference()
        kernels.CHOICES.kernel = None if choice == "auto" else find_kernel(choice, self.rank.device, dtype)
        kernels.CHOICES.override_is_kernel = False
        self.run.placing = call
        try:
            self._place()
        except Cancelled:
            raise
        except Exception as error:
            held.unload()
            return f"the workers cannot load or patch its weights ({describe(error)})"
        return ""

    def _place(self) -> None:
        run, number = self.run, self.rank.number
        held, call = run.runner.held, self.placing
        # ComfyUI's manager makes room among the models that it has loaded. It knows nothing of shards or pipelines.
        weights = {"replicate": 1, "shard": 1 / len(call.budgets), "offload": 1}[call.placement]
        wanted = weights * held.patcher.model_size() + call.working[number] - held.nbytes
        self.rank.free(self.rank.nbytes + wanted - call.budgets[number], spare=self._route)
        self.free(self.rank.nbytes + wanted - call.budgets[number], spare=held)
        with edited(unpack(call.edits, Surroundings(self.rank.device))):
            held.patch(call, self._use(call.patches), self.rank)
            management.load_models_gpu([held.patcher, *run.helpers.values()], memory_required=call.working[number])
        run.placed = True

    def _use(self, key: str) -> Any:
        self.run.used.add(key)
        return self._delivered[key]

    def forward(self, call: Forward) -> Forwarded:
        run, rank = self.run, self.rank
        run.kept |= rank.here(call.keep)
        for key in call.drop:
            run.kept.pop(key, None)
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
                    outcomes[number] = self._branch(call.branches[number], company, cache)
                skipped += bool(cache and cache.skipping)
                company.meeting.before(END)
        except (Cancelled, LinkError):
            raise
        except Stopped as stop:
            return Forwarded(rank.counts(0, 0), trouble=str(stop))
        except Exception as error:
            if not company.meeting.after_error():
                raise
            trouble = f"it does not run on the workers ({describe(error)})"
            return Forwarded(rank.counts(0, 0), trouble=trouble)
        return self._reply(outcomes, company, skipped)

    def _company(self, call: Forward) -> Company | None:
        """Every rank must ask for the groups, also one that the layout leaves out."""
        groups, layout, sharded = self.rank.groups, call.layout, self.placing.placement == "shard"
        team = groups.team(layout)
        meeting = groups.mine([layout.ranks] if sharded else layout.groups("ring", "ulysses"), on_host=True)
        if team is None:
            return None
        return Company(team, Meeting(meeting, self.rank.device, self.rank.connection.cancelled))

    def _cache(self, call: Forward, branch: Branch) -> BlockCache | None:
        """Ranks that share a branch have seen the same calls in that layout, so all keep or drop the same caches."""
        threshold = self.placing.parallel.step_cache
        if not threshold:
            return None
        caches = self.run.caches.setdefault(call.layout, {})
        if branch.name not in caches and len(caches) >= _MAX_CACHES:
            caches.clear()
        return caches.setdefault(branch.name, BlockCache(threshold))

    def _branch(self, branch: Branch, company: Company, cache: BlockCache | None) -> Outcome:
        run, held = self.run, self.run.runner.held
        if not run.placed or not run.helpers.keys() >= set(branch.helpers):
            run.helpers |= {key: self._use(key) for key in branch.helpers}
            self._place()
        held.use_hooks(branch.hooks, self._use)
        surroundings = Surroundings(self.rank.device, held.layers, run.kept, self._use)
        invocation = Invocation(**unpack(branch.parcel, surroundings))
        with held.shards.settling() if held.shards else nullcontext():
            return run.runner.run(invocation, company, cache, branch.has_foreign_code)

    def _reply(self, outcomes: dict[int, Outcome], company: Company, skipped: int) -> Forwarded:
        done = outcomes.values()
        counts = replace(
            self.rank.counts(len(done), max(outcome.tally.tokens for outcome in done)),
            gathers=sum(outcome.gathers for outcome in done),
            shortcuts=sum(outcome.tally.shortcuts for outcome in done),
            linear_work=sum(outcome.tally.done for outcome in done),
            whole_linear_work=sum(outcome.tally.whole for outcome in done),
        )
        speaks = company.team.context.index == 0
        outputs = {number: outcome.output for number, outcome in outcomes.items() if speaks}
        return Forwarded(counts, outputs, changed_state=any(outcome.changed_state for outcome in done), skipped=skipped)

    def end(self) -> None:
        if self._run:
            self._run.runner.held.forget_hooks()
            wanted = self._run.used | {held.patches_key for held in self.held}
            self._delivered = {key: content for key, content in self._delivered.items() if key in wanted}
            self._run = None
        _clean_up_streaming()
        management.soft_empty_cache()

    def free(self, size: float, spare: Held | None = None) -> None:
        """The least recently used model goes first."""
        for held in self.held:
            if size > 0 and held is not spare:
                before = held.nbytes
                held.free(size)
                size -= before - held.nbytes
                if self._run and held is self._run.runner.held:
                    self._run.placed = False
        management.soft_empty_cache()

    def unload(self) -> None:
        management.free_memory(1e30, self.rank.device)  # unload_all_models would open every card
        self._delivered.clear()
        self._evict(list(self._runners))

    def _evict(self, keys: list[str]) -> None:
        for key in keys:
            self._runners.pop(key).held.unload()
        if keys:
            gc.collect()  # hooks make cycles
            management.soft_empty_cache()
            trim_heap()

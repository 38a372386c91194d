"""One call of a VAE as a job of the pool: its report, its copy on the workers, and its way back to ComfyUI."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import comfy.model_management as management
import torch
from comfy.sd import VAE
from torch.nn.modules.module import register_module_forward_pre_hook

from ....common.aliases import Patcher
from ....common.dependencies import DROP_IN
from ....common.errors import Trouble
from ....common.report import Report
from ....common.specs import Parallel
from ....pool.client.comfyui import host
from ....pool.client.engine import ENGINE
from ....pool.client.run import Run
from ....pool.seams import Seam
from ...lending import Lender
from ..falling_back import left_to_comfyui
from ..sizing import name_of
from ..transaction import Transaction
from ..transfer.sent_model import SentModel
from ..transfer.workers import Workers


class NothingToShare(Exception):
    """ComfyUI is to run the VAE, and that needs no warning."""


class VaeJob(ExitStack):
    """It takes the pool only when `run` is first used."""

    def __init__(self, vae: VAE, parallel: Parallel) -> None:
        super().__init__()
        self.vae = vae
        self.parallel = parallel
        self.report = Report(f"VAE ({name_of(vae.patcher)})", parallel, kind="vae")
        self.estimate = 0.0  # ComfyUI's, of the bytes that it would need beside the weights
        self.lender = Lender()
        self.share = 1.0  # of those, which a rank needs
        self.on_workers = ExitStack()  # leaving it with an error rewinds what their results have changed here

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Within this ComfyUI does not load the VAE, and so evicts nothing for it. None of its layers may run here."""
        layers = {layer for layer in self.vae.first_stage_model.modules() if layer._parameters}

        def load_nothing(models: list, memory_required: float = 0, *_: Any, **__: Any) -> None:
            self.estimate = memory_required

        def refuse(layer: torch.nn.Module, inputs: Any) -> None:
            if layer in layers:
                raise NothingToShare

        with register_module_forward_pre_hook(refuse), Seam.LOAD_VAE.replaced(load_nothing):
            yield

    def warn(self, trouble: Trouble) -> None:
        """Tells the user that ComfyUI runs the VAE, and lets ComfyUI take the workers' memory for it."""
        ENGINE.warn(self.report, left_to_comfyui(self.report.model, trouble))
        host.share_memory()

    @cached_property
    def run(self) -> Run:
        patcher = self.vae.patcher
        watcher = self.enter_context(host.job(DROP_IN))
        self.enter_context(ENGINE.job(self.report))
        if any(patcher.callbacks.values()):
            raise Trouble("a node changes it as ComfyUI loads it", packs=())
        pool = ENGINE.pool_unless_failing(self.parallel, watcher, self.report)
        self.callback(ENGINE.tidy)
        need = self.estimate * self.share + patcher.model_size()
        watcher.make_room({device: need for device in pool.supervisor.devices if device.startswith("cuda")})
        return Run(ENGINE, pool, self.parallel, watcher, self.report)

    @cached_property
    def workers(self) -> Workers:
        return Workers(self.run, self.vae.patcher.load_device)

    @cached_property
    def speeds(self) -> tuple[float, ...]:
        """Each rank's, or 0 for one whose card cannot compute in the VAE's dtype."""
        hardware = self.run.pool.hardware
        unfit = self.workers.unfit_for(self.vae.vae_dtype)
        able = set(hardware.able) - unfit
        if unfit and len(able) < 2:
            raise NothingToShare
        return hardware.only(able).flops

    @cached_property
    def transaction(self) -> Transaction:
        patcher = self.vae.patcher
        workers = self.workers
        self.on_workers.enter_context(_with_its_object_patches(patcher))
        return self.on_workers.enter_context(Transaction(workers, patcher, "vae", patcher.is_dynamic()))

    @cached_property
    def sent(self) -> SentModel:
        with self.run.timed("load"):
            return self.transaction.open()


@contextmanager
def _with_its_object_patches(patcher: Patcher) -> Iterator[None]:
    """As loading would put them on, in the place of those of any clone that is loaded."""
    if patcher.model.current_weight_patches_uuid not in (None, patcher.patches_uuid):  # a clone's are in the weights
        management.unload_model_and_clones(patcher)
    loaded = [other for other in management.loaded_models() if patcher.is_clone(other)]
    for other in [*loaded, patcher]:
        other.unpatch_model(unpatch_weights=False)
    patcher.patch_model(load_weights=False)
    try:
        yield
    finally:
        patcher.unpatch_model(unpatch_weights=False)
        for other in loaded:
            other.patch_model(load_weights=False)

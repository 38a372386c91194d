"""Brings the workers' transformer and its LoRAs to what the plan says."""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import replace

from ...common.specs import Lora, Model
from ...common.watcher import Watcher
from ...pool.client.run import PlannedRun
from ...pool.messages import Discard
from ..messages import Holds, Load, Quantize

log = logging.getLogger(__name__)


def load_model(run: PlannedRun, model: Model, loras: Iterable[Lora], later_loras: Iterable[Lora]) -> Model:
    """Gives the model as placed.

    Weights that are quantised and then offloaded go into scratch files, which the ranks of a machine all map.
    """
    plan = run.plan
    supervisor = run.pool.supervisor
    model = replace(model, placement=plan.placement)
    quantized = ""
    if not all(run.call(Holds(model))):
        log.info("Loading %s.", model.path)
        if model.quantize != "none" and plan.placement == "offload":
            quantized = secrets.token_hex(4)
    load = Load(
        model=model,
        parallel=run.parallel,
        quantized=quantized,
        loras=tuple(loras),
        later_loras=tuple(later_loras),
        loras_resident=plan.loras_resident,
        budgets=run.budgets,
        weights=plan.weights,
        working=tuple(plan.working),
    )
    one_per_host = {peer.host: peer.rank for peer in supervisor.peers}.values()
    try:
        if quantized:
            run.call(Quantize(model, quantized), one_per_host)
        run.call(load)
    finally:
        if quantized and supervisor.alive():
            supervisor.call(Discard(), Watcher(), one_per_host)  # a fresh watcher, for this must outlast a cancel
    run.survey()
    return model

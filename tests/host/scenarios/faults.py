"""Cancels, errors, memory and traffic, on two ranks."""

import gc
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import comfy.model_management as management
import comfy.patcher_extension
from bench import JOBS, core, how_it_ran, new_folder, sample, text, third_party, with_lora
from comfyui import ENGINE, difference, pack, spread
from zoo import CASES
from zoo.case import random


@contextmanager
def _calls():
    """Those that the client makes of the workers."""
    supervisor = ENGINE.pool.supervisor
    with mock.patch.object(supervisor, "call", wraps=supervisor.call) as spy:
        calls = []
        yield calls
    calls += [call.args[0] for call in spy.call_args_list]


def _pids():
    return [rank.pid for rank in ENGINE.pool.ranks]


def _held():
    return [rank.held for rank in ENGINE.memory]


def traffic():
    """A run with a new LoRA, and with conditions of three sizes."""
    model, pooled = spread(core("flux"), 2, ulysses=2), {"pooled_output": random(1, 16)}
    sample(model, "flux")
    positive = text(7, 1, **pooled) + text(9, 3, area=(6, 8, 0, 0), **pooled) + text(11, 4, area=(4, 4, 2, 2), **pooled)
    with _calls() as calls:
        sample(with_lora(model), "flux", steps=3, positive=positive)
    kept = [len(call.new_conditioning) for call in calls if type(call).__name__ == "Forward"]
    return how_it_ran() | {"calls": Counter(type(call).__name__ for call in calls), "kept": kept}


def cancel():
    """Comes as the first of eight slow blocks begins."""
    case = CASES["WAN21_T2V"]
    case, folder = replace(case, config=case.config | {"num_layers": 8}), new_folder()
    stock = case.load()
    model = spread(stock, 2, ulysses=2)
    case.sample(model)
    pids = _pids()

    def interrupt():
        while not any(folder.iterdir()):
            time.sleep(0.01)
        management.interrupt_current_processing()

    threading.Thread(target=interrupt, daemon=True).start()
    try:
        case.sample(third_party.slow_blocks(model, str(folder)))
    except management.InterruptProcessingException:
        after = difference(case.sample(model), case.sample(stock))
        blocks = Counter(file.name.split()[0] for file in folder.iterdir())
        return how_it_ran() | {"blocks": list(blocks.values()), "after": after, "warm": pids == _pids()}


def alike_error():
    model = spread(core("wan"), 2, ulysses=2)
    sample(model, "wan")
    pids, errors = _pids(), []
    for broken in (lambda: sample(third_party.raising(model), "wan"), lambda: sample(model, "wan22_5b")):
        try:
            broken()
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    after = difference(sample(model, "wan"), sample(core("wan"), "wan"))
    return how_it_ran() | {"errors": errors, "after": after, "warm": pids == _pids()}


def in_turn():
    """Two LoRAs and two more models in turn, which is one more than the workers hold."""
    runs = [(with_lora(core("flux"), seed=seed), "flux") for seed in (0, 50)]
    runs += [(core("wan"), "wan"), (core("flux"), "flux"), (JOBS["qwen"].load(), "qwen")]
    expected = [sample(model, name, steps=1) for model, name in runs]
    return [
        {"difference": difference(sample(spread(model, 2), name, steps=1), stock)} | how_it_ran()
        for (model, name), stock in zip(runs * 2, expected * 2, strict=True)
    ]


def room_for_the_vae():
    """ComfyUI is 2 MB short. The second rank stands for another card."""
    management.unload_all_models()
    model = spread(core("flux"), 2)
    before, held, supervisor = sample(model, "flux"), _held(), ENGINE.pool.supervisor
    device, wanted = management.get_torch_device(), 2 * 2**20
    others = [loaded for loaded in management.current_loaded_models if "Lockstep" not in str(type(loaded.model.model))]
    with (
        mock.patch.object(supervisor, "devices", [supervisor.devices[0], "another"]),
        mock.patch.object(
            management, "get_free_memory", lambda _, torch_free_too=False: (1, 0) if torch_free_too else 0
        ),
    ):
        management.free_memory(wanted, device, keep_loaded=others)
    freed = [(was - now) / wanted for was, now in zip(held, _held(), strict=True)]
    return {"freed": freed, "again": difference(sample(model, "flux"), before), "back": _held() == held} | how_it_ran()


def unloaded():
    model = spread(core("flux"), 2)
    before, held = sample(model, "flux"), _held()
    management.unload_all_models()
    return {"before": held, "after": _held(), "again": difference(sample(model, "flux"), before)} | how_it_ran()


def no_cycle():
    """Whether a MODEL is freed as soon as it is dropped, as ComfyUI expects."""
    freed = []
    gc.disable()
    for patch in (
        with_lora,
        third_party.chunked_feed_forward,
        third_party.holding_a_lock,
        third_party.block_tells_sampler,
    ):
        model = patch(spread(core("wan"), 2))
        sample(model, "wan")
        watched = weakref.ref(model)
        del model
        freed.append(watched() is None)
    gc.enable()
    return freed


def broken_internal():
    with mock.patch.dict(vars(comfy.patcher_extension)):
        del comfy.patcher_extension.WrappersMP
        model = core("flux")
        is_plain = spread(model, 2) is model
    notices = sys.modules["a pack.parallel.pool.client.comfyui.notices"].texts()
    return [is_plain, notices, len(pack.NODE_CLASS_MAPPINGS["LockstepLoadPipeline"]().load("demo", "auto"))]


SCENARIOS = {run.__name__: run for run in (traffic, cancel, alike_error, in_turn, room_for_the_vae, unloaded)}
SCENARIOS |= {"no_cycle": no_cycle, "broken_internal": broken_internal}

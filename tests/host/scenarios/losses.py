"""The workers fail in every way that they can, on two ranks. Each job must still give stock's result."""

import importlib
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import comfy.model_management as management
from bench import compare, core, edited, new_folder, sample, save, split_on
from comfyui import ENGINE, spread
from zoo.case import random

import nodes

from . import tiles

faults, caches = (importlib.import_module(f"stand ins.{name}") for name in ("faults", "caches"))
run = partial(sample, name="wan", steps=4)


def _signal(number=signal.SIGKILL):
    os.kill(ENGINE.pool.ranks[1].pid, number)


def _after_steps(model, count, action):
    """Only while the workers have the run."""
    model, done = model.clone(), []

    def after_step(arguments):
        done.append(None)
        if len(done) == count and ENGINE.busy_here and not ENGINE.report.notes and not after_step.has_acted:
            after_step.has_acted = True
            action()
        return arguments["denoised"]

    after_step.has_acted = False
    model.set_model_sampler_post_cfg_function(after_step)
    return model


def _and_the_next(found):
    return found | {"next": compare(core("wan"), run, 2)}


def death(**settings):
    return _and_the_next(compare(core("wan"), lambda model: run(_after_steps(model, 2, _signal)), 2, **settings))


def death_with_a_cache():
    kills = [_signal]

    def edit(model, undo):
        return _after_steps(
            caches.first_block_cache(caches.mag_cache(model, undo), undo), 3, lambda: kills and kills.pop()()
        )

    return edited("wan", edit, steps=6)


def stall():
    run(split_on(core("wan"), 2))
    supervisor = ENGINE.pool.supervisor
    supervisor.deadlines = replace(supervisor.deadlines, silence=2)
    return compare(core("wan"), lambda model: run(_after_steps(model, 2, partial(_signal, signal.SIGSTOP))), 2)


def fault(kind):
    run(split_on(core("wan"), 2))
    start = time.monotonic()
    return compare(faults.with_fault(core("wan"), kind), run, 2) | {"seconds": time.monotonic() - start}


def no_start():
    ENGINE.stop()
    folder = new_folder()
    command = [sys.executable, "-c", f"import os; open(os.path.join({str(folder)!r}, str(os.getpid())), 'w'); exit(3)"]
    with mock.patch.object(ENGINE, "command", command):
        found = compare(core("wan"), run, 2)
        started = len(list(folder.iterdir()))
        found |= {"again": compare(core("wan"), run, 2), "VAE": tiles.compare(tiles.wan, tiles.decode_tiled)}
    ENGINE._failed_start = ENGINE._failed_start._replace(until=0)
    return _and_the_next(found | {"starts": [started, len(list(folder.iterdir()))]})


def our_own_error():
    steps = importlib.import_module("a pack.parallel.dropin.client.sampler.steps")
    with mock.patch.object(steps, "active", side_effect=[steps.active([[{}]], None), KeyError("a new key")]):
        return compare(core("wan"), partial(run, cfg=1.0), 2)


def death_in_a_vae():
    run(split_on(core("wan"), 2))
    supervisor = ENGINE.pool.supervisor
    call = supervisor.call

    def dying(message, *args):
        if type(message).__name__ == "RunTiles":
            _signal()
        return call(message, *args)

    with mock.patch.object(supervisor, "call", dying):
        return tiles.compare(tiles.wan, tiles.decode_tiled)


def full_temporary_folder():
    """The workers start with another than ComfyUI has, as they do when they find TMPDIR full."""
    ENGINE.stop()
    weights = dict(core("wan").model.diffusion_model.named_parameters())
    name = "blocks.0.ffn.2"
    rows, columns = weights[f"{name}.weight"].shape
    lora = {"lora_down": random(12_000, columns) / 100, "lora_up": random(rows, 12_000, seed=1) / 20}
    file = save("large", {f"diffusion_model.{name}.{half}.weight": values for half, values in lora.items()})
    with (
        mock.patch.object(tempfile, "tempdir", str(new_folder())),
        mock.patch.dict(os.environ, TMPDIR=str(new_folder())),
    ):
        return compare(nodes.LoraLoaderModelOnly().load_lora_model_only(core("wan"), file, 1.0)[0], run, 2)


def _error_of(job):
    try:
        job()
    except BaseException as error:
        return type(error).__name__


def what_still_ends_a_job():
    model = spread(core("wan"), 2, ulysses=2)
    ended = {"setting": _error_of(lambda: run(spread(core("wan"), 2, attention="sage")))}
    threading.Timer(1, management.interrupt_current_processing).start()
    start = time.monotonic()
    ended["cancel"] = _error_of(lambda: run(faults.with_fault(model, faults.deadlock)))
    ENGINE.tidy()
    ended["seconds to cancel"] = time.monotonic() - start
    ended["stop"] = _error_of(lambda: run(_after_steps(model, 2, ENGINE.stop)))
    return ended


SCENARIOS = {
    "loss death": death,
    "loss death with a cache": death_with_a_cache,
    "loss deadlock": partial(fault, faults.deadlock),
    "loss our own error": our_own_error,
    "loss no start": no_start,
    "loss in a VAE": death_in_a_vae,
    "loss death of a branch": partial(death, ulysses=0, cfg_parallel="on"),
    "loss stall": stall,
    "loss out of memory": partial(fault, faults.out_of_memory),
    "loss link": partial(fault, faults.failing_link),
    "loss full temporary folder": full_temporary_folder,
    "loss what still ends a job": what_still_ends_a_job,
}

"""Starts ComfyUI as a library, with this pack loaded as ComfyUI would load it. Import this before anything of ComfyUI.

The scripts of this folder are run by ComfyUI's Python. COMFYUI_DIR says where ComfyUI is. LOCKSTEP_TEST_DEVICE is
cpu or cuda, for ComfyUI and for every rank, LOCKSTEP_TEST_TRANSPORT is their link, and COMFYUI_ARGUMENTS holds further
arguments such as `--fast`.
"""

import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cpu")
LINK = {"transport": os.environ.get("LOCKSTEP_TEST_TRANSPORT", "auto")}
sys.path.insert(0, os.environ.get("COMFYUI_DIR") or str(Path.home() / "comfy" / "ComfyUI"))
sys.path.append(str(ROOT / "tests"))
os.environ.setdefault("LOCKSTEP_TIMINGS", "off")


def _start():
    import comfy.options

    comfy.options.enable_args_parsing()
    own = sys.argv[1:]
    sys.argv[1:] = os.environ.get("COMFYUI_ARGUMENTS", "").split() + (["--cpu"] if DEVICE == "cpu" else [])
    import comfy.cli_args
    import comfy_aimdo.control

    if is_dynamic := comfy.cli_args.enables_dynamic_vram():  # as main.py does, before torch
        comfy_aimdo.control.init()
    import comfy.utils
    import folder_paths  # noqa: F401  the pack looks for it

    if is_dynamic:
        import comfy.model_patcher

        assert comfy_aimdo.control.init_devices([comfy.model_management.get_torch_device().index])
        comfy_aimdo.control.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True

    sys.argv[1:] = own
    comfy.utils.set_progress_bar_enabled(False)


def load_pack(name, folder):
    """Under a name that no worker could import, as ComfyUI does."""
    spec = importlib.util.spec_from_file_location(name, Path(folder) / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_start()
pack = load_pack("a pack", ROOT)
ENGINE = sys.modules["a pack.parallel.pool.client.engine"].ENGINE


def keep_pools():
    """A pool that a job of another size would replace waits for the next job of its own, for a start takes long."""
    waiting, start = {}, ENGINE._start
    wanted_by = sys.modules[type(ENGINE).__module__]._wanted_by

    def start_or_recall(parallel, *args):
        if (pool := ENGINE.pool) and pool.supervisor.alive():
            ENGINE.unload()
            waiting[tuple(pool.supervisor.devices), pool.asked_for] = pool
            ENGINE.pool, ENGINE.memory = waiting.pop(wanted_by(parallel), None), []
        return start(parallel, *args)

    ENGINE._start = start_or_recall


def always_share_a_first_job():
    """A tiny model would be left to one rank on a fast machine and split on a slow one. Timings still overrule this."""
    sys.modules["a pack.parallel.pool.client.planner.layouts"]._WORTH_SECONDS_A_STEP = 60


def _device_of(rank):
    """The cards take turns."""
    return DEVICE if DEVICE == "cpu" else str(rank % sys.modules["torch"].cuda.device_count())


def config(ranks, **settings):
    devices = ",".join(map(_device_of, range(ranks))) if isinstance(ranks, int) else ranks
    return pack.NODE_CLASS_MAPPINGS["LockstepParallelConfig"]().configure(devices=devices, **LINK | settings)[0]


def spread(model, ranks, **settings):
    """The MODEL after Lockstep Parallel Model."""
    return pack.NODE_CLASS_MAPPINGS["LockstepParallelModel"]().apply(model, config(ranks, **settings))[0]


def streams(latent):
    return list(latent["samples"].unbind()) if latent["samples"].is_nested else [latent["samples"]]


def difference(found, expected):
    """Between two LATENTs: relative, for the stream that differs most."""
    pairs = zip(streams(found), streams(expected), strict=True)
    differences = [(a - b).abs().max() / b.abs().max() for a, b in pairs]
    return max(value.nan_to_num(nan=1e9).item() for value in differences)

"""Starts ComfyUI in a helper by its own main.py, with the user's arguments, up to the point where it would listen."""

import gc
import importlib
import os
import sys
from pathlib import Path

from ...pool.messages import ComfyStart
from ..messages import StartComfyUI
from .closed import stay_closed

# By the names of any version. One that this ComfyUI does not know does no harm.
_CLOSED: dict[str, object] = {
    **dict.fromkeys(("enable_manager", "enable_assets", "enable_agent", "auto_launch", "multi_user"), False),
    **dict.fromkeys(("disable_assets", "disable_api_nodes", "disable_partner_nodes", "disable_all_custom_nodes"), True),
    "database_url": "sqlite:///:memory:",
    "verbose": [],  # which also names log files
    "cuda_device": None,  # the environment shows it one card
    "default_device": None,
}


def start_comfyui(call: StartComfyUI, start: ComfyStart, scratch: Path) -> None:
    for name, value in call.environment.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    scratch.mkdir(mode=0o700)
    stay_closed()
    sys.path.insert(0, start.root)
    sys.argv = call.command_line
    sys.modules["__main__"].__file__ = str(Path(start.root, "main.py"))  # by which some packs find ComfyUI
    importlib.import_module("comfy.options").enable_args_parsing()

    from comfy.cli_args import args

    own = {"temp_directory": str(scratch), "front_end_root": str(scratch), "whitelist_custom_nodes": call.packs}
    vars(args).update(start.arguments | _CLOSED | own)
    if start.dynamic:  # or it would pin a copy of weights that fit its card
        args.fast_disk = args.fast_disk or not args.high_ram
    gc.disable()  # which slows imports by a fifth
    server = importlib.import_module("main").start_comfyui()[1]
    gc.freeze()
    gc.enable()
    server.send_sync = lambda *_, **__: None  # no loop runs that would take the messages

    import comfy.model_management as management

    management.MAX_PINNED_MEMORY = min(management.MAX_PINNED_MEMORY, call.pinnable)

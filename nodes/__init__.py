"""The nodes. They declare inputs, build specs and convert results; anything slow is imported when a node first runs."""

import importlib
import logging
import sys

from ..parallel.common.package import ROUTES
from ..parallel.pool.client.comfyui import host
from ..parallel.pool.client.devices import note_chosen_cards
from .config import LockstepParallelConfig
from .console import PlainSigns
from .sidebar import routes

_NODES: dict[type, str] = {LockstepParallelConfig: "Lockstep Parallel Config"}
for _route in ROUTES:
    _NODES |= importlib.import_module(f".{_route}", __name__).NODES
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: name for node, name in _NODES.items()}

if host.present():
    note_chosen_cards()
    routes.install()
    if sys.platform == "win32":
        logging.getLogger(__name__.rpartition(".")[0]).addHandler(PlainSigns())

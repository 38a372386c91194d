"""A node pack that no job needs. It notes who imports it, and lets a test say how much RAM is free."""

import os
import sys
from pathlib import Path

import folder_paths
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}
Path(folder_paths.base_path, f"{os.getpid()}.bystander").touch()


@PromptServer.instance.routes.post("/ram")
async def set_ram(request):
    """Takes `total` and `available`, or nothing for the true figures."""
    figures = await request.json()
    cards, ram = (
        next(module for name, module in sys.modules.items() if name.endswith(end))
        for end in ("ahead.client.cards", "common.ram")
    )
    cards.ram = lambda: ram.ram()._replace(**figures)
    return web.json_response({})

"""The HTTP routes under /lockstep/, which docs/guide/api.md lists, and the events that tell the page to ask again."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ...parallel.common import saved
from ...parallel.common.errors import LockstepError
from ...parallel.pool.client.comfyui import prompts
from ...parallel.pool.client.comfyui.graph import prompt_server
from ...parallel.pool.client.comfyui.jobs import JOBS
from ...parallel.pool.client.engine import ENGINE
from ...parallel.pool.protocol import Json
from . import state, summary
from .buttons import ACTIONS, Buttons
from .controls import Controls
from .settings import MAX_BYTES

if TYPE_CHECKING:
    from aiohttp import web
    from server import PromptServer


class _Routes:
    def __init__(self, server: "PromptServer", path: Path) -> None:
        self._server = server
        self._controls = Controls(path)
        self._buttons = Buttons(self._controls)

    def install(self) -> None:
        routes = self._server.routes
        routes.get("/lockstep/status")(self._get_status)
        routes.get("/lockstep/settings")(self._get_settings)
        routes.post("/lockstep/settings")(self._post_settings)
        routes.post("/lockstep/fields")(self._post_fields)
        routes.get("/lockstep/jobs/{prompt_id}")(self._get_job)
        routes.post(f"/lockstep/{{action:{'|'.join(ACTIONS)}}}")(self._post_action)
        self._server.app.on_startup.append(self._on_startup)
        ENGINE.listeners.append(self._announce)

    def _announce(self) -> None:
        if ENGINE.busy_here:
            JOBS.note(ENGINE.report)
            if (report := JOBS.new_fallback()) and (job := prompts.running()):
                self._server.send_sync("lockstep.fallback", summary.toast(job, report))
        self._server.send_sync("lockstep.changed", {})

    async def _on_startup(self, app: "web.Application") -> None:
        self._controls.load()

    async def _get_status(self, request: "web.Request") -> "web.Response":
        return _reply(state.status(self._controls, self._buttons))

    async def _get_settings(self, request: "web.Request") -> "web.Response":
        return _reply(self._controls.settings.as_json())

    async def _post_settings(self, request: "web.Request") -> "web.Response":
        return await self._change(request, self._controls.change)

    async def _post_fields(self, request: "web.Request") -> "web.Response":
        return await self._change(request, self._controls.type_in)

    async def _change(self, request: "web.Request", change: Callable[[Json], None]) -> "web.Response":
        try:
            body = await request.content.readexactly(MAX_BYTES + 1)
        except asyncio.IncompleteReadError as shorter:
            body = shorter.partial
        try:
            change(saved.parse(body, MAX_BYTES))
        except LockstepError as error:
            return _reply({"error": str(error)}, 400)
        except ValueError as error:
            return _reply({"error": f"The settings are not valid JSON: {error}."}, 400)
        ENGINE.changed()
        return _reply(self._controls.settings.as_json())

    async def _get_job(self, request: "web.Request") -> "web.Response":
        return _reply(state.job(request.match_info["prompt_id"]))

    async def _post_action(self, request: "web.Request") -> "web.Response":
        pressing = self._buttons.press(request.match_info["action"], request.query.get("client_id", ""))
        return _reply({"text": await asyncio.shield(pressing)})  # the work goes on if the page is closed


def _reply(content: dict, status: int = 200) -> "web.Response":
    from aiohttp import web

    return web.json_response(content, status=status)


def install() -> None:
    import folder_paths

    if server := prompt_server():
        _Routes(server, Path(folder_paths.get_user_directory()) / "lockstep.json").install()

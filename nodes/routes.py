"""The HTTP routes under /lockstep/, and an event whenever the engine's state changes. docs/api.md lists them."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..parallel.client.engine import ENGINE
from ..parallel.common.dependencies import DROP_IN, check_dependencies
from ..parallel.common.errors import LockstepError
from ..parallel.common.messages import ImportComfyUI
from ..parallel.common.report import Report
from ..parallel.common.watcher import Watcher
from . import host, sidebar
from .dropin import checked, leaning_on_comfyui
from .jobs import JOBS
from .measure import MEASUREMENT
from .settings import Settings

if TYPE_CHECKING:
    from aiohttp import web
    from server import PromptServer

log = logging.getLogger(__name__)


class _Routes:
    def __init__(self, server: "PromptServer", path: Path) -> None:
        self._server, self._path, self._switch = server, path, ExitStack()
        self._settings = Settings.read(path)
        self._starting: asyncio.Task | None = None
        self._actions: dict[str, Callable[[], Awaitable[str | None]]] = {
            "check": partial(asyncio.to_thread, self._check),
            "start": partial(asyncio.to_thread, self._start),
            "unload": partial(asyncio.to_thread, ENGINE.unload),
            "stop": partial(asyncio.to_thread, ENGINE.stop),
            "measure": partial(MEASUREMENT.run, server),
            "cancel": partial(asyncio.to_thread, MEASUREMENT.cancel, server),
        }

    def install(self) -> None:
        routes = self._server.routes
        routes.get("/lockstep/status")(self._get_status)
        routes.get("/lockstep/settings")(self._get_settings)
        routes.post("/lockstep/settings")(self._post_settings)
        routes.get("/lockstep/jobs/{prompt_id}")(self._get_job)
        routes.post(f"/lockstep/{{action:{'|'.join(self._actions)}}}")(self._post_action)
        self._server.app.on_startup.append(self._on_startup)
        ENGINE.listeners.append(self._announce)

    def _announce(self) -> None:
        if ENGINE.busy_here:
            JOBS.note(ENGINE.report)
        self._server.send_sync("lockstep.status", sidebar.status())

    async def _on_startup(self, app: "web.Application") -> None:
        try:
            self._apply(self._settings)
        except LockstepError as error:
            ENGINE.error = f"Use all GPUs is off, for its settings no longer work: {error}"
            log.warning("%s", ENGINE.error)
            self._settings = self._settings.changed({"enabled": False})
        if self._settings.start_with_comfyui and not ENGINE.error:
            self._starting = asyncio.create_task(self._act("start"))

    def _apply(self, settings: Settings, save: bool = False) -> None:
        """Changes nothing if it raises."""
        if settings.enabled or settings.parallel != self._settings.parallel:
            checked(settings.parallel)
        if settings.enabled:
            with leaning_on_comfyui():
                from .dropin.switch import switched_on
        if save:
            settings.write(self._path)
        self._switch.close()
        if settings.enabled:
            self._switch.enter_context(switched_on(settings.parallel))
        self._settings = settings

    async def _get_status(self, request: "web.Request") -> "web.Response":
        return _reply(sidebar.status())

    async def _get_settings(self, request: "web.Request") -> "web.Response":
        return _reply(self._settings.as_json())

    async def _post_settings(self, request: "web.Request") -> "web.Response":
        body = await request.read()
        try:
            self._apply(self._settings.changed(json.loads(body)), save=True)
        except LockstepError as error:
            return _reply({"error": str(error)}, 400)
        except ValueError as error:
            return _reply({"error": f"The settings are not valid JSON: {error}."}, 400)
        self._server.send_sync("lockstep.settings", self._settings.as_json())
        return _reply(self._settings.as_json())

    async def _get_job(self, request: "web.Request") -> "web.Response":
        return _reply(sidebar.job(request.match_info["prompt_id"]))

    async def _post_action(self, request: "web.Request") -> "web.Response":
        return _reply({"text": await self._act(request.match_info["action"])})

    async def _act(self, action: str) -> str:
        try:
            return await self._actions[action]() or ""
        except LockstepError as error:
            return str(error)

    def _check(self) -> str:
        check_dependencies()
        from ..parallel.client.check import run_check

        devices = ",".join(ENGINE.pool.supervisor.devices) if ENGINE.pool else self._settings.parallel.devices
        try:
            return run_check(devices, ENGINE)[0]
        finally:
            host.share_memory()

    def _start(self) -> None:
        check_dependencies(DROP_IN)
        report = Report(kind="start")
        with ENGINE.job(report):
            pool = ENGINE.pool_for(self._settings.parallel, Watcher(), report)
            ENGINE.advance("start")
            for trouble in filter(None, pool.supervisor.call(ImportComfyUI(), Watcher())):
                raise LockstepError(f"The workers cannot run ComfyUI's models, because {trouble}.")
            ENGINE.survey(pool, Watcher())


def _reply(content: dict, status: int = 200) -> "web.Response":
    from aiohttp import web

    return web.json_response(content, status=status)


def install() -> None:
    import folder_paths
    from server import PromptServer

    if server := getattr(PromptServer, "instance", None):
        _Routes(server, Path(folder_paths.get_user_directory()) / "lockstep.json").install()

"""The HTTP routes under /lockstep/, and an event whenever the engine's state changes. docs/api.md lists them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..parallel.client.engine import ENGINE
from ..parallel.common import saved
from ..parallel.common.dependencies import DROP_IN, check_dependencies
from ..parallel.common.errors import LockstepError
from ..parallel.common.messages import ImportComfyUI
from ..parallel.common.protocol import Json
from ..parallel.common.report import Report
from ..parallel.common.watcher import Watcher
from ..parallel.dropin.seams import Feature
from . import features, host, notices, sidebar
from .dropin import checked
from .jobs import JOBS
from .measure import MEASUREMENT
from .settings import MAX_BYTES, Settings

if TYPE_CHECKING:
    from aiohttp import web
    from server import PromptServer

_AS_SAVED: Json = {}
_ANY_LAYOUT: Json = {"ulysses": 0, "ring": 0, "cfg_parallel": "auto"}
_OFF: Json = {"enabled": False, "start_with_comfyui": False}
_SHOWN = 5  # wrong settings


class _Routes:
    def __init__(self, server: "PromptServer", path: Path) -> None:
        self._server, self._path, self._switch = server, path, ExitStack()
        self._settings = Settings()
        self._background: asyncio.Task | None = None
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
        settings, wrong = Settings.read(self._path)
        self._settings = settings
        # Degrees that no longer suit the devices are given up. Devices that are gone turn the switch off.
        for changes in (_AS_SAVED, _ANY_LAYOUT, _OFF):
            try:
                self._apply(settings.changed(changes))
                break
            except LockstepError as error:
                refusal = error
        if changes:
            outcome = "Lockstep chooses the layout itself" if changes is _ANY_LAYOUT else "Use all GPUs is off"
            wrong.append(f"{outcome}, for the saved settings no longer work: {refusal}")
        if wrong:
            notices.post(Settings, " ".join(wrong[:_SHOWN]))
        if self._settings.start_with_comfyui:
            self._background = asyncio.create_task(self._act("start"))

    def _apply(self, settings: Settings, save: bool = False) -> None:
        """Changes nothing if it raises."""
        if settings.enabled or settings.parallel != self._settings.parallel:
            checked(settings.parallel)
        if settings.enabled:
            check_dependencies(DROP_IN)
        if save:
            settings.write(self._path)
            notices.withdraw(Settings)
        self._switch.close()
        if settings.enabled and (switch := features.load(Feature.SWITCH)):
            self._switch.enter_context(switch.switched_on(settings.parallel))
        if self._settings.enabled and not settings.enabled:
            notices.withdraw(Feature.SWITCH)
            self._background = asyncio.create_task(self._leave())
        self._settings = settings

    async def _leave(self) -> None:
        """Once no prompt is running, the workers let go of their models, and ComfyUI no longer lists the pool."""
        queue = self._server.prompt_queue
        while not self._settings.enabled:
            if not queue.currently_running:
                await asyncio.to_thread(ENGINE.unload)
                with queue.mutex:  # so that no prompt starts meanwhile
                    if not queue.currently_running and not any(rank.held for rank in ENGINE.memory):
                        host.leave_memory()
                        return
            await asyncio.sleep(0.2)

    async def _get_status(self, request: "web.Request") -> "web.Response":
        return _reply(sidebar.status())

    async def _get_settings(self, request: "web.Request") -> "web.Response":
        return _reply(self._settings.as_json())

    async def _post_settings(self, request: "web.Request") -> "web.Response":
        try:
            body = await request.content.readexactly(MAX_BYTES + 1)
        except asyncio.IncompleteReadError as shorter:
            body = shorter.partial
        try:
            self._apply(self._settings.changed(saved.parse(body, MAX_BYTES)), save=True)
        except LockstepError as error:
            return _reply({"error": str(error)}, 400)
        except ValueError as error:
            return _reply({"error": f"The settings are not valid JSON: {error}."}, 400)
        ENGINE.changed()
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

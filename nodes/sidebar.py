"""The server's side of the sidebar tab: its routes, and an event whenever the engine's state changes."""

import asyncio
from pathlib import Path
from typing import Any

from ..parallel.client.engine import ENGINE
from ..parallel.common.dependencies import check_dependencies
from ..parallel.common.errors import LockstepError
from ..parallel.common.report import StageReport
from ..parallel.common.specs import Parallel
from ..parallel.files.folder import DEMO
from . import host

CONFIGS: dict[str, Parallel] = {}  # what each config node last gave, by its id


def _stage(stage: StageReport) -> dict[str, Any]:
    branches = [
        [{"rank": rank, "tokens": stage.tokens[rank]} for rank in group]
        for group in stage.layout.groups("ring", "ulysses")
    ]
    return {"name": stage.name, "layout": str(stage.layout), "branches": branches, "bytes": max(stage.bytes_sent)}


def model_name(path: Path) -> str:
    """What the user calls a single file, or the model that a transformer's folder belongs to."""
    if path.suffix:
        return path.name
    folder = path.parent
    name = "demo" if folder == DEMO else folder.name
    if folder.parent.name == "snapshots":  # in the Hub's cache, as models--owner--name/snapshots/revision
        name = folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return name if path.name == "transformer" else f"{name} ({path.name})"


def status() -> dict[str, Any]:
    pool, report = ENGINE.pool if ENGINE.state != "stopped" else None, ENGINE.report
    ranks = [{"device": rank["device"], "name": rank["name"]} for rank in pool.ranks] if pool else []
    for rank, memory in zip(ranks, ENGINE.memory, strict=False):
        models = [model_name(Path(model.path)) for model in memory["models"]]
        rank |= {"held": memory["held"], "total": memory["total"], "models": models}
    job = report and {
        "model": report.model,
        "placement": report.placement,
        "stages": [_stage(stage) for stage in report.stages],
        "seconds": list(report.seconds.items()),
        "notes": list(report.notes),
        "configs": [node for node, parallel in list(CONFIGS.items()) if parallel == report.parallel],
    }
    transport = pool.transport.name if pool else ""
    return {"state": ENGINE.state, "transport": transport, "ranks": ranks, "job": job, "error": ENGINE.error}


def _check() -> str:
    check_dependencies()
    from ..parallel.client.check import run_check

    try:
        return run_check(",".join(ENGINE.pool.supervisor.devices) if ENGINE.pool else "auto", ENGINE)[0]
    finally:
        host.share_memory()


def install() -> None:
    from aiohttp import web
    from server import PromptServer

    if (server := getattr(PromptServer, "instance", None)) is None:
        return
    actions = {"check": _check, "unload": ENGINE.unload, "stop": ENGINE.stop}

    @server.routes.get("/lockstep/status")
    async def get_status(request: Any) -> Any:
        return web.json_response(status())

    @server.routes.post("/lockstep/{action:check|unload|stop}")
    async def act(request: Any) -> Any:
        try:
            text = await asyncio.to_thread(actions[request.match_info["action"]])
        except LockstepError as error:
            text = str(error)
        return web.json_response({"text": text or ""})

    ENGINE.listeners.append(lambda: server.send_sync("lockstep.status", status()))

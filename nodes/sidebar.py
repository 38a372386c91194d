"""The server's side of the sidebar tab: its routes, and an event whenever the engine's state changes."""

import asyncio

from ..parallel.client.engine import ENGINE
from ..parallel.common.dependencies import check_dependencies
from ..parallel.common.errors import LockstepError
from ..parallel.common.protocol import Json
from ..parallel.common.report import Report, StageReport
from ..parallel.common.specs import Parallel
from . import host

CONFIGS: dict[str, Parallel] = {}  # what each config node last gave, by its id


def _stage(stage: StageReport) -> Json:
    branches: list[Json] = []
    for group in stage.layout.groups("ring", "ulysses"):
        branches.append([{"rank": rank, "tokens": stage.tokens[rank]} for rank in group])
    return {"name": stage.name, "layout": str(stage.layout), "branches": branches, "bytes": max(stage.bytes_sent)}


def _job(report: Report) -> Json:
    return {
        "model": report.model,
        "placement": report.placement,
        "stages": [_stage(stage) for stage in report.stages],
        "seconds": [[phase, seconds] for phase, seconds in list(report.seconds.items())],
        "notes": list(report.notes),
        "configs": [node for node, parallel in list(CONFIGS.items()) if parallel == report.parallel],
    }


def status() -> dict[str, Json]:
    pool, report = ENGINE.pool if ENGINE.state != "stopped" else None, ENGINE.report
    ranks: list[Json] = []
    memories = list(ENGINE.memory)
    for number, about in enumerate(pool.ranks if pool else ()):
        rank: dict[str, Json] = {"device": about.device, "name": about.name}
        if number < len(memories):
            memory = memories[number]
            rank |= {"held": memory.held, "total": memory.total, "models": list(memory.models)}
        ranks.append(rank)
    job = _job(report) if report else None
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
    async def get_status(request: web.Request) -> web.Response:
        return web.json_response(status())

    @server.routes.post("/lockstep/{action:check|unload|stop}")
    async def act(request: web.Request) -> web.Response:
        try:
            text = await asyncio.to_thread(actions[request.match_info["action"]])
        except LockstepError as error:
            text = str(error)
        return web.json_response({"text": text or ""})

    ENGINE.listeners.append(lambda: server.send_sync("lockstep.status", status()))

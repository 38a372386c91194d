"""Tries the demo model on some devices against one of them alone, and writes up what it finds."""

import platform
from collections.abc import Sequence
from dataclasses import replace

from ...common.errors import LockstepError
from ...common.report import Result
from ...common.specs import Parallel, Pipeline
from ...pool.client.devices import resolve_devices
from ...pool.client.engine import Engine
from ...pool.client.startup import describe_pool

TOLERANCE = 1e-3  # for the demo's pixels, in fp32; a wrong shard moves them by 0.1 or more


def compare_demo(parallels: Sequence[Parallel], prompts: Sequence[str], engine: Engine) -> list[Result]:
    """The demo's pictures from the first device alone, then from each config."""
    from .generate import generate

    alone = Pipeline("demo", "fp32", parallel=Parallel(resolve_devices(parallels[0])[0]))
    with Engine() as single:
        results = [generate(alone, prompts, engine=single)]
    return results + [generate(replace(alone, parallel=parallel), prompts, engine=engine) for parallel in parallels]


def run_check(devices: str, engine: Engine) -> tuple[str, bool]:
    """A report to paste into a bug, and whether all is well."""
    lines = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    try:
        count = len(resolve_devices(Parallel(devices)))
        config = Parallel(devices, transport=engine.pool.asked_for if engine.pool else "auto")
        parallels = [replace(config, ulysses=count, ring=1), replace(config, ulysses=1, ring=count)]
        alone, *together = compare_demo(parallels, ["a red circle", "a blue square"], engine)
    except LockstepError as error:
        return "\n".join([*lines, f"FAILED: {error}"]), False
    if pool := engine.pool:
        lines += describe_pool(pool, engine.memory)
    differences = [(result.images - alone.images).abs().max().item() for result in together]
    for result, difference in zip(together, differences, strict=True):
        lines += [*result.report.notes, f"{result.report.stages[0].layout} differs from one rank by {difference:.1e}"]
    good = max(differences) < TOLERANCE
    return "\n".join([*lines, "OK" if good else "FAILED: the parallel result is not the one-rank result."]), good

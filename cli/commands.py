"""What each command does with its parsed arguments."""

import sys
from dataclasses import fields
from pathlib import Path

import PIL.Image
import PIL.ImageOps
from tqdm import tqdm

from ..parallel.common.aliases import Keywords
from ..parallel.common.errors import InputError, LockstepError
from ..parallel.common.specs import Parallel, Pipeline
from ..parallel.common.watcher import Watcher
from ..parallel.pipeline.client import generate as route
from ..parallel.pipeline.client.check import TOLERANCE, compare_demo, run_check
from ..parallel.pipeline.families.catalog import folder_family
from ..parallel.pipeline.files.folder import find_folder
from ..parallel.pool.client.devices import resolve_devices
from ..parallel.pool.client.engine import ENGINE
from . import files
from .bench import bench_table
from .plan import describe_plan, imagined_cards

_DEMO = ("a red circle", "a green square", "a blue triangle", "a yellow square", "a purple circle", "a black triangle")


class _Bars(Watcher):
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def progress(self, phase: str, done: int, total: int) -> None:
        if self._bar is None or self._bar.desc != phase:
            self._bar = tqdm(desc=phase, total=total, unit_scale=phase == "download")
        self._bar.total = total
        self._bar.update(done - self._bar.n)
        if done == total:
            self._bar.close()
            self._bar = None


def _picture(path: str) -> PIL.Image.Image:
    try:
        with PIL.Image.open(path) as image:
            return PIL.ImageOps.exif_transpose(image)
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"The image {path} cannot be opened: {error}") from None


def _job(arguments: Keywords) -> tuple[Pipeline, Keywords]:
    parallel = Parallel(
        **{field.name: arguments.pop(field.name) for field in fields(Parallel) if field.name in arguments}
    )
    model, dtype, quantize, loras = (arguments.pop(name) for name in ("model", "dtype", "quantize", "lora"))
    pipeline = Pipeline(model, dtype, quantize, loras, parallel)
    size = arguments.pop("size") or ()
    images = [_picture(path) for path in arguments.pop("image")]
    return pipeline, arguments | dict(zip(("width", "height"), size, strict=False)) | {"images": images}


def generate(arguments: Keywords) -> None:
    output = arguments.pop("output")
    bars = _Bars()
    pipeline, settings = _job(arguments)
    video = folder_family(find_folder(pipeline.model, lambda done, total: bars.progress("download", done, total))).video
    path = files.prepare(Path(output or f"out/lockstep.{'mp4' if video else 'png'}"), video)
    if settings.get("fps", 1) % 1:
        raise InputError(f"fps is {settings['fps']}, but this command saves whole rates only. ComfyUI saves any.")
    print("Saved", *files.save(route.generate(pipeline, watcher=bars, engine=ENGINE, **settings), path))


def plan(arguments: Keywords) -> None:
    if cards := imagined_cards(arguments.get("devices", "")):
        del arguments["devices"]
    print(describe_plan(*_job(arguments), cards))


def demo(arguments: Keywords) -> None:
    path = files.prepare(Path(arguments["output"]), video=False)
    devices = resolve_devices(Parallel(arguments["devices"] or "auto"))
    if len(devices) == 1 and not arguments["devices"]:
        devices = (*devices, *devices)  # two ranks on the one card
    alone, together = compare_demo([Parallel(",".join(devices), cfg_parallel="off")], _DEMO, ENGINE)
    difference = (alone.images - together.images).abs()
    rows = {
        "one rank": alone.images,
        f"{len(devices)} ranks\n{together.report.stages[0].layout}".replace(" × ", "\n"): together.images,
        f"difference, x 100\nat most {difference.max():.1e}": (100 * difference).clamp(max=1),
    }
    files.sheet(_DEMO, rows).save(path)
    print(f"Saved {path}. {len(devices)} ranks differ from one by at most {difference.max():.1e}.")
    if not difference.max() < TOLERANCE:
        raise LockstepError("That is not the one-rank result. Run: lockstep check")


def bench(arguments: Keywords) -> None:
    cfg = arguments.pop("cfg")
    print(bench_table(Parallel(**arguments), cfg))


def check(arguments: Keywords) -> None:
    report, good = run_check(arguments["devices"], ENGINE)
    print(report)
    sys.exit(0 if good else 1)

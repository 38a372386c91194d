"""Writes results as pictures and videos."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from torch import Tensor

from ..parallel.common.errors import InputError
from ..parallel.common.report import Result


def _bytes(images: Tensor) -> Tensor:
    return (images * 255).round().to(torch.uint8)


def prepare(path: Path, video: bool) -> Path:
    """Refuses an output that could not be written, before any work is done for it."""
    suffixes = (".mp4", ".mkv", ".mov") if video else (".png", ".jpg", ".jpeg", ".webp")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The output {path} must end in one of {', '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The output {path} cannot be written: {error.strerror}.") from None
    return path


def save(result: Result, path: Path) -> list[Path]:
    if result.fps:
        from diffusers.utils import encode_video

        encode_video(_bytes(result.images), result.fps, str(path), result.audio, result.sample_rate or None)
        return [path]
    count = len(result.images)
    paths = [path.with_stem(f"{path.stem}-{number + 1}") for number in range(count)] if count > 1 else [path]
    for image, target in zip(_bytes(result.images), paths, strict=True):
        PIL.Image.fromarray(image.numpy()).save(target)
    return paths


def sheet(columns: Sequence[str], rows: Mapping[str, Tensor]) -> PIL.Image.Image:
    cell = 136
    margin = 150
    top = 30
    font = PIL.ImageFont.load_default(15)
    page = PIL.Image.new("RGB", (margin + cell * len(columns), top + cell * len(rows)), "white")
    draw = PIL.ImageDraw.Draw(page)
    for column, title in enumerate(columns):
        draw.text((margin + cell * column, 6), title, "black", font)
    for row, (title, images) in enumerate(rows.items()):
        draw.text((8, top + cell * row + 20), title, "black", font)
        for column, image in enumerate(_bytes(images)):
            page.paste(
                PIL.Image.fromarray(image.numpy()).resize((128, 128)), (margin + cell * column, top + cell * row)
            )
    return page

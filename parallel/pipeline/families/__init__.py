"""The registry of families. Adding one takes its own file and a line here."""

from .base import Family
from .chronoedit import ChronoEdit
from .flux import Flux
from .ltx2 import Ltx2
from .qwen_image import QwenImage
from .wan import Wan
from .z_image import ZImage

FAMILIES: dict[str, Family] = {
    family.name: family for family in (Flux(), QwenImage(), ZImage(), ChronoEdit(), Ltx2(), Wan())
}

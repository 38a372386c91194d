"""A node pack for tests. It makes one of ComfyUI's names look missing or changed, to Lockstep's table of seams alone.

That is what renaming it throughout would do, without a new ComfyUI for each name. Lockstep must then keep off the
name, so this also notes every seam that is wrapped.
"""

import pkgutil
import sys

import comfy.model_management
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}
routes = PromptServer.instance.routes


def _seams():
    return next(module for name, module in sys.modules.items() if name.endswith("parallel.pool.seams"))


def _changed(renamed=None):
    raise TypeError("it takes other arguments now")


_changed.__module__ = "comfy"


class _Owner:
    def __init__(self, real, hidden):
        self._real, self._hidden = real, hidden

    def __getattr__(self, name):
        if name not in self._hidden:
            return getattr(self._real, name)
        if self._hidden[name] == "missing":
            raise AttributeError(name)
        return _changed


class _Resolver:
    def __init__(self, seam, how):
        self.seam, self.how = seam, how

    def resolve_name(self, owner):
        real, is_checking = pkgutil.resolve_name(owner), sys._getframe(1).f_code.co_name == "check"
        if owner != self.seam.owner:
            return real
        if is_checking:
            return _Owner(real, {self.seam.attribute: self.how})
        assert sys._getframe(1).f_locals["self"].attribute != self.seam.attribute, "a hidden seam is wrapped"
        return real


@routes.post("/hiding")
async def hide(request):
    body, seams = await request.json(), _seams()
    seams.pkgutil = _Resolver(seams.Seam[body["seam"]], body["how"]) if body else pkgutil
    return web.json_response({})


@routes.get("/hiding/traces")
async def traces(request):
    """What ComfyUI has of Lockstep's."""
    seams = _seams()
    is_ours = sys.modules[seams.wrapped.__module__].is_our_wrapper
    found = [seam.name for seam in seams.Seam if is_ours(getattr(pkgutil.resolve_name(seam.owner), seam.attribute))]
    loaded = [type(entry.model.model).__name__ for entry in comfy.model_management.current_loaded_models if entry.model]
    return web.json_response(found + [name for name in loaded if "Lockstep" in name])

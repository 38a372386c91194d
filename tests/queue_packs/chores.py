"""A node pack for the tests of working ahead. Each node notes its run, and its process, in the server's folder."""

import json
import os
import random
import socket
import sys
import time
import webbrowser
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import comfy.utils
import folder_paths
import torch
from comfy_execution.graph_utils import GraphBuilder
from PIL import Image

BASE = Path(folder_paths.base_path)
IS_HELPER = "comfyui_lockstep.parallel.ahead.helper.main" in sys.modules
NODE_CLASS_MAPPINGS = {}


def note(what, tag=""):
    with (BASE / f"{os.getpid()}.notes").open("a") as file:
        file.write(json.dumps([what, tag, IS_HELPER]) + "\n")


if IS_HELPER:  # as some packs do when they are imported
    with suppress(OSError):
        LISTENER = socket.create_server(("127.0.0.1", 0))
    webbrowser.register("noting", None, SimpleNamespace(open=lambda *_: note("browser") or True), preferred=True)
    webbrowser.open("about:blank")


class Chore:
    """Takes a picture and gives one."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "run"
    MORE = ()

    def __init_subclass__(cls):
        NODE_CLASS_MAPPINGS[cls.__name__] = cls

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("IMAGE",), "tag": ("STRING",)} | dict(cls.MORE)}

    def run(self, image, tag, **more):
        note(type(self).__name__, tag)
        result = self.change(image, tag, **more)
        return result if isinstance(result, dict | tuple) else (result,)

    def change(self, image, tag):
        return image.roll(1, -1)


def mixed(image, text):
    seed = random.Random(text).getrandbits(32)
    return (image + torch.rand(image.shape, generator=torch.Generator().manual_seed(seed))) % 1


def _note_file():
    return Path(folder_paths.get_output_directory(), "note.txt")


class Labour(Chore):
    """It stays in its second step while there is a file named after its tag."""

    MORE = (("milliseconds", ("INT", {"max": 10**6})),)

    def change(self, image, tag, milliseconds):
        bar = comfy.utils.ProgressBar(4)
        for step in range(1, 5):
            time.sleep(milliseconds / 4000)
            while step == 3 and (BASE / f"hold {tag}").exists():
                bar.update_absolute(2, 4, ("JPEG", Image.new("RGB", (8, 8)), 512))
                time.sleep(0.05)
            bar.update_absolute(step)
        return mixed(image, tag)


class Holder(Labour):
    """Another class, so that Lockstep never learns how long it takes."""


class Tally(Chore):
    OUTPUT_NODE = True


class Paid(Chore):
    API_NODE = True


class NeverCached(Chore):
    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")


class AlwaysChanged(Chore):
    asked = Counter()  # noqa: RUF012

    @classmethod
    def IS_CHANGED(cls, tag, **_):
        cls.asked[tag] += 1
        return cls.asked[tag]


class WritesNote(Chore):
    OUTPUT_NODE = True

    def change(self, image, tag):
        _note_file().write_text(tag)
        Image.fromarray((255 * image[0]).byte().numpy()).save(_note_file().with_suffix(".png"))
        return image


class ReadsNote(Chore):
    """It has no IS_CHANGED, and no input that names the file."""

    def change(self, image, tag):
        return mixed(image, _note_file().read_text())


class WritesUnasked(Chore):
    def change(self, image, tag):
        with Path(folder_paths.get_output_directory(), "unasked.txt").open("a") as file:
            file.write(f"{tag}\n")
        return image


class Calls(Chore):
    MORE = (("port", ("INT", {"max": 2**16})),)

    def change(self, image, tag, port):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(tag.encode())
        return image


class Expands(Chore):
    def change(self, image, tag):
        graph = GraphBuilder()
        tally = graph.node("Tally", image=image, tag=f"{tag} within")
        return {"result": (tally.out(0),), "expand": graph.finalize()}


class Shows(Chore):
    def change(self, image, tag):
        Path(folder_paths.get_temp_directory(), f"{tag}.txt").write_text(tag)
        return {"result": (image,), "ui": {"files": [{"filename": f"{tag}.txt", "subfolder": "", "type": "temp"}]}}


class Signs(Chore):
    """It writes in the workflow that is saved."""

    @classmethod
    def INPUT_TYPES(cls):
        return super().INPUT_TYPES() | {"hidden": {"extra": "EXTRA_PNGINFO"}}

    def change(self, image, tag, extra):
        extra["signed"] = tag
        return image


class ReadsPrompt(Chore):
    @classmethod
    def INPUT_TYPES(cls):
        return super().INPUT_TYPES() | {"hidden": {"prompt": "PROMPT"}}

    def change(self, image, tag, prompt):
        return mixed(image, " ".join(sorted(prompt)))


class Fails(Chore):
    def change(self, image, tag):
        raise ValueError(f"{tag} is no good")


class FailsAhead(Chore):
    def change(self, image, tag):
        assert not IS_HELPER
        return image


if not IS_HELPER:

    class OnlyInComfyUI(Chore):
        """As when a pack's import fails in a helper."""


class Chooses(Chore):
    """An output node that never asks for its lazy input."""

    OUTPUT_NODE = True
    MORE = (("other", ("IMAGE", {"lazy": True})),)

    def check_lazy_status(self, **_):
        return []

    def change(self, image, tag, other):
        return image


class Boxes(Chore):
    """It gives something that is no plain data."""

    RETURN_TYPES = ("BOX",)

    def change(self, image, tag):
        return type("Box", (), {"image": image})()


class Unboxes(Chore):
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("BOX",), "tag": ("STRING",)}}

    def change(self, image, tag):
        return image.image


class Draws(Chore):
    """ComfyUI caches its number, so all jobs get the first."""

    RETURN_TYPES = ("INT",)

    def change(self, image, tag):
        return 1 + os.getpid() % 2**20


class TooLargeForOne:
    """A sampler runs out of memory unless Lockstep has it."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def sample(executor, *args, **kwargs):
            if len(executor.wrappers) < 2:
                raise comfy.model_management.OOM_EXCEPTION("out of memory")
            return executor(*args, **kwargs)

        model = model.clone()
        model.add_wrapper("outer_sample", sample)
        return (model,)


NODE_CLASS_MAPPINGS["TooLargeForOne"] = TooLargeForOne

"""The drop-in route's scenarios. host/run.py runs each once, in ComfyUI's Python, for all of this folder's tests."""

from contextlib import contextmanager

import comfy_copy
import pytest
from cases import DROP_IN_VARIANTS
from host_results import scenarios

LONG = f"family .* [12]$|family ({'|'.join(DROP_IN_VARIANTS)}) 3|pack 3|pack 2 .*, guided|compiled"
LONG += "|bands (2|3 .* (one|row|rows)$|3 HunyuanVideo 1.5)|unet 2"
QUICK = f"^(?!{LONG})"
FP8_PRODUCTS = "--supports-fp8-compute"
# As on an NVIDIA card. Its bits do not depend on how the heads are divided, which int8 would magnify.
DYNAMIC = f"{comfy_copy.DYNAMIC} --use-pytorch-cross-attention"


@pytest.fixture(scope="session")
def results():
    """With gloo unable to start, as on some builds of torch for Windows."""
    with scenarios(QUICK, arguments=FP8_PRODUCTS, GLOO_DEVICE_TRANSPORT="none") as found:
        yield found


@pytest.fixture(scope="session")
def long_results():
    with scenarios(f"^({LONG})") as found:
        yield found


@pytest.fixture(scope="session")
def dynamic_comfyui(tmp_path_factory):
    """Gives the scenarios under dynamic VRAM, with that share of each model's weights on the card."""
    copy = comfy_copy.dynamic(tmp_path_factory.mktemp("dynamic VRAM"))

    @contextmanager
    def start(resident, arguments="", **variables):
        arguments = f"{DYNAMIC} {arguments}"
        with scenarios(QUICK, "cpu", arguments, copy, RESIDENT_SHARE=str(resident), **variables) as found:
            yield found

    return start


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(None, id="static"),
        pytest.param(1, id="dynamic", marks=pytest.mark.long),
        pytest.param(1 / 3, id="dynamic, a third resident", marks=pytest.mark.long),
    ],
)
def each_mode(request, dynamic_comfyui):
    """Like `results`, in each of ComfyUI's ways to manage memory. test_dynamic_vram.py has a quick sample."""
    if request.param is None:
        yield request.getfixturevalue("results")
    else:
        with dynamic_comfyui(request.param, FP8_PRODUCTS) as found:
            yield found


@pytest.fixture(scope="session")
def newer(tmp_path_factory):
    """As most users have it: with the changes of later versions, and dynamic VRAM on a card that is too small."""
    copy = comfy_copy.dynamic(tmp_path_factory.mktemp("newer"), is_newer=True)
    with scenarios(arguments=DYNAMIC, comfyui=copy, RESIDENT_SHARE=str(1 / 3)) as found:
        yield found

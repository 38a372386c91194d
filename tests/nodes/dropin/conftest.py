"""The drop-in route's scenarios. host/run.py runs them once, in ComfyUI's Python, for all of this folder's tests."""

import os
from unittest import mock

import pytest
from host_results import run

LONG = "family .* [12]$|pack 3|compiled|another machine|odd cards"
LONG += "|bands (2|3 .* (one|row|rows)$|3 HunyuanVideo 1.5)|choice of bands|starting|unet 2"


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """All but the long ones, with gloo unable to start, as on some builds of torch for Windows."""
    with mock.patch.dict(os.environ, GLOO_DEVICE_TRANSPORT="none"):
        return run(tmp_path_factory.mktemp("results"), f"^(?!{LONG}|loss)", arguments="--supports-fp8-compute")


@pytest.fixture(scope="session")
def long_results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("long results"), f"^({LONG})")

"""The drop-in route's scenarios. host/run.py runs them once, in ComfyUI's Python, for all of this folder's tests."""

import os
from unittest import mock

import pytest
from cases import DROP_IN_VARIANTS
from host_results import run

LONG = f"family .* [12]$|family ({'|'.join(DROP_IN_VARIANTS)}) 3|pack 3|pack 2 .*, guided"
LONG += "|compiled|another machine|odd cards"
LONG += "|bands (2|3 .* (one|row|rows)$|3 HunyuanVideo 1.5)|choice of bands|starting|unet 2"
# Each loss costs a new pool, so the quick tests take one of each kind.
LONG_LOSSES = "loss (?!(death|deadlock|our own error)$)"


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """All but the long ones, with gloo unable to start, as on some builds of torch for Windows."""
    with mock.patch.dict(os.environ, GLOO_DEVICE_TRANSPORT="none"):
        return run(tmp_path_factory.mktemp("results"), f"^(?!{LONG}|{LONG_LOSSES})", arguments="--supports-fp8-compute")


@pytest.fixture(scope="session")
def long_results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("long results"), f"^({LONG})")


@pytest.fixture(scope="session")
def long_losses(tmp_path_factory):
    return run(tmp_path_factory.mktemp("long losses"), f"^{LONG_LOSSES}")

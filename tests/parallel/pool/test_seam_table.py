"""The table of seams, on a stand-in for one of ComfyUI's modules. tests/nodes/test_seams.py has the real ones."""

import sys
from types import ModuleType

import pytest
from comfyui_lockstep.parallel.pool.seams import Feature, Outdated, Seam, leaning_on


@pytest.fixture
def module(monkeypatch):
    module = ModuleType("comfy.context_windows")
    module.IndexListContextHandler = type("IndexListContextHandler", (), {})
    monkeypatch.setitem(sys.modules, "comfy", ModuleType("comfy"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def give(module, function, home="comfy.context_windows"):
    function.__module__ = home
    module.IndexListContextHandler.execute = function


def test_a_seam_may_gain_parameters_and_its_wrapper_passes_them_on(module):
    give(module, lambda self, calc_cond_batch, model, conds, x_in, timestep, model_options, new=0: new)
    handler = module.IndexListContextHandler()
    with leaning_on(Feature.WINDOWS), Seam.WINDOWS.wrapped(lambda stock, *args, **kwargs: 1 + stock(*args, **kwargs)):
        assert handler.execute(*range(6), new=5) == 6
    assert handler.execute(*range(6), new=5) == 5


def test_a_missing_or_changed_seam_names_itself_and_its_feature(module):
    with pytest.raises(Outdated, match=r"context windows run one after another.*having no comfy\.context_windows"):
        Seam.WINDOWS.check()
    give(module, lambda self, renamed: None)
    with pytest.raises(Outdated, match="the parameters of"):
        Seam.WINDOWS.check()
    give(module, lambda self, renamed: None, home="a node pack")
    Seam.WINDOWS.check()

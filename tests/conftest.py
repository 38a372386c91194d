import os
import sys
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from comfy_home import HAS_COMFYUI
from comfyui_lockstep import Engine, Lora, Parallel, Pipeline, generate

# The oracle and the workers then add numbers up in the same order.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# As in the workers, so that the oracle fetches no code from the Hub.
os.environ["USE_HUB_KERNELS"], sys.modules["kernels"] = "0", None
# Or the layouts that the tests get would depend on how busy the machine was.
os.environ["LOCKSTEP_TIMINGS"] = "off"
# Or each compiling rank tries out every instruction set. The fork server reads this once, as it imports.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Tests that share the server, the warm pools or the scenarios run in one process; the others go file by file.
        shared = [name for name in ("server", "pools") if name in item.fixturenames]
        shared += ["scenarios"] if item.path.match("nodes/dropin/*") else []
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.path.stem))
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


def pytest_terminal_summary(terminalreporter):
    skipped = [report.keywords for report in terminalreporter.stats.get("skipped", ())]
    on_cards = sum("gpu" in marks for marks in skipped)
    in_comfyui = 0 if HAS_COMFYUI else sum("host" in marks and "gpu" not in marks for marks in skipped)
    lines = {
        "need ComfyUI, and the switch is untested without them. Set COMFYUI_DIR to its folder": in_comfyui,
        "need a CUDA card. Run `make test-gpu` on a machine that has one": on_cards,
        "need what their lines above name": len(skipped) - on_cards - in_comfyui,
    }
    for words, count in lines.items():
        if count:
            terminalreporter.config.add_cleanup(partial(print, f"Skipped: {count} tests that {words}."))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    import diffusers
    import transformers
    from tiny import Models

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="peft")
    return Models(tmp_path_factory.mktemp("módels with spaces"))


@pytest.fixture(scope="session")
def make_lora(models):
    """A LoRA file for a tiny model."""
    import stock
    import tiny
    from safetensors.torch import save_file

    def make(name, strength=1.0, seed=0):
        path = models.root / f"{name} lora {seed}.safetensors"
        if not path.exists():
            save_file(tiny.lora_tensors(stock.load(models[name]).transformer, seed), path)
        return Lora(str(path), strength)

    return make


class Pools(dict):
    """One warm engine for each list of devices, shared by all tests. `forks` names those that start by a fork."""

    def __init__(self, forks=None):
        super().__init__()
        self.forks = forks or {}

    def __missing__(self, devices):
        self[devices] = Engine()
        return self[devices]

    def of(self, ranks):
        devices = ",".join(["cpu"] * ranks) if isinstance(ranks, int) else ranks
        return devices, self[devices]

    def run(self, ranks, folder, prompt, loras=(), quantize="none", dtype="fp32", parallel=None, **settings):
        devices, engine = self.of(ranks)
        pipeline = Pipeline(str(folder), dtype, quantize, loras, Parallel(devices, **parallel or {}))
        with self.forks[ranks].starting() if ranks in self.forks else nullcontext():
            return generate(pipeline, prompt, engine=engine, **{"cfg": 1.0} | settings)


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    """Two ranks and cards start as they do for users. The other pools are spared the imports."""
    from faults import Faults

    forks = dict.fromkeys((1, 3, 4), Faults(tmp_path_factory.mktemp("no faults"))) if hasattr(os, "fork") else {}
    pools = Pools(forks)
    yield pools
    for engine in pools.values():
        engine.stop()


@pytest.fixture(scope="session")
def jobs(pools, models, make_lora):
    from cases import Jobs

    return Jobs(pools, models, make_lora)


@pytest.fixture
def faults(tmp_path_factory):
    from faults import Faults

    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    faults = Faults(tmp_path_factory.mktemp("faults"))
    with faults.starting():
        yield faults


@pytest.fixture(scope="session")
def own_jobs(models, make_lora):
    """Like `jobs`, on pools that a test may break."""
    from cases import Jobs

    return Jobs(Pools(), models, make_lora)


@pytest.fixture
def frail(faults, own_jobs):
    yield own_jobs
    for engine in own_jobs.pools.values():
        engine.stop()
    own_jobs.pools.clear()

"""What an installation holds, and what importing it costs."""

import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from importlib.metadata import version

import pytest
from comfyui_lockstep import InputError
from comfyui_lockstep.parallel.common import dependencies
from graphs import ROOT

REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()


def test_requirements_are_pyprojects_dependencies_and_leave_torch_alone():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["dependencies"] == REQUIREMENTS
    assert not [line for line in REQUIREMENTS if line.startswith("torch")]


def test_the_wheel_holds_the_code_and_the_demo_model_and_no_tests(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "__pycache__"))
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name.removeprefix("comfyui_lockstep/") for name in wheel.namelist() if ".dist-info/" not in name}
    patterns = (
        "__init__.py",
        "cli/**/*.py",
        "nodes/**/*.py",
        "parallel/**/*.py",
        "demo/model/**/*.*",
    )
    assert held == {path.relative_to(source).as_posix() for pattern in patterns for path in source.glob(pattern)}
    assert "demo/model/transformer/diffusion_pytorch_model.safetensors" in held


def test_importing_is_light_and_starts_no_process(tmp_path):
    code = """if True:
        import sys, psutil, comfyui_lockstep
        for node in comfyui_lockstep.NODE_CLASS_MAPPINGS.values():
            node.INPUT_TYPES()
        print(sorted({"torch", "diffusers", "transformers"} & sys.modules.keys()), psutil.Process().children())
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "[] []"


def test_a_worker_joins_without_torch_and_serves_without_diffusers(tmp_path):
    code = """if True:
        import sys, unittest.mock, comfyui_lockstep.parallel.pool.worker.main
        print("torch" in sys.modules)
        from comfyui_lockstep.parallel.pool.messages import Introduce, Status, Unload
        from comfyui_lockstep.parallel.pool.worker.service import Service
        service = Service(unittest.mock.MagicMock(remote=False), 0)
        for call in (Introduce(), Status(), Unload()):
            service.answer(call)
        print(sorted({"diffusers", "transformers"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["False", "[]"]


def with_diffusers(monkeypatch, installed):
    monkeypatch.setattr(dependencies, "_installed", lambda name: installed if name == "diffusers" else version(name))


@pytest.mark.parametrize("installed", ["", "0.30.2"])
def test_a_missing_or_old_diffusers_stops_the_pipeline_route_alone_and_gives_the_command(monkeypatch, installed):
    with_diffusers(monkeypatch, installed)
    dependencies.check_dependencies(dependencies.DROP_IN)
    with pytest.raises(InputError) as error:
        dependencies.check_dependencies()
    (line,) = str(error.value).splitlines()
    assert f"diffusers is {installed or 'missing'}" in line
    assert sys.executable in line
    assert line.endswith(' -m pip install "diffusers>=0.43"')


@pytest.mark.parametrize(("installed", "warned"), [("0.44.9", False), ("0.45.0.dev0", True), ("1.0", True)])
def test_a_newer_diffusers_runs_with_a_warning_in_the_report(monkeypatch, pools, installed, warned):
    with_diffusers(monkeypatch, installed)
    dependencies.check_dependencies()
    notes = pools.run(2, "demo", "a red circle", steps=1).report.notes
    assert any(f"diffusers is {installed}" in note for note in notes) == warned


def test_installing_replaces_no_diffusers_or_transformers():
    assert {"diffusers", "transformers"} <= set(REQUIREMENTS)


def test_no_two_classes_share_a_name():
    sources = [path.read_text("utf-8") for part in ("parallel", "nodes", "cli") for path in (ROOT / part).rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class _?(\w+)", source, re.M))
    assert [name for name, count in names.items() if count > 1] == []

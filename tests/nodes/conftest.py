"""One real ComfyUI with one pool of two ranks, and one browser on it, for every test that asks.

The browser tests also run on the newest front end, if COMFYUI_FRONT_END says where that is:

    pip install --no-deps --target FOLDER comfyui-frontend-package
    export COMFYUI_FRONT_END=FOLDER/comfyui_frontend_package/static
"""

import os
import shutil
import subprocess

import graphs
import pytest
import torch
from comfy_home import COMFYUI_DIR, COMFYUI_PYTHON
from comfy_server import serve
from graphs import ROOT
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file
from stock import picture
from visitor import MARKUP, Visit, demo, open_page, open_sidebar

# Playwright's own filter would hold each request back until the test's next call to the page.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="session")
def server(tmp_path_factory, models, make_lora):
    base = tmp_path_factory.mktemp("comfyui")
    for folder in ("input", "models/diffusers", "models/diffusion_models", "models/loras", "models/vae"):
        (base / folder).mkdir(parents=True)
    picture(200, 88).save(base / "input" / "example.png")
    shutil.copytree(ROOT / "demo/model", base / "models/diffusers" / MARKUP)
    files = base / "models/diffusion_models"
    (base / "models/checkpoints").symlink_to(files)
    shutil.copy(make_lora("ltx2", seed=9).path, base / "models/loras/stage2.safetensors")
    layer = "diffusion_model.transformer_blocks.0.attn1.to_v"
    lora = {f"{layer}.lora_A.weight": torch.eye(4, 48), f"{layer}.lora_B.weight": torch.eye(48, 4)}
    save_file(lora, base / "models/loras/distilled.safetensors")
    writer = subprocess.Popen([COMFYUI_PYTHON, ROOT / "tests/host/core_files.py", files], cwd=COMFYUI_DIR)
    with writer, serve(base) as server:
        server.queue(demo(seed=9))  # the pool starts while the models are built
        for name in set(graphs.TINY_FOLDERS.values()) - {"demo"}:
            (base / "models/diffusers" / name).symlink_to(models[name])
        assert writer.wait() == 0
        (files / "wan vae 8.safetensors").rename(base / "models/vae/wan vae 8.safetensors")
        yield server


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        yield browser


@pytest.fixture(scope="session")
def page(server, browser):
    return open_page(browser, server)


@pytest.fixture(scope="session")
def newest(server, browser, tmp_path_factory):
    """A second ComfyUI with the same models and another front end, and a page on it."""
    if not (root := os.environ.get("COMFYUI_FRONT_END")):
        pytest.skip("set COMFYUI_FRONT_END to the static folder of the newest comfyui-frontend-package")
    base = tmp_path_factory.mktemp("newest")
    for folder in ("input", "models"):
        (base / folder).symlink_to(server.base / folder)
    with serve(base, arguments=["--front-end-root", root]) as other:
        other.run(demo(seed=9))
        page = open_page(browser, other)
        yield other, page
        page.context.close()


LOOKS = ["pinned-dark", "pinned-light", "newest-dark", "newest-light"]


@pytest.fixture(params=[LOOKS[0], *(pytest.param(look, marks=pytest.mark.long) for look in LOOKS[1:])])
def visit(request, server, tmp_path):
    """On each front end and in each theme. The page's last look is left in the test's folder."""
    front_end, theme = request.param.split("-")
    if front_end == "pinned":
        visit = Visit(server, request.getfixturevalue("page"), tmp_path)
    else:
        visit = Visit(*request.getfixturevalue("newest"), tmp_path)
    visit.page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
    settings = visit.server.call("/lockstep/settings")
    open_sidebar(visit.page)
    yield visit
    visit.page.screenshot(path=tmp_path / "page.png")
    visit.server.call("/gate", {})
    visit.server.call("/lockstep/settings", settings)

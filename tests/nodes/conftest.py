"""One real ComfyUI with one pool of two ranks, and one browser on it, for every test that asks.

It serves its pinned front end, unless COMFYUI_FRONT_END names the folder of another. `make test-browser` runs both.
"""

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
PLAIN_DRAWING = ["--disable-gpu"]  # an emulated GPU takes a core from the workers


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
    flags = OFFLINE + PLAIN_DRAWING
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@pytest.fixture(scope="session")
def page(server, browser):
    return open_page(browser, server)


@pytest.fixture(params=["dark", pytest.param("light", marks=pytest.mark.long)])
def visit(request, server, page, tmp_path):
    """In each theme. The page's last look is left in the test's folder."""
    page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", request.param)
    settings = server.call("/lockstep/settings")
    open_sidebar(page)
    yield Visit(server, page, tmp_path)
    page.screenshot(path=tmp_path / "page.png")
    page.keyboard.press("Escape")  # what a failed test has left open or running would fail the others
    server.call("/lockstep/cancel", {})
    server.call("/gate", {})
    server.call("/lockstep/settings", settings)

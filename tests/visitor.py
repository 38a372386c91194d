"""What a visitor to the test server does: small prompts to queue, and moves in ComfyUI's page."""

import re

import graphs
from comfy_server import until
from graphs import START, WORKFLOWS, inputs_of
from plain_graphs import plain
from playwright.sync_api import expect

TAB = ".lockstep-tab-button, [data-testid=lockstep-tab-button]"  # on older and newer front ends
TOAST = ".p-toast-message, [data-testid=toast]"
MARKUP = "<img src=x onerror=window.injected=1>"


def demo(**settings):
    prompt = graphs.api(START)
    inputs_of(prompt, "Sampler")[0].update(settings)
    return prompt


def blank(color):
    image = {"class_type": "EmptyImage", "inputs": {"width": 8, "height": 8, "batch_size": 1, "color": color}}
    return {"a": image, "b": {"class_type": "PreviewImage", "inputs": {"images": ["a", 0]}}}


def held(server):
    return [rank["held"] for rank in server.status()["ranks"]]


def drop(page, name):
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(WORKFLOWS / f"{name}.json")], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 760, "y": 770, "data": data})
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name)


def gated(prompt, inputs, name):
    """Puts the gate of stand_ins/gate.py before that input."""
    prompt["gate"] = {"class_type": "Gate", "inputs": {"value": inputs[name]}}
    inputs[name] = ["gate", 0]
    return prompt


def in_steps(**settings):
    """A job that the gate can hold in any step."""
    prompt = plain(**settings)
    return gated(prompt, inputs_of(prompt, "KSampler")[0], "model")


def open_page(browser, server):
    server.call("/settings", {"Comfy.TutorialCompleted": True})
    page = browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce").new_page()
    page.goto(server.url)
    wait_for_load(page)
    return page


def wait_for_load(page):
    page.locator(TAB).wait_for(timeout=120_000)
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")


def open_sidebar(page):
    if page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId") != "lockstep":
        page.locator(TAB).click()
    page.locator("div.lockstep").wait_for()
    return page.locator("div.lockstep")


def close_side_panel(page):
    """ComfyUI's own, on the right, where errors and help pages open."""
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


def on_canvas(page):
    return page.evaluate("app.graphToPrompt()")


class Visit:
    """A page on a server, with the sidebar open."""

    def __init__(self, server, page, folder=None):
        self.folder = folder  # for screenshots
        self.server = server
        self.page = page
        self.sidebar = page.locator("div.lockstep")

    def find(self, selector):
        """Classes are given without their prefix."""
        return self.sidebar.locator(re.sub(r"\.(?=[a-z])", ".lockstep-", selector))

    def shows(self, selector):
        return expect(self.find(selector))

    def close_toasts(self):
        """They may cover ComfyUI's own buttons."""
        for _ in range(self.page.locator(TOAST).count()):
            self.page.locator(TOAST).locator("button").last.dispatch_event("click")
            self.page.wait_for_timeout(500)
        expect(self.page.locator(TOAST)).to_have_count(0)

    def press(self, label):
        self.sidebar.get_by_role("button", name=label, exact=True).click()

    def field(self, name):
        if not self.sidebar.get_by_label("ring", exact=True).is_visible():
            self.sidebar.get_by_text("Settings", exact=True).click()
        return self.find(f".settings .{name}").locator("input, select")

    def type(self, name, text):
        self.field(name).fill(text)
        self.field(name).press("Enter")

    def fold_settings(self):
        self.find(".more").evaluate("fold => (fold.open = false)")

    def reload(self):
        self.page.reload()
        wait_for_load(self.page)
        open_sidebar(self.page)

    def queue(self, prompt):
        """In the page's name, as its Run button does, so that the page hears when the job ends."""
        client = self.page.evaluate("app.api.clientId")
        return self.server.call("/prompt", {"prompt": prompt, "client_id": client})["prompt_id"]

    def switch_on(self, **settings):
        assert self.server.call("/lockstep/settings", {"enabled": True} | settings)["enabled"]
        self.server.wait_for_start()
        self.server.wait_for_start()

    def hold(self, passes=0):
        """Has the gate let that many through, and no more."""
        self.server.call("/gate", {"passes": passes})

    def wait_at_gate(self):
        until(lambda: self.server.call("/gate"))

    def open_gate(self):
        self.server.call("/gate", {})

    def wait_for_buttons(self):
        until(lambda: not self.server.status()["buttons"], 300)
        self.shows(".busy").to_be_hidden()

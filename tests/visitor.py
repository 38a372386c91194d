"""What a visitor to the test server does: small prompts to queue, and moves in ComfyUI's page."""

import graphs
from graphs import START, WORKFLOWS, inputs_of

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


def open_sidebar(page):
    if not page.locator("div.lockstep").is_visible():
        page.locator(".lockstep-tab-button").click()
    return page.locator("div.lockstep")


def close_side_panel(page):
    """ComfyUI's own, on the right, where errors and help pages open."""
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


def on_canvas(page):
    return page.evaluate("app.graphToPrompt()")

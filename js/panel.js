// Puts the sidebar together from the status that nodes/sidebar/state.py sends.
import { box, button, clock, section, slot, text, write } from "./elements.js";
import { drawMeasurement } from "./measurement.js";
import { drawQueue } from "./queue.js";
import { drawJob, drawWorkers } from "./status.js";

const BUTTONS = {
  measure: ["Measure", "Time your latest job on one GPU and on all. Later jobs then take the fastest way."],
  check: ["Check", "Run a small model on one GPU and on all, and compare the results."],
  start: ["Start", "Start the workers now, so that the first job does not wait for them."],
  unload: ["Unload", "Free the workers' weights."],
  stop: ["Stop", "End the workers at once. A running job fails."],
};

const drawNotices = (notices) => section("notices", "Needs your attention", notices.map((line) => text("p", line)));
const drawTask = ([action, doing]) => text("p", `${BUTTONS[action][0]}: ${doing}`);

function drawCheck({ text: report, time }) {
  return section("check", `Check, at ${clock(time)}`, text("pre", report));
}

/** `press` sends a button's action to the server. */
export function createPanel(press, settings) {
  const state = text("span.state");
  const hint = text("p.hint");
  const loss = text("p.loss");
  const message = text("p.message");
  const notices = slot(drawNotices);
  const queue = slot(drawQueue);
  const job = slot(drawJob);
  const tasks = slot((pressed) => Object.entries(pressed).map(drawTask));
  const measurement = slot(drawMeasurement);
  const check = slot(drawCheck);
  const workers = slot(drawWorkers);
  const buttons = new Map(Object.entries(BUTTONS).map(([name, words]) => [name, button(...words, () => press(name))]));
  const cancel = button("Cancel", "Cancel what the buttons are doing. Jobs go on.", () => press("cancel"));
  const busy = box("div.busy", tasks.element, cancel);
  const controls = [box("div.buttons", [...buttons.values()]), busy, message];
  const body = box(
    "div",
    loss,
    settings.element,
    notices.element,
    queue.element,
    job.element,
    controls,
    [measurement, check, workers].map((part) => part.element),
  );
  const element = box("div", box("div.row", text("h2", "Lockstep"), state), hint, body);
  element.className = "lockstep";

  /** A status of null means that ComfyUI does not answer. */
  function show(status) {
    state.textContent = state.dataset.state = status?.state ?? "unknown";
    hint.textContent = status?.hint ?? "ComfyUI does not answer.";
    body.hidden = !status;
    if (!status) return;
    write(loss, status.loss);
    settings.show(status.settings, status.refused, status.prompt?.overruled ?? "");
    notices.show(status.notices.length > 0 && status.notices);
    queue.show(status.queue);
    job.show(status.prompt);
    for (const [name, pressable] of buttons) pressable.disabled = name in status.buttons;
    busy.hidden = Object.keys(status.buttons).length === 0;
    tasks.show(status.buttons);
    write(message, status.message);
    measurement.show(status.measurement);
    check.show(status.check);
    workers.show(status.ranks.length > 0 && { ranks: status.ranks, transport: status.transport });
  }

  return { element, show };
}

// Puts the sidebar together: the switch, the state, the buttons with their output, and the status.
import { box, text } from "./elements.js";
import { describe, drawStatus } from "./status.js";

const ACTIONS = [
  {
    action: "measure",
    label: "Measure",
    title: "Time a few steps of the last job on one GPU and in each layout. auto then takes the fastest.",
  },
  { action: "check", label: "Check", title: "Run the demo model on one rank and on all, and compare the results." },
  { action: "start", label: "Start", title: "Start the workers now, so that the first job does not wait for them." },
  { action: "unload", label: "Unload", title: "Free the workers' weights once the running job has ended." },
  { action: "stop", label: "Stop", title: "End the workers at once. A running job fails." },
];

function button({ action, label, title }, act, showOutput) {
  const element = text("button", label);
  element.title = title;
  element.onclick = async () => {
    element.disabled = true;
    showOutput("");
    showOutput(await act(action).catch((error) => error.message));
    element.disabled = false;
  };
  return element;
}

/** Measure's Markdown is too wide for a sidebar, so its rows are shown without the columns that they all share. */
function drawOutput(content) {
  if (!content) return [];
  const lines = content.split("\n");
  const rows = lines.filter((line) => line.startsWith("| ")).map((line) => line.slice(2, -2).split(" | ").slice(4));
  if (rows.length === 0) return [text("pre", content)];
  const short = (cell) => cell.replace(/\w+ 1 × | × \w+ 1\b/g, "");
  const drawRow = (cells, number) => box("tr", cells.map((cell) => text(number ? "td" : "th", short(cell))));
  const markdown = box("details", text("summary", "As Markdown, to paste"), text("pre", content));
  return [box("table", rows.map(drawRow)), text("p.quiet", lines.at(-1)), markdown];
}

/** `act` sends a button's action to the server, and gives the text to show. */
export function createPanel(act, settings) {
  const state = text("span.state");
  const hint = text("p.hint");
  const output = text("div.output");
  const body = text("div");
  const heading = box("div.row", text("h2", "Lockstep"), state);
  const showOutput = (content) => output.replaceChildren(...drawOutput(content));
  const buttons = ACTIONS.map((action) => button(action, act, showOutput));
  const measuringText = text("span");
  const measuring = box("div.measuring", measuringText, button({ action: "cancel", label: "Cancel", title: "" }, act, () => {}));
  const element = box("div.lockstep", heading, settings, hint, box("div.buttons", buttons), measuring, output, body);
  let drawn = "";

  /** A status of null means that ComfyUI does not answer. */
  function show(status) {
    const now = JSON.stringify(status);
    if (now === drawn) return; // redrawing would clear the user's selection
    drawn = now;
    state.textContent = state.dataset.state = status?.state ?? "unknown";
    hint.textContent = status ? describe(status) : "ComfyUI does not answer.";
    measuring.hidden = !status?.measuring;
    measuringText.textContent = `Measuring: ${status?.measuring}`;
    body.replaceChildren(...(status ? drawStatus(status) : []));
  }

  return { element, show };
}

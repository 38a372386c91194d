// Draws the sidebar from the status that nodes/sidebar.py sends. Text goes in through textContent alone.

const STATES = {
  stopped: "No workers are running. The first job starts them.",
  starting: "The workers are starting.",
  working: "A job is running.",
  idle: "The workers are waiting for a job.",
};
const ACTIONS = [
  {
    action: "check",
    label: "Check",
    waiting: "Checking…",
    title: "Run the demo model on one rank and on all, and compare the results.",
  },
  {
    action: "unload",
    label: "Unload",
    waiting: "Unloading…",
    title: "Free the workers' weights once the running job has ended.",
  },
  { action: "stop", label: "Stop", waiting: "Stopping…", title: "End the workers at once. A running job fails." },
];

/** An element from a selector such as "p.quiet". */
function text(selector, content = "") {
  const [tag, className = ""] = selector.split(".");
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = content;
  return element;
}

/** The children may be elements or lists of them. */
function box(selector, ...children) {
  const element = text(selector);
  for (const child of children.flat()) {
    element.appendChild(child);
  }
  return element;
}

const section = (name, title, ...children) => box(`section.${name}`, text("h3", title), ...children);
const row = (left, right) => box("div.row", text("span", left), text("span.quiet", right));

function size(bytes) {
  const megabytes = bytes / 2 ** 20;
  return megabytes < 1024 ? `${megabytes.toFixed(1)} MB` : `${(megabytes / 1024).toFixed(1)} GB`;
}

function inColour(element, rank) {
  element.style.setProperty("--rank", `hsl(${205 + rank * 137} 60% 50%)`);
  return element;
}

function bar(fraction) {
  const fill = text("div");
  fill.style.width = `${100 * fraction}%`;
  return box("div.bar", fill);
}

function drawRank({ device, name, held, total, models }, rank) {
  const memory = total ? [row("Weights", `${size(held)} of ${size(total)}`), bar(held / total)] : [];
  const model = text("div.models", models?.join(", ") || "No model loaded");
  return inColour(box("div.rank", row(`Rank ${rank}: ${device}`, name), model, memory), rank);
}

function drawShard({ rank, tokens }) {
  const shard = box("div.shard", text("b", `Rank ${rank}`), text("span", tokens.toLocaleString()));
  shard.style.flexGrow = tokens;
  shard.title = `Rank ${rank} works on ${tokens} of the picture's tokens.`;
  return inColour(shard, rank);
}

function drawStage({ name, layout, branches, bytes }) {
  const rows = branches.map((shards) => box("div.branch", shards.map(drawShard)));
  const caption = `Tokens on each rank${rows.length > 1 ? "; the rows run different guidance branches" : ""}.`;
  const sent = `The busiest rank sent ${size(bytes)}.`;
  return box("div.stage", row(name, layout), rows, text("p.quiet", `${caption} ${sent}`));
}

function drawPhases(seconds) {
  let total = 0;
  for (const [, time] of seconds) {
    total += time;
  }
  const phases = seconds.map(([phase, time]) => box("div.phase", row(phase, `${time.toFixed(2)} s`), bar(time / total)));
  return section("times", `Last job: ${total.toFixed(1)} s`, phases);
}

function drawJob({ model, placement, stages, seconds, notes }) {
  const weights = text("p.quiet", `Weights: ${placement}`);
  const sections = [section("layout", "Layout", text("p", model), weights, stages.map(drawStage)), drawPhases(seconds)];
  if (notes.length > 0) {
    const lines = notes.map((note) => text("p", note));
    sections.push(section("notes", "Notes", lines));
  }
  return sections;
}

function drawStatus({ transport, ranks, job, error }) {
  const sections = [];
  if (error) {
    sections.push(section("error", "Last error", text("p", error)));
  }
  if (ranks.length > 0) {
    sections.push(section("ranks", `Ranks, on ${transport}`, ranks.map(drawRank)));
  }
  if (job) {
    sections.push(...drawJob(job));
  }
  return sections;
}

function button({ action, label, waiting, title }, act, output) {
  const element = text("button", label);
  element.title = title;
  element.onclick = async () => {
    element.disabled = true;
    element.textContent = waiting;
    output.textContent = await act(action).catch((error) => error.message);
    element.disabled = false;
    element.textContent = label;
  };
  return element;
}

/** `act` sends a button's action to the server, and gives the text to show. */
export function createPanel(act) {
  const state = text("span.state");
  const hint = text("p.quiet");
  const output = text("pre");
  const body = text("div");
  const heading = box("div.row", text("h2", "Lockstep"), state);
  const buttons = ACTIONS.map((action) => button(action, act, output));
  const element = box("div.lockstep", heading, hint, box("div.buttons", buttons), output, body);

  function show(status) {
    state.textContent = status.state;
    state.dataset.state = status.state;
    hint.textContent = STATES[status.state];
    body.replaceChildren(...drawStatus(status));
  }
  return { element, show };
}

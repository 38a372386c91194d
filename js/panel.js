// Draws the sidebar from the status that nodes/sidebar.py sends. Text goes in through textContent alone.

const STATES = {
  stopped: "No workers are running. The first job starts them.",
  starting: "The workers are starting.",
  working: "A job is running.",
  idle: "The workers are waiting for a job.",
};
const ACTIONS = [
  ["check", "Check", "Checking…", "Run the demo model on one rank and on all, and compare the results."],
  ["unload", "Unload", "Unloading…", "Free the workers' weights once the running job has ended."],
  ["stop", "Stop", "Stopping…", "End the workers at once. A running job fails."],
];

function text(selector, content = "") {
  const [tag, className = ""] = selector.split(".");
  return Object.assign(document.createElement(tag), { className, textContent: content });
}

function box(selector, ...children) {
  const element = text(selector);
  children.flat().forEach((child) => child && element.appendChild(child));
  return element;
}

const section = (name, title, ...children) => box(`section.${name}`, text("h3", title), ...children);
const row = (left, right) => box("div.row", text("span", left), text("span.quiet", right));
const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MB` : `${(bytes / 2 ** 30).toFixed(1)} GB`);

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

function drawJob({ model, placement, stages, seconds, notes }) {
  const total = seconds.reduce((sum, [, time]) => sum + time, 0);
  const phases = seconds.map(([phase, time]) => box("div.phase", row(phase, `${time.toFixed(2)} s`), bar(time / total)));
  return [
    section("layout", "Layout", text("p", model), text("p.quiet", `Weights: ${placement}`), stages.map(drawStage)),
    section("times", `Last job: ${total.toFixed(1)} s`, phases),
    notes.length > 0 && section("notes", "Notes", ...notes.map((note) => text("p", note))),
  ];
}

function button([action, label, waiting, title], act, output) {
  const element = Object.assign(text("button", label), { title });
  element.onclick = async () => {
    Object.assign(element, { disabled: true, textContent: waiting });
    output.textContent = await act(action).catch((error) => error.message);
    Object.assign(element, { disabled: false, textContent: label });
  };
  return element;
}

/** `act` sends a button's action to the server, and gives the text to show. */
export function createPanel(act) {
  const [state, hint, output, body] = ["span.state", "p.quiet", "pre", "div"].map((selector) => text(selector));
  const buttons = box("div.buttons", ...ACTIONS.map((action) => button(action, act, output)));
  const element = box("div.lockstep", box("div.row", text("h2", "Lockstep"), state), hint, buttons, output, body);

  function show({ state: now, transport, ranks, job, error }) {
    state.textContent = state.dataset.state = now;
    hint.textContent = STATES[now];
    const sections = [
      error && section("error", "Last error", text("p", error)),
      ranks.length > 0 && section("ranks", `Ranks, on ${transport}`, ranks.map(drawRank)),
      ...(job ? drawJob(job) : []),
    ];
    body.replaceChildren(...sections.filter(Boolean));
  }
  return { element, show };
}

// Draws the ranks and the last job from the status that nodes/sidebar.py sends.
import { bar, box, row, section, text } from "./elements.js";

const STATES = {
  stopped: "No workers are running. The first job starts them.",
  starting: "The workers are starting.",
  working: "A job is running.",
  idle: "The workers are waiting for a job.",
};
const PHASES = {
  prepare: "Preparing",
  start: "Starting the workers",
  download: "Downloading",
  encode: "Encoding",
  load: "Loading",
  sample: "Sampling",
  decode: "Decoding",
};
const OUTCOMES = { running: "This job", done: "Last job", cancelled: "Last job, cancelled", failed: "Last job, failed" };

function size(bytes) {
  const megabytes = bytes / 2 ** 20;
  return megabytes < 1024 ? `${megabytes.toFixed(1)} MB` : `${(megabytes / 1024).toFixed(1)} GB`;
}

function inColour(element, rank) {
  element.style.setProperty("--rank", `hsl(${205 + rank * 137} 60% 50%)`);
  return element;
}

/** One line on what is going on. */
export function describe({ state, progress }) {
  if (!progress || state === "starting") return STATES[state];
  const { phase, model, done, total } = progress;
  const steps = phase === "sample" ? `${done} of ${total} steps done` : `${Math.floor((100 * done) / total)}%`;
  return `${PHASES[phase] ?? phase}${model ? ` ${model}` : ""}${total ? `: ${steps}` : ""}`;
}

function drawRank({ device, name, held, total, models }, rank, progress) {
  const memory = total ? [row("Weights", `${size(held)} of ${size(total)}`), bar(held / total)] : [];
  const nothing = progress?.phase === "load" ? "Loading a model" : "No model loaded";
  const model = text("div.models", models?.join(", ") || nothing);
  return inColour(box("div.rank", row(`Rank ${rank}: ${device}`, name), model, memory), rank);
}

function drawShard(rank, count, what) {
  const shard = box("div.shard", text("b", `Rank ${rank}`), text("span", count.toLocaleString()));
  shard.style.flexGrow = count;
  shard.title = `Rank ${rank} works on ${count} ${what}.`;
  return inColour(shard, rank);
}

function drawStage({ name, layout, branches, bytes }) {
  const drawBranch = (shards) => shards.map(({ rank, tokens }) => drawShard(rank, tokens, "of the picture's tokens"));
  const rows = branches.map((shards) => box("div.branch", drawBranch(shards)));
  const caption = `Tokens on each rank${rows.length > 1 ? "; the rows run different prompts or images" : ""}.`;
  const sent = `The busiest rank sent ${size(bytes)}.`;
  return box("div.stage", row(name, layout), rows, text("p.quiet", `${caption} ${sent}`));
}

function drawTiles(tiles) {
  const shards = tiles.map((count, rank) => drawShard(rank, count, "tiles"));
  return box("div.stage", box("div.branch", shards), text("p.quiet", "Tiles on each rank."));
}

function drawRun({ title, model, outcome, total, placement, stages, tiles, seconds, notes }) {
  const time = `${outcome === "done" ? "" : `${outcome}, `}${total.toFixed(1)} s`;
  const weights = placement ? [text("p.quiet", `Weights: ${placement}`)] : [];
  const work = [...stages.map(drawStage), ...(tiles.length ? [drawTiles(tiles)] : [])];
  const phases = seconds.map(([phase, part]) => box("div.phase", row(phase, `${part.toFixed(2)} s`), bar(part / total)));
  const lines = notes.map((note) => text("p.note", note));
  return box("div.run", row(title, time), box("div.layout", text("p", model), weights, work), lines, phases);
}

function drawJob({ outcome, total, runs, earlier_runs: earlier }) {
  const more = earlier ? [text("p.quiet", `${earlier} earlier runs are not shown.`)] : [];
  return section("job", `${OUTCOMES[outcome]}: ${total.toFixed(1)} s`, more, runs.map(drawRun));
}

export function drawStatus({ transport, ranks, progress, prompt, error, notices }) {
  const sections = [];
  if (notices.length > 0) {
    const paragraphs = notices.map((notice) => text("p", notice));
    sections.push(section("notices", "Needs your attention", paragraphs));
  }
  if (error) {
    sections.push(section("error", "Last error", text("p", error)));
  }
  if (ranks.length > 0) {
    const drawn = ranks.map((rank, number) => drawRank(rank, number, progress));
    sections.push(section("ranks", `Ranks, on ${transport}`, drawn));
  }
  if (prompt) {
    sections.push(drawJob(prompt));
  }
  return sections;
}

// Draws the last job and the workers.
import { bar, box, fold, row, section, size, text } from "./elements.js";

export function inColour(element, rank) {
  element.style.setProperty("--rank", `hsl(${205 + rank * 137} 60% 50%)`);
  return element;
}

function drawWorker({ label, name, held, total, models }, rank) {
  const memory = total ? [row("Weights", `${size(held)} of ${size(total)}`), bar(held / total)] : [];
  const model = text("div.models", models?.join(", ") || "No model loaded");
  return inColour(box("div.rank", row(`${label} (rank ${rank})`, name), model, memory), rank);
}

export function drawWorkers({ ranks, transport }) {
  const link = text("p.quiet", `A rank is one worker with its own device. They are linked by ${transport}.`);
  return section("ranks", "Workers", ranks.map(drawWorker), link);
}

function drawShard(rank, count, what) {
  const shard = box("div.shard", text("b", `Rank ${rank}`), text("span", count.toLocaleString()));
  shard.style.flexGrow = count;
  shard.title = `Rank ${rank} works on ${count} ${what}.`;
  return inColour(shard, rank);
}

function drawStage({ name, layout, way, branches, bytes }) {
  const drawBranch = (shards) => shards.map(({ rank, tokens }) => drawShard(rank, tokens, "of the picture's tokens"));
  const rows = branches.map((shards) => box("div.branch", drawBranch(shards)));
  const caption = `Pieces of the picture on each rank${rows.length > 1 ? "; the rows run different prompts or images" : ""}.`;
  const sent = `The busiest rank sent ${size(bytes)}.`;
  const words = Object.assign(text("p.way", name.startsWith("stage") ? `In ${name}, ${way}` : way), { title: layout });
  return box("div.stage", words, rows, text("p.quiet", `${caption} ${sent}`));
}

function drawTiles(tiles) {
  const shards = tiles.map((count, rank) => drawShard(rank, count, "tiles"));
  return box("div.stage", box("div.branch", shards), text("p.quiet", "Tiles on each rank."));
}

function drawRun({ title, name, outcome, total, sharing, weights, placement, stages, tiles, seconds }) {
  const time = `${outcome === "done" ? "" : `${outcome}, `}${total.toFixed(1)} s`;
  const where = Object.assign(text("p.quiet", weights), { title: placement });
  const work = [...stages.map(drawStage), ...(tiles.length ? [drawTiles(tiles)] : [])];
  const phases = seconds.map(([phase, part]) => box("div.phase", row(phase, `${part.toFixed(2)} s`), bar(part / total)));
  return box("div.run", row(title, time), box("div.layout", text("p", name), text("p.sharing", sharing), work, where), phases);
}

export function drawJob({ title, headline, error, notes, runs, earlier_runs: earlier }) {
  const more = earlier ? [text("p.quiet", `${earlier} earlier runs are not shown.`)] : [];
  const details = runs.length > 0 ? [fold("runs", "Details", more, runs.map(drawRun))] : [];
  const lines = [text("p.headline", headline), text("p.error", error), ...notes.map((note) => text("p.note", note))];
  return section("job", title, lines, details);
}

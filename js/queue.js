// Draws what each card does while a queue keeps them busy.
import { bar, box, row, section, text } from "./elements.js";
import { inColour } from "./status.js";

function drawCard({ card, doing, node, done, total }, number) {
  const step = node ? [row(node, total ? `${done} of ${total}` : ""), bar(total ? done / total : 0)] : [];
  return inColour(box("div.rank", row(card, doing), step), number);
}

export function drawQueue({ cards, ready, note }) {
  const jobs = ready === 1 ? "1 job is finished, and waits for its" : `${ready} jobs are finished, and wait for their`;
  const finished = text("p.quiet", ready ? `${jobs} turn to be saved.` : "");
  return section("queue", "The queue", cards.map(drawCard), finished, text("p.note", note));
}

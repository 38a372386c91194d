// Draws what Measure has found: the verdict, a bar for each contender, and the whole job in its parts.
import { bar, box, button, clock, fold, row, section, size, table, text } from "./elements.js";

/** Browsers give no clipboard to a page that came over plain HTTP from another machine. The old way works there too. */
function copy(markdown, pressed) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", markdown);
    event.preventDefault();
    event.stopPropagation(); // or ComfyUI copies the selected nodes
  };
  window.addEventListener("copy", fill, { capture: true });
  pressed.textContent = document.execCommand("copy") ? "Copied" : "Copy it from the table below";
  window.removeEventListener("copy", fill, { capture: true });
  pressed.onblur = () => (pressed.textContent = "Copy");
}

function drawSpeeds(rows) {
  const fastest = Math.max(...rows.map(({ speedup }) => speedup));
  return rows.map(({ label, way, seconds, speedup, weights }) => {
    const figures = text("div.quiet", `${way} ${seconds.toFixed(3)} s a step, ${size(weights)} of weights.`);
    return box("div.contender", row(label, `${speedup.toFixed(2)}×`), bar(speedup / fastest), figures);
  });
}

function drawWholeJob(jobs, parts) {
  const total = (seconds) => seconds.reduce((sum, part) => sum + part);
  const longest = Math.max(...jobs.map(({ seconds }) => total(seconds)));
  return jobs.map(({ label, seconds }) => {
    const legend = seconds.map((part, number) => text(`span.part${number}`, `${parts[number]} ${part.toFixed(1)} s`));
    const chart = bar(...seconds.map((part) => part / longest));
    return box("div.whole", row(label, `${total(seconds).toFixed(1)} s`), chart, box("div.legend", legend));
  });
}

/** The whole job's table is turned on its side, to fit the sidebar. */
function drawTables(setup, [layouts, wholeJob]) {
  const turned = wholeJob[0].map((_, column) => wholeJob.map((cells) => cells[column]));
  const facts = Object.entries(setup).map(([name, value]) => row(name, value));
  return fold("tables", "Table", facts, table(layouts), table(turned));
}

export function drawMeasurement(measurement) {
  const { job, verdict, outlook, omissions, disturbed, rows, parts, whole_job: jobs, markdown } = measurement;
  const element = section(
    "measurement",
    `Measured: the job that ended at ${clock(job.ended)}`,
    text("p.verdict", verdict),
    text("p.outlook", outlook),
    drawSpeeds(rows),
    omissions.map((omission) => text("p.note", omission)),
    text("h3", "The whole job"),
    drawWholeJob(jobs, parts),
    text("p.quiet", "Worked out from the timed steps. The rest, such as text encoders and saving, is as in your job."),
    button("Copy", "Copy this as Markdown, to paste into a forum.", (event) => copy(markdown, event.target)),
    drawTables(measurement.setup, measurement.tables),
  );
  element.classList.toggle("lockstep-disturbed", disturbed);
  return element;
}

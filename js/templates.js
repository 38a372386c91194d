// Makes Lockstep's workflows easy to find in Templates, and readable as they open.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const DEMO = "demo-start-here";
const READABLE = 0.85; // ComfyUI draws no text below a zoom of about 0.6
const MARGIN = { left: 20, top: 95 }; // pixels, to clear the toolbars

// ComfyUI lists a pack's templates in the file system's order. By name, the demo comes first.
const listTemplates = api.getWorkflowTemplates.bind(api);
api.getWorkflowTemplates = async (...parameters) => {
  const packs = await listTemplates(...parameters);
  Object.values(packs).find((names) => names.includes(DEMO))?.sort();
  return packs;
};

let isAsShipped = false;

/** Starts at the top left corner, where the note is. */
function zoomIn() {
  const { canvas, rootGraph } = app;
  if (canvas.ds.scale >= READABLE) return;
  const corner = [0, 1].map((axis) => Math.min(...rootGraph.nodes.map((node) => node.pos[axis])));
  const free = document.querySelector(".graph-canvas-panel") ?? canvas.canvas; // what no sidebar covers
  const left = free.getBoundingClientRect().left - canvas.canvas.getBoundingClientRect().left + MARGIN.left;
  canvas.ds.scale = READABLE;
  canvas.ds.offset = [left / READABLE - corner[0], MARGIN.top / READABLE - corner[1] + LiteGraph.NODE_TITLE_HEIGHT];
  canvas.setDirty(true, true);
}

app.registerExtension({
  name: "Lockstep.templates",

  // ComfyUI fits a template to the window, whatever view it holds. A workflow that the user has saved keeps its own.
  beforeConfigureGraph(workflow) {
    isAsShipped = Boolean(workflow.extra?.lockstep_template);
  },

  afterConfigureGraph() {
    if (!isAsShipped) return;
    delete app.rootGraph.extra.lockstep_template;
    requestAnimationFrame(zoomIn);
  },
});

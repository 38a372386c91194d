// Registers the sidebar tab and the config node's badge. Both follow the server's lockstep.status event.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { createPanel } from "./panel.js";

const CONFIG = "LockstepParallelConfig";
let chosen = new Map(); // the last job's layouts, by config node

async function act(action) {
  const response = await api.fetchApi(`/lockstep/${action}`, { method: "POST" });
  if (!response.ok) throw new Error(`ComfyUI answered ${response.status}. Its log has the cause.`);
  return (await response.json()).text;
}

const panel = createPanel(act);

// The id of a node inside a subgraph is a path, such as 12:3.
function findNode(id) {
  return id.split(":").reduce((node, part) => node?.subgraph?.getNodeById(part), { subgraph: app.rootGraph });
}

function show(status) {
  panel.show(status);
  const layouts = [...new Set(status.job?.stages.map((stage) => stage.layout))].join(", then ");
  chosen = new Map(status.job?.configs.map((id) => [findNode(id), layouts]));
  app.canvas?.setDirty(true);
}

async function refresh() {
  show(await (await api.fetchApi("/lockstep/status")).json());
}

app.registerExtension({
  name: "Lockstep",

  nodeCreated(node) {
    // A badge, because a widget would be saved with the graph.
    if (node.comfyClass === CONFIG) node.badges.push(() => new LGraphBadge({ text: chosen.get(node) ?? "" }));
  },

  async setup() {
    const href = new URL("panel.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    app.extensionManager.registerSidebarTab({
      id: "lockstep",
      icon: "pi pi-microchip",
      title: "Lockstep",
      tooltip: "Lockstep: what the GPUs are doing",
      type: "custom",
      render: (container) => container.replaceChildren(panel.element),
    });
    api.addEventListener("lockstep.status", (event) => show(event.detail));
    api.addEventListener("reconnected", refresh);
    await refresh();
  },
});

// Registers the sidebar tab and the config node's badge. Both follow the server's lockstep.status event.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { createPanel } from "./panel.js";
import { createSettings } from "./settings.js";

const CONFIG = "LockstepParallelConfig";
let chosen = new Map(); // the last job's layouts, by config node

const POLL_MILLISECONDS = 1000; // for a running job's time, and for a worker that dies while it idles

/** Posts if there is a body. */
async function ask(path, body) {
  const response = await api.fetchApi(path, body ? { method: "POST", body: JSON.stringify(body) } : {});
  if (response.status === 400) throw new Error((await response.json()).error);
  if (!response.ok) throw new Error(`ComfyUI answered ${response.status}. Its log has the cause.`);
  return response.json();
}

/** Shows each event of that name. The result asks the server instead, and shows null if it does not answer. */
function follow(name, show) {
  let events = 0;
  api.addEventListener(`lockstep.${name}`, (event) => {
    events += 1;
    show(event.detail);
  });
  return async () => {
    const before = events;
    const answer = await ask(`/lockstep/${name}`).catch(() => null);
    if (events === before) show(answer); // else an event has brought a newer one
  };
}

// The id of a node inside a subgraph is a path, such as 12:3.
function findNode(id) {
  return id.split(":").reduce((node, part) => node?.subgraph?.getNodeById(part), { subgraph: app.rootGraph });
}

function showLayouts(status) {
  const before = [...chosen.values()].join();
  const layouts = [...new Set(status?.job?.stages.map((stage) => stage.layout))].join(", then ");
  chosen = new Map(status?.job?.configs.map((id) => [findNode(id), layouts]));
  if (before !== [...chosen.values()].join()) app.canvas?.setDirty(true);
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
    const { required, optional } = (await ask(`/object_info/${CONFIG}`))[CONFIG].input;
    const settings = createSettings({ ...required, ...optional }, (changes) => ask("/lockstep/settings", changes));
    const panel = createPanel(async (action) => (await ask(`/lockstep/${action}`, {})).text, settings.element);
    const askSettings = follow("settings", settings.show);
    const poll = follow("status", (status) => {
      panel.show(status);
      showLayouts(status);
    });
    const refresh = () => Promise.all([askSettings(), poll()]);

    await refresh();
    app.extensionManager.registerSidebarTab({
      id: "lockstep",
      icon: "pi pi-microchip",
      title: "Lockstep",
      tooltip: "Lockstep: use all GPUs",
      type: "custom",
      render: (container) => container.replaceChildren(panel.element),
    });
    api.addEventListener("reconnected", refresh);
    setInterval(() => panel.element.isConnected && poll(), POLL_MILLISECONDS);
  },
});

// Registers the sidebar tab, the config node's badge and the toasts. The server holds the state, and this only draws it.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { createPanel } from "./panel.js";
import { createSettings } from "./settings.js";
import "./templates.js";
import { showToasts } from "./toasts.js";

const CONFIG = "LockstepParallelConfig";
const POLL_MILLISECONDS = 1000; // for what raises no event, such as a worker that dies while it idles
const NODE_WIDTH = 290; // at which no title of ours is cut

let status = null; // null while ComfyUI does not answer

/** Posts if there is a body. Gives null if that fails: what the user must know of it is in the next status. */
async function ask(path, body) {
  try {
    const response = await api.fetchApi(path, body ? { method: "POST", body: JSON.stringify(body) } : {});
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

/** Gives a function that fetches the status and shows it. Requests go one at a time, so no old answer comes last. */
function follow(show) {
  let last = Promise.resolve();
  let isQueued = false;
  return () => {
    if (isQueued) return last;
    isQueued = true;
    last = last.then(async () => {
      isQueued = false;
      status = await ask("/lockstep/status");
      show(status);
    });
    return last;
  };
}

// The id of a node inside a subgraph is a path, such as 12:3.
function findNode(id) {
  return id.split(":").reduce((node, part) => node?.subgraph?.getNodeById(part), { subgraph: app.rootGraph });
}

/** What this very node did in the last job, for as long as it has the inputs that it had then. */
function badgeText(node) {
  const job = status?.prompt;
  if (job?.workflow !== app.rootGraph.id) return "";
  const badge = Object.entries(job.badges).find(([id]) => findNode(id) === node)?.[1];
  const isUnchanged = ({ name, value }) => Array.isArray(badge.inputs[name]) || badge.inputs[name] === value;
  return badge && node.widgets.every(isUnchanged) ? badge.text : "";
}

app.registerExtension({
  name: "Lockstep",

  nodeCreated(node) {
    if (node.comfyClass?.startsWith("Lockstep")) node.setSize([Math.max(NODE_WIDTH, node.size[0]), node.size[1]]);
    // A badge, because a widget would be saved with the graph.
    if (node.comfyClass === CONFIG) node.badges.push(() => new LGraphBadge({ text: badgeText(node) }));
  },

  async setup() {
    const href = new URL("panel.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    const { required, optional } = (await ask(`/object_info/${CONFIG}`))[CONFIG].input;

    const type = (fields) => ask("/lockstep/fields", fields).then(refresh);
    const settings = createSettings({ ...required, ...optional }, type);
    const post = (action) => ask(`/lockstep/${action}?client_id=${api.clientId ?? ""}`, {}).then(refresh);
    const panel = createPanel((action) => settings.settle().then(() => post(action)), settings);
    const refresh = follow(panel.show);
    const refreshIfOpen = () => panel.element.isConnected && refresh();

    await refresh();
    app.extensionManager.registerSidebarTab({
      id: "lockstep",
      icon: "pi pi-microchip",
      title: "Lockstep",
      tooltip: "Lockstep: use all GPUs",
      type: "custom",
      render: (container) => refresh().then(() => container.replaceChildren(panel.element)),
    });
    api.addEventListener("status", () => refresh().then(() => app.canvas?.setDirty(true))); // the queue has changed
    api.addEventListener("lockstep.changed", refreshIfOpen);
    showToasts();
    const queuePrompt = api.queuePrompt.bind(api); // Ctrl+Enter queues a job while the cursor is still in a field
    api.queuePrompt = (...parameters) => settings.settle().then(() => queuePrompt(...parameters));
    setInterval(refreshIfOpen, POLL_MILLISECONDS);
  },
});

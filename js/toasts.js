// Puts Lockstep's own sentence on screen when a job is refused or falls back. ComfyUI shows it only in a side panel.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const MILLISECONDS = 20_000;
const OUR_ERROR = /\.parallel\.common\.errors\.\w+$/;

const toast = (severity, words) => app.extensionManager.toast.add({ severity, life: MILLISECONDS, ...words });
const refuse = (detail) => toast("error", { summary: "Lockstep", detail });

/** ComfyUI repeats a node's refusal for each input that was checked, after that input's name. */
function showRefusals(reply) {
  const ours = Object.values(reply?.node_errors ?? {}).filter((node) => node.class_type?.startsWith("Lockstep"));
  const errors = ours.flatMap((node) => node.errors).filter(({ type }) => type === "custom_validation_failed");
  new Set(errors.map(({ details }) => details.replace(/^\w+ - /, ""))).forEach(refuse);
}

export function showToasts() {
  api.addEventListener("lockstep.fallback", ({ detail }) => toast("warn", detail));
  api.addEventListener("execution_error", ({ detail }) => {
    if (OUR_ERROR.test(detail.exception_type)) refuse(detail.exception_message.trim());
  });
  const queuePrompt = api.queuePrompt.bind(api);
  api.queuePrompt = (...parameters) => {
    const reply = queuePrompt(...parameters);
    reply.then(showRefusals, (error) => showRefusals(error?.response));
    return reply;
  };
}

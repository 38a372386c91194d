// The switch and the settings under it. A field shows what the server has, or the value that it has refused and why.
import { box, fold, text, write } from "./elements.js";

const SWITCH = ["BOOLEAN", { tooltip: "Run every graph on all GPUs, as it is." }];
const START = ["BOOLEAN", { tooltip: "Start the workers with ComfyUI even while Use all GPUs is off." }];
const ONE_JOB = ["BOOLEAN", { tooltip: "Never give waiting jobs a card each. Every job may then use all cards." }];

/** Numbers are typed as text, for a browser's field for numbers drops what it cannot read. */
function createInput([kind]) {
  if (Array.isArray(kind)) return box("select", kind.map((choice) => text("option", choice)));
  return Object.assign(text("input"), { type: kind === "BOOLEAN" ? "checkbox" : "text" });
}

function read(input, [kind]) {
  if (kind === "BOOLEAN") return input.checked;
  const number = Number(input.value.replace(",", "."));
  const isNumber = ["INT", "FLOAT"].includes(kind) && input.value.trim() !== "" && Number.isFinite(number);
  return isNumber ? number : input.value;
}

const inWords = (value) => (typeof value === "boolean" ? (value ? "on" : "off") : value);

/** `send` gives the server some fields, and ends when the status that follows from them has been shown. */
function createField(name, label, declaration, send) {
  const input = createInput(declaration);
  const refusal = text("p.refusal");
  const line = box("label.field", text("span", label), input);
  line.title = declaration[1].tooltip;
  let isEdited = false; // since it was last sent
  let sending = 0;
  let sent; // ends when the last sending has
  let latest = [];

  function show(value, refused) {
    latest = [value, refused];
    if (isEdited || sending) return;
    write(refusal, refused ? `${refused.error} For now, ${label} stays ${inWords(value)}.` : "");
    input.setAttribute("aria-invalid", Boolean(refused));
    const shown = String(refused ? refused.value : value);
    if (input.type === "checkbox") input.checked = value;
    else if (input.value !== shown) input.value = shown;
  }

  async function commit() {
    isEdited = false;
    sending += 1;
    await send({ [name]: read(input, declaration) });
    sending -= 1;
    show(...latest);
  }

  input.oninput = () => (isEdited = true);
  input.onblur = () => (isEdited = false);
  input.onchange = () => (sent = commit());
  const settle = () => (isEdited ? input.onchange() : sent);
  return { name, input, show, settle, element: box(`div.${name}`, line, refusal) };
}

/** `declared` are Parallel Config's inputs. */
export function createSettings(declared, send) {
  const main = createField("enabled", "Use all GPUs", SWITCH, send);
  main.input.setAttribute("role", "switch");
  const others = [
    createField("start_with_comfyui", "Start with ComfyUI", START, send),
    createField("one_job_at_a_time", "Always one job at a time", ONE_JOB, send),
    ...Object.entries(declared).map(([name, declaration]) => createField(name, name, declaration, send)),
  ];
  const more = fold("more", "Settings", others.map((field) => field.element));

  const overruled = text("p.overruled");
  const fields = [main, ...others];

  function show(settings, refused, byANode) {
    write(overruled, byANode);
    for (const field of fields) field.show(settings[field.name], refused[field.name]);
    more.classList.toggle("lockstep-refusing", others.some((field) => field.name in refused));
  }

  /** Ends when the server has all that was typed, even in a field that the user has not left. */
  const settle = () => Promise.all(fields.map((field) => field.settle()));

  return { element: box("div.settings", main.element, overruled, more), show, settle };
}

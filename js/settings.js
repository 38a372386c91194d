// The switch and the settings under it. A field shows what the server has, or the value that it has refused and why.
import { box, fold, text } from "./elements.js";

const SWITCH = ["BOOLEAN", { tooltip: "Run every graph on all GPUs, as it is." }];
const START = ["BOOLEAN", { tooltip: "Start the workers with ComfyUI even while Use all GPUs is off." }];

/** Numbers are typed as text, for a browser's field for numbers drops what it cannot read. */
function createInput([kind]) {
  if (Array.isArray(kind)) return box("select", kind.map((choice) => text("option", choice)));
  return Object.assign(text("input"), { type: kind === "BOOLEAN" ? "checkbox" : "text" });
}

function read(input, [kind]) {
  if (kind === "BOOLEAN") return input.checked;
  const isNumber = ["INT", "FLOAT"].includes(kind) && input.value.trim() !== "" && Number.isFinite(Number(input.value));
  return isNumber ? Number(input.value) : input.value;
}

/** `send` gives the server some fields, and ends when the status that follows from them has been shown. */
function createField(name, label, declaration, send) {
  const input = createInput(declaration);
  const refusal = text("p.refusal");
  const line = box("label.field", text("span", label), input);
  line.title = declaration[1].tooltip;
  let isEdited = false; // since it was last sent
  let sending = 0;
  let latest = [];

  function show(value, refused) {
    latest = [value, refused];
    if (isEdited || sending) return;
    refusal.textContent = refused ? `${refused.error} Until then it is ${value}.` : "";
    input.setAttribute("aria-invalid", Boolean(refused));
    const shown = String(refused ? refused.value : value);
    if (input.type === "checkbox") input.checked = value;
    else if (input.value !== shown) input.value = shown;
  }

  input.oninput = () => (isEdited = true);
  input.onblur = () => (isEdited = false);
  input.onchange = async () => {
    isEdited = false;
    sending += 1;
    await send({ [name]: read(input, declaration) });
    sending -= 1;
    show(...latest);
  };
  return { name, input, show, element: box(`div.${name}`, line, refusal) };
}

/** `declared` are Parallel Config's inputs. */
export function createSettings(declared, send) {
  const main = createField("enabled", "Use all GPUs", SWITCH, send);
  main.input.setAttribute("role", "switch");
  const others = [
    createField("start_with_comfyui", "Start with ComfyUI", START, send),
    ...Object.entries(declared).map(([name, declaration]) => createField(name, name, declaration, send)),
  ];
  const more = fold("more", "Settings", others.map((field) => field.element));

  function show(settings, refused) {
    for (const field of [main, ...others]) field.show(settings[field.name], refused[field.name]);
    more.classList.toggle("refusing", others.some((field) => field.name in refused));
  }

  return { element: box("div.settings", main.element, more), show };
}

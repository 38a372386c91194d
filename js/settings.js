// The switch and the settings under it. They show what the server has, and never what it has refused.
import { box, text } from "./elements.js";

const START = ["BOOLEAN", { tooltip: "Start the workers when ComfyUI starts, so that the first job does not wait." }];

function createInput([kind, { min, max, step }]) {
  if (Array.isArray(kind)) return box("select", kind.map((choice) => text("option", choice)));
  const input = text("input");
  input.type = { BOOLEAN: "checkbox", STRING: "text" }[kind] ?? "number";
  return input.type === "number" ? Object.assign(input, { min, max, step }) : input;
}

function read(input) {
  if (input.type === "checkbox") return input.checked;
  return input.type === "number" && input.value !== "" ? Number(input.value) : input.value;
}

/** `declared` are Parallel Config's inputs. `change` sends some settings, and throws if they are refused. */
export function createSettings(declared, change) {
  const inputs = new Map();
  const refusal = text("p.refusal");
  let current = {};

  function show(settings) {
    current = settings ?? current;
    for (const [name, input] of inputs) {
      input[input.type === "checkbox" ? "checked" : "value"] = current[name];
    }
  }

  function field(name, label, declaration) {
    const input = createInput(declaration);
    inputs.set(name, input);
    input.onchange = async () => {
      refusal.textContent = "";
      try {
        await change({ [name]: read(input) }); // an event brings the result, in order with other pages' changes
      } catch (error) {
        refusal.textContent = error.message;
        show(current);
      }
    };
    const element = box("label.field", text("span", label), input);
    element.title = declaration[1].tooltip;
    return element;
  }

  const main = field("enabled", "Use all GPUs", ["BOOLEAN", { tooltip: "Run every graph on all GPUs, as it is." }]);
  main.classList.add("switch");
  inputs.get("enabled").setAttribute("role", "switch");
  const config = Object.entries(declared).map(([name, declaration]) => field(name, name, declaration));
  const more = box("details", text("summary", "Settings"), field("start_with_comfyui", "Start with ComfyUI", START), config);
  return { element: box("div.settings", main, more, refusal), show };
}

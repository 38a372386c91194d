// Small builders of elements. Text goes in through textContent alone.

/** An element from a selector such as "p.quiet". The class gets our prefix, for the front end styles many plain names. */
export function text(selector, content = "") {
  const [tag, className] = selector.split(".");
  const element = document.createElement(tag);
  if (className) element.className = `lockstep-${className}`;
  element.textContent = content;
  return element;
}

/** The children may be elements or lists of them. */
export function box(selector, ...children) {
  const element = text(selector);
  for (const child of children.flat()) {
    element.appendChild(child);
  }
  return element;
}

export const section = (name, title, ...children) => box(`section.${name}`, text("h3", title), ...children);
export const row = (left, right) => box("div.row", text("span", left), text("span.quiet", right));

export const fold = (name, title, ...children) => box(`details.${name}`, text("summary", title), ...children);

export function button(label, title, onclick) {
  return Object.assign(text("button", label), { title, onclick });
}

/** The first of the rows has the headings. */
export function table(rows) {
  const drawRow = (cells, number) => box("tr", cells.map((cell) => text(number ? "td" : "th", cell)));
  return box("div.table", box("table", rows.map(drawRow)));
}

export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString();

/** With one part for each fraction of its length. */
export function bar(...fractions) {
  const fills = fractions.map((fraction, number) => {
    const fill = text(`div.part${number}`);
    fill.style.width = `${100 * fraction}%`;
    return fill;
  });
  return box("div.bar", fills);
}

export function size(bytes) {
  const megabytes = bytes / 2 ** 20;
  return megabytes < 1024 ? `${megabytes.toFixed(1)} MB` : `${(megabytes / 1024).toFixed(1)} GB`;
}

/** A place that shows what `draw` makes of a value, and nothing for a value that is empty. */
export function slot(draw) {
  const element = text("div");
  let drawn;

  function show(value) {
    const now = JSON.stringify(value);
    if (now === drawn) return; // drawing again would clear the user's selection
    drawn = now;
    const wasOpen = element.querySelector("details")?.open;
    element.replaceChildren(...(value ? [draw(value)].flat() : []));
    if (wasOpen) element.querySelector("details")?.setAttribute("open", "");
  }

  return { element, show };
}

/** Writing the same again would clear the user's selection. */
export function write(element, content) {
  if (element.textContent !== content) element.textContent = content;
}

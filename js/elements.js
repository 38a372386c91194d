// Small builders of elements. Text goes in through textContent alone.

/** An element from a selector such as "p.quiet". */
export function text(selector, content = "") {
  const [tag, className = ""] = selector.split(".");
  const element = document.createElement(tag);
  element.className = className;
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

export function bar(fraction) {
  const fill = text("div");
  fill.style.width = `${100 * fraction}%`;
  return box("div.bar", fill);
}

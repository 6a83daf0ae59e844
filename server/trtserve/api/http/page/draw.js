// Elements and figures. Text from the server only ever becomes a text node or an attribute.

export const ABSENT = "–";

/** `tag` may have classes, as in "td.number". Children that are null, false or "" are left out. */
export function element(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    // The page's security policy refuses a style attribute, but not this.
    if (key === "style") Object.assign(made.style, value);
    else made.setAttribute(key, value);
  }
  made.append(...children.flat().filter(Boolean));
  return made;
}

/** Gives it those children. What is unchanged stays in place, and so does a selection in it. */
export function update(parent, children) {
  children.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (hasSameTag(old, next)) update(old, [...next.childNodes]);
    else if (!old.isEqualNode(next)) old.replaceWith(next);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function hasSameTag(old, next) {
  return (
    old instanceof Element &&
    old.tagName === next.tagName &&
    old.attributes.length === next.attributes.length &&
    [...old.attributes].every(({ name, value }) => next.getAttribute(name) === value)
  );
}

export function formatSize(bytes) {
  if (bytes === undefined) return ABSENT;
  for (const [unit, power] of [["GiB", 30], ["MiB", 20], ["KiB", 10]]) {
    if (bytes >= 2 ** power) return `${(bytes / 2 ** power).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export function formatNumber(value) {
  if (value === undefined) return ABSENT;
  const digits = value < 100 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", digits);
}

export function formatDuration(ns) {
  if (ns === undefined) return ABSENT;
  return ns < 1e9 ? `${formatNumber(ns / 1e6)} ms` : `${formatNumber(ns / 1e9)} s`;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function modelKey({ model, version }) {
  return `${model}/${version}`;
}

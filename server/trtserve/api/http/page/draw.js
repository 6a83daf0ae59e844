// Elements and figures. Text from the server only ever becomes a text node or an attribute.

export const ABSENT = "–";

const SVG_TAGS = new Set(["svg", "path"]);

/**
 * `tag` may have classes, as in "td.number". Children that are null, false, 0 or "" are left out,
 * and so are attributes that are undefined.
 */
export function element(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) made.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    // The page's security policy refuses a style attribute, but not this.
    if (key === "style") Object.assign(made.style, value);
    else if (value !== undefined) made.setAttribute(key, value);
  }
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

/** main.js carries out the action, so a button that is drawn again needs no new listener. */
export function button(action, value, ...children) {
  const attributes = { type: "button", "data-action": action, value };
  return element("button.link", { ...attributes, "data-key": `${action} ${value}` }, children);
}

/** A model's name, which leads to its row. */
export function modelLink(name) {
  return button("show-model", name, name);
}

/**
 * Gives it those children, by changing as little as it can, so that the focus and a selection stay.
 * An element with a `data-key` is only ever changed into one with the same key.
 */
export function update(parent, ...children) {
  const focused = document.activeElement;
  const nodes = children.flat(Infinity).filter(Boolean);
  updateChildren(parent, nodes.map((each) => (each instanceof Node ? each : new Text(each))));
  // Moving an element takes the focus from it.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function updateChildren(parent, children) {
  const unused = groupBy(parent.childNodes, identity);
  const kept = children.map((next) => {
    const old = unused.get(identity(next))?.shift();
    if (old) updateNode(old, next);
    return old ?? next;
  });
  for (const each of [...unused.values()].flat()) each.remove();
  let place = parent.firstChild;
  for (const each of kept) {
    if (each === place) place = place.nextSibling;
    else parent.insertBefore(each, place);
  }
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function updateNode(old, next) {
  if (old.isEqualNode(next)) return;
  if (old instanceof Text) {
    old.data = next.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  updateChildren(old, [...next.childNodes]);
}

/** A share of a whole, for a style. */
export function percent(part, whole) {
  return `${(100 * Math.min(Math.max(part / whole || 0, 0), 1)).toFixed(3)}%`;
}

export function formatShare(part, whole) {
  const share = (100 * part) / whole || 0;
  return share && share < 0.1 ? "< 0.1%" : `${formatNumber(share)}%`;
}

export function formatSize(bytes) {
  if (bytes === undefined) return ABSENT;
  for (const [unit, power] of [["GiB", 30], ["MiB", 20], ["KiB", 10]]) {
    if (Math.abs(bytes) >= 2 ** power) return `${(bytes / 2 ** power).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

export function formatNumber(value) {
  return value === undefined ? ABSENT : (value < 100 ? SMALL : WHOLE).format(value);
}

export function formatDuration(ns) {
  if (ns === undefined) return ABSENT;
  return ns < 1e9 ? `${formatNumber(ns / 1e6)} ms` : `${formatNumber(ns / 1e9)} s`;
}

export function formatAge(seconds) {
  for (const [unit, unitS] of [["d", 86_400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * unitS) return `${Math.floor(seconds / unitS)} ${unit} ago`;
  }
  return `${Math.max(Math.floor(seconds), 0)} s ago`;
}

/** In the reader's time zone, with the day unless that is today. */
export function formatTime(unixS) {
  const day = DAY.format(unixS * 1000);
  return `${day === DAY.format(Date.now()) ? "" : `${day}, `}${CLOCK.format(unixS * 1000)}`;
}

export function count(number, noun) {
  return `${WHOLE.format(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function sum(numbers) {
  return numbers.reduce((total, each) => total + each, 0);
}

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const each of items) {
    const key = keyOf(each);
    if (groups.has(key)) groups.get(key).push(each);
    else groups.set(key, [each]);
  }
  return groups;
}

/** A profile that its config doesn't name has a number, which says nothing by itself. */
export function profileName(name) {
  return /^\d+$/.test(name) ? `profile ${name}` : name;
}

export function modelKey({ model, version }) {
  return `${model}/${version}`;
}

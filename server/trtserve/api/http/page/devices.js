// A card for each device: its memory against the budget, and then who holds it.

import { count, element, formatNumber, formatSize } from "./draw.js";

const KINDS = {
  weights: "weights",
  context: "contexts",
  activation: "activations",
  io: "I/O",
  overhead: "overhead",
  declared: "declared by Python models",
  moving: "loading or unloading",
};
const MAX_NAMED_MODELS = 10;

export function drawDevices(report) {
  return report.memory.devices.map((device) => {
    const about = report.devices.find((each) => each.device === device.device);
    const holders = holdersOf(device, report.memory.models);
    const largestBytes = Math.max(...holders.map((each) => each.bytes));
    const description = `${about.name} · ${about.backend} · ${count(about.lanes, "stream")}`;
    return element("section.card.device", { "data-device": device.device },
      element("div.heading", {},
        element("h2", {}, device.device, " ", element("small", {}, description)),
        element("ul.legend", {}, legend()),
      ),
      figures(device),
      budgetBar(device, holders),
      holders.length
        ? element("ul.holders", {}, holders.map((each) => holderRow(each, largestBytes, device)))
        : element("p.note", {}, "Nothing is held: no model is loaded here."),
    );
  });
}

/** They add up to the device's committed bytes. */
function holdersOf(device, allModels) {
  const models = allModels
    .filter((each) => each.device === device.device)
    .sort((a, b) => b.committed_bytes - a.committed_bytes);
  const holders = models
    .slice(0, MAX_NAMED_MODELS)
    .map((each) => ({ name: `${each.model} v${each.version}`, kinds: each.by_kind, isModel: true }));
  const rest = models.slice(MAX_NAMED_MODELS);
  const restKinds = {};
  for (const [kind, bytes] of rest.flatMap((each) => Object.entries(each.by_kind))) {
    restKinds[kind] = (restKinds[kind] ?? 0) + bytes;
  }
  holders.push(
    { name: count(rest.length, "other model"), kinds: restKinds },
    { name: "idle pool", kinds: { activation: device.idle_pool_bytes } },
    { name: "idle I/O buffers", kinds: { io: device.idle_io_bytes } },
    { name: KINDS.moving, kinds: { moving: device.in_transit_bytes } },
  );
  for (const holder of holders) {
    holder.bytes = Object.values(holder.kinds).reduce((total, each) => total + each, 0);
  }
  return holders.filter((each) => each.isModel || each.bytes);
}

function legend() {
  return Object.entries(KINDS).map(([kind, name]) =>
    element("li", {}, element(`span.swatch.${kind}`, {}), name),
  );
}

function figures(device) {
  const rows = [
    ["Committed", device.committed_bytes, "What the server holds now."],
    ["Budget", device.budget_bytes, "The most that it may hold."],
    ["Peak", device.peak_committed_bytes, "The most that it has held.", "peak"],
    ["Observed", device.observed_bytes, "Its use as the device reports it, if it does.", "observed"],
    ["Pool", device.pool_bytes, "The activation blocks that user_managed profiles share."],
    ["Reclaimable", device.reclaimable_bytes, "The idle pool, and models that could be evicted."],
  ];
  return element("dl.figures", {}, rows.map(([name, bytes, title, mark]) =>
    element("div", { title },
      element("dt", {}, mark && element(`span.mark.${mark}`, {}), name),
      element("dd", {}, formatSize(bytes)),
    ),
  ));
}

function budgetBar(device, holders) {
  const budgetBytes = device.budget_bytes;
  const mark = (name, bytes) =>
    bytes !== undefined &&
    element(`span.mark.${name}`, {
      title: `${name}: ${formatSize(bytes)}`,
      style: { left: share(Math.max(bytes, 0), budgetBytes) },
    });
  const label = `${formatSize(device.committed_bytes)} of a budget of ${formatSize(budgetBytes)}`;
  return element("div.budget", { role: "img", "aria-label": label },
    holders.map((each) =>
      element("div.part", { style: { width: share(each.bytes, budgetBytes) } },
        stack(each, each.bytes),
        element("span.name", {}, each.name),
      ),
    ),
    mark("peak", device.peak_committed_bytes),
    mark("observed", device.observed_bytes),
  );
}

function holderRow(holder, largestBytes, device) {
  const percent = (100 * holder.bytes) / device.budget_bytes;
  return element("li", {},
    element(holder.isModel ? "span.name" : "span.name.note", { title: holder.name }, holder.name),
    stack(holder, largestBytes),
    element("span.number.size", {}, formatSize(holder.bytes)),
    element("span.number.note", { title: "of the budget" },
      percent < 0.1 ? "< 0.1%" : `${formatNumber(percent)}%`,
    ),
  );
}

function stack(holder, wholeBytes) {
  const kinds = Object.entries(holder.kinds).filter(([, bytes]) => bytes);
  return element("div.stack", {}, kinds.map(([kind, bytes]) =>
    element(`span.${kind}`, {
      title: `${holder.name}, ${KINDS[kind]}: ${formatSize(bytes)}`,
      style: { width: share(bytes, wholeBytes) },
    }),
  ));
}

function share(bytes, wholeBytes) {
  return `${100 * Math.min(bytes / wholeBytes, 1)}%`;
}

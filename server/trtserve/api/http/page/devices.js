// A card for each device: its memory against the budget, who holds it, and who has held it.

import {
  button, count, element, formatAge, formatShare, formatSize, modelLink, percent, profileName, sum,
} from "./draw.js";
import { idleBytes } from "./details.js";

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
const NAME_END = 8; // the characters that a shortened name keeps of its end, where names differ
const NOTABLE_SHARE = 0.1; // of what is committed

/** `timelineOf` gives a device's Timeline, and `nowS` is the server's time, if that is known. */
export function drawDevices(report, timelineOf, nowS) {
  return report.memory.devices.map((device) => {
    const about = report.devices.find((each) => each.device === device.device);
    const models = report.memory.models
      .filter((each) => each.device === device.device)
      .sort((a, b) => b.committed_bytes - a.committed_bytes);
    const holders = holdersOf(device, models);
    const largestBytes = Math.max(...holders.map((each) => each.bytes));
    const description = `${about.name} · ${about.backend} · ${count(about.lanes, "stream")}`;
    return element("section.card.device", { "data-device": device.device, "data-key": device.device },
      element("h2", {}, `Memory on ${device.device} `, element("small", {}, description)),
      figures(device),
      budgetBar(device, holders),
      element("ul.legend.kinds", {}, legend(holders)),
      element("div.halves", { "data-key": "halves" },
        element("div.present", { "data-key": "present" },
          element("h3", {}, "Who holds it ", element("small", {}, "and their share of the budget")),
          holders.length
            ? element("ul.holders", {}, holders.map((each) => holderRow(each, largestBytes, device)))
            : element("p.note", {}, "Nothing is held: no model is loaded here."),
          findings(device, models, nowS),
        ),
        timelineOf(device.device).draw(),
      ),
    );
  });
}

/** They add up to the device's committed bytes. */
function holdersOf(device, models) {
  const holders = models
    .slice(0, MAX_NAMED_MODELS)
    .map(({ model, version, by_kind: kinds }) => ({ name: `${model} v${version}`, kinds, model }));
  const rest = models.slice(MAX_NAMED_MODELS);
  holders.push(
    { name: count(rest.length, "other model"), kinds: added(rest.map((each) => each.by_kind)) },
    { name: "idle pool", kinds: { activation: device.idle_pool_bytes } },
    { name: "idle I/O buffers", kinds: { io: device.idle_io_bytes } },
    { name: KINDS.moving, kinds: { moving: device.in_transit_bytes } },
  );
  for (const holder of holders) holder.bytes = sum(Object.values(holder.kinds));
  return holders.filter((each) => each.model || each.bytes);
}

function added(byKind) {
  const kinds = Object.keys(KINDS);
  return Object.fromEntries(kinds.map((kind) => [kind, sum(byKind.map((x) => x[kind] ?? 0))]));
}

function heldKinds(kinds) {
  return Object.entries(kinds).filter(([, bytes]) => bytes);
}

function legend(holders) {
  return heldKinds(added(holders.map((each) => each.kinds))).map(([kind, bytes]) =>
    element("li", {}, element(`span.swatch.${kind}`, {}), `${KINDS[kind]} ${formatSize(bytes)}`),
  );
}

function figures(device) {
  const observed =
    device.observed_bytes === undefined ? "the system doesn't say" : "its use, as the system sees it";
  const rows = [
    ["Committed", device.committed_bytes, "what the server holds now"],
    ["Budget", device.budget_bytes, "the most that it may hold"],
    ["Peak", device.peak_committed_bytes, "the most that it has held", "peak"],
    ["Observed", device.observed_bytes, observed, "observed"],
    ["Pool", device.pool_bytes, "shared working memory"],
    ["Reclaimable", device.reclaimable_bytes, "idle pool, evictable models"],
  ];
  return element("dl.figures", {}, rows.map(([name, bytes, meaning, mark]) =>
    element("div", {},
      element("dt", {}, mark && element(`span.mark.${mark}`, {}), name),
      element("dd.figure", {}, formatSize(bytes)),
      element("dd.note", {}, meaning),
    ),
  ));
}

function budgetBar(device, holders) {
  const budgetBytes = device.budget_bytes;
  const mark = (name, bytes) =>
    bytes !== undefined &&
    element(`span.mark.${name}`, { style: { left: percent(bytes, budgetBytes) } });
  const label = `${formatSize(device.committed_bytes)} of a budget of ${formatSize(budgetBytes)}`;
  return element("div.budget", { role: "img", "aria-label": label },
    holders.map((each) => {
      const characters = [...each.name];
      return element("div.part", { style: { width: percent(each.bytes, budgetBytes) } },
        stack(each, each.bytes),
        element("span.name", {},
          element("span", {}, characters.slice(0, -NAME_END).join("")),
          element("span", {}, characters.slice(-NAME_END).join("")),
        ),
      );
    }),
    mark("peak", device.peak_committed_bytes),
    mark("observed", device.observed_bytes),
  );
}

function holderRow(holder, largestBytes, device) {
  const kinds = heldKinds(holder.kinds);
  const parts = kinds.map(([kind, bytes]) => `${KINDS[kind]} ${formatSize(bytes)}`);
  return element("li", { "data-key": holder.name },
    element("span.name", {},
      holder.model ? button("show-model", holder.model, holder.name) : holder.name, " ",
      (holder.model || kinds.length > 1) && element("span.parts.note", {}, parts.join(", ")),
    ),
    element("span.number.size", {}, formatSize(holder.bytes)),
    element("span.number.share.note", {}, formatShare(holder.bytes, device.budget_bytes)),
    stack(holder, largestBytes),
  );
}

function stack(holder, wholeBytes) {
  return element("div.stack", {}, heldKinds(holder.kinds).map(([kind, bytes]) =>
    element(`span.${kind}`, { style: { width: percent(bytes, wholeBytes) } }),
  ));
}

function findings(device, models, nowS) {
  const idlest = models.reduce((a, b) => (idleBytes(b) > idleBytes(a) ? b : a), models[0]);
  const grower = device.pool_grown_by;
  const items = [
    idlest && idleBytes(idlest) > NOTABLE_SHARE * device.committed_bytes &&
      element("li", { "data-key": "idle" },
        modelLink(idlest.model),
        ` keeps ${formatSize(idleBytes(idlest))} of activations between runs, which the pool could`,
        " lend it instead. Its details say what to change.",
      ),
    grower && device.pool_bytes && element("li", { "data-key": "pool" },
      "The pool last grew for ", modelLink(grower.model), ` (${profileName(grower.profile)})`,
      nowS ? `, ${formatAge(nowS - grower.time)}.` : ".",
    ),
  ];
  return element("ul.findings", {}, items);
}

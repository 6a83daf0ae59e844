// The table of models: a row for each version, with its profiles, processes or steps beneath.

import {
  ABSENT, count, element, formatDuration, formatNumber, formatSize, modelKey,
} from "./draw.js";

// What needs attention comes first, and what is loaded before what isn't.
const RANKS = { failed: 0, ready: 1, loading: 1, unloading: 1, on_demand: 2, unloaded: 2 };
const BY_NAME = new Intl.Collator("en", { numeric: true });

const TRAFFIC_COLUMNS = {
  "Requests/s": (traffic) => formatNumber(traffic.perS),
  "Failed/s": (traffic) => formatNumber(traffic.failedPerS),
  "Mean latency": (traffic) => formatDuration(traffic.meanNs),
  // The server counts latencies in buckets, so a percentile is known only by its bucket's bound.
  "p99 latency": ({ p99BoundNs, isP99Above }) =>
    p99BoundNs ? `${isP99Above ? ">" : "≤"} ${formatDuration(p99BoundNs)}` : ABSENT,
  Queued: (traffic, model) => model.queue_depth.toLocaleString("en"),
};
const MEMORY_COLUMNS = {
  "Peak requested": "peak_requested_bytes",
  "Peak committed": "peak_committed_bytes",
  "Persisting requested": "persisting_requested_bytes",
  "Persisting committed": "persisting_committed_bytes",
};
const COLUMN_COUNT = 2 + Object.keys({ ...TRAFFIC_COLUMNS, ...MEMORY_COLUMNS }).length;

export function findModels(report, filter) {
  const words = filter.toLowerCase().split(/\s+/);
  const text = (each) => `${each.model} ${stateName(each)} ${hasFailed(each) ? "failed" : ""}`;
  const matches = (each) => words.every((word) => text(each).toLowerCase().includes(word));
  const rank = (each) => (hasFailed(each) ? RANKS.failed : RANKS[each.state]);
  return report.models
    .filter(matches)
    .sort((a, b) => rank(a) - rank(b) || BY_NAME.compare(modelKey(a), modelKey(b)));
}

export function drawModels(report, models, traffic) {
  const heads = [...Object.keys(TRAFFIC_COLUMNS), ...Object.keys(MEMORY_COLUMNS)];
  const head = element("thead", {}, element("tr", {},
    element("th", { scope: "col" }, "Model and profiles"),
    element("th", { scope: "col" }, "State and strategies"),
    heads.map((each) => element("th.number", { scope: "col" }, each)),
  ));
  return [head, ...models.map((model) => {
    const key = modelKey(model);
    const copies = report.memory.models.filter((each) => modelKey(each) === key);
    const rows = modelRows(model, copies, traffic.get(key) ?? {}, report.devices.length > 1);
    rows.append(...report.memory.sequences.filter((each) => modelKey(each) === key).map(sequenceRow));
    return rows;
  })];
}

/** High-water marks don't add up, so with several devices each copy has rows of its own. */
function modelRows(model, copies, traffic, namesDevices) {
  const reason = model.state === "ready" ? `The last reload failed: ${model.reason}` : model.reason;
  return element("tbody", { "data-model": model.model },
    element("tr.model", {},
      element("th", { scope: "row" },
        model.model, " ",
        model.version && element("small", {}, `v${model.version}`),
      ),
      element("td", {},
        element(`span.state.${model.state}`, { title: model.reason ?? "" }, stateName(model)),
        copies.some((each) => each.pinned) && element("small", {}, " pinned"),
      ),
      Object.entries(TRAFFIC_COLUMNS).map(([name, text]) => cell(name, text(traffic, model))),
      memoryCells(namesDevices ? undefined : copies[0]),
    ),
    hasFailed(model) &&
      element("tr", {}, element("td.fault", { colspan: COLUMN_COUNT }, model.fault ?? reason)),
    copies.flatMap((copy) => [
      namesDevices && detailRow("copy", `on ${copy.device}`, "", copy),
      ...copy.profiles.map((each) => detailRow("profile", each.profile, each.strategy, each)),
      ...(copy.processes ?? []).map((each) => processRow(each, copy.by_kind.declared)),
    ]),
    (model.steps ?? []).map(stepRow),
    copies.length === 0 &&
      Object.entries(model.strategies).map((profile) => detailRow("profile", ...profile)),
  );
}

function processRow(process, declaredBytes) {
  const uses = [
    `${formatSize(process.resident_bytes)} resident`,
    `${formatSize(process.private_bytes)} of it private`,
    process.device_bytes !== undefined && `${formatSize(process.device_bytes)} on the GPU`,
  ];
  const declared = declaredBytes ? formatSize(declaredBytes) : "no memory";
  const text = `uses ${uses.filter(Boolean).join(", ")}; its model declares ${declared}`;
  return textRow("process", `process ${process.process}`, text);
}

function sequenceRow({ open, waiting, slots, state_bytes: stateBytes }) {
  const queued = waiting ? `, and ${count(waiting, "sequence")} waiting` : "";
  const text = `${open.toLocaleString("en")} open, of ${count(slots, "slot")}${queued}`;
  return textRow("process", "sequences", `${text}; ${formatSize(stateBytes)} of state on the host`);
}

function stepRow({ step, model, count: runCount, total_ns: totalNs }) {
  const text = `${formatDuration(totalNs / runCount)} on average, over ${count(runCount, "call")}`;
  return textRow("step", `step ${step}: ${model}`, runCount ? text : "not called yet");
}

function textRow(kind, name, text) {
  return element(`tr.${kind}`, {},
    element("th", { scope: "row" }, name),
    element("td", { colspan: COLUMN_COUNT - 1 }, text),
  );
}

function detailRow(kind, name, strategy, figures) {
  return element(`tr.${kind}`, {},
    element("th", { scope: "row" }, name),
    element("td", { colspan: 1 + Object.keys(TRAFFIC_COLUMNS).length },
      strategy && element("code", {}, strategy),
    ),
    memoryCells(figures),
  );
}

function memoryCells(figures) {
  return Object.entries(MEMORY_COLUMNS).map(([name, key]) =>
    cell(name, figures && formatSize(figures[key]), ".memory"),
  );
}

/** A narrow screen has no room for the table's head, and shows each cell's label instead. */
function cell(label, text, classes = "") {
  return element(`td.number${classes}`, { "data-label": label }, text);
}

/** Its last load, even if an older copy serves on; or its process, or one of its steps. */
function hasFailed(model) {
  return model.state === "failed" || (model.state === "ready" && Boolean(model.reason ?? model.fault));
}

function stateName(model) {
  return model.state.replace("_", " ");
}

// The table of models: a row for each version, with its profiles, processes or steps beneath.

import {
  ABSENT, count, element, formatDuration, formatNumber, formatSize, profileName,
} from "./draw.js";

const TRAFFIC_COLUMNS = {
  "Requests/s": (traffic) => formatNumber(traffic.perS),
  "Failed/s": (traffic) => element(traffic.failedPerS ? "b.bad" : "span", {},
    formatNumber(traffic.failedPerS),
  ),
  "Mean latency": (traffic) => formatDuration(traffic.meanNs),
  // The server counts latencies in buckets, so a percentile is known only by its bucket's bound.
  "p99 latency": ({ p99BoundNs, isP99Above }) =>
    p99BoundNs ? `${isP99Above ? ">" : "≤"} ${formatDuration(p99BoundNs)}` : ABSENT,
  Queued: (traffic, entry) => entry.queue_depth.toLocaleString("en"),
};
const MEMORY_COLUMNS = {
  "Held now": "committed_bytes",
  "Peak requested": "peak_requested_bytes",
  "Peak committed": "peak_committed_bytes",
  "Persisting requested": "persisting_requested_bytes",
  "Persisting committed": "persisting_committed_bytes",
};
const HEADS = Object.keys({ ...TRAFFIC_COLUMNS, ...MEMORY_COLUMNS });
const COLUMN_COUNT = 2 + HEADS.length;

/** `detailsOf` draws an entry's details, if they are open. */
export function drawModels(entries, namesDevices, detailsOf) {
  const head = element("thead", {}, element("tr", {},
    element("th", { scope: "col" }, "Model and profiles"),
    element("th", { scope: "col" }, "State and strategies"),
    HEADS.map((each) => element("th.number", { scope: "col" }, each)),
  ));
  return [head, entries.map((each) => modelRows(each, namesDevices, detailsOf(each)))];
}

/** High-water marks don't add up, so with several devices each copy has rows of its own. */
function modelRows(entry, namesDevices, details) {
  const { copies, traffic } = entry;
  const reason = entry.state === "ready" ? `The last reload failed: ${entry.reason}` : entry.reason;
  const toggle = { type: "button", "data-action": "toggle", value: entry.key };
  const isQuiet = !(copies.length || traffic.perS || traffic.meanNs || entry.queue_depth);
  return element("tbody", { "data-model": entry.model, "data-key": entry.key },
    element(`tr.model.${isQuiet ? "unused" : ""}`, { "data-key": "model" },
      element("th", { scope: "row" },
        element("button.toggle", { ...toggle, "aria-expanded": Boolean(details) },
          entry.model, " ", entry.version && element("small", {}, `v${entry.version}`),
        ),
      ),
      element("td", {},
        element(`span.state.${entry.state}`, {}, entry.stateName),
        entry.isPinned && element("small", {}, " pinned"),
      ),
      // With no config it has no version, and its requests count for no model.
      Object.entries(TRAFFIC_COLUMNS).map(([name, text]) =>
        cell(name, entry.version ? text(traffic, entry) : ABSENT),
      ),
      memoryCells(namesDevices ? { committed_bytes: entry.heldBytes } : copies[0]),
    ),
    entry.hasFailed && wideRow("fault", entry.fault ?? reason),
    entry.state === "unloaded" && entry.reason && entry.reason !== "unloaded" &&
      wideRow("note", entry.reason),
    copies.map((copy) => [
      namesDevices && detailRow("copy", `on ${copy.device}`, "", copy),
      copy.profiles.map((each) => detailRow("profile", each.profile, each.strategy, each)),
      (copy.processes ?? []).map((each) => processRow(each, copy.by_kind.declared)),
    ]),
    !details && (entry.steps ?? []).map(stepRow),
    copies.length === 0 &&
      Object.entries(entry.strategies).map((profile) => detailRow("profile", ...profile)),
    entry.sequences.map(sequenceRow),
    details && wideRow("opened", details),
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

function wideRow(kind, content) {
  return element("tr", { "data-key": kind }, element(`td.${kind}`, { colspan: COLUMN_COUNT }, content));
}

function textRow(kind, name, text) {
  return element(`tr.${kind}`, {},
    element("th", { scope: "row" }, name),
    element("td", { colspan: COLUMN_COUNT - 1 }, text),
  );
}

function detailRow(kind, name, strategy, figures) {
  return element(`tr.${kind}`, {},
    element("th", { scope: "row" }, profileName(name)),
    element("td", { colspan: 1 + Object.keys(TRAFFIC_COLUMNS).length },
      strategy && element("code", {}, strategy),
    ),
    memoryCells(figures),
  );
}

function memoryCells(figures = {}) {
  return Object.entries(MEMORY_COLUMNS).map(([name, key]) =>
    cell(name, figures[key] !== undefined && formatSize(figures[key]), ".memory"),
  );
}

/** A narrow screen has no room for the table's head, and shows each cell's label instead. */
function cell(label, content, classes = "") {
  return element(`td.number${classes}`, { "data-label": label }, content);
}

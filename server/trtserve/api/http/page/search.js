// Each model with all that is known of it, and which of them the filter means, in what order.

import { groupBy, modelKey, sum } from "./draw.js";
import { failureCount } from "./traffic.js";

const BY_NAME = new Intl.Collator("en", { numeric: true });
// What needs attention comes first, and what is loaded before what isn't.
const RANKS = { ready: 1, loading: 1, unloading: 1, on_demand: 2, unloaded: 2 };
const ORDERS = {
  state: (entry) => (entry.hasFailed ? 0 : RANKS[entry.state]),
  memory: (entry) => -(entry.heldBytes ?? 0),
  requests: (entry) => -(entry.traffic.perS ?? 0),
  failures: (entry) => -failureCount(entry.requests),
};
const LEAST_PREFIX = 3;

/** One entry for each version, by name. */
export function entriesOf(report, traffic) {
  const copies = groupBy(report.memory.models, modelKey);
  const sequences = groupBy(report.memory.sequences, modelKey);
  const entries = report.models.map((model) => {
    const key = modelKey(model);
    const own = copies.get(key) ?? [];
    return {
      ...model,
      key,
      copies: own,
      sequences: sequences.get(key) ?? [],
      traffic: traffic.get(key) ?? {},
      heldBytes: own.length ? sum(own.map((each) => each.committed_bytes)) : undefined,
      isPinned: own.some((each) => each.pinned),
      stateName: stateName(model),
      // Its last load, even if an older copy serves on; or its process, or one of its steps.
      hasFailed:
        model.state === "failed" || (model.state === "ready" && Boolean(model.reason ?? model.fault)),
    };
  });
  return entries.sort((a, b) => BY_NAME.compare(a.key, b.key));
}

function stateName({ state, reason }) {
  // The server's reason begins with why it was taken out, as in "evicted; its next request...".
  const cause = state === "on_demand" && reason?.match(/^(evicted|idle);/)?.[1];
  return cause || state.replace("_", " ");
}

/**
 * Each word must be a part of the name, or the whole of a state or of a version such as `v1`.
 * A name in quotes finds that model alone, and `is:` before a state leaves the names out of it.
 */
export function findModels(entries, filter, order) {
  const quoted = filter.trim().match(/^"(.+)"$/)?.[1];
  const words = filter.toLowerCase().replace(/\b(on|not)\s+(?=[dl])/g, "$1\0").split(/\s+/);
  const tests = quoted
    ? [(entry) => entry.model === quoted]
    : words.filter(Boolean).map((word) => testFor(word.replace("\0", " "), entries));
  const isNamed = (entry) => words.includes(entry.model.toLowerCase());
  const rank = ORDERS[order];
  return entries
    .filter((entry) => tests.every((test) => test(entry)))
    .sort((a, b) => isNamed(b) - isNamed(a) || rank(a) - rank(b));
}

function testFor(word, entries) {
  if (word.startsWith("is:")) return (entry) => tagsOf(entry).includes(word.slice(3));
  const isInName = (entry) => entry.model.toLowerCase().includes(word);
  // The start of a state counts too, as one types it, unless it is in some model's name.
  const isPrefix = word.length >= LEAST_PREFIX && !/^v\d/.test(word) && !entries.some(isInName);
  const fits = (tag) => (isPrefix ? tag.startsWith(word) : tag === word);
  return (entry) => isInName(entry) || tagsOf(entry).some(fits);
}

function tagsOf(entry) {
  return [
    entry.stateName,
    entry.state.replace("_", " "),
    entry.state === "ready" ? "loaded" : "not loaded",
    entry.version && `v${entry.version}`,
    entry.hasFailed && "failed",
    entry.isPinned && "pinned",
  ].filter(Boolean);
}

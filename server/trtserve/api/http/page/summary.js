// The top of the page: the whole server in a few figures, and what needs attention.

import {
  button, count, element, formatAge, formatNumber, formatSize, formatTime, groupBy, modelLink, sum,
} from "./draw.js";
import { EVENT_KINDS, lastTime } from "./events.js";
import { failureCount, requestCount, UNKNOWN } from "./traffic.js";

const RECENT_S = 300;
const THRASHING_EVICTIONS = 3; // of one model, within that time
const ALERTS = {
  restart: ({ message }) => `${message}.`,
  refusal: ({ model, bytes }) => [
    modelLink(model), ` needed ${bytes ? formatSize(bytes) : "memory"} that the budget couldn't give.`,
    " Raise --memory-budget, or make that model smaller.",
  ],
  shedding: ({ model }) => [
    model ? modelLink(model) : "the server", " was asked for more than it could answer.",
  ],
};

/** Returns a state, for its colour, and the words. */
export function healthOf(report, entries) {
  const failed = modelCount(entries.filter((each) => each.hasFailed));
  const all = count(modelCount(entries), "model");
  const failures = failed ? `${failed} of ${all} ${failed === 1 ? "has" : "have"} failed` : "";
  if (report.why_not_ready) {
    return ["loading", [`not ready: ${report.why_not_ready}`, failures].filter(Boolean).join("; ")];
  }
  return failed ? ["troubled", `ready, but ${failures}`] : ["ready", "ready"];
}

export function drawTotals(report, entries, traffic) {
  const some = (test) => modelCount(entries.filter(test));
  const rate = (name) => (traffic.size ? sum([...traffic.values()].map((x) => x[name])) : undefined);
  const outcomes = [report.unknown_requests, ...entries.map((each) => each.requests)];
  const failures = sum(outcomes.map(failureCount));
  const requests = sum(outcomes.map(requestCount));
  const [failed, loading] = [some((x) => x.hasFailed), some((x) => x.state === "loading")];
  const evicted = some((each) => each.stateName === "evicted");
  const queued = sum(entries.map((each) => each.queue_depth));
  const whole = (number) => number.toLocaleString("en");
  return [
    total("Models loaded", `${whole(some((x) => x.state === "ready"))} of ${whole(some(() => true))}`,
      loading && button("filter", "is:loading", `${whole(loading)} loading`),
    ),
    total("Models failed", whole(failed), failed && button("filter", "is:failed", "Show why"), failed),
    total("Requests/s", formatNumber(rate("perS")), `${whole(requests)} in all, ${whole(queued)} queued`),
    total("Failed/s", formatNumber(rate("failedPerS")),
      failures ? button("order", "failures", `${whole(failures)} in all`) : "none so far",
      rate("failedPerS"),
    ),
    total("Evictions", whole(sum(entries.map((each) => each.evictions))),
      evicted && button("filter", "is:evicted", `${whole(evicted)} out now`),
    ),
  ];
}

function total(name, figure, note, isBad) {
  return element("div", { "data-key": name },
    element("dt", {}, name),
    element(`dd.figure.${isBad ? "bad" : ""}`, {}, figure),
    element("dd.note", {}, note),
  );
}

/** `nowS` is on the server's clock, as the events are. */
export function drawAlerts(report, traffic, events, nowS) {
  const recent = groupBy(events.filter((x) => nowS - lastTime(x) < RECENT_S), (x) => x.kind);
  const alerts = Object.entries(ALERTS).map(([kind, text]) => {
    const last = recent.get(kind)?.reduce((a, b) => (lastTime(a) > lastTime(b) ? a : b));
    return last && alert(kind, `${EVENT_KINDS[kind]}, ${formatAge(nowS - lastTime(last))}`,
      text(last), " ", button("show-events", kind, "See the events"),
    );
  });
  const evictions = [...groupBy(recent.get("eviction") ?? [], (each) => each.model).values()];
  const worst = evictions.sort((a, b) => b.length - a.length)[0] ?? [];
  const unknown = failureCount(report.unknown_requests);
  return [
    alerts,
    worst.length >= THRASHING_EVICTIONS && alert("eviction", "Models are evicting each other",
      modelLink(worst[0].model),
      ` has been evicted ${worst.length} times since ${formatTime(worst[0].time)}, last for `,
      modelLink(worst.at(-1).for_model),
      ". Raise --memory-budget, or divide the models between servers.",
    ),
    traffic.get(UNKNOWN)?.failedPerS && alert("unknown", "Requests for no readable model",
      `${formatNumber(traffic.get(UNKNOWN).failedPerS)}/s, and ${unknown.toLocaleString("en")} in all, `,
      "failed for a name or a version that isn't served, or whose config can't be read.",
    ),
  ];
}

function alert(kind, heading, ...text) {
  return element(`li.${kind}`, { "data-key": kind }, element("b", {}, `${heading}: `), text);
}

function modelCount(entries) {
  return new Set(entries.map((each) => each.model)).size;
}

// Keeps the page up to date with the server's reports, and does what its reader asks.

import { drawDetails } from "./details.js";
import { drawDevices } from "./devices.js";
import { count, element, formatAge, formatTime, update } from "./draw.js";
import { EVENT_KINDS, eventRow, newestFirst } from "./events.js";
import { Feed, key } from "./feed.js";
import { drawModels } from "./models.js";
import { entriesOf, findModels } from "./search.js";
import { drawAlerts, drawTotals, healthOf } from "./summary.js";
import { Timeline } from "./timeline.js";
import { LATENCY_WINDOW_S, RATE_WINDOW_S, Traffic } from "./traffic.js";

const STATUS_WAIT_MS = 1000;
const HISTORY_WAIT_MS = 2000;
const DETAILS_WAIT_MS = 3000;
const FRESH_MS = 2000;
const LATE_MS = 2000; // past when an answer was due
const MODELS_AT_ONCE = 50;
const EVENTS_AT_FIRST = 6;
const EVENTS_AT_ONCE = 50;

const find = (selector) => document.querySelector(selector);
const feed = (path, waitMs, show) =>
  new Feed(path, waitMs, ({ isRefused }) => {
    if (isRefused) askForKey(key.get() ? "The server refused that key." : "");
    else show();
  });
const status = feed("v2/status", STATUS_WAIT_MS, showStatus);
const journal = feed("v2/events", HISTORY_WAIT_MS, showHistory);
const history = feed("v2/memory/timeline", HISTORY_WAIT_MS, showHistory);
const opened = new Map(); // by an entry's key: the feed of its details, while they are on the page
const timelines = new Map(); // by device
const meter = new Traffic();
let traffic = new Map();
let entries = [];
let shownModels = MODELS_AT_ONCE;
let shownEvents = EVENTS_AT_FIRST;
let isAwaitingKey = false;

function feeds() {
  return [status, journal, history, ...opened.values()];
}

function poll() {
  for (const each of feeds()) document.hidden || isAwaitingKey ? each.stop() : each.start();
}

function askForKey(refusal) {
  isAwaitingKey = true;
  poll();
  key.forget();
  for (const each of feeds()) Object.assign(each, { report: null, problem: "" });
  opened.clear();
  timelines.clear();
  for (const each of document.querySelectorAll("[data-drawn]")) each.replaceChildren();
  showHealth();
  find("main").hidden = find("#forget").hidden = true;
  find("#sign-in").hidden = false;
  find("#refusal").textContent = refusal;
  find("#key").focus();
}

// Drawing

function showStatus() {
  if (!status.problem) {
    traffic = meter.measure(status.report);
    entries = entriesOf(status.report, traffic);
    find("#sign-in").hidden = true;
    find("#forget").hidden = !key.get();
    find("main").hidden = false;
    update(find("#version"), status.report.version);
    update(find("#totals"), drawTotals(status.report, entries, traffic));
    showHistory();
    showModels();
  }
  showHealth();
}

/** It runs each second too, so that figures never pass for fresh while an answer is awaited. */
function showHealth() {
  const { report, problem, answeredMs, waitMs } = status;
  const ageMs = Date.now() - answeredMs;
  const isStale = Boolean(report && (problem || ageMs > waitMs + LATE_MS));
  const since = report ? `; these figures are from ${formatTime(answeredMs / 1000)}` : "";
  let [state, text] = report ? healthOf(report, entries) : ["", ""];
  if (problem) [state, text] = ["failed", problem + since];
  else if (isStale) [state, text] = ["loading", `waiting for the server${since}`];
  // A screen reader reads out each change of the health, so the age is apart from it.
  find("#health").className = state && `state ${state}`;
  update(find("#health"), text);
  update(find("#age"), report && `updated ${ageMs < FRESH_MS ? "just now" : formatAge(ageMs / 1000)}`);
  document.body.classList.toggle("stale", isStale);
  document.title = text && text !== "ready" ? `${text.split(";")[0]} · trtserve` : "trtserve";
}

function showHistory() {
  if (!status.report) return;
  const events = journal.report?.events ?? [];
  for (const { device } of history.report ? status.report.devices : []) {
    timelineOf(device).take(history.report, events);
  }
  update(find("#alerts"), drawAlerts(status.report, traffic, events, serverTime()));
  showDevices();
  showEvents();
}

function showDevices() {
  update(find("#devices"), drawDevices(status.report, timelineOf, serverTime()));
}

function showEvents() {
  const kind = find("#event-kind").value;
  const found = newestFirst(journal.report?.events ?? []).filter((x) => !kind || x.kind === kind);
  const shown = found.slice(0, shownEvents);
  update(find("#event-list"), shown.map((each) => eventRow(each, serverTime())));
  showRest("#more-events", shown.length, found.length, "event");
  const problem = !status.problem && (journal.problem || history.problem);
  update(find("#history-problem"), problem && `Events or the timeline are out of date: ${problem}.`);
}

function showModels() {
  if (!status.report) return;
  const found = findModels(entries, find("#filter").value, find("#order").value);
  const shown = found.slice(0, shownModels);
  for (const [entryKey, details] of opened) {
    if (shown.some((each) => each.key === entryKey)) continue;
    details.stop();
    opened.delete(entryKey);
  }
  const context = { entries, events: journal.report?.events ?? [], nowS: serverTime() };
  const detailsOf = (x) => opened.has(x.key) && drawDetails(x, opened.get(x.key), context);
  update(find("#models"), drawModels(shown, status.report.devices.length > 1, detailsOf));
  showRest("#more-models", shown.length, found.length, "model");
}

function showRest(selector, shownCount, foundCount, noun) {
  find(selector).hidden = foundCount > 0 && foundCount === shownCount;
  find(`${selector} button`).hidden = foundCount === shownCount;
  update(find(`${selector} span`),
    foundCount ? `${shownCount} of ${count(foundCount, noun)} are shown.` : `No ${noun} is found.`,
  );
}

function timelineOf(device) {
  if (!timelines.has(device)) timelines.set(device, new Timeline(device));
  return timelines.get(device);
}

/** In Unix time. The reader's clock may differ from the one that dates the events. */
function serverTime() {
  const { report, answeredMs } = history;
  return (report ? report.time - answeredMs / 1000 : 0) + Date.now() / 1000;
}

// What the reader does

function open(entry) {
  const path = `v2/status/models/${encodeURIComponent(entry.model)}`;
  const details = feed(path, DETAILS_WAIT_MS, showModels);
  opened.set(entry.key, details);
  if (entry.version) details.start(); // with no config there is nothing more to tell
}

function list(filter, order = find("#order").value) {
  find("#filter").value = filter;
  find("#order").value = order;
  showModels();
  find("#models-card").scrollIntoView();
  (find("#models .toggle") ?? find("#filter")).focus({ preventScroll: true });
}

function steer(target, move) {
  move(timelineOf(target.closest("[data-device]").dataset.device));
  showDevices();
}

const ACTIONS = {
  toggle({ value }) {
    opened.get(value)?.stop();
    if (!opened.delete(value)) open(entries.find((each) => each.key === value));
    showModels();
  },
  "show-model"({ value }) {
    const entry = entries.findLast((each) => each.model === value);
    if (entry && !opened.has(entry.key)) open(entry);
    list(`"${value}"`);
  },
  filter: ({ value }) => list(value),
  order: ({ value }) => list("", value),
  "more-models"() {
    shownModels += MODELS_AT_ONCE;
    showModels();
  },
  "show-events"({ value }) {
    find("#event-kind").value = value;
    showEvents();
    find("#events-card").scrollIntoView();
    find("#event-kind").focus({ preventScroll: true });
  },
  "more-events"() {
    shownEvents += EVENTS_AT_ONCE;
    showEvents();
  },
  jump: (target) => steer(target, (timeline) => timeline.jump(Number(target.value))),
  latest: (target) => steer(target, (timeline) => timeline.pickAt(1)),
  copy(target) {
    getSelection().selectAllChildren(target.previousElementSibling);
    // A page has the clipboard's own interface only under TLS or on loopback.
    if (document.execCommand("copy")) target.textContent = "Copied";
  },
  forget: () => askForKey(""),
};
const CHART_KEYS = {
  ArrowLeft: (timeline) => timeline.step(-1),
  ArrowRight: (timeline) => timeline.step(1),
  PageDown: (timeline) => timeline.jump(-1),
  PageUp: (timeline) => timeline.jump(1),
  Home: (timeline) => timeline.pickAt(0),
  End: (timeline) => timeline.pickAt(1),
};

document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-action]");
  if (control) ACTIONS[control.dataset.action](control);
});
document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches(".chart") && event.key in CHART_KEYS) {
    steer(event.target, CHART_KEYS[event.key]);
  } else if (event.key === "/" && !event.target.matches("input, select")) {
    find("#filter").focus();
    find("#filter").select();
  } else return;
  event.preventDefault();
});
// A finger that only scrolls the page picks nothing, so a tap counts once it is a click.
for (const type of ["click", "pointermove"]) {
  find("#devices").addEventListener(type, (event) => {
    const chart = event.target.closest(".chart");
    if (!chart || (type === "pointermove" && !(event.buttons && event.pointerType === "mouse"))) return;
    const { left, width } = chart.getBoundingClientRect();
    steer(chart, (timeline) => timeline.pickAt((event.clientX - left) / width));
  });
}
find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // People paste a whole line of the key file, or the header's value.
  const given = find("#key").value.trim().replace(/^(infer|admin|bearer)\s+/i, "").split(/\s/)[0];
  find("#key").value = find("#refusal").textContent = "";
  if (!/^[!-~]+$/.test(given)) return askForKey("A key is one word, in ASCII.");
  key.set(given);
  isAwaitingKey = false;
  poll();
});
find("#filter").addEventListener("input", showModels);
find("#order").addEventListener("change", showModels);
find("#event-kind").addEventListener("change", showEvents);
find("#event-kind").append(
  ...Object.entries(EVENT_KINDS).map(([value, name]) => element("option", { value }, name)),
);
find("#rate-window").textContent = RATE_WINDOW_S;
find("#latency-window").textContent = LATENCY_WINDOW_S;
document.addEventListener("visibilitychange", poll);
setInterval(showHealth, 1000);
poll();

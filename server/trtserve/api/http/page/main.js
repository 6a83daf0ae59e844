// Asks the server for its status, again and again, and keeps the key for that.

import { drawDevices } from "./devices.js";
import { count, update } from "./draw.js";
import { drawModels, findModels } from "./models.js";
import { Traffic, WINDOW_S } from "./traffic.js";

const LEAST_WAIT_MS = 1000;
const MOST_WAIT_MS = 10_000;
const WAIT_PER_ANSWER_TIME = 20; // a server with many models spends little of its time on this page
const TIMEOUT_MS = 10_000;
const MODELS_AT_ONCE = 50;
const KEY_ITEM = `trtserve key ${location.pathname}`;

const find = (selector) => document.querySelector(selector);
const traffic = new Traffic();
let latest = null; // the report, its traffic, and when it came
let shownCount = MODELS_AT_ONCE;
let polling = new AbortController();

/** It ends any poll that is under way, whose answer could be for another key. */
async function poll() {
  polling.abort();
  const { signal } = (polling = new AbortController());
  while (!signal.aborted && !document.hidden) {
    const startedMs = performance.now();
    const answer = await ask(signal);
    if (signal.aborted) return;
    if (answer.isRefused) return askForKey(storedKey() ? "The server refused that key." : "");
    if (answer.report) show(answer.report);
    else showSilence(answer.problem);
    const waitMs = WAIT_PER_ANSWER_TIME * (performance.now() - startedMs);
    const boundedMs = Math.min(Math.max(waitMs, LEAST_WAIT_MS), MOST_WAIT_MS);
    await new Promise((resolve) => setTimeout(resolve, boundedMs));
  }
}

async function ask(signal) {
  try {
    const response = await fetch("v2/status", {
      headers: storedKey() ? { Authorization: `Bearer ${storedKey()}` } : {},
      cache: "no-store",
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    if (response.status === 401) return { isRefused: true };
    if (!response.ok) return { problem: `the server answers ${response.status}` };
    return { report: await response.json() };
  } catch {
    return { problem: "the server doesn't answer" };
  }
}

function storedKey() {
  return sessionStorage.getItem(KEY_ITEM);
}

function askForKey(refusal) {
  polling.abort();
  sessionStorage.removeItem(KEY_ITEM);
  latest = null;
  for (const each of ["#devices", "#models"]) find(each).replaceChildren();
  showHealth("", "");
  find("main").hidden = find("#forget").hidden = true;
  find("#sign-in").hidden = false;
  find("#refusal").textContent = refusal;
  find("#key").focus();
}

function show(report) {
  latest = { report, traffic: traffic.measure(report), time: new Date() };
  find("#sign-in").hidden = true;
  find("#forget").hidden = !storedKey();
  find("main").hidden = false;
  find("main").classList.remove("stale");
  update(find("#version"), [new Text(report.version)]);
  if (report.why_not_ready) showHealth("loading", `not ready: ${report.why_not_ready}`);
  else showHealth("ready", "ready");
  update(find("#devices"), drawDevices(report));
  showModels();
}

function showModels() {
  const { report } = latest;
  const found = findModels(report, find("#filter").value);
  const shown = found.slice(0, shownCount);
  const readyCount = report.models.filter((each) => each.state === "ready").length;
  update(find("#models"), drawModels(report, shown, latest.traffic));
  find("#model-count").textContent = `${readyCount} of ${report.models.length} loaded`;
  find("#more").hidden = found.length > 0 && found.length === shown.length;
  find("#more button").hidden = found.length === shown.length;
  find("#more span").textContent = found.length
    ? `${shown.length} of ${count(found.length, "model")} are shown.`
    : "No model is found.";
}

function showSilence(problem) {
  const age = latest ? `; these figures are from ${latest.time.toLocaleTimeString()}` : "";
  showHealth("failed", problem + age);
  find("main").classList.add("stale");
}

/** Only a change touches the element, since a screen reader reads out each one. */
function showHealth(state, text) {
  find("#health").className = state && `state ${state}`;
  update(find("#health"), [new Text(text)]);
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // People paste a whole line of the key file, or the header's value.
  const key = find("#key").value.trim().replace(/^(infer|admin|bearer)\s+/i, "").split(/\s/)[0];
  find("#key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is one word, in ASCII.");
  sessionStorage.setItem(KEY_ITEM, key);
  poll();
});
find("#forget").addEventListener("click", () => askForKey(""));
find("#filter").addEventListener("input", showModels);
find("#more button").addEventListener("click", () => {
  shownCount += MODELS_AT_ONCE;
  showModels();
});
find("#window").textContent = WINDOW_S;
document.addEventListener("visibilitychange", () => find("#sign-in").hidden && poll());
poll();

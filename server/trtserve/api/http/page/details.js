// What a model's row opens to: its shapes against its profiles, its steps, and what to change.

import {
  ABSENT, count, element, formatDuration, formatShare, formatSize, groupBy, modelLink, percent,
  profileName,
} from "./draw.js";
import { eventRow, newestFirst } from "./events.js";
import { key } from "./feed.js";
import { requestCount } from "./traffic.js";

const SHOWN_EVENTS = 4;
const LEAST_IDLE_BYTES = 2 ** 20;
const FATES = { padded: ", once padded", split: ", in several runs" };
const MISFITS = { outside: "no profile", invalid: "wrong inputs" };

/** The activation memory that a loaded copy keeps to itself, because of its strategies, if much. */
export function idleBytes(copy) {
  // While it runs, its activations include blocks that it has only borrowed.
  const keptBytes = copy.persisting_committed_bytes - copy.persisting_requested_bytes;
  const bytes = Math.min(keptBytes, copy.by_kind.activation);
  return keepers(copy).length && bytes >= LEAST_IDLE_BYTES ? bytes : 0;
}

function keepers(copy) {
  return copy.profiles.filter((each) => each.strategy !== "user_managed" && each.committed_bytes);
}

/** `feed` brings the model's own report. */
export function drawDetails(entry, feed, { entries, events, nowS }) {
  const { report, problem } = feed;
  const own = events.filter((each) => [each.model, each.for_model].includes(entry.model));
  return element("div.details", {},
    part("Since the start", element("p", {}, history(entry))),
    problem && element("p.fault", {}, `Its details aren't up to date: ${problem}.`),
    report && [
      report.steps.length && part("Steps", steps(report, entry, entries)),
      report.profiles.length && part("Profiles", profiles(report)),
      report.shapes.length && part("Shapes of its requests", shapes(report)),
      part("What to change", advice(report, entry), tuneLine(report)),
    ],
    own.length && part("Its latest events",
      element("ul.events", {}, newestFirst(own).slice(0, SHOWN_EVENTS).map((x) => eventRow(x, nowS))),
    ),
  );
}

function part(heading, ...children) {
  return element("section", { "data-key": heading }, element("h3", {}, heading), children);
}

function history({ requests, loads, evictions }) {
  const outcomes = Object.entries(requests)
    .filter(([, number]) => number)
    .map(([name, number]) => `${number.toLocaleString("en")} ${name}`);
  const all = count(requestCount(requests), "request");
  const byOutcome = outcomes.length ? ` (${outcomes.join(", ")})` : "";
  return `${all}${byOutcome}, ${count(loads, "load")} and ${count(evictions, "eviction")}.`;
}

function steps(report, entry, entries) {
  const timed = new Map((entry.steps ?? []).map((each) => [each.step, each]));
  const meanNs = (times) => (times?.count ? times.total_ns / times.count : undefined);
  const longestNs = Math.max(0, ...[...timed.values()].map((each) => meanNs(each) ?? 0));
  return element("ol.rows.steps", {}, report.steps.map(({ step, model, version, takes, gives }) => {
    const own = entries.findLast((x) => x.model === model && (!version || x.version === version));
    const timeNs = meanNs(timed.get(step));
    return row(
      [`${step}. `, modelLink(model), " ", element("code", {}, `${takes.join(", ")} → ${gives.join(", ")}`)],
      own
        ? [
            element(`span.state.${own.state}`, {}, own.stateName),
            own.heldBytes !== undefined && `, holds ${formatSize(own.heldBytes)}`,
          ]
        : element("span.bad", {}, "not served"),
      bar(timeNs, longestNs),
      timeNs === undefined ? "not called yet" : `${formatDuration(timeNs)} a call`,
    );
  }));
}

function profiles(report) {
  return element("ul.rows.ranges", {}, report.profiles.map((each) =>
    row(
      byInput(each.ranges),
      [element("b", {}, profileName(each.profile)), " ", element("code", {}, each.strategy)],
      bar(each.requests, report.requests),
      report.requests ? `takes ${formatShare(each.requests, report.requests)}` : ABSENT,
    ),
  ));
}

function shapes(report) {
  const rows = report.shapes.map((each) => {
    const texts = Object.entries(each.inputs).map(([name, most]) => {
      const least = each.least?.[name] ?? most;
      return [name, `[${most.map((x, i) => (x === least[i] ? x : `${least[i]}..${x}`)).join(", ")}]`];
    });
    return row(
      byInput(Object.fromEntries(texts)),
      each.fate in MISFITS
        ? element("b.bad", {}, MISFITS[each.fate])
        : [each.profile && profileName(each.profile), FATES[each.fate]],
      bar(each.count, report.requests),
      [
        count(each.count, "request"),
        each.refused && element("span.bad", {}, `, ${each.refused.toLocaleString("en")} failed`),
      ],
    );
  });
  return [
    element("ul.rows.shapes", {}, rows),
    report.unlisted_shapes &&
      element("p.note", {}, `And ${count(report.unlisted_shapes, "rarer shape")}.`),
  ];
}

/** Inputs of one shape are named together, as a text model's three are. */
function byInput(texts) {
  return [...groupBy(Object.keys(texts).sort(), (name) => texts[name])].map(([text, names]) =>
    element("div", {}, element("code", {}, text), " ", element("small", {}, names.join(", "))),
  );
}

function row(what, verdict, picture, figure) {
  return element("li", {},
    element("div.what", {}, what),
    element("div", {}, verdict),
    picture,
    element("div.number", {}, figure),
  );
}

function bar(value, whole) {
  return element("div.bar", {}, element("span", { style: { width: percent(value, whole) } }));
}

function advice(report, entry) {
  const unused = report.profiles.filter((each) => !each.requests).map((each) => each.profile);
  const isJudged = report.profiles.some((each) => each.requests);
  const items = [
    report.outside_requests &&
      `No profile takes ${report.outside_requests.toLocaleString("en")} of its ` +
        `${count(report.requests, "request")}. Widen one, or tune it.`,
    entry.copies.filter(idleBytes).map((copy) => {
      const names = keepers(copy).map((each) => `${profileName(each.profile)} (${each.strategy})`);
      const neededBytes = copy.peak_requested_bytes - copy.persisting_requested_bytes;
      return `On ${copy.device} it keeps ${formatSize(idleBytes(copy))} between runs, for ` +
        `${listed(names, "conjunction")}. Its runs have needed at most ${formatSize(neededBytes)} at once. ` +
        "With the strategy user_managed, it would borrow from the pool instead.";
    }),
    isJudged && unused.length && `No request has needed ${listed(unused.map(profileName), "disjunction")}.`,
    report.learns_profiles && "The server rebuilds its profiles when its traffic has moved.",
  ].flat().filter(Boolean);
  return items.length && element("ul.advice", {}, items.map((each) => element("li", {}, each)));
}

function listed(words, type) {
  return new Intl.ListFormat("en-GB", { type }).format(words);
}

function tuneLine({ tune, why_not_tuned: whyNot }) {
  if (!tune) return element("p.note", {}, `There is nothing to tune: ${whyNot}.`);
  const url = new URL(".", location).href.replace(/\/$/, "");
  const line = ["trtserve", "tune", "--url", url, ...tune.arguments].map(shellWord).join(" ");
  const code = (text) => element("code", {}, text);
  return [
    element("div.command", {},
      element("pre", {}, line),
      element("button", { type: "button", "data-action": "copy" }, "Copy"),
    ),
    element("p.note", {},
      "It proposes profiles and strategies for this traffic, and changes nothing. ",
      tune.beside && ["Run it in the folder that holds ", code(tune.beside), ". "],
      key.get() && ["Put your key in ", code("TRTSERVE_API_KEY"), " first. "],
      tune.omits_server_config && "It doesn't read this model's entry in the server config. ",
      tune.can_write
        ? ["Add ", code("--write"), " to keep the proposal, and then reload the model."]
        : "To keep the proposal, put its profiles under the model's name in the server config.",
    ),
  ];
}

function shellWord(text) {
  return /^[\w@%+:,./-][\w@%+=:,./-]*$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

// A device's memory over the last minutes, by model, with the events beneath and a moment to pick.

import {
  button, element, formatSize, formatTime, groupBy, modelLink, percent, sum,
} from "./draw.js";
import { eventRow, kindName, lastTime, newestFirst } from "./events.js";

const MOST_SPAN_S = 900;
const LEAST_SPAN_S = 60;
const COLOUR_COUNT = 8;
const STEPS = 60; // of an arrow key, across the chart
const EVENTS_AT_A_MOMENT = 3;
const LEAST_SHARE = 0.1; // of the budget. Less than this would be a line along the floor.

export class Timeline {
  #device;
  #samples = [];
  #events = [];
  #startS = 0;
  #nowS = 0;
  #pickedS = null; // null: it follows the present
  #colours = []; // the model that has each one. It keeps that for as long as it is drawn.

  constructor(device) {
    this.#device = device;
  }

  take(report, events) {
    this.#samples = report.samples.filter((each) => each.device === this.#device);
    this.#nowS = report.time;
    this.#events = events
      .filter((each) => lastTime(each) > report.time - MOST_SPAN_S)
      .filter((each) => !each.device || each.device.split(", ").includes(this.#device));
    const firstS = Math.min(this.#samples[0]?.time ?? Infinity, this.#events[0]?.time ?? Infinity);
    this.#startS = report.time - Math.min(Math.max(report.time - firstS, LEAST_SPAN_S), MOST_SPAN_S);
    if (this.#pickedS < this.#startS) this.#pickedS = null;
    this.#giveColours();
  }

  /** `share` is of the chart's width. Its right end is the present. */
  pickAt(share) {
    this.#pick(this.#startS + share * this.#spanS);
  }

  step(count) {
    this.#pick((this.#pickedS ?? this.#nowS) + (count * this.#spanS) / STEPS);
  }

  /** Goes to the next event in that direction, which is 1 or -1. */
  jump(direction) {
    const fromS = this.#pickedS ?? Infinity;
    const times = this.#events.map((each) => each.time).filter((each) => each >= this.#startS);
    if (direction > 0) this.#pickedS = times.find((each) => each > fromS) ?? null;
    else this.#pickedS = times.findLast((each) => each < fromS) ?? this.#pickedS;
  }

  draw() {
    if (this.#samples.length === 0) return null;
    const momentS = this.#pickedS ?? this.#nowS;
    const sample = this.#samples.findLast((each) => each.time <= momentS);
    const when = this.#pickedS === null ? "Latest" : `At ${formatTime(momentS)}`;
    const held = sample
      ? `${formatSize(sample.committed_bytes)} of ${formatSize(sample.budget_bytes)}`
      : "the server has no figures from then";
    const slider = {
      role: "slider",
      tabindex: 0,
      "aria-label": `The moment to show, of the memory on ${this.#device}`,
      "aria-valuemin": -Math.round(this.#spanS),
      "aria-valuemax": 0,
      "aria-valuenow": Math.round(momentS - this.#nowS),
      "aria-valuetext": this.#pickedS === null ? "the latest" : `${when}: ${held}`,
    };
    return element("div.timeline", { "data-key": "timeline" },
      element("div.heading", {},
        element("h3", {}, "Who held it ", element("small", {}, "Pick a moment.")),
        element("p.steer", {},
          button("jump", -1, "‹ Earlier event"),
          button("jump", 1, "Later event ›"),
          button("latest", "", "Latest"),
        ),
      ),
      element("div.chart", slider,
        this.#plot(),
        this.#lanes(),
        element("div.axis", {},
          [0, 0.5, 1].map((x) => element("span", {}, formatTime(this.#startS + x * this.#spanS))),
        ),
        this.#pickedS !== null && element("span.cursor", { style: { left: this.#left(momentS) } }),
      ),
      element("ul.legend.moment", {},
        element("li", {}, element("b", {}, `${when}: ${held}`)),
        sample && this.#holders(sample),
      ),
      this.#events.some((each) => each.kind === "eviction") && element("p.note", {},
        "A load leaves room for the largest run, so evictions can begin below the budget.",
      ),
      this.#pickedS !== null && element("ul.events", {},
        this.#eventsNear(momentS).map((each) => eventRow(each, this.#nowS)),
      ),
    );
  }

  get #spanS() {
    return this.#nowS - this.#startS;
  }

  #pick(timeS) {
    this.#pickedS = timeS >= this.#nowS ? null : Math.max(timeS, this.#startS);
  }

  #left(timeS) {
    return percent(timeS - this.#startS, this.#spanS);
  }

  /** The models that have held the most at some moment get one. The rest are drawn together. */
  #giveColours() {
    const peaks = new Map();
    for (const [name, bytes] of this.#samples.flatMap((each) => Object.entries(each.models))) {
      peaks.set(name, Math.max(peaks.get(name) ?? 0, bytes));
    }
    // Among models of much the same size, the colours would otherwise keep changing hands.
    const weight = (name) => peaks.get(name) * (this.#colours.includes(name) ? 1.1 : 1);
    const largest = [...peaks.keys()].sort((a, b) => weight(b) - weight(a)).slice(0, COLOUR_COUNT);
    const added = largest.filter((each) => !this.#colours.includes(each));
    this.#colours = Array.from({ length: COLOUR_COUNT }, (_, index) =>
      largest.includes(this.#colours[index]) ? this.#colours[index] : added.shift(),
    );
  }

  #plot() {
    const budgetBytes = this.#samples.at(-1).budget_bytes;
    const peakBytes = Math.max(...this.#samples.map((each) => each.committed_bytes));
    const isZoomed = peakBytes > 0 && peakBytes < LEAST_SHARE * budgetBytes;
    const topBytes = isZoomed
      ? 2 ** Math.ceil(Math.log2(peakBytes * 1.1))
      : Math.max(peakBytes, ...this.#samples.map((each) => each.budget_bytes));
    const outline = (levels) => this.#samples.map((each, index) =>
      `H${parseFloat(this.#left(each.time))}V${100 - parseFloat(percent(levels[index], topBytes))}`,
    ).join("");
    const area = (name, levels) => element(`path.${name}`, { d: `M0 100${outline(levels)}H100V100Z` });

    // Each layer is drawn down to the floor, behind those beneath it, so no seams show.
    let levels = this.#samples.map(() => 0);
    const layers = this.#colours.map((name, index) => {
      if (name === undefined) return null;
      const own = ({ models }) => (Object.hasOwn(models, name) ? models[name] : 0);
      levels = levels.map((each, i) => each + own(this.#samples[i]));
      return area(`colour-${index}`, levels);
    });
    layers.push(
      area("colour-other", this.#samples.map(modelsBytes)),
      area("colour-none", this.#samples.map((each) => each.committed_bytes)),
    );
    const budgets = this.#samples.map((each) => each.budget_bytes);
    const start = `M0 ${100 - parseFloat(percent(budgets[0], topBytes))}`;
    const firstS = this.#samples[0].time;
    const top = isZoomed
      ? `${formatSize(topBytes)} (the budget is ${formatSize(budgetBytes)})`
      : `${topBytes === budgetBytes ? "budget " : ""}${formatSize(topBytes)}`;
    return [
      element("div.scale", {},
        element("span", {}, top),
        firstS > this.#startS && element("span", {}, `recorded since ${formatTime(firstS)}`),
      ),
      element("svg.plot", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        layers.reverse(),
        !isZoomed && element("path.limit", { d: `${start}${outline(budgets)}H100` }),
      ),
    ];
  }

  #lanes() {
    const byKind = [...groupBy(this.#events, (each) => each.kind)].sort();
    return byKind.map(([kind, events]) =>
      element("div.lane", { "data-key": kind },
        element("span.label", {}, kindName(kind)),
        events.map((each) => {
          const width = percent(lastTime(each) - Math.max(each.time, this.#startS), this.#spanS);
          return element(`span.tick.${kind}`, { style: { left: this.#left(each.time), width } });
        }),
      ),
    );
  }

  #holders(sample) {
    const colourOf = (name) => (this.#colours.includes(name) ? this.#colours.indexOf(name) : "other");
    const item = (colour, name, bytes, key) => bytes && element("li", { "data-key": key },
      element(`span.swatch.colour-${colour}`, {}),
      element("span", {}, name, ` ${formatSize(bytes)}`),
    );
    const models = Object.entries(sample.models).sort(([, a], [, b]) => b - a);
    return [
      models.map(([name, bytes]) => item(colourOf(name), modelLink(name), bytes, name)),
      item("other", "other models", sample.other_models_bytes),
      item("none", "pool, buffers and loads", sample.committed_bytes - modelsBytes(sample)),
    ];
  }

  #eventsNear(momentS) {
    const distanceS = (each) => Math.max(each.time - momentS, momentS - lastTime(each), 0);
    const near = this.#events.filter((each) => distanceS(each) <= this.#spanS / STEPS);
    const nearest = near.sort((a, b) => distanceS(a) - distanceS(b)).slice(0, EVENTS_AT_A_MOMENT);
    return newestFirst(nearest);
  }
}

function modelsBytes(sample) {
  return sum(Object.values(sample.models)) + sample.other_models_bytes;
}

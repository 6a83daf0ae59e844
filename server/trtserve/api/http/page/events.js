// What has happened: each load, eviction, refusal, rebuild and restart.

import { element, formatAge, formatSize, formatTime, modelLink } from "./draw.js";

export const EVENT_KINDS = {
  load: "Load",
  unload: "Unload",
  eviction: "Eviction",
  rebuild: "Rebuild",
  signature_change: "Signature change",
  load_failure: "Failed load",
  refusal: "Refusal",
  shedding: "Shedding",
  restart: "Restart",
};

export function lastTime(event) {
  return event.last_time ?? event.time;
}

export function kindName(kind) {
  return EVENT_KINDS[kind] ?? kind.replaceAll("_", " ");
}

/** The latest comes first, and one that is still being repeated counts as that. */
export function newestFirst(events) {
  return [...events].reverse().sort((a, b) => lastTime(b) - lastTime(a));
}

export function eventRow(event, nowS) {
  const repeats = `${event.count.toLocaleString("en")} times, until ${formatTime(lastTime(event))}`;
  return element("li.event", { "data-key": `${event.time} ${event.kind} ${event.model}` },
    element("span.when", {},
      formatTime(event.time), " ", element("small", {}, formatAge(nowS - event.time)),
    ),
    element("span.kind", {}, element(`span.dot.${event.kind}`, {}), kindName(event.kind)),
    element("span.who", {},
      event.model ? modelLink(event.model) : "the server",
      event.for_model && event.for_model !== event.model && [" for ", modelLink(event.for_model)],
      event.device && [" ", element("small", {}, `on ${event.device}`)],
    ),
    element("span.number.size", {}, event.bytes != null && formatSize(event.bytes)),
    element("span.message", {}, event.count > 1 && element("b", {}, `${repeats}: `), event.message),
  );
}

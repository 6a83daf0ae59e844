// Rates and latencies, from the difference between the server's counts at two times.

import { modelKey, sum } from "./draw.js";

export const RATE_WINDOW_S = 4; // short, so that a rate follows a change
export const LATENCY_WINDOW_S = 30; // longer, since a percentile needs many requests
export const UNKNOWN = "(unknown)"; // the key of the requests that count for no model

export class Traffic {
  #samples = [];

  /** Takes the newest report, and gives each model's traffic by `modelKey`. */
  measure(report) {
    const { instance, clock_ns: clockNs, latency_bounds_ns: boundsNs } = report;
    const models = new Map(report.models.map((each) => [modelKey(each), each]));
    models.set(UNKNOWN, { requests: report.unknown_requests, latency_counts: [] });
    const sinceMs = Date.now() - LATENCY_WINDOW_S * 1000;
    this.#samples = this.#samples.filter((each) => each.seenMs >= sinceMs);
    // A restart, or a load balancer, brings counts that don't compare with the earlier ones.
    const earlier = this.#samples.filter((x) => x.instance === instance && x.clockNs < clockNs);
    this.#samples.push({ instance, clockNs, models, seenMs: Date.now() });

    const traffic = new Map();
    for (const [key, now] of models) {
      // A version that is new to the report may have counts, from before a rollback. And a model
      // that was removed and put back starts again from none.
      const last = earlier.at(-1)?.models.get(key);
      if (last && requestCount(last.requests) > requestCount(now.requests)) {
        for (const each of earlier) each.models.delete(key);
      }
      const own = earlier.filter((each) => each.models.has(key));
      if (own.length === 0) continue;
      const recent = own.find((x) => clockNs - x.clockNs <= RATE_WINDOW_S * 1e9) ?? own.at(-1);
      traffic.set(key, {
        ...rates(recent.models.get(key), now, (clockNs - recent.clockNs) / 1e9),
        ...latencies(own[0].models.get(key), now, boundsNs),
      });
    }
    return traffic;
  }
}

export function requestCount(requests) {
  return sum(Object.values(requests));
}

export function failureCount(requests) {
  return requestCount(requests) - requests.success;
}

function rates(before, now, elapsedS) {
  const failures = failureCount(now.requests) - failureCount(before.requests);
  const successes = now.requests.success - before.requests.success;
  return { perS: (successes + failures) / elapsedS, failedPerS: failures / elapsedS };
}

function latencies(before, now, boundsNs) {
  const counts = now.latency_counts.map((each, i) => each - before.latency_counts[i]);
  const timed = sum(counts);
  if (timed <= 0) return {};
  let below = 0;
  const bucket = counts.findIndex((each) => (below += each) >= 0.99 * timed);
  return {
    meanNs: (now.latency_total_ns - before.latency_total_ns) / timed,
    isP99Above: bucket === boundsNs.length,
    p99BoundNs: boundsNs[Math.min(bucket, boundsNs.length - 1)],
  };
}

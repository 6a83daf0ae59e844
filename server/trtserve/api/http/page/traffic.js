// Rates and latencies, from the difference between the server's counts at two times.

import { modelKey } from "./draw.js";

export const WINDOW_S = 30;

export class Traffic {
  #samples = [];

  /** Takes the newest report, and gives each model's traffic by `modelKey`. */
  measure(report) {
    const models = new Map(report.models.map((each) => [modelKey(each), each]));
    const { instance, clock_ns: clockNs } = report;
    // A restart, or a load balancer, brings counts that don't compare with the earlier ones.
    const sinceMs = performance.now() - WINDOW_S * 1000;
    this.#samples = this.#samples.filter((each) => each.seenMs >= sinceMs);
    const earlier = this.#samples.filter((each) => each.instance === instance);
    this.#samples.push({ instance, clockNs, models, seenMs: performance.now() });

    const traffic = new Map();
    for (const [key, now] of models) {
      // A version that is new to the report may have counts, from before a rollback.
      const first = earlier.find((each) => each.models.has(key));
      if (first && clockNs > first.clockNs) {
        const elapsedS = (clockNs - first.clockNs) / 1e9;
        traffic.set(key, between(first.models.get(key), now, elapsedS, report.latency_bounds_ns));
      }
    }
    return traffic;
  }
}

function between(before, now, elapsedS, boundsNs) {
  const counts = now.latency_counts.map((each, i) => each - before.latency_counts[i]);
  const all = sum(Object.values(now.requests)) - sum(Object.values(before.requests));
  const successes = now.requests.success - before.requests.success;
  const traffic = { perS: all / elapsedS, failedPerS: (all - successes) / elapsedS };
  const timed = sum(counts);
  if (timed > 0) {
    let below = 0;
    const bucket = counts.findIndex((each) => (below += each) >= 0.99 * timed);
    traffic.meanNs = (now.latency_total_ns - before.latency_total_ns) / timed;
    traffic.isP99Above = bucket === boundsNs.length;
    traffic.p99BoundNs = boundsNs[Math.min(bucket, boundsNs.length - 1)];
  }
  return traffic;
}

function sum(numbers) {
  return numbers.reduce((total, each) => total + each, 0);
}

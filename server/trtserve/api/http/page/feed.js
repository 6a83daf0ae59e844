// Asks the server for one report again and again, at a pace that costs it little.

const MOST_WAIT_MS = 10_000;
const WAIT_PER_ANSWER_TIME = 10; // a server with many models spends little of its time on this page
const TIMED_ANSWERS = 3;
const TIMEOUT_MS = 10_000;
const KEY_ITEM = `trtserve key ${location.pathname}`;

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

export class Feed {
  report = null; // the last one, which stays while there is a problem
  problem = "";
  isRefused = false; // for want of a key
  answeredMs = 0; // when the report came. Unlike `performance`, the date runs on during a sleep.
  waitMs = 0; // from the last answer to the next question
  #path;
  #leastWaitMs;
  #onAnswer;
  #timesMs = [0];
  #polling = new AbortController();

  constructor(path, leastWaitMs, onAnswer) {
    this.#path = path;
    this.#leastWaitMs = leastWaitMs;
    this.#onAnswer = onAnswer;
  }

  /** It ends any poll that is under way, whose answer could be for another key. */
  async start() {
    this.stop();
    const { signal } = (this.#polling = new AbortController());
    while (!signal.aborted) {
      const startedMs = performance.now();
      const { report, problem = "", isRefused = false } = await ask(this.#path, signal);
      if (signal.aborted) return;
      Object.assign(this, { problem, isRefused }, report && { report, answeredMs: Date.now() });
      // One slow answer is a hiccup. Only several in a row show that the report is costly.
      this.#timesMs = [...this.#timesMs, performance.now() - startedMs].slice(-TIMED_ANSWERS);
      const waitMs = report ? WAIT_PER_ANSWER_TIME * Math.min(...this.#timesMs) : 0;
      this.waitMs = Math.min(Math.max(waitMs, this.#leastWaitMs), MOST_WAIT_MS);
      const waited = new Promise((resolve) => setTimeout(resolve, this.waitMs));
      try {
        this.#onAnswer(this);
      } catch (error) {
        reportError(error); // the next report may well be drawn
      }
      await waited;
    }
  }

  stop() {
    this.#polling.abort();
  }
}

async function ask(path, signal) {
  try {
    const response = await fetch(path, {
      headers: key.get() ? { Authorization: `Bearer ${key.get()}` } : {},
      cache: "no-store",
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    if (response.status === 401) return { isRefused: true };
    if (response.ok) return { report: await response.json() };
    const cause = await response.json().then((body) => body.error, () => null); // a proxy's is HTML
    return { problem: `the server answers ${response.status}${cause ? ` (${cause})` : ""}` };
  } catch (error) {
    const isGarbled = error instanceof SyntaxError;
    return { problem: isGarbled ? "the answer isn't JSON" : "the server doesn't answer" };
  }
}

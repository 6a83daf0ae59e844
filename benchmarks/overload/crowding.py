"""What the default settings make of too many callers, and of a slow model beside a quick one.

The slow model multiplies a matrix as often as it takes to fill a given time on one core. The server
and the callers share all cores. Every answer is checked. Needs Linux.
"""

import argparse
import asyncio
import math
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import orjson
import uvloop

from benchmarks.common.raw_http import connect, post
from benchmarks.common.servers import require, running
from benchmarks.common.throughput import BODY, MODEL, VALUES, spread
from tests.support.harness import write_model

OVERLOAD, PATIENCE_S, SETTLING_S = 2.5, 2, 4
LEAST_ANSWERED, MOST_P99_MS = 0.8, 20
SLOW_CALLERS, BURST_COUNT = 4, 500
# It answers with the count that it is sent, after that many products of identity matrices.
SLOW = """g (int64[1] x) => (float y) {
    sizes = Constant<value = int64[2] {256, 256}>()
    zeros = ConstantOfShape(sizes)
    eye = EyeLike(zeros)
    count = ReduceMax<keepdims = 0>(x)
    yes = Constant<value = bool {1}>()
    product = Loop(count, yes, eye) <body = step (int64 i, bool on, float[256,256] before)
        => (bool still, float[256,256] after) {
        still = Identity(on)
        after = MatMul(before, before)
    }>
    one = ReduceMax<keepdims = 0>(product)
    counted = Cast<to = 1>(count)
    y = Mul(one, counted)
}"""
TINY = post("/v2/models/tiny/infer", orjson.dumps(BODY)), [2 * each + 1 for each in VALUES]


def slow(count):
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [count]}]}
    return post("/v2/models/slow/infer", orjson.dumps(body)), [count]


async def call(connection, work):
    request, expected = work
    status, headers, body = await connection.send(request)
    if status == 503 and b"retry-after" in headers:
        return "refused"
    if status != 200 or orjson.loads(body)["outputs"][0]["data"] != expected:
        sys.exit(f"got {status} {body[:300]}, expected {expected}")
    return "answered"


async def call_once(port, work, patience_s=None):
    try:
        async with asyncio.timeout(patience_s):
            with await connect(port) as connection:
                return await call(connection, work)
    except TimeoutError:
        return "left"


async def closed_loop(port, work, seconds, pause_s=0):
    """One caller's latencies. It exits if one is refused."""
    times_s, end_s = [], time.monotonic() + seconds
    with await connect(port) as connection:
        while (start_s := time.monotonic()) < end_s:
            if await call(connection, work) != "answered":
                sys.exit("a patient caller was refused")
            times_s.append(time.monotonic() - start_s)
            await asyncio.sleep(pause_s)
    return times_s


async def capacity(port, work, seconds):
    own = await asyncio.gather(*(closed_loop(port, work, seconds) for _ in range(SLOW_CALLERS)))
    return sum(len(each) / sum(each) for each in own)


async def lasting(port, seconds):
    """Returns a request to the slow model that takes about so long."""
    each_s = statistics.median(await closed_loop(port, slow(100), 1)) / 100
    return slow(math.ceil(seconds / each_s))


async def overload(port, work, rate, seconds):
    """Counts how the calls ended that came, at random times, once the queue had built up."""
    calls, due_s, start_s, arrivals = [], 0, time.monotonic(), random.Random(0)
    # Those at the end only keep the queue as full, while the last that count are waiting.
    while (due_s := due_s + arrivals.expovariate(rate)) < SETTLING_S + seconds + PATIENCE_S:
        await asyncio.sleep(start_s + due_s - time.monotonic())
        calls.append((due_s, asyncio.create_task(call_once(port, work, PATIENCE_S))))
    ended = [(due_s, await task) for due_s, task in calls]
    return Counter(outcome for due_s, outcome in ended if 0 <= due_s - SETTLING_S < seconds)


async def measure(port, options):
    brief, long = await lasting(port, options.run_ms / 1000), await lasting(port, 1)
    shares, outcomes, quick_ms = [], Counter(), []
    burst = Counter(await asyncio.gather(*(call_once(port, brief) for _ in range(BURST_COUNT))))
    for _ in range(options.rounds):
        before = await capacity(port, brief, 3)
        counts = await overload(port, brief, OVERLOAD * before, options.seconds)
        outcomes += counts
        await asyncio.sleep(6 * PATIENCE_S)  # until the server has forgotten those callers
        rate = statistics.mean([before, await capacity(port, brief, 3)])
        shares.append(counts["answered"] / options.seconds / rate)

        busy = asyncio.create_task(capacity(port, long, 7))
        await asyncio.sleep(1)
        quick_ms += [each * 1000 for each in await closed_loop(port, TINY, 5, pause_s=0.01)]
        await busy
    print(f"capacity: {rate:.0f} requests/s. Under overload: {dict(outcomes)}")
    median_ms, p99_ms = np.percentile(quick_ms, [50, 99])
    return [
        (
            f"at {OVERLOAD} times capacity, callers who leave after {PATIENCE_S} s get "
            f"{spread(shares, 2)} of capacity; it must reach {LEAST_ANSWERED}",
            statistics.median(shares) >= LEAST_ANSWERED,
        ),
        (f"a burst of patient callers: {dict(burst)}", burst["answered"] == BURST_COUNT),
        (
            f"beside {SLOW_CALLERS} callers of a 1 s model, a trivial one takes {median_ms:.1f} "
            f"ms, and {p99_ms:.1f} ms at p99 of {len(quick_ms)}; it may take {MOST_P99_MS}",
            p99_ms <= MOST_P99_MS,
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=20, help="of overload, in each round")
    parser.add_argument("--run-ms", type=float, default=30, help="of a run, under overload")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder, "models")
        write_model(models, "slow", SLOW)
        write_model(models, "tiny", MODEL.partition("19]>")[2])
        flags = "--device", "cpu", "--cache-dir", Path(folder, "cache")
        with running("trtserve", "serve", models, *flags) as (url, _):
            findings = uvloop.run(measure(int(url.rpartition(":")[2]), options))
    require(*findings)


if __name__ == "__main__":
    main()

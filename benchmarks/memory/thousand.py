"""A thousand tiny models on demand, against one, and what a scrape of them costs.

Each server has one core, with its workers, and the callers another. Needs Linux and wrk.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil

from benchmarks.common.servers import require, running
from benchmarks.common.throughput import (
    BODY,
    JSON_HEADERS,
    MODEL,
    WRK_SCRIPT,
    requests_per_second,
    spread,
)

ROUNDS, SCRAPES = 7, 15
PAUSE_S = 0.001  # between one caller's requests
MOST_ADDED_P99_MS, MOST_ADDED_WORST_MS = 10, 50
LOAD = Namespace(connections=32, seconds=3)


def write_models(repository, count):
    """They differ, so that each has a cache entry of its own."""
    for index in range(count):
        model = onnx.parser.parse_model(MODEL)
        model.doc_string = str(index)
        (folder := repository / f"m{index}" / "1").mkdir(parents=True)
        onnx.save(model, folder / "model.onnx")
        (folder.parent / "config.yaml").write_text("profiles: [{dims: {batch: [1, 8, 32]}}]")


def read_whole(url, path):
    """How long it takes, and the longest that liveness took meanwhile."""

    def timed(client, path):
        started_s = time.monotonic()
        client.get(path).raise_for_status()
        return time.monotonic() - started_s

    with (
        httpx.Client(base_url=url, timeout=60) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        reading, waits_s = thread.submit(timed, client, path), [0]
        while not reading.done():
            waits_s.append(timed(client, "/v2/health/live"))
            time.sleep(0.02)
        return reading.result(), max(waits_s)


def use_each(url, count):
    with httpx.Client(timeout=60) as client:
        for index in range(count):
            client.post(f"{url}/v2/models/m{index}/infer", json=BODY).raise_for_status()


def exchange(connection, *request):
    """Returns the time and the body. httpx would take longer over it than the server does."""
    started_s = time.perf_counter()
    connection.request(*request)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        sys.exit(f"{request[1]} gave {response.status}: {content[:300]}")
    return time.perf_counter() - started_s, content


def scraping(label, url, count, under_load):
    """Findings on scrapes, and on one caller's latency in them and in equal times between them."""
    infer = "POST", "/v2/models/m0/infer", json.dumps(BODY).encode(), JSON_HEADERS
    address, scrapes_s, during_s, between_s = url.removeprefix("http://"), [], [], []
    with (
        closing(HTTPConnection(address, timeout=60)) as caller,
        closing(HTTPConnection(address, timeout=60)) as scraper,
        ThreadPoolExecutor(1) as thread,
    ):

        def call_during(work, latencies_s):
            while not work.done():
                latencies_s.append(exchange(caller, *infer)[0])
                time.sleep(PAUSE_S)
            return work.result()

        for _ in range(SCRAPES):
            time_s, text = call_during(
                thread.submit(exchange, scraper, "GET", "/metrics"), during_s
            )
            scrapes_s.append(time_s)
            call_during(thread.submit(time.sleep, time_s), between_s)
        load, busy_s = thread.submit(under_load, url), []
        while not load.done():
            busy_s.append(exchange(scraper, "GET", "/metrics")[0])
        load.result()

    names = b"trtserve_request_duration_seconds_count", b"nv_inference_request_success"
    is_whole = all(text.count(b"\n%s{" % name) == count for name in names)
    (p99_ms, worst_ms), (usual_p99_ms, usual_worst_ms) = (
        np.percentile(each, (99, 100)) * 1000 for each in (during_s, between_s)
    )
    return [
        (f"{label}, a scrape is {len(text) / 1e6:.1f} MB, and has every model", is_whole),
        (f"  it takes {spread(scrapes_s, 2)} s", max(scrapes_s) < 1),
        (f"  and {spread(busy_s, 2)} s at full load", statistics.median(busy_s) < 1),
        (
            f"  a tiny model's p99 is {p99_ms:.1f} ms meanwhile, against {usual_p99_ms:.1f} ms",
            p99_ms < usual_p99_ms + MOST_ADDED_P99_MS,
        ),
        (
            f"  its worst is {worst_ms:.1f} ms, against {usual_worst_ms:.1f} ms",
            worst_ms < usual_worst_ms + MOST_ADDED_WORST_MS,
        ),
    ]


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--cache-dir", help="to keep the builds, which take most of the time")
    options = parser.parse_args()
    count, (server_core, wrk_core, *_) = options.models, sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {wrk_core})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder / "many", count)
        (script := folder / "post.lua").write_text(WRK_SCRIPT)

        def serve(source, *more):
            flags = "--load", "on-demand", "--device", "cpu", "--triton-metrics", *more
            flags += "--cache-dir", options.cache_dir or folder / "cache"
            return running("trtserve", "serve", folder / source, *flags, core=server_core)

        def rate(url):
            return requests_per_second(f"{url}/v2/models/m0/infer", script, wrk_core, LOAD)

        with serve("many/m0") as alone:
            started_s = time.monotonic()
            with serve("many") as many:
                ready_s = time.monotonic() - started_s
                use_each(alone[0], 1)
                use_each(many[0], count)
                threads = [psutil.Process(pid).num_threads() for _, pid in (alone, many)]
                ratios = [1 / rate(alone[0]) * rate(many[0]) for _ in range(ROUNDS)]
                scrapes = scraping("without workers", many[0], count, rate)
                reports_s, report_waits_s = zip(
                    *(read_whole(many[0], "/v2/status") for _ in range(5)), strict=True
                )
                loaded = len(httpx.get(f"{many[0]}/v2/memory").json()["models"])
        with serve("many", "--workers", 2) as (url, _):
            use_each(url, count)
            scrapes += scraping("with two workers", url, count, rate)

    require(
        (f"ready in {ready_s:.2f} s", ready_s <= 3),
        (f"{loaded} models loaded", loaded == count),
        (f"{threads[1]} threads, against {threads[0]} for one model", threads[1] <= threads[0]),
        (
            f"a hot model runs at {spread(ratios, 2)} of its speed alone",
            statistics.median(ratios) >= 0.9,
        ),
        *scrapes,
        (
            f"the status page's report takes {spread(reports_s, 2)} s, "
            f"and liveness at most {max(report_waits_s) * 1000:.0f} ms meanwhile",
            max(report_waits_s) < 0.1,
        ),
    )


if __name__ == "__main__":
    main()

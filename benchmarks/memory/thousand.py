"""A thousand tiny models on demand, against one. Needs Linux, two cores and wrk."""

import os
import statistics
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import onnx
import psutil

from benchmarks.common.servers import require, running
from benchmarks.common.throughput import BODY, MODEL, WRK_SCRIPT, requests_per_second, spread

MODELS, ROUNDS = 1000, 7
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


def main():
    server_core, wrk_core, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder / "many", MODELS)
        (script := folder / "post.lua").write_text(WRK_SCRIPT)
        flags = "--load", "on-demand", "--device", "cpu", "--cache-dir", folder / "cache"
        with running("trtserve", "serve", folder / "many/m0", *flags, core=server_core) as alone:
            started_s = time.monotonic()
            with running("trtserve", "serve", folder / "many", *flags, core=server_core) as many:
                ready_s = time.monotonic() - started_s
                with httpx.Client() as client:
                    for url, count in ((alone[0], 1), (many[0], MODELS)):
                        for index in range(count):
                            client.post(
                                f"{url}/v2/models/m{index}/infer", json=BODY
                            ).raise_for_status()
                threads = [psutil.Process(pid).num_threads() for _, pid in (alone, many)]
                ratios = []
                for _ in range(ROUNDS):
                    one, crowded = (
                        requests_per_second(f"{url}/v2/models/m0/infer", script, wrk_core, LOAD)
                        for url, _ in (alone, many)
                    )
                    ratios.append(crowded / one)
                (scrapes_s, waits_s), (reports_s, report_waits_s) = (
                    zip(*(read_whole(many[0], path) for _ in range(5)), strict=True)
                    for path in ("/metrics", "/v2/status")
                )
                loaded = len(httpx.get(f"{many[0]}/v2/memory").json()["models"])

    require(
        (f"ready in {ready_s:.2f} s", ready_s <= 3),
        (f"{loaded} models loaded", loaded == MODELS),
        (f"{threads[1]} threads, against {threads[0]} for one model", threads[1] <= threads[0]),
        (
            f"a hot model runs at {spread(ratios, 2)} of its speed alone",
            statistics.median(ratios) >= 0.9,
        ),
        (f"a scrape takes {spread(scrapes_s, 2)} s", statistics.median(scrapes_s) < 1.5),
        (
            f"liveness took at most {max(waits_s) * 1000:.0f} ms meanwhile",
            max(waits_s) < min(scrapes_s) / 2,
        ),
        (
            f"the status page's report takes {spread(reports_s, 2)} s, "
            f"and liveness at most {max(report_waits_s) * 1000:.0f} ms meanwhile",
            max(report_waits_s) < 0.1,
        ),
    )


if __name__ == "__main__":
    main()

"""Forty models in a budget for five, under Zipf traffic. It needs 8 GB in the temporary folder."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from benchmarks.common.minilm import MIB, Traffic, connect, plan, write_copies
from benchmarks.common.servers import require, running

MODELS, ROOM_FOR, STREAMS, CLIENTS, SECONDS = 40, 5, 2, 16, 60
# Mostly single sentences, and now and then the largest shape.
SHAPES = {(1, 12): 0.8, (4, 32): 0.15, (1, 128): 0.04, (8, 256): 0.01}


def client_loop(url, traffic, seed, deadline_s):
    random, seconds, faults = np.random.default_rng(seed), [], []
    popularity = 1 / np.arange(1, MODELS + 1)
    with connect(url) as client:
        while (started_s := time.monotonic()) < deadline_s:
            index = random.choice(MODELS, p=popularity / popularity.sum())
            shape = list(SHAPES)[random.choice(len(SHAPES), p=list(SHAPES.values()))]
            try:
                traffic.send(client, index, shape)
            except (InferenceServerException, ValueError) as error:
                faults.append(str(error))
            seconds.append(time.monotonic() - started_s)
    return seconds, faults


def cold_seconds(url, traffic):
    """One client, going round more models than fit, so that every request waits for a load."""
    seconds = []
    with connect(url) as client:
        for index in range(MODELS - 1, 2 * ROOM_FOR, -1):
            loaded = [each["model"] for each in httpx.get(f"{url}/v2/memory").json()["models"]]
            started_s = time.monotonic()
            traffic.send(client, index, (1, 12))
            if f"m{index}" not in loaded:
                seconds.append(time.monotonic() - started_s)
    return seconds


def peak_resident_bytes(pid):
    """The kernel's own high-water mark, which no sampling interval can miss."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def main():
    traffic = Traffic(SHAPES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_copies(folder / "models", MODELS)
        flags = folder / "models", "--load", "on-demand", "--streams", STREAMS
        flags += "--device", "cpu", "--cache-dir", folder / "cache"
        planned = plan(*flags)
        budget_bytes = (
            planned["least_bytes"] + (ROOM_FOR - 1) * planned["models"][0]["weights_bytes"]
        )
        with running("trtserve", "serve", *flags, "--memory-budget", budget_bytes) as (url, pid):
            start_bytes = psutil.Process(pid).memory_info().rss
            started_s = time.monotonic()
            with ThreadPoolExecutor(CLIENTS) as clients:
                runs = [
                    clients.submit(client_loop, url, traffic, seed, started_s + SECONDS)
                    for seed in range(CLIENTS)
                ]
            elapsed_s = time.monotonic() - started_s
            seconds, faults = (
                [each for run in runs for each in run.result()[part]] for part in (0, 1)
            )
            families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
            (loads,) = (each for each in families if each.name == "trtserve_model_loads")
            cold = cold_seconds(url, traffic)
            (ledger,) = httpx.get(f"{url}/v2/memory").json()["devices"]
            growth_bytes = peak_resident_bytes(pid) - start_bytes

    median_ms, tail_ms = np.percentile(seconds, [50, 99]) * 1000
    print(
        f"{len(seconds) / elapsed_s:.1f} requests/s; p50 {median_ms:.0f} ms, p99 {tail_ms:.0f} ms"
    )
    print(f"{sum(each.value for each in loads.samples):.0f} loads in {elapsed_s:.0f} s")
    print(
        f"a request for an evicted model, alone: {statistics.median(cold) * 1000:.0f} ms "
        f"({min(cold) * 1000:.0f} to {max(cold) * 1000:.0f})"
    )
    peak_bytes = ledger["peak_committed_bytes"]
    require(
        (f"{len(faults)} of {len(seconds)} requests failed or were wrong {faults[:1]}", not faults),
        (
            f"peak {peak_bytes / MIB:.1f} MiB of {budget_bytes / MIB:.1f}",
            peak_bytes <= budget_bytes,
        ),
        (
            f"resident memory grew by at most {growth_bytes / budget_bytes:.3f}x the budget",
            growth_bytes <= 1.15 * budget_bytes,
        ),
    )


if __name__ == "__main__":
    main()

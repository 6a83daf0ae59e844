"""What `tune` proposes for MiniLM, against one static profile that covers the same shapes."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.common.minilm import MIB, Traffic, original
from benchmarks.common.servers import require, running
from benchmarks.common.throughput import spread
from benchmarks.memory.strategies import STREAMS, ledger, send_all

ROUNDS, REQUESTS = 9, 400
SHORT = range(12, 21)


def write_model(folder, profiles):
    (folder / "m0").mkdir(parents=True)
    config = {"source": str(original()), "profiles": profiles}
    (folder / "m0/config.yaml").write_text(json.dumps(config))
    return folder


def tune(*arguments):
    command = [sys.executable, "-m", "trtserve", "tune", *map(str, arguments), "--json"]
    started_s = time.monotonic()
    report = json.loads(subprocess.check_output([*command, "--log-level", "warning"]))
    return report["models"][0]["config"]["profiles"], time.monotonic() - started_s


def one_static(profiles):
    dims = {name: [int(np.max(x["dims"][name])) for x in profiles] for name in profiles[0]["dims"]}
    return [{"strategy": "static", "dims": {x: [1, min(n), max(n)] for x, n in dims.items()}}]


def measure(folder):
    random = np.random.default_rng(0)
    lengths = random.choice(SHORT, REQUESTS) * np.where(np.arange(REQUESTS) % 10, 1, 10)
    requests = [(0, (1, int(length))) for length in random.permutation(lengths)]
    traffic = Traffic({shape for _, shape in requests})
    flags = "--streams", STREAMS, "--device", "cpu", "--cache-dir", folder / "cache"
    with running("trtserve", "serve", write_model(folder / "open", []), *flags) as (url, _):
        send_all(url, traffic, requests)
        profiles, tune_s = tune(folder / "open", "--url", url, *flags)

    rows = {"tuned": {"profiles": profiles}, "static": {"profiles": one_static(profiles)}}
    with ExitStack() as stack:
        for name, row in rows.items():
            source = write_model(folder / name, row["profiles"])
            row["url"], _ = stack.enter_context(running("trtserve", "serve", source, *flags))
            row |= {"rates": [], "held": 0}
            send_all(row["url"], traffic, requests)
        for _ in range(ROUNDS):  # interleaved, since the machine's speed drifts
            for row in rows.values():
                started_s = time.monotonic()
                send_all(row["url"], traffic, requests)
                row["rates"].append(REQUESTS / (time.monotonic() - started_s))
                # With the pool's blocks, which stay between runs too.
                row["held"] = max(row["held"], ledger(row["url"])["by_kind"]["activation"])
    return rows, tune_s


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows, tune_s = measure(Path(folder))
    for name, row in rows.items():
        print(f"{name}: {row['held'] / MIB:.1f} MiB, {spread(row['rates'], 0)} requests/s")
        print(*(f"    {each['strategy']} {each['dims']}" for each in row["profiles"]), sep="\n")
    tuned, static = rows.values()
    share = tuned["held"] / static["held"]
    ratios = [ours / theirs for ours, theirs in zip(tuned["rates"], static["rates"], strict=True)]
    require(
        (f"it holds {share:.2f} of the activation memory", share <= 1 / 3),
        (f"its throughput is {spread(ratios, 2)}", statistics.median(ratios) >= 0.95),
        (f"tune took {tune_s:.1f} s", tune_s <= 30),
    )


if __name__ == "__main__":
    main()

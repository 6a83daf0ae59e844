"""Eight copies of MiniLM: the time until ready, with an empty build cache and with a full one."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common.minilm import Traffic, connect, write_copies
from benchmarks.common.servers import require, running

MODELS, SHAPE = 8, (1, 12)
TARGET_S = 18


def seconds_until_ready(traffic, *flags):
    started_s = time.monotonic()
    with running("trtserve", "serve", "--device", "cpu", *flags) as (url, _):
        ready_s = time.monotonic() - started_s
        with connect(url) as client:
            for index in range(MODELS):
                traffic.send(client, index, SHAPE)
    return ready_s


def summary(times_s):
    return f"{statistics.median(times_s):.1f} s ({min(times_s):.1f} to {max(times_s):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profiles", action="store_true", help="give each copy two profiles")
    arguments = parser.parse_args()
    traffic, first_s, later_s = Traffic([SHAPE]), [], []
    with tempfile.TemporaryDirectory() as models:
        write_copies(Path(models), MODELS)
        for config in () if arguments.profiles else Path(models).glob("*/config.yaml"):
            config.unlink()
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for times_s in (first_s, later_s):
                    times_s.append(seconds_until_ready(traffic, models, "--cache-dir", cache))
    print(f"first start: {summary(first_s)}\nlater start: {summary(later_s)}")
    if not arguments.profiles:
        require((f"a first start within {TARGET_S} s", statistics.median(first_s) <= TARGET_S))


if __name__ == "__main__":
    main()

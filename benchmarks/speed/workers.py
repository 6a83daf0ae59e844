"""What the hop between a worker and the core costs, on tiny requests.

One server has everything in one process, and the other a worker and the core. Each server's
processes share one core, and wrk has another. The rounds are interleaved.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnx
import psutil

from benchmarks.common.servers import require, running
from benchmarks.common.throughput import MODEL, WRK_SCRIPT, requests_per_second, spread

LEAST_SHARE, MOST_CORE_US = 0.7, 25


def cpu_s(process):
    """From the scheduler's own count, since clock ticks are too coarse for a round."""
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9


def measure(folder, options):
    """Returns for each round: both rates, and the core's and the worker's CPU time a request."""
    server_core, client_core, *_ = sorted(os.sched_getaffinity(0))
    onnx.save(onnx.parser.parse_model(MODEL), model := folder / "tiny.onnx")
    (script := folder / "post.lua").write_text(WRK_SCRIPT)
    with ExitStack() as stack:
        (alone, _), (apart, pid) = (
            stack.enter_context(
                running(
                    "trtserve", "serve", model, "--device", "cpu", "--workers", x, core=server_core
                )
            )
            for x in (0, 1)
        )
        processes = sorted(psutil.Process(pid).children(), key=psutil.Process.name)

        def rate(url):
            return requests_per_second(f"{url}/v2/models/tiny/infer", script, client_core, options)

        def one_round():
            first, before_s = rate(alone), [cpu_s(each) for each in processes]
            second = rate(apart)
            used_s = [cpu_s(each) - x for each, x in zip(processes, before_s, strict=True)]
            return first, second, *(1e6 * each / (second * options.seconds) for each in used_s)

        return [one_round() for _ in range(options.rounds + 1)][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=1, help="for each server, in each round")
    parser.add_argument("--connections", type=int, default=32)
    with tempfile.TemporaryDirectory() as folder:
        alone, apart, core_us, worker_us = zip(
            *measure(Path(folder), parser.parse_args()), strict=True
        )
    print(f"In one process: {spread(alone, 0)} /s. With a worker: {spread(apart, 0)} /s")
    print(f"The worker's CPU time: {spread(worker_us, 0)} microseconds a request")
    shares = [y / x for x, y in zip(alone, apart, strict=True)]
    require(
        (
            f"two processes reach {spread(shares, 2)} of one; at least {LEAST_SHARE}",
            statistics.median(shares) >= LEAST_SHARE,
        ),
        (
            f"the core takes {spread(core_us, 1)} µs a request; at most {MOST_CORE_US}",
            statistics.median(core_us) <= MOST_CORE_US,
        ),
    )


if __name__ == "__main__":
    main()

"""MiniLM with the idle cores' help: one request against bare ONNX Runtime, and many at once.

Two servers, one of which has `enable_intra_op_threads: false`, take turns with a bare session that
has a thread for each core. All share the cores with the client. Every answer is checked.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.servers import require, running
from benchmarks.common.throughput import spread
from benchmarks.speed.peers import wire, workloads
from benchmarks.speed.peers.client import exchange, message
from benchmarks.speed.peers.hosted.runner import onnxruntime

LONG, SHORT, CALLERS = 256, 16, 8
LEAST_OF_BARE, LEAST_UNDER_LOAD = 0.85, 0.95


def served_s(port, workload, index, count, connections):
    """Returns the time for each of that many requests."""
    request = message(workload.route, *wire.encode(workload.requests[index], "json"))
    started_s = time.monotonic()
    answers = exchange(port, [request] * count, connections)
    each_s = (time.monotonic() - started_s) / count
    for status, headers, body in answers:
        if status != 200 or not wire.is_right(headers, body, "json", workload.answers[index]):
            sys.exit(f"the server answered {status}: {body[:300]}")
    return each_s


def bare_s(session, workload, count):
    started_s = time.monotonic()
    for _ in range(count):
        (y,) = session.run(None, workload.requests[0])
    each_s = (time.monotonic() - started_s) / count
    np.testing.assert_allclose(y, workload.answers[0], atol=wire.TOLERANCE)
    time.sleep(0.1)  # until its threads have stopped spinning
    return each_s


def measure(folder, rounds):
    workload = workloads.of_tokens(folder, [LONG, SHORT])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(workload.model, options)
    (off := folder / "off.yaml").write_text("device: {enable_intra_op_threads: false}")
    cases = {"long, bare": partial(bare_s, session, workload, 15)}
    with ExitStack() as stack:
        for name, flags in {"with": [], "without": ["--config", off]}.items():
            flags += ["--device", "cpu", "--cache-dir", folder / "cache"]
            url, _ = stack.enter_context(running("trtserve", "serve", workload.model, *flags))
            ask = partial(served_s, int(url.rpartition(":")[2]), workload)
            cases[f"long, {name}"] = partial(ask, 0, 15, 1)
            cases[f"short, {name}"] = partial(ask, 1, 60, 1)
            cases[f"load, {name}"] = partial(ask, 0, 40, CALLERS)
        turns = sorted(cases.items())
        _, *found = ({name: case() for name, case in turns} for _ in range(1 + rounds))
    return {name: [each[name] for each in found] for name, _ in turns}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    with tempfile.TemporaryDirectory() as folder:
        times_s = measure(Path(folder), parser.parse_args().rounds)
    for name, own in times_s.items():
        print(f"{name}: {spread([each * 1000 for each in own], 1)} ms for each request")
    findings = []
    for text, name, other, least in (
        (f"one request of {LONG} tokens, against bare", "long, with", "long, bare", LEAST_OF_BARE),
        (f"one of {SHORT}, against no help", "short, with", "short, without", 1),
        (f"{CALLERS} callers, against no help", "load, with", "load, without", LEAST_UNDER_LOAD),
    ):
        ratios = [y / x for x, y in zip(times_s[name], times_s[other], strict=True)]
        text = f"{text}: {spread(ratios, 2)} times as fast; it must reach {least}"
        findings.append((text, statistics.median(ratios) >= least))
    require(*findings)


if __name__ == "__main__":
    main()

"""Sequences of tiny chunks: 64 at once against Triton, and 10,000 open against 64.

Triton and trtserve run the same Python model with the same config.pbtxt. The 10,000 and their 64
run an ONNX model whose state the server keeps. Every case has a server of its own and 64 HTTP
connections, each of which takes its sequences in turn. The servers have one core, and the callers
another. Every answer is checked, and the rounds are interleaved.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import orjson
import uvloop

from benchmarks.common.raw_http import connect, post
from benchmarks.common.servers import require
from benchmarks.common.throughput import spread
from benchmarks.speed.peers import launch
from benchmarks.speed.peers.workloads import Workload
from benchmarks.speed.shared_memory import rounds_against_triton, serving
from tests.support.harness import write_model
from tests.support.sequence_models import BY_ID, TENSORS, folded, write_python

NAME, FEW, MANY = "fold", 64, 10_000
STATE_BYTES, MOST_EXTRA_BYTES = 1024, 2000
MOST_CALLER_LOAD = 0.8  # of the callers' core; above it, they may be what sets the rate
ANSWER_LIMIT_S = 60
OURS, TRITON = "trtserve, Python model", "Triton, Python model"
WITH_FEW, WITH_MANY = f"trtserve, {FEW} states", f"trtserve, {MANY:,} states"
TARGETS = {(OURS, TRITON): 1.0, (WITH_MANY, WITH_FEW): 0.9}  # the least ratio of their rates

PBTXT = f"""max_batch_size: {FEW} {TENSORS}
instance_group {{ count: 1 kind: KIND_CPU }}
sequence_batching {{
    max_sequence_idle_microseconds: 3600000000
    oldest {{ max_candidate_sequences: {FEW} }}
}}"""
STATE = f"int32[N,{STATE_BYTES // 4}]"
GRAPH = f"""g (int32[N,1] x, {STATE} sum) => (int32[N,1] y, {STATE} next) {{
    three = Constant<value = int32 {{3}}>()
    limit = Constant<value = int32 {{100003}}>()
    axes = Constant<value = int64[1] {{1}}>()
    scaled = Mul(sum, three)
    added = Add(scaled, x)
    next = Mod(added, limit)
    y = ReduceMax(next, axes)
}}"""
CHUNK = (
    b'{"inputs":[{"name":"x","datatype":"INT32","shape":[1,1],"data":[%d]}],'
    b'"parameters":{"sequence_id":%d%s}}'
)
START, END = b',"sequence_start":true', b',"sequence_end":true'


def write_by_id(repository):
    write_python(repository, NAME, BY_ID, PBTXT)


def write_with_state(repository):
    sequences = {"states": {"sum": {"output": "next"}}, "slots": MANY, "idle_timeout": "3600s"}
    write_model(repository, NAME, GRAPH, {"sequences": sequences})


@dataclass(slots=True)
class Sequence:
    id: int
    total: int = 0


class Callers:
    """One server's. wrk can't be used, since it doesn't know which connection a request is for."""

    def __init__(self, name, port, tree):
        self.tree = tree
        self._name, self._port, self._sequences = name, port, []

    def open_up_to(self, count):
        new = [Sequence(each + 1) for each in range(len(self._sequences), count)]
        self._send(new, START)
        self._sequences += new

    def end(self):
        """Triton doesn't stop while a sequence is open."""
        self._send(self._sequences, END)

    def load(self, seconds):
        """Returns the rate, the server's CPU time for a chunk, and the callers' load."""
        cpu_s, own_s, started_s = self.tree.cpu_s(), time.process_time(), time.monotonic()
        count = self._send(self._sequences, b"", started_s + seconds)
        elapsed_s, own_s = time.monotonic() - started_s, time.process_time() - own_s
        return count / elapsed_s, (self.tree.cpu_s() - cpu_s) * 1e6 / count, own_s / elapsed_s

    def _send(self, sequences, flag, until_s=None):
        """A chunk for each sequence, or chunks until that time. Returns how many were sent."""

        async def everyone():
            shares = [sequences[each::FEW] for each in range(FEW)]
            async with asyncio.timeout(ANSWER_LIMIT_S + (until_s or now_s) - now_s):
                return await asyncio.gather(*(self._call(x, flag, until_s) for x in shares))

        now_s = time.monotonic()
        return sum(uvloop.run(everyone()))

    async def _call(self, sequences, flag, until_s):
        count, route = 0, f"/v2/models/{NAME}/infer"
        with await connect(self._port) as connection:
            for each in cycle(sequences) if until_s else sequences:
                value = (each.id + count) % 1000  # the Python model sleeps for a larger one
                each.total = folded((value,), each.total)
                status, _, body = await connection.send(post(route, CHUNK % (value, each.id, flag)))
                if status != 200 or orjson.loads(body)["outputs"][0]["data"] != [each.total]:
                    text = f"{self._name} answered {body[:300]}, expected {each.total}"
                    sys.exit(f"{self.tree.output()}\n{text}")
                count += 1
                if until_s and time.monotonic() > until_s:
                    break
        return count


def measure(folder, options):
    """Returns each case's figures by round, and the memory that each further sequence takes."""
    server_core, client_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {client_core})
    starts = {
        OURS: (launch.trtserve, write_by_id),
        TRITON: (launch.triton, write_by_id),
        WITH_FEW: (launch.trtserve, write_with_state),
        WITH_MANY: (launch.trtserve, write_with_state),
    }
    with ExitStack() as stack:
        cases = {}
        for index, (name, (start, write)) in enumerate(starts.items()):
            workload = Workload(Path(NAME), [], [], write)
            # Triton's Python backend can't start in a folder with a space in its name.
            own = serving(start, [], workload, folder / f"{start.__name__}-{index}", server_core)
            http, tree = stack.enter_context(own)
            cases[name] = Callers(name, http.base_url.port, tree)
        for each in cases.values():
            each.open_up_to(FEW)
            each.load(2)  # to warm up
        many = cases[WITH_MANY]
        before_bytes = many.tree.resident_bytes()
        many.open_up_to(MANY)
        rounds, peak_bytes = [], 0
        for _ in range(options.rounds):
            rounds.append({name: each.load(options.seconds) for name, each in cases.items()})
            peak_bytes = max(peak_bytes, many.tree.resident_bytes())
        for each in cases.values():
            each.end()
    results = {name: tuple(zip(*(each[name] for each in rounds), strict=True)) for name in cases}
    return results, (peak_bytes - before_bytes) / (MANY - FEW)


def main():
    options = rounds_against_triton(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        results, each_bytes = measure(Path(folder), options)
    print("| Case | Chunks a second | CPU µs a chunk | Callers' load |\n|---|--:|--:|--:|")
    for name, (rates, cpu_us, loads) in results.items():
        print(f"| {name} | {spread(rates, 0)} | {spread(cpu_us, 0)} | {spread(loads, 2)} |")
    findings = []
    for (name, other), least in TARGETS.items():
        ratios = [x / y for x, y in zip(results[name][0], results[other][0], strict=True)]
        text = f"{name}: {spread(ratios, 2)} times the rate of {other}; it must reach {least}"
        findings.append((text, statistics.median(ratios) >= least))
    extra_bytes, load = each_bytes - STATE_BYTES, max(max(x) for *_, x in results.values())
    require(
        *findings,
        (
            f"a sequence takes {extra_bytes:,.0f} resident bytes more than its state's "
            f"{STATE_BYTES:,}; it may take {MOST_EXTRA_BYTES:,}",
            extra_bytes <= MOST_EXTRA_BYTES,
        ),
        (
            f"the callers used at most {load:.2f} of their core; they may use {MOST_CALLER_LOAD}",
            load <= MOST_CALLER_LOAD,
        ),
    )


if __name__ == "__main__":
    main()

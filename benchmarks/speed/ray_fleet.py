"""What Ray Serve costs a tiny request: a fleet, an empty deployment, and a plain server.

The empty deployment has as many replicas as the fleet, and answers without reading the request.
The rounds are interleaved, and everything shares this machine's cores, wrk included.

Serve's replicas listen on every interface, so the script runs itself again on a network that has
only loopback, and with process ids of its own, which all end with it. It needs `unshare` and `ip`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import onnx
import psutil

from benchmarks.common.servers import require, running
from benchmarks.common.throughput import BODY, MODEL, VALUES, WRK_SCRIPT, run_wrk, spread
from tests.support.ray_clusters import ISOLATED, local_cluster

LEAST_SHARE = 0.7  # of the empty deployment's rate
CONNECTIONS = (1, 16)
LIMIT_S = 120  # beside the rounds themselves
UNSHARED = ["unshare", *ISOLATED, "sh", "-c", 'ip link set lo up && "$@"', "sh"]
PROXY = "http://127.0.0.1:8000"  # nothing else is on this network
INFER = "/v2/models/tiny/infer"


@contextmanager
def cluster(folder, model, replica_count):
    """Serves the fleet under / and the empty deployment under /empty."""
    with local_cluster(folder):
        from ray import serve

        from trtserve.ray_serve import build

        quiet = {"enable_access_log": False, "log_level": "WARNING"}

        @serve.deployment(
            num_replicas=replica_count,
            ray_actor_options={"num_cpus": 0},
            max_ongoing_requests=4096,
            logging_config=quiet,
        )
        async def empty():
            return b"{}"

        serve.start(http_options={"host": "127.0.0.1", "port": 8000}, logging_config=quiet)
        args = {"sources": str(model), "replicas": replica_count, "cpus": 0, "device": "cpu"}
        serve.run(build(args | {"log_level": "warning"}), name="fleet")
        serve.run(empty.bind(), name="empty", route_prefix="/empty")
        yield


def cpu_s():
    """The CPU time so far of the processes that requests pass through, by their part."""
    parts = {"ray::ProxyActor": "proxy", "ray::ServeReplica": "replicas", "-m trtserve": "server"}
    totals = Counter()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            for mark in filter(command.__contains__, parts):
                totals[parts[mark]] += sum(process.cpu_times()[:2])
    return totals


def measure(folder, options):
    """Returns for each number of connections, each server's rounds: a rate, and CPU times."""
    onnx.save(onnx.parser.parse_model(MODEL), model := folder / "tiny.onnx")
    (script := folder / "post.lua").write_text(WRK_SCRIPT)
    cores = ",".join(map(str, os.sched_getaffinity(0)))

    def one(url, connections):
        before_s = cpu_s()
        rate = run_wrk(url, script, cores, connections, options.seconds)["requests_per_s"]
        return rate, {
            x: 1e6 * s / (rate * options.seconds) for x, s in (cpu_s() - before_s).items()
        }

    with (
        cluster(folder, model, options.replicas),
        running("trtserve", "serve", model, "--device", "cpu", "--workers", 0) as (plain, _),
    ):
        urls = {"fleet": PROXY + INFER, "empty": f"{PROXY}/empty", "plain": plain + INFER}
        for name in ("fleet", "plain"):
            answer = httpx.post(urls[name], json=BODY, timeout=60)
            if not answer.is_success or answer.json()["outputs"][0]["data"] != [
                2 * value + 1 for value in VALUES
            ]:
                sys.exit(f"the {name} server gave a wrong answer: {answer.text}")
        for url in urls.values():
            run_wrk(url, script, cores, CONNECTIONS[-1], 2)
        results = {count: {name: [] for name in urls} for count in CONNECTIONS}
        for _ in range(options.rounds):
            for count in CONNECTIONS:
                for name, url in urls.items():
                    results[count][name].append(one(url, count))
        return results


def report(count, rounds):
    """Prints the figures for one number of connections, and returns its finding."""
    print(f"\n{count} connection{'s' * (count > 1)}")
    rates = {name: [rate for rate, _ in each] for name, each in rounds.items()}
    for name, each in rounds.items():
        parts = ["server"] if name == "plain" else ["proxy", "replicas"]
        times = (f"{x} {statistics.median(us.get(x, 0) for _, us in each):,.0f}" for x in parts)
        print(f"  {name}: {spread(rates[name], 0)} /s. CPU µs a request: {', '.join(times)}")
    of_empty, of_plain = (
        [x / y for x, y in zip(rates["fleet"], rates[name], strict=True)]
        for name in ("empty", "plain")
    )
    print(f"  fleet / empty: {spread(of_empty, 2)}. fleet / plain: {spread(of_plain, 2)}")
    share = statistics.median(of_empty)
    text = f"at {count}, the fleet has {share:.2f} of the empty one's rate; at least {LEAST_SHARE}"
    return text, share >= LEAST_SHARE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2, help="for each server, in each round")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--isolated-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.isolated_in:
        results = measure(options.isolated_in, options)
        require(*[report(count, rounds) for count, rounds in results.items()])
        return
    limit_s = LIMIT_S + options.rounds * options.seconds * 3 * len(CONNECTIONS)
    with tempfile.TemporaryDirectory() as folder:
        command = [*UNSHARED, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        sys.exit(subprocess.run([*command, "--isolated-in", folder], timeout=limit_s).returncode)


if __name__ == "__main__":
    main()

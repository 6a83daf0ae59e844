"""What the fleet's HAProxy costs, on tiny requests.

wrk calls one server directly, and then three through the proxy. One model is the worst case, since
the lone server batches it best. Everything shares the same two cores. The rounds are interleaved.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import onnx
import psutil

from benchmarks.common.servers import require
from benchmarks.common.throughput import BODY, MODEL, VALUES, WRK_SCRIPT, run_wrk, spread
from tests.support.harness import serving
from tests.support.proxy import address_of, free_ports, proxying

LEAST_SHARE = 0.6
REPLICA_COUNT = 3
IN_TURN = """
local requests, count = {}, 0
function init()
    for n = 1, %d do requests[n] = wrk.format(nil, "/v2/models/m" .. n .. "/infer") end
end
function request()
    count = count + 1
    return requests[count %% #requests + 1]
end"""


def measure(folder, options):
    """Returns for each round: both rates, and the proxy's CPU time for a request."""
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[:2])
    names = [f"m{number + 1}" for number in range(options.models)]
    for name in names:
        onnx.save(onnx.parser.parse_model(MODEL), folder / f"{name}.onnx")
    (script := folder / "post.lua").write_text(WRK_SCRIPT + IN_TURN % len(names))
    ports, addresses = free_ports(), list(map(address_of, range(REPLICA_COUNT)))
    flags = *folder.glob("*.onnx"), "--device", "cpu", "--load", "on-demand"
    variables = {"BUFFER_BYTES": options.buffer_bytes} if options.buffer_bytes else {}
    with ExitStack() as stack:
        plain = stack.enter_context(serving(*flags, env=os.environ))
        for address in addresses:
            own = "--host", address, "--port", ports[0], "--grpc-port", ports[1]
            stack.enter_context(serving(*flags, *own, command=["serve"], env=os.environ))
        proxy = stack.enter_context(proxying(options.haproxy, ports, addresses, **variables))
        proxy.await_ready(addresses)
        urls, process = (plain.url, f"http://{proxy.http}"), psutil.Process(proxy.process.pid)
        for url in (f"{each}/v2/models/{name}/infer" for each in urls for name in names):
            answer = httpx.post(url, json=BODY, timeout=60, trust_env=False).json()
            if answer["outputs"][0]["data"] != [2 * value + 1 for value in VALUES]:
                sys.exit(f"{url} gave a wrong answer: {answer}")

        def one_round():
            before_s, both = sum(process.cpu_times()[:2]), ",".join(map(str, cores))
            runs = (run_wrk(x, script, both, options.connections, options.seconds) for x in urls)
            direct, proxied = (each["requests_per_s"] for each in runs)
            used_s = sum(process.cpu_times()[:2]) - before_s
            return direct, proxied, 1e6 * used_s / (proxied * options.seconds)

        return [one_round() for _ in range(options.rounds + 1)][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=2, help="for each side, in each round")
    parser.add_argument("--connections", type=int, default=32)
    parser.add_argument("--models", type=int, default=1)
    parser.add_argument("--buffer-bytes", type=int, help="in place of the config's")
    parser.add_argument("--haproxy", default=shutil.which("haproxy"))
    if not (options := parser.parse_args()).haproxy:
        sys.exit("haproxy isn't installed. It is in Debian's haproxy")
    with tempfile.TemporaryDirectory() as folder:
        direct, proxied, proxy_us = zip(*measure(Path(folder), options), strict=True)
    print(f"One server: {spread(direct, 0)} /s. Three behind the proxy: {spread(proxied, 0)} /s")
    print(f"The proxy's CPU time: {spread(proxy_us, 0)} microseconds a request")
    shares = [y / x for x, y in zip(direct, proxied, strict=True)]
    text = f"the fleet keeps {spread(shares, 2)} of a plain server's rate; at least {LEAST_SHARE}"
    require((text, statistics.median(shares) >= LEAST_SHARE))


if __name__ == "__main__":
    main()

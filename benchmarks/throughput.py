"""Requests a second on a tiny model: trtserve against a plain FastAPI and pydantic handler.

Needs Linux, two cores and wrk. The servers share one core and take turns; wrk has the other.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import onnx

from servers import running

TARGET_RATIO = 5
MODEL = """
<ir_version: 9, opset_import: ["": 19]>
tiny (float[batch, 16] x) => (float[batch, 16] y) <float two = {2}, float one = {1}> {
    doubled = Mul(x, two)
    y = Add(doubled, one)
}"""
VALUES = [index / 8 for index in range(16)]
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": VALUES}]}
WRK_SCRIPT = f"""
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = '{json.dumps(BODY)}'
"""


def requests_per_second(url, script, core, options):
    answer = httpx.post(url, json=BODY).json()
    if answer["outputs"][0]["data"] != [2 * value + 1 for value in VALUES]:
        sys.exit(f"{url} gave a wrong answer: {answer}")
    command = ["taskset", "--cpu-list", str(core), "wrk", "--threads=1", f"--script={script}"]
    command += [f"--connections={options.connections}", f"--duration={options.seconds}s", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def measure(folder, options):
    server_core, wrk_core, *_ = sorted(os.sched_getaffinity(0))
    model, script = folder / "tiny.onnx", folder / "post.lua"
    onnx.save(onnx.parser.parse_model(MODEL), model)
    script.write_text(WRK_SCRIPT)
    os.environ["BENCHMARK_MODEL"] = str(model)
    baseline = ("plain_fastapi:app", "--app-dir", Path(__file__).parent, "--no-access-log")
    with (
        running("trtserve", "serve", model, "--cache-dir", folder, core=server_core) as (ours, _),
        running("uvicorn", *baseline, core=server_core) as (plain, _),
    ):
        urls = {"trtserve": ours, "plain FastAPI": plain, "plain, on the loop": f"{plain}/inline"}
        rates = {name: [] for name in urls}
        for _ in range(options.rounds):
            for name, url in urls.items():
                route = f"{url}/v2/models/tiny/infer"
                rates[name].append(requests_per_second(route, script, wrk_core, options))
    return rates


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not shutil.which("wrk") or len(os.sched_getaffinity(0)) < 2:
        sys.exit("this needs two cores and wrk (apt-get install wrk)")
    with tempfile.TemporaryDirectory() as folder:
        rates = measure(Path(folder), options)

    # The machine's speed drifts, so ratios are taken within each round.
    ratios = {
        name: [ours / theirs for ours, theirs in zip(rates["trtserve"], each, strict=True)]
        for name, each in rates.items()
    }
    print(f"{'server':20}{'requests/s, median (range)':32}trtserve's ratio to it")
    for name in rates:
        print(f"{name:20}{spread(rates[name], 0):32}{spread(ratios[name], 1)}")
    if statistics.median(ratios["plain FastAPI"]) < TARGET_RATIO:
        sys.exit(f"below the target of {TARGET_RATIO} times plain FastAPI")


if __name__ == "__main__":
    main()

"""A tiny model, and load from wrk, for the scripts that count requests a second."""

import json
import re
import statistics
import subprocess
import sys

import httpx

MODEL = """
<ir_version: 9, opset_import: ["": 19]>
tiny (float[batch, 16] x) => (float[batch, 16] y) <float two = {2}, float one = {1}> {
    doubled = Mul(x, two)
    y = Add(doubled, one)
}"""
VALUES = [index / 8 for index in range(16)]
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": VALUES}]}
JSON_HEADERS = {"Content-Type": "application/json"}
MS_IN = {"us": 0.001, "ms": 1, "s": 1000}


def wrk_script(headers, body):
    """Lua that posts these bytes."""
    escapes = [f"\\{byte:03}" for byte in range(256)]
    lines = ['wrk.method = "POST"', f'wrk.body = "{"".join(escapes[byte] for byte in body)}"']
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    return "\n".join(lines)


WRK_SCRIPT = wrk_script(JSON_HEADERS, json.dumps(BODY).encode())


def run_wrk(url, script, core, connections, seconds):
    """A closed loop. It exits if any request fails."""
    command = ["taskset", "--cpu-list", str(core), "wrk", "--threads=1", f"--script={script}"]
    command += [f"--connections={connections}", f"--duration={seconds}s"]
    command += ["--timeout=30s", "--latency", url]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    text = report.stdout
    if report.returncode or re.search(r"Non-2xx|Socket errors| 0 requests in", text):
        sys.exit(f"requests failed, or none was answered:\n{text}")
    median, unit = re.search(r"^\s*50%\s*([\d.]+)(\w+)", text, re.M).groups()
    return {
        "requests_per_s": float(re.search(r"Requests/sec:\s*([\d.]+)", text)[1]),
        "p50_ms": float(median) * MS_IN[unit],
    }


def requests_per_second(url, script, core, options):
    """For MODEL and WRK_SCRIPT."""
    answer = httpx.post(url, json=BODY).json()
    if answer["outputs"][0]["data"] != [2 * value + 1 for value in VALUES]:
        sys.exit(f"{url} gave a wrong answer: {answer}")
    return run_wrk(url, script, core, options.connections, options.seconds)["requests_per_s"]


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"

"""Runs NVIDIA's perf_analyzer, unmodified, against trtserve: a concurrency sweep for each protocol.

It fails unless every step of every sweep ends with the server's own statistics in its report.
"""

import argparse
import csv
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common.servers import require, running
from tests.conformance.triton.answers import free_ports
from tests.conformance.triton.models import MODELS, write_repository

SWEEP_LIMIT_S = 600
PROTOCOLS = {"HTTP": ["-i", "http"], "gRPC": ["-i", "grpc"]}
PROTOCOLS["gRPC stream"] = [*PROTOCOLS["gRPC"], "--streaming", "--async"]
# One model twice: with a config.pbtxt, and with nothing but its file.
SWEEPS = [("configured", 1), ("configured", 4), ("bare", 1), ("bare", 4)]
COLUMNS = {
    "Concurrency": "concurrency",
    "Inferences/Second": "rows/s",
    "p50 latency": "p50 µs",
    "p99 latency": "p99 µs",
    "Server Queue": "queue µs",
    "Server Compute Infer": "compute µs",
}


def sweep(options, arguments, report):
    """Returns the rows of its report, and whether each step has the server's statistics."""
    command = [*options.perf_analyzer, *arguments, "-f", report]
    command += [f"--concurrency-range=1:{options.concurrency}:{options.step}"]
    command += [f"--measurement-interval={options.window_ms}"]
    command += [f"--stability-percentage={options.stability}"]
    command = list(map(str, command))
    run = subprocess.run(command, capture_output=True, text=True, timeout=SWEEP_LIMIT_S)
    if run.returncode or not report.exists():
        print(f"{shlex.join(command)}\n{run.stdout}{run.stderr}", file=sys.stderr)
        return [], False
    rows = csv.DictReader(report.read_text().splitlines())
    rows = sorted(rows, key=lambda row: int(row["Concurrency"]))
    report.unlink()
    steps = list(range(1, options.concurrency + 1, options.step))
    counted = re.findall(
        r"Server: *\n\s*Inference count: [1-9]\d*\n\s*Execution count: [1-9]", run.stdout
    )
    return rows, [int(row["Concurrency"]) for row in rows] == steps and len(counted) == len(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perf-analyzer", required=True, type=shlex.split, metavar="COMMAND")
    parser.add_argument("--concurrency", type=int, default=33, help="the sweep's end")
    parser.add_argument("--step", type=int, default=16)
    parser.add_argument("--window-ms", type=int, default=2000)
    parser.add_argument("--stability", type=int, default=25, help="in per cent, over three windows")
    options = parser.parse_args()

    findings, (grpc_port,) = [], free_ports(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        models = folder / "models"
        write_repository(models, {x: MODELS["pair"] for x, _ in SWEEPS}, for_triton=False)
        (models / "bare" / "config.pbtxt").unlink()
        flags = ["--device", "cpu", "--grpc-port", grpc_port, "--cache-dir", folder / "cache"]
        with running("trtserve", "serve", models, *flags) as (url, _):
            print(f"{'sweep':32}" + "".join(f"{each:>13}" for each in COLUMNS.values()))
            for protocol, switches in PROTOCOLS.items():
                port = url.rpartition(":")[2] if protocol == "HTTP" else grpc_port
                for model, batch_size in SWEEPS:
                    name = f"{protocol}, {model}, -b {batch_size}"
                    arguments = [
                        "-m",
                        model,
                        "-b",
                        batch_size,
                        "-u",
                        f"127.0.0.1:{port}",
                        *switches,
                    ]
                    rows, is_complete = sweep(options, arguments, folder / "report.csv")
                    for row in rows:
                        print(f"{name:32}" + "".join(f"{row.get(x, '-'):>13}" for x in COLUMNS))
                    findings.append((f"{name}: completes, with server statistics", is_complete))
    require(*findings)


if __name__ == "__main__":
    main()

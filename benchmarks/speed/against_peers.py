"""trtserve against Triton (Python backend), MLServer and mosec, all on one version of ONNX Runtime.

Needs Linux, two cores, wrk and Python 3.11. It installs the peers from PyPI once, and everything
listens on loopback only. It exits non-zero if a must-reach target is missed.
"""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.common.servers import require
from benchmarks.speed.peers import measure, report
from benchmarks.speed.peers.install import DEFAULT_ROOT, PACKAGES, install
from benchmarks.speed.peers.launch import OUR_PATH
from benchmarks.speed.peers.processes import exit_on_signals
from benchmarks.speed.peers.rows import CONTENDERS, OURS, ROWS
from benchmarks.speed.peers.served import Arena

METHODS = {"overload": measure.overload, "start": measure.start}
TOOLS = {"wrk": "wrk", "taskset": "util-linux", "setpriv": "util-linux"}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    for flag, names, note in (("--rows", ROWS, ""), ("--servers", CONTENDERS, f"; {OURS} always")):
        text = f"of {', '.join(names)} (default: all{note})"
        add(flag, nargs="+", choices=names, default=[*names], metavar="NAME", help=text)
    add("--rounds", type=int, default=5, help="3 times that on the shortest rows (default: 5)")
    add("--seconds", type=int, help="of each run (default: 1 to 5, by row)")
    add(
        "--trials",
        type=int,
        default=2,
        help="short runs for each setting that a peer might do best with; 0 takes the first in "
        "peers/rows.py (default: 2)",
    )
    add(
        "--peers-dir",
        type=Path,
        default=DEFAULT_ROOT,
        metavar="DIR",
        help="for the peers' environments (default: $PEERS_DIR, or .peers)",
    )
    add("--json", type=Path, metavar="FILE", help="save every figure")
    add("--plot", type=Path, metavar="FILE", help="draw the result into this PNG file")
    add("--from-json", type=Path, metavar="FILE", help="report saved figures, and measure nothing")
    options = parser.parse_args()
    if (
        options.rounds < 1
        or options.trials < 0
        or (options.seconds is not None and options.seconds < 1)
    ):
        parser.error("--rounds and --seconds must be at least 1, and --trials at least 0")
    for path in (options.json, options.plot):
        if path and not path.parent.is_dir():
            parser.error(f"can't write {path}: there is no folder {path.parent}")
    return options


def two_cores():
    if sys.platform != "linux":
        sys.exit("this needs Linux")
    for tool, package in TOOLS.items():
        if not shutil.which(tool):
            sys.exit(f"this needs {tool} (apt-get install {package})")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this needs two cores, one for the servers and one for the load, and has one")
    return cores[:2]


def measured(options):
    """Yields each row's key and result."""
    cores, venvs = two_cores(), options.peers_dir.resolve()
    chosen = {
        key: [name for name in row.settings if name in (OURS, *options.servers)]
        for key, row in ROWS.items()
        if key in options.rows
    }
    peers = {x: PACKAGES[x] for x in PACKAGES if any(x in names for names in chosen.values())}
    for peer in peers:
        install(peer, venvs)
    setup = {"python": platform.python_version(), "onnxruntime": version("onnxruntime")}
    setup |= {"packages": peers}
    print(f"trtserve from {OUR_PATH['PYTHONPATH']}; medians and ranges over the rounds\n")
    results = {}
    with tempfile.TemporaryDirectory() as name:
        for key, names in chosen.items():
            row, folder = ROWS[key], Path(name)
            server, client = (cores, cores) if row.has_both_cores else (cores[:1], cores[1:])
            os.sched_setaffinity(0, client)
            arena = Arena(row, row.workload(folder), folder, venvs, server, client)
            results[key] = METHODS.get(key, measure.under_load)(arena, names, options)
            if options.json:
                options.json.write_text(json.dumps({"setup": setup, "rows": results}, indent=1))
            yield key, results[key]


def saved(options):
    try:
        results = json.loads(options.from_json.read_text())["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{options.from_json} isn't a file that --json wrote: {error}")
    return [(key, results[key]) for key in ROWS if key in results and key in options.rows]


def main():
    options, results = parse_options(), {}
    exit_on_signals()
    for key, result in saved(options) if options.from_json else measured(options):
        results[key] = result
        report.print_row(key, result)
    if options.plot:
        from benchmarks.speed.peers.plot import draw

        draw(results, options.plot)
    require(*(each for key in results for each in report.findings(key, results[key])))


if __name__ == "__main__":
    main()

"""Sends the same good and bad requests to a real Triton and to `trtserve triton`, and compares.

It fails on a difference that docs/reference/triton-differences.md doesn't list, and on a listed
one that no longer occurs. Triton needs its python backend, with numpy. Both servers listen on
loopback only.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.common.servers import START_LIMIT_S, require
from benchmarks.speed.peers.install import DEFAULT_ROOT, install, triton_command
from tests.conformance.triton import grpc_requests as over_grpc
from tests.conformance.triton import http_requests as over_http
from tests.conformance.triton import pipelines
from tests.conformance.triton.answers import Client, differences, free_ports
from tests.conformance.triton.known import KNOWN
from tests.conformance.triton.models import MODELS, NOT_PRELOADED, write_repository
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "reference" / "triton-differences.md"
STOP_LIMIT_S = 40


def rounds():
    """Each is what writes a repository, the flags, what loads at the start, and the requests."""
    explicit = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in MODELS)]
    requests = [
        *named("http", *over_http.GROUPS),
        *named("grpc", *over_grpc.GROUPS),
        *named("http", over_http.failing_loads),
        *named("grpc", over_grpc.failing_loads),
    ]
    yield partial(write_repository, models=MODELS | NOT_PRELOADED), explicit, [*MODELS], requests
    requests = [
        *named("http", over_http.without_control),
        *named("grpc", over_grpc.without_control),
    ]
    models = {name: NOT_PRELOADED[name] for name in ("spare", "bad_file")}
    yield partial(write_repository, models=models), ["--exit-on-error=false"], [*models], requests
    requests = named("http", pipelines.over_http) + named("grpc", pipelines.over_streams)
    yield pipelines.write_repository, [], [*pipelines.MODELS], requests


def named(protocol, *groups):
    return [(f"{protocol} {name}", request) for group in groups for name, request in group()]


@contextmanager
def started(command, folder, flags, preloaded):
    client = Client(*free_ports(3))
    command = [*command, f"--model-repository={folder}", "--allow-gpu-metrics=false", *flags]
    for name, port in zip(("http", "grpc", "metrics"), client, strict=True):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not has_loaded(client, preloaded):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{log.read_text()}\nthe server didn't start: {shlex.join(command)}")
            time.sleep(0.2)
        yield client
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_LIMIT_S)
        process.kill()
        process.wait()


def has_loaded(client, names):
    """By the index, since a server with a failed model never turns ready."""
    try:
        rows = client.http("POST", "/v2/repository/index")["body"].values()
        client.metrics("")
    except ConnectionError:
        return False
    return {x["name"] for x in rows if x.get("state") in ("READY", "UNAVAILABLE")} >= set(names)


def answers(triton, folder):
    """Yields each request's name, Triton's answer and ours."""
    ours = [sys.executable, "-m", "trtserve", "triton", "--device=cpu", f"--cache-dir={folder}"]
    for index, (write, flags, preloaded, requests) in enumerate(rounds()):
        their_folder, our_folder = folder / f"theirs-{index}", folder / f"ours-{index}"
        write(their_folder, for_triton=True)
        write(our_folder, for_triton=False)
        with (
            started(triton, their_folder, flags, preloaded) as their_client,
            started(ours, our_folder, flags, preloaded) as our_client,
        ):
            for name, request in requests:
                try:
                    pair = request(their_client), request(our_client)
                except OSError as error:
                    error.add_note(f"in the request {name!r}")
                    raise
                yield name, *pair


def rules_for(name, difference):
    return [
        (key, names, pattern)
        for key, rules in KNOWN.items()
        for names, pattern in rules
        if fnmatchcase(name, names) and fnmatchcase(difference, pattern)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tritonserver",
        type=shlex.split,
        metavar="COMMAND",
        help="with any flags that it needs, such as --backend-directory (default: Triton 2.51 "
        "with its Python backend, installed from PyPI as against_peers.py does)",
    )
    parser.add_argument("--show", metavar="GLOB", help="print both answers to these requests")
    options = parser.parse_args()
    if not options.tritonserver:
        install("triton", DEFAULT_ROOT)
        options.tritonserver = triton_command(DEFAULT_ROOT)

    counts, used = Counter(), set()
    with tempfile.TemporaryDirectory() as folder:
        for name, theirs, ours in answers(options.tritonserver, Path(folder)):
            found = {each: rules_for(name, each) for each in differences(theirs, ours)}
            used.update(*found.values())
            unlisted = [each for each, rules in found.items() if not rules]
            counts["unlisted" if unlisted else "listed" if found else "same"] += 1
            is_shown = options.show and fnmatchcase(name, options.show)
            if unlisted or is_shown:
                print(name, *(f"  UNLISTED {each:.300}" for each in unlisted), sep="\n")
                width = None if is_shown else 240
                print(f"  Triton:   {str(theirs)[:width]}\n  trtserve: {str(ours)[:width]}")

    gone = [(key, *rule) for key in KNOWN for rule in KNOWN[key] if (key, *rule) not in used]
    astray = sorted(KNOWN.keys() ^ set(re.findall(r"^\| `([\w-]+)` \|", PAGE.read_text(), re.M)))
    print(f"{counts.total()} requests: {counts['same']} alike, {counts['listed']} differ as listed")
    require(
        (f"requests that differ otherwise: {counts['unlisted']}", not counts["unlisted"]),
        (f"listed differences that no longer occur: {gone or 'none'}", not gone),
        (f"ids in only one of {PAGE.name} and known.py: {astray or 'none'}", not astray),
    )


if __name__ == "__main__":
    main()

"""Measures a row. The machine's speed drifts, so contenders take turns, in an order that rotates.

A result has `runs` (by contender, the figures of each round), the `settings` used, the `trials`
that chose them, and any `faults` that make its figures unsound.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.peers import wire
from benchmarks.speed.peers.launch import OUR_PATH, TRTSERVE
from benchmarks.speed.peers.processes import pinned
from benchmarks.speed.peers.rows import LABELS, OURS
from benchmarks.speed.peers.served import started

TRIAL_S = 1
SETTLE_STEP_S, SETTLE_LIMIT_S = 0.05, 3
PEAK_CONNECTIONS = [16, 4, 64]
PEAK_TRIAL_S = 2  # answers come a batch at a time, which makes a short count coarse
TIMEOUT, OVERLOAD_STATUSES = "500ms", {"503", "504"}
IDLE_LIMIT_CORES = 0.03


def rotated(items, turn):
    items = list(items)
    return items[turn % len(items) :] + items[: turn % len(items)]


def under_load(arena, names, options):
    row, seconds = arena.row, options.seconds or arena.row.seconds
    result = {"runs": {name: [] for name in names}, "settings": {}, "trials": {}}
    with ExitStack() as stack:
        contenders = {}
        for name in names:
            candidates = row.settings[name][: None if options.trials else 1]
            stacks = [stack.enter_context(ExitStack()) for _ in candidates]
            running = [
                each.enter_context(started(arena, name, settings))
                for each, settings in zip(stacks, candidates, strict=True)
            ]
            for each in running:
                each.check()
            loads = [partial(_settled_load, each) for each in running]
            best, result["trials"][name] = _best_of(candidates, loads, row.figure, options.trials)
            contenders[name], result["settings"][name] = running[best], candidates[best]
            for loser in stacks[:best] + stacks[best + 1 :]:
                loser.close()
            if len(candidates) == 1:
                _settled_load(contenders[name], TRIAL_S)  # the warm-up that trials give the others

        idle_s, total_s = dict.fromkeys(names, 0), 0
        for turn in range(options.rounds * arena.row.repeats):
            for name in rotated(names, turn):
                contenders[name].check(2 * row.connections)
                before_s = {each: contenders[each].cpu_s() for each in names if each != name}
                started_s = time.monotonic()
                result["runs"][name].append(_settled_load(contenders[name], seconds))
                total_s += time.monotonic() - started_s
                for each, used_s in before_s.items():
                    idle_s[each] += contenders[each].cpu_s() - used_s
    idle = result["idle_cores"] = {name: used_s / total_s for name, used_s in idle_s.items()}
    if sum(idle.values()) > IDLE_LIMIT_CORES:
        used = ", ".join(f"{LABELS[name]} {cores:.1%}" for name, cores in idle.items())
        result["faults"] = [f"idle servers used part of a core: {used}"]
    return result


def overload(arena, names, options):
    """The peak comes first in each round, since it sets the rate to offer."""
    seconds, runs = options.seconds or arena.row.seconds, {OURS: [], "peak": []}
    bodies = (wire.encode(each, "json")[1] for each in arena.workload.requests)
    (samples := arena.folder / "samples.jsonl").write_bytes(b"\n".join(bodies))
    with started(arena, OURS, {}) as server:

        def bench(seconds, *flags):
            command = [*TRTSERVE, "bench", arena.workload.model.stem, "--url", server.url]
            command += ["--samples", samples, "--duration", f"{seconds}s", *flags, "--json"]
            command, environment = pinned(command, arena.client_cores), os.environ | OUR_PATH
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if not done.stdout:
                sys.exit(f"`trtserve bench` failed:\n{done.stderr}")
            _settle(server)
            return json.loads(done.stdout)["runs"][0]

        def closed_loop(seconds, connections):
            run = bench(seconds, "--connections", connections)
            if run["failures"]:
                sys.exit(f"requests failed in a closed loop: {run['failures']}")
            return run

        server.check()
        candidates = [{"connections": each} for each in PEAK_CONNECTIONS]
        loads = [partial(closed_loop, **each) for each in candidates]
        best, trials = _best_of(candidates, loads, "requests_per_s", options.trials, PEAK_TRIAL_S)
        faults = []
        for _ in range(options.rounds):
            server.check()
            runs["peak"].append(peak := loads[best](seconds))
            rate = round(2 * peak["requests_per_s"])
            run = bench(seconds, "--rate", rate, "--timeout", TIMEOUT)
            if run["sent_per_s"] < 0.95 * rate:
                faults.append(f"the client sent {run['sent_per_s']:.0f} requests/s, not {rate}")
            if run["failures"].keys() - OVERLOAD_STATUSES:
                faults.append(f"requests failed, and not only from overload: {run['failures']}")
            runs[OURS].append(run | {"requests_per_s": run["in_time_per_s"]})
    settings = {"peak": candidates[best]}
    return {"runs": runs, "settings": settings, "trials": {"peak": trials}, "faults": faults}


def start(arena, names, options):
    """One server at a time. A round that isn't counted fills the build cache and the page cache."""
    # pip compiled the peers. A checkout may never be, where Python is told to write no bytecode.
    compileall.compile_dir(Path(OUR_PATH["PYTHONPATH"], "trtserve"), quiet=1)
    runs, settings = {name: [] for name in names}, arena.row.settings
    for turn in range(-1, options.rounds):
        for name in rotated(names, turn):
            with started(arena, name, settings[name][0]) as server:
                run = {"start_s": server.start_s, "resident_mb": server.resident_bytes / 1e6}
            if turn >= 0:
                runs[name].append(run)
    return {"runs": runs, "settings": {name: settings[name][0] for name in names}, "trials": {}}


def _best_of(candidates, loads, figure, rounds, seconds=TRIAL_S):
    """Returns the index of the best, and every candidate's figures."""
    if len(candidates) == 1 or not rounds:
        return 0, []
    indexes, figures = range(len(candidates)), [[] for _ in candidates]
    for turn in range(rounds):
        for index in rotated(indexes, turn):
            figures[index].append(loads[index](seconds)[figure])
    choose = max if figure == "requests_per_s" else min
    best = choose(indexes, key=lambda index: statistics.median(figures[index]))
    return best, [{"settings": candidates[index], figure: figures[index]} for index in indexes]


def _settled_load(contender, seconds):
    figures = contender.load(seconds)
    _settle(contender)
    return figures


def _settle(contender):
    """Waits out the requests that the client left behind, which would slow the next run."""
    deadline_s, used_s = time.monotonic() + SETTLE_LIMIT_S, None
    while used_s != (used_s := contender.cpu_s()) and time.monotonic() < deadline_s:
        time.sleep(SETTLE_STEP_S)

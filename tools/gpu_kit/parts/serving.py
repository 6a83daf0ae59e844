"""The whole server under load, on the stand-in: each strategy, graphs, and late shapes."""

import json
import os
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx

from gpu_kit.parts import is_rehearsal
from gpu_kit.stand_in.plan import COUNTS_VARIABLE, Counts, Plan
from gpu_kit.traffic import Client, send_each, send_for
from tests.support import harness

STRATEGIES = ("static", "on_profile_change", "user_managed")
# In both of a plan's profiles, with lengths that only padding can batch together.
MIXED_SHAPES = [(1, 5), (1, 9), (2, 16), (3, 17), (1, 64), (7, 40), (1, 65), (2, 300), (8, 1024)]
_LEAST_PHASE_S, _MOST_PHASE_S = 0.3, 2
_PADDED = {"axes": {"x": ["rows", "length"]}, "batching": {"pad": {"axis": "length"}}}


@contextmanager
def serving(*flags, layer="auto"):
    """Serves `models/` on the stand-in. It has `counts`, and its log is copied into the part's."""
    Path("server.yaml").write_text(f"device: {{kind: cuda, cuda_layer: {layer}}}")
    counts_path = Path("counts").resolve()
    counts, environ = Counts(counts_path), os.environ | {COUNTS_VARIABLE: str(counts_path)}
    flags = ("models", "--config", "server.yaml", "--backend", "tensorrt", *flags)
    with harness.serving(*flags, wait=False, env=environ) as server:
        has_started = threading.Event()

        def copy_log():
            for line in server.process.stderr:
                server.log.append(line)
                sys.stderr.write(line)
                if line.startswith("{") and json.loads(line)["message"].startswith("ready"):
                    has_started.set()
            has_started.set()

        threading.Thread(target=copy_log, daemon=True).start()
        has_started.wait()
        if server.process.poll() is not None or not _is_ready(server):
            raise RuntimeError(f"the server didn't start: {''.join(server.log[-2:])}")
        server.counts = counts
        yield server


def _is_ready(server):
    try:
        return server.http.get("/v2/health/ready").is_success
    except httpx.TransportError:
        return False


def total(server, metric):
    return int(sum(each.value for each in server.samples() if each.name == f"trtserve_{metric}"))


def control(server, action, name):
    response = server.http.post(f"/v2/repository/models/{name}/{action}")
    if not response.is_success:
        raise RuntimeError(f"the {action} of {name} got {response.status_code}: {response.text}")


def phase_s(findings, phase_count):
    """How long each of that many phases may take. Most of the time goes to what lies between."""
    if is_rehearsal():
        return _LEAST_PHASE_S
    return max(min(findings.seconds_left / phase_count / 3, _MOST_PHASE_S), _LEAST_PHASE_S)


def on_cuda_bindings(findings):
    _under_load(findings, "cuda-bindings")


def on_pycuda(findings):
    _under_load(findings, "pycuda")


def _check_rising_results(findings, server, plan):
    """Each result takes a temporary, and each request has more of them than any before it."""
    client, shape = Client(server.url, {"selective": plan}), (8, 1024)
    client.send("selective", shape, 0)
    before = server.counts.read()["contexts"]
    for result_count in (10, 11, 12, 50, 200, 1000, 8000):
        client.send("selective", shape, result_count)
    made = server.counts.read()["contexts"] - before
    detail = f"{client.tally}; {made} contexts were made"
    findings.check("ever more results", client.tally.is_all_right and not made, detail)


def _under_load(findings, layer):
    plans, folder = {}, Path("models")
    for index, strategy in enumerate(STRATEGIES):
        plans[strategy], plans[f"{strategy}-graphs"] = Plan(index), Plan(index + 10)
        plans[strategy].write(folder, strategy, strategy=strategy, **_PADDED)
        # Unbatched, so that the same run comes again and again, as a graph needs.
        replaying = {"options": {"cuda_graphs": True}, "batching": {"enabled": False}}
        plans[f"{strategy}-graphs"].write(
            folder, f"{strategy}-graphs", strategy=strategy, **replaying
        )
    plans["selective"] = Plan(20, is_selective=True)
    plans["selective"].write(folder, "selective")

    with serving(layer=layer) as server:
        seconds = phase_s(findings, 10)

        def load(names, shapes, connection_count=16):
            """The tally, and by how much the stand-in's counts and the server's runs grew."""
            before = server.counts.read() | {"runs": total(server, "runs_total")}
            chosen = {name: plans[name] for name in names}
            tally = send_for(seconds, server.url, chosen, shapes, connection_count)
            after = server.counts.read() | {"runs": total(server, "runs_total")}
            return tally, {name: after[name] - before[name] for name in after}

        first = send_each(server.url, plans)
        findings.check("first requests", first.is_all_right, str(first), **first.figures)
        for strategy in STRATEGIES:
            tally, grown = load([strategy], MIXED_SHAPES)
            findings.check(strategy, tally.is_all_right, str(tally), **tally.figures, **grown)
            rows = tally.most_batch_rows
            findings.check(f"{strategy} batches", rows > 0, f"the largest shared had {rows} rows")

            tally, grown = load([f"{strategy}-graphs"], [(2, 16)], 4)
            name, replayed = f"{strategy} with graphs", grown["runs"] - grown["enqueues"]
            detail = f"{tally}; {replayed} of {grown['runs']} runs were replayed"
            holds = tally.is_all_right and replayed > 0
            findings.check(name, holds, detail, **tally.figures, **grown)

        _check_rising_results(findings, server, plans["selective"])
        tally, grown = load(["selective"], MIXED_SHAPES, 8)
        name = "shapes that the data decides"
        findings.check(name, tally.is_all_right, str(tally), **tally.figures, **grown)

        # Shapes recur often enough for captures, beside the frees of profile switches.
        tally, grown = load(plans, MIXED_SHAPES + [(2, 16)] * 20, 32)
        findings.check("all at once", tally.is_all_right, str(tally), **tally.figures, **grown)
        faults = [x for x in server.log if "without CUDA graphs" in x or '"level": "error"' in x]
        findings.check("the log", not faults, faults[0] if faults else "no error, no graphs lost")
    findings.check("stopping", server.process.returncode == 0, "it ended on SIGTERM")

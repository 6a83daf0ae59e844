"""A running server: waiting for it, checking its answers, and loading it."""

import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.common.servers import START_LIMIT_S
from benchmarks.common.throughput import run_wrk, wrk_script
from benchmarks.speed.peers import wire
from benchmarks.speed.peers.bare import Bare
from benchmarks.speed.peers.client import exchange, message, whole_passes
from benchmarks.speed.peers.launch import Site
from benchmarks.speed.peers.processes import spawned
from benchmarks.speed.peers.rows import CONTENDERS, LABELS, Row
from benchmarks.speed.peers.workloads import Workload
from tests.conformance.triton.answers import free_ports

POLL_S = 0.005


@dataclass(frozen=True)
class Arena:
    """What the contenders of one row share."""

    row: Row
    workload: Workload
    folder: Path
    venvs: Path
    server_cores: list[int]
    client_cores: list[int]


@contextmanager
def started(arena, name, settings):
    """Yields the contender once it has given a right answer."""
    if CONTENDERS[name].launch is None:
        yield Bare(arena.workload, **settings)
        return
    folder, ports = Path(tempfile.mkdtemp(dir=arena.folder)), free_ports(3)
    cache_dir = arena.folder / "cache"
    site = Site(arena.workload, arena.row.encoding, folder, ports, cache_dir, arena.venvs)
    launch = CONTENDERS[name].launch(site, **settings)
    messages = _messages(arena.workload, launch.prefix, launch.encoding)
    with spawned(launch.command, launch.environment, arena.server_cores, folder) as tree:
        yield Served(arena, LABELS[name], launch, messages, ports[0], tree)


class Served:
    def __init__(self, arena, label, launch, messages, port, tree):
        self.url = f"http://127.0.0.1:{port}"
        self.cpu_s = tree.cpu_s
        self._arena, self._label, self._launch = arena, label, launch
        self._messages, self._port, self._tree = messages, port, tree
        first = self._first_answer()
        self.start_s = time.monotonic() - tree.spawned_s
        self.resident_bytes = tree.resident_bytes()
        self._check([first])

    def check(self, count=None):
        """Sends different requests at once, and compares each answer with ONNX Runtime's."""
        self._check(self._exchange(self._messages[:count]))

    def load(self, seconds):
        arena = self._arena
        if not arena.row.has_both_cores:
            url = f"{self.url}{self._launch.prefix}{arena.workload.route}"
            script = _script(arena.workload, self._launch.encoding, arena.folder)
            return run_wrk(url, script, *arena.client_cores, arena.row.connections, seconds)
        # Long requests are most of the cost, so each contender answers the whole list, to its end.
        started_s = time.monotonic()
        answers = self._exchange(whole_passes(self._messages, seconds))
        return {"requests_per_s": len(answers) / (time.monotonic() - started_s)}

    def _first_answer(self):
        last = None
        while not self._tree.has_ended():
            try:
                (last,) = exchange(self._port, self._messages[:1], 1)
                if last[0] == 200:
                    return last
            except (OSError, EOFError) as error:
                last = error
            if time.monotonic() > self._tree.spawned_s + START_LIMIT_S:
                break
            time.sleep(POLL_S)
        return self._fail(f"didn't start; the last try gave {last!r}")

    def _exchange(self, messages):
        try:
            answers = exchange(self._port, messages, self._arena.row.connections)
        except (OSError, EOFError) as error:
            self._fail(f"didn't answer: {error!r}")
        for status, _, body in answers:
            if status != 200:
                self._fail(f"answered {status}: {body[:300]}")
        return answers

    def _check(self, answers):
        if addresses := self._tree.public_addresses():
            self._fail(f"listens beyond loopback, on {', '.join(addresses)}")
        if not self._launch.runs_model:
            return
        for (_, headers, body), expected in zip(
            answers, self._arena.workload.answers, strict=False
        ):
            if not wire.is_right(headers, body, self._launch.encoding, expected):
                self._fail(f"gave a wrong answer: {body[:300]}")

    def _fail(self, text):
        sys.exit(f"{self._tree.output()}\n{self._label} {text}")


@cache
def _messages(workload, prefix, encoding):
    route = prefix + workload.route
    return [message(route, *wire.encode(each, encoding)) for each in workload.requests]


@cache
def _script(workload, encoding, folder):
    path = folder / f"{workload.model.stem}-{encoding}.lua"
    path.write_text(wrk_script(*wire.encode(workload.requests[0], encoding)))
    return path

"""Sends requests to the stand-in's models from several processes, and verifies every answer."""

import http.client
import json
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context

import numpy as np

_HEADER_LENGTH = "Inference-Header-Content-Length"
_LEAST_REQUESTS = 8  # on each connection, however slow the host
# Clients leave most of the cores to the server.
PROCESS_COUNT = min(max(len(os.sched_getaffinity(0)) // 3, 1), 4)


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)  # "right", "wrong", a status or an error
    first_faults: dict = field(default_factory=dict)  # by outcome
    latencies_ms: list = field(default_factory=list)
    most_batch_rows: int = 0  # of a batch that was larger than its request

    def __add__(self, other):
        return Tally(
            self.outcomes + other.outcomes,
            other.first_faults | self.first_faults,
            self.latencies_ms + other.latencies_ms,
            max(self.most_batch_rows, other.most_batch_rows),
        )

    def __str__(self):
        faults = [f"; {self.outcomes[x]} {x}, first: {y}" for x, y in self.first_faults.items()]
        return f"{self.outcomes['right']} right answers{''.join(faults)}"

    @property
    def is_all_right(self):
        return self.outcomes.keys() == {"right"}

    @property
    def figures(self):
        points = np.percentile(self.latencies_ms, [50, 99, 100]).round(2).tolist()
        return dict(zip(("p50_ms", "p99_ms", "max_ms"), points, strict=True), **self.outcomes)


class Client:
    def __init__(self, url, plans, seed=0):
        self.tally = Tally()
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
        self._plans = plans
        self.random = np.random.default_rng(seed)

    def send(self, name, shape, nonzero_count=None):
        """Each request has values of its own. By default, any number of them are zeros."""
        x = self.random.integers(1, 1 << 20, shape, np.int32)
        if nonzero_count is None:
            nonzero_count = self.random.integers(x.size + 1)
        x.flat[self.random.permutation(x.size)[nonzero_count:]] = 0
        started = time.perf_counter()
        try:
            outcome, fault = self._exchange(name, x)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            outcome, fault = "unanswered", repr(error)
            time.sleep(0.1)
        self.tally.latencies_ms.append((time.perf_counter() - started) * 1000)
        self.tally.outcomes[outcome] += 1
        if outcome != "right":
            self.tally.first_faults.setdefault(outcome, f"{name} {list(shape)}: {fault}")

    def _exchange(self, name, x):
        tensor = {"name": "x", "datatype": "INT32", "shape": x.shape}
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        parameters = {"binary_data_output": True, "explain": True}
        head = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
        path = f"/v2/models/{name}/infer"
        self._connection.request("POST", path, head + x.tobytes(), {_HEADER_LENGTH: len(head)})
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            return str(response.status), body.decode(errors="replace")[:500]
        length = int(response.headers.get(_HEADER_LENGTH, len(body)))
        document = json.loads(body[:length])
        y = np.frombuffer(body[length:], np.int32).reshape(document["outputs"][0]["shape"])
        if (rows := document["parameters"]["batch_rows"]) > len(x):
            self.tally.most_batch_rows = max(self.tally.most_batch_rows, rows)
        is_right = np.array_equal(y, self._plans[name].answer(x))
        return "right" if is_right else "wrong", document["parameters"]


def send_each(url, plans, shape=(2, 16)):
    """One request to each model in turn."""
    client = Client(url, plans)
    for name in plans:
        client.send(name, shape)
    return client.tally


def send_for(seconds, url, plans, shapes, connection_count):
    """Each connection sends as soon as it is answered, to any model, in any of the shapes."""
    count = min(PROCESS_COUNT, connection_count)
    seeds = [range(index, connection_count, count) for index in range(count)]
    with ProcessPoolExecutor(count, get_context("spawn")) as processes:
        return sum(processes.map(partial(_send_on, seconds, url, plans, shapes), seeds), Tally())


def _send_on(seconds, url, plans, shapes, seeds):
    def keep_sending(seed):
        client, names, end = Client(url, plans, seed), list(plans), time.monotonic() + seconds
        while time.monotonic() < end or len(client.tally.latencies_ms) < _LEAST_REQUESTS:
            name, shape = (each[client.random.integers(len(each))] for each in (names, shapes))
            client.send(name, shape)
        return client.tally

    with ThreadPoolExecutor(len(seeds)) as threads:
        return sum(threads.map(keep_sending, seeds), Tally())

"""Overload that nobody has set a timeout for: one queue and one stream, on a simulated clock."""

import heapq
import itertools
import random
from collections import Counter, defaultdict

import pytest

from trtserve.compiler.validation import Fit
from trtserve.config.model import ModelConfig
from trtserve.scheduler.batcher import DynamicBatcher
from trtserve.scheduler.requests import Chunk, Request
from trtserve.spec.messages import Extras

S = 10**9
FOR_EVER = 10_000
ONE_ROW = Fit((("x", (1,)),), 1, "key", 0)


class Simulation:
    """Counts how each kind of caller's requests end, and when they were sent."""

    def __init__(self, run_s=0.01, **config):
        config = ModelConfig(queue={"max_size": 100_000}, **config)
        self.queue = DynamicBatcher(config.queue, config.batching, lambda _: 0)
        self.queue.run_ns = int(run_s * S)
        self.now_ns, self.is_running = 1000 * S, False
        self._events, self._order = [], itertools.count()
        self._open, self._ended = {}, defaultdict(list)

    def arrivals(self, kind, rate, patience_s, start_s, end_s, **fields):
        times = random.Random(kind)
        while (start_s := start_s + times.expovariate(rate)) < end_s:
            own_s = patience_s(times) if callable(patience_s) else patience_s
            self._after(start_s, self._send, kind, own_s, 0, fields)
        return self

    def callers(self, kind, count, patience_s, start_s, end_s=0):
        """Each sends its next as soon as the last has ended, until `end_s`."""
        for _ in range(count):
            self._after(start_s, self._send, kind, patience_s, (1000 + end_s) * S, {})
        return self

    def run(self):
        while self._events:
            self.now_ns, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            self._start_next()
        assert (self._open, self.queue.waiting(), self.queue.taken_places) == ({}, [], 0)
        return self

    def ended(self, kind, since_s=0):
        return Counter(x for sent_ns, x in self._ended[kind] if sent_ns >= (1000 + since_s) * S)

    def _after(self, seconds, action, *arguments):
        event = self.now_ns + int(seconds * S), next(self._order), action, arguments
        heapq.heappush(self._events, event)

    def _send(self, *caller):
        request = Request({}, self.now_ns, fit=ONE_ROW, **caller[3])
        self._open[request] = caller
        self.queue.add(request)
        self._after(caller[1], self._leave, request)

    def _leave(self, request):
        if request in self._open:
            request.is_abandoned = True
            if self.queue.withdraw(request):
                self.queue.note_gone(request, self.now_ns, has_expired=False)
            self._end(request, "left")

    def _start_next(self):
        while self.queue and not self.is_running:
            batch = next(iter(self.queue.candidates(merge=False)))
            if leaving := self.queue.next_to_shed(batch, self.now_ns):
                assert self.queue.withdraw(leaving)
                self._end(leaving, "refused")
            elif not self.queue.defer_late(batch, self.now_ns):
                self.queue.take(batch)
                self.is_running = True
                # An answer takes a moment to reach its caller, too.
                self._after(self.queue.run_ns / S, setattr, self, "is_running", False)
                self._after(self.queue.run_ns / S + 0.005, self._end, *batch.requests, "answered")

    def _end(self, request, outcome):
        if caller := self._open.pop(request, None):
            self._ended[caller[0]].append((request.arrived_ns, outcome))
            if self.now_ns < caller[2]:
                self._after(0.001, self._send, *caller)


@pytest.mark.parametrize(
    ("run_s", "load", "patience_s"),
    [
        (0.01, 2.5, 2),
        (0.01, 1.2, 2),
        (0.01, 10, 0.3),
        (0.2, 2.5, 2),
        (1, 4, 2),
        (0.01, 2.5, lambda times: times.uniform(1, 3)),
    ],
)
def test_callers_who_leave_still_get_most_of_the_capacity(run_s, load, patience_s):
    run = Simulation(run_s).arrivals("all", load / run_s, patience_s, 0, 120).run()
    ended = run.ended("all", since_s=20)
    assert ended["answered"] > 0.85 * 100 / run_s
    assert ended["refused"] > ended["left"] / 2


def test_a_batch_job_is_answered_in_full():
    assert Simulation().callers("job", 5000, FOR_EVER, 0).run().ended("job") == {"answered": 5000}


@pytest.mark.parametrize("rate", [0.5, 5, 50])
@pytest.mark.parametrize("count", [150, 220, 1000])
def test_and_so_it_is_beside_callers_who_leave(count, rate):
    run = Simulation().callers("job", count, FOR_EVER, 5, 60).arrivals("others", rate, 2, 0, 60)
    assert run.run().ended("job").keys() == {"answered"}


def test_a_client_that_is_stopped_gets_nobody_else_refused():
    run = Simulation().callers("job", 100, FOR_EVER, 0, 30).callers("stopped", 300, 1.5, 5).run()
    assert run.ended("stopped")["left"] > 200
    assert run.ended("job").keys() == {"answered"}


def test_a_long_queue_that_works_is_left_alone_again_after_a_spike():
    run = Simulation().callers("usual", 150, 2, 0, 90).arrivals("spike", 300, 2, 10, 20).run()
    assert run.ended("usual")["refused"]
    assert run.ended("usual", since_s=50).keys() == {"answered"}


@pytest.mark.parametrize(
    "fields",
    [
        {"level": 1},
        {"is_continuation": True},
        {"extras": Extras(correlation_id=7, ensembles=("outer",))},
        {"chunk": Chunk({}, (), 0, {}, None)},
    ],
)
def test_what_is_more_urgent_or_half_done_is_never_shed(fields):
    run = Simulation().arrivals("flood", 250, 2, 0, 30).arrivals("own", 5, 60, 0, 30, **fields)
    assert run.run().ended("flood")["refused"] > 1000
    assert run.ended("own").keys() == {"answered"}

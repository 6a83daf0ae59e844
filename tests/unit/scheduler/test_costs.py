"""Batches by cost, and the order under overload: queues stepped by hand, with given timings."""

import json
from contextlib import closing, contextmanager
from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.devices import Host
from trtserve.compiler.validation import Fitter, Leeway
from trtserve.config.model import ModelConfig
from trtserve.errors import OutOfMemoryError
from trtserve.profiler.trials import TrialRunner
from trtserve.scheduler.batcher import DynamicBatcher, Waiting, cheapest_groups
from trtserve.scheduler.requests import Request
from trtserve.spec.costs import RunCost, Timing, estimate
from trtserve.spec.padding import Padding
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import Axis, Signature, TensorSpec

MS = 1_000_000
SIGNATURE = Signature((TensorSpec("x", "FP32", (Axis(None, "N"), Axis(None, "L"))),), ())
PADDING = Padding("L", {"x": (1,)}, {"x": np.zeros((), "f")})


class Line:
    """A run costs as much as `fixed` elements, and 1 ms for each of its own."""

    def __init__(self, fixed, profiles=((32, 1, 512),), **batching):
        profiles = [
            Profile("", Strategy.STATIC, {"x": (AxisRange(1, 1, rows), AxisRange(low, low, high))})
            for rows, low, high in profiles
        ]
        config = ModelConfig(batching=batching)
        timings = [[Timing(1, fixed * MS, MS)]] * len(profiles)
        leeway = Leeway(PADDING, False, timings, config.batching.max_delay_ns > 0)
        self.fitter = Fitter(SIGNATURE, profiles, [0] * len(profiles), 1, None, leeway)
        self.queue = DynamicBatcher(config.queue, config.batching, self.fitter.choose_profile)
        self.clock_ns = 1000 * MS

    def add(self, *lengths, **fields):
        for length in lengths:
            self.clock_ns += 1
            fit = self.fitter.fit({"x": np.empty((1, length), "f")})
            self.queue.add(Request({}, self.clock_ns, fit=fit, **fields))
        return self

    def take(self, profile=None):
        while self.queue.defer_late(self._first(profile), self.clock_ns):
            pass
        self.queue.take(batch := self._first(profile))
        assert batch.shapes == (("x", (batch.rows, batch.length)),)
        return [each.fit.length for each in batch.requests]

    def take_all(self):
        return [self.take() for _ in iter(lambda: bool(self.queue), False)]

    def _first(self, profile):
        return next(x for x in self.queue.candidates(True) if profile in (None, x.profile))


@pytest.mark.parametrize(
    ("fixed", "batches"),
    [
        (1, [[10], [200], [12], [204], [30]]),
        (15, [[10, 12], [200, 204], [30]]),
        (100, [[10, 12, 30], [200, 204]]),
        (1000, [[10, 200, 12, 204, 30]]),
    ],
)
def test_lengths_share_a_run_as_far_as_its_fixed_cost_pays_for_the_padding(fixed, batches):
    assert Line(fixed).add(10, 200, 12, 204, 30).take_all() == batches


def test_short_requests_that_have_each_other_are_not_padded_to_a_long_one():
    assert Line(600).add(512, 16).take_all() == [[512, 16]]
    assert Line(600).add(512, *[16] * 30).take_all() == [[512], [16] * 30]


def test_a_lone_length_goes_in_its_turn_however_much_company_others_have():
    line = Line(10).add(8, 8, 300, 8)
    assert line.take() == [8, 8, 8]
    assert line.add(*[8] * 20).take() == [300]


def test_the_most_urgent_request_chooses_the_batch():
    assert Line(10).add(8, 100, 9).add(101, level=1).take_all() == [[101, 100], [8, 9]]


def test_a_batch_stops_growing_where_it_no_longer_pays_unless_a_delay_asks_for_more():
    assert Line(10).add(*[256] * 3).take_all() == [[256]] * 3
    assert Line(10).add(*[64] * 5).take_all() == [[64] * 3, [64] * 2]
    assert Line(10, max_delay="1us").add(*[256] * 3).take_all() == [[256] * 3]


def test_a_padded_batch_keeps_to_the_rows_of_the_profile_that_runs_it():
    line = Line(1000, profiles=[(8, 1, 16), (2, 17, 64)])
    assert line.add(20, 8).take_all() == [[20, 8]]
    assert line.add(20, 8, 8, 8, 8).take_all() == [[20], [8] * 4]


def test_a_length_runs_by_itself_while_its_groups_profile_is_busy():
    assert Line(1000, profiles=[(8, 1, 16), (8, 17, 64)]).add(20, 8).take(profile=0) == [8]


def test_a_look_through_hundreds_of_lengths_weighs_each_once():
    """A stream makes one, with the lock held, whenever every batch has to wait."""
    line = Line(1, max_delay="60s").add(*range(1, 501))
    with patch("trtserve.scheduler.batcher.cheapest_groups", wraps=cheapest_groups) as weigh:
        batches = list(line.queue.candidates(True))
    assert sum(len(call.args[0]) for call in weigh.call_args_list) == 500
    assert {x.fit.length for batch in batches for x in batch.requests} == set(range(1, 501))


@pytest.mark.parametrize("why", ["is_delayed", "is_late"])
def test_a_request_that_is_late_or_delayed_gives_way(why):
    line = Line(0).add(1, **{why: True}).add(2)
    assert [[x.fit.length for x in each.requests] for each in line.queue.candidates(False)] == [
        [2],
        [1],
    ]


@settings(derandomize=True, deadline=None)
@given(
    st.integers(0, 300),
    st.dictionaries(st.integers(1, 100), st.integers(1, 9), min_size=1, max_size=6),
    st.integers(1, 12),
)
def test_no_other_division_into_groups_is_cheaper(fixed_ns, rows_by_length, max_rows):
    waiting = [
        Waiting(rows, max_rows, RunCost(fixed_ns, length))
        for length, rows in sorted(rows_by_length.items())
    ]

    def total_ns(groups):
        sizes = [(sum(waiting[x].rows for x in each), waiting[each[-1]].cost) for each in groups]
        return sum(-(-rows // max_rows) * fixed_ns + rows * cost.row_ns for rows, cost in sizes)

    def divisions():
        for cuts in product((False, True), repeat=len(waiting) - 1):
            ends = [0, *(index + 1 for index, cut in enumerate(cuts) if cut), len(waiting)]
            yield [range(*each) for each in pairwise(ends)]

    chosen = cheapest_groups(waiting)
    assert sorted(index for group in chosen for index in group) == list(range(len(waiting)))
    assert total_ns(chosen) == min(map(total_ns, divisions()))


def test_costs_follow_the_nearest_timings():
    timings = [[Timing(10, 4 * MS, MS), Timing(30, 2 * MS, 5 * MS)], []]
    costs = [estimate(timings, 1, (("x", (1, length)),)) for length in (5, 10, 20, 60)]
    assert [(round(x.fixed_ns / MS), x.row_ns / MS) for x in costs] == [
        (4, 0.5),
        (4, 1),
        (3, 3),
        (2, 10),
    ]
    assert estimate([[], []], 0, (("x", (1, 5)),)) is None


@pytest.mark.parametrize(
    ("expired_ms_ago", "batches"), [(99, [[9, 9], [8, 8]]), (101, [[8, 8, 9, 9]])]
)
def test_only_while_requests_time_out_do_late_ones_give_way(expired_ms_ago, batches):
    line = Line(100).add(8, 8, timeout_ns=100 * MS)
    line.clock_ns += 51 * MS
    line.add(9, 9, timeout_ns=100 * MS).queue.expired_ns = line.clock_ns - expired_ms_ago * MS
    assert line.take_all() == batches


def test_a_request_with_no_timeout_or_more_urgency_never_gives_way():
    line = Line(0).add(1).add(2, timeout_ns=100 * MS, level=1)
    line.clock_ns += 90 * MS
    line.add(3, timeout_ns=100 * MS).queue.expired_ns = line.clock_ns
    assert [length for batch in line.take_all() for length in batch][:2] == [2, 1]


def test_a_cache_without_timings_gets_them_and_keeps_the_rest(tmp_path):
    host = Host(tmp_path / "models", "cpu", tmp_path / "cache")
    host.add("m", "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}")
    host.start()
    (path,) = (tmp_path / "cache").rglob("measured-*.json")
    stored = json.loads(path.read_text())
    assert [each[0] for each in stored.pop("timings")[0]] == [8, 32, 128]
    del stored["padding"]
    stored["batching"]["reason"] = "as stored"
    path.write_text(json.dumps(stored))
    fit = host.start().model("m").fitter.fit({"x": np.ones((1, 4), "f")})
    host.close()
    assert fit.cost is not None
    assert json.loads(path.read_text()).items() > stored.items()


def test_a_load_with_no_room_for_its_timings_serves_and_leaves_them_to_the_next(tmp_path):
    host = Host(tmp_path / "models", "cpu", tmp_path / "cache")
    host.add("m", "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}")
    stopwatch, inputs = TrialRunner.stopwatch, {"x": np.ones((1, 4), "f")}

    @contextmanager
    def with_the_memory_taken(trials, profile):
        error = OutOfMemoryError("taken")
        taken = patch.object(host.device.budget.allocator, "allocate", side_effect=error)
        with taken, stopwatch(trials, profile) as watch:
            yield watch

    with closing(host):
        with patch.object(TrialRunner, "stopwatch", with_the_memory_taken):
            assert host.start().model("m").fitter.fit(inputs).cost is None
        assert host.start().model("m").fitter.fit(inputs).cost is not None

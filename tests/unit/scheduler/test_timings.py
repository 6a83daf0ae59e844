"""Timings from the load are revised by runs under load."""

import random

import numpy as np
import pytest

from tests.support.callers import VECTOR
from trtserve.scheduler.timings import TrafficTimings
from trtserve.spec.costs import Timing

MS = 10**6
AT_LOAD = [[Timing(16, 4 * MS, 2 * MS), Timing(64, 4 * MS, 8 * MS)]]


def revisions(fixed_ms, row_ms, row_counts=range(1, 9), stall_share=0.0):
    """`row_ms` is for a row of 16 values."""
    times, draw, found = TrafficTimings(AT_LOAD), random.Random(0), []
    for _ in range(1024):
        rows, length = draw.choice(row_counts), draw.choice([16, 64]) if len(row_counts) > 1 else 16
        run_ms = (fixed_ms + rows * row_ms * length / 16) * draw.uniform(0.9, 1.1)
        run_ms += 1000 * (draw.random() < stall_share)
        found.append(times.record(0, (("x", (rows, length)),), rows, int(run_ms * MS)))
    return [each[0][0] for each in found if each]


@pytest.mark.parametrize(("fixed_ms", "row_ms"), [(16, 2), (1.5, 2), (4, 6), (8, 4)])
def test_each_part_is_found_and_then_left_alone(fixed_ms, row_ms):
    (timing,) = revisions(fixed_ms, row_ms, stall_share=0.02)
    assert timing.fixed_ns / MS == pytest.approx(fixed_ms, rel=0.25)
    assert timing.row_ns / MS == pytest.approx(row_ms, rel=0.15)


def test_timings_that_hold_stay():
    assert revisions(4, 2, stall_share=0.05) == []


def test_runs_of_one_size_change_the_scale_and_hardly_the_proportion():
    (timing,) = revisions(12, 6, row_counts=[2])
    assert (timing.fixed_ns / MS, timing.row_ns / MS) == pytest.approx((12, 6), rel=0.1)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_model_whose_rows_were_timed_as_slow_comes_to_batch_them(host):
    host.add("m", VECTOR, batching={"enabled": True})
    model, inputs = host.start(streams=1).model("m"), {"x": np.ones(1, np.float32)}
    slow = [[Timing(1, 0, 1000 * MS)]]
    model._traffic_timings = TrafficTimings(slow)
    model._revise(timings=slow)
    assert max(each.batch_rows for each in host.at_once([("m", inputs)] * 50)) == 1
    for _ in range(3):
        answers = host.at_once([("m", inputs)] * 500)
    assert max(each.batch_rows for each in answers) > 1

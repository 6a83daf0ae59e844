"""A first load makes no more trial runs than it needs."""

import json
from contextlib import closing

import numpy as np
import pytest

from tests.support.devices import Host
from trtserve.profiler import timing
from trtserve.profiler.needs import ProfileSizes, RunNeeds

MIB = 1 << 20


@pytest.mark.parametrize(("fixed_ns", "run_count"), [(100_000, 8), (20_000_000, 4), (10**9, 2)])
def test_a_slow_run_is_timed_less_often_than_a_quick_one(fixed_ns, run_count):
    runs = []

    class Watch:
        shapes_cost_time = False

        def has_room(self, shapes):
            return True

        def run_ns(self, inputs):
            runs.append(len(inputs["x"]))
            return fixed_ns + 1000 * runs[-1]

    def make(shapes):
        return {"x": np.zeros(shapes["x"])}

    found = timing._time_on(Watch(), make, (("x", (1, 4)),), range(1, 33))
    assert (found.fixed_ns, found.row_ns, len(runs)) == (fixed_ns, 1000, run_count)


def test_on_the_cpu_profiles_share_the_timing_of_rows_of_about_one_size(tmp_path):
    profiles = [{"dims": {"N": [1, 4, 8], "L": lengths}} for lengths in ([1, 8, 32], [33, 64, 128])]
    with closing(Host(tmp_path / "models", "cpu", tmp_path / "cache")) as host:
        host.add("m", "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}", profiles=profiles)
        host.start()
    (path,) = (tmp_path / "cache").rglob("measured-*.json")
    short, long = json.loads(path.read_text())["timings"]
    assert [each[0] for each in long] == [32, 128]
    assert long[0] == short[-1]


@pytest.mark.parametrize(
    ("known_mib", "elements", "expected_mib"),
    [(1, 100, 0), (1, 400, 4), (1, 10**6, 16), (1000, 400, 128)],
)
def test_a_larger_trial_starts_from_a_block_in_proportion_up_to_a_cap(
    known_mib, elements, expected_mib
):
    sizes = [ProfileSizes(None, known_mib * MIB, 100), ProfileSizes(None)]
    shapes = (("x", (1, elements)),)
    assert RunNeeds(sizes, are_told=False).extrapolate(shapes) == expected_mib * MIB
    assert RunNeeds(sizes, are_told=True).extrapolate(shapes) == 0

"""What is slow on a GPU happens at load, and seldom. The counts are the double's."""

import threading

import numpy as np
import pytest

from tests.support.plans import GRAPHS, prebuild
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    assert_right,
    rows,
    send_mixed_traffic,
    two_layers,
)
from trtserve.backends.contract import Need, RunResult, ShortOfMemoryError
from trtserve.profiler import timing
from trtserve.profiler.needs import ProfileSizes, RunNeeds, least_after
from trtserve.spec.profiles import Strategy

BOX_COUNT = 512
DETECTORS = {
    "NonZero": f"g (float[{BOX_COUNT}] scores) => (int64[1, K] y) {{y = NonZero(scores)}}",
    # The boxes are points, so none suppresses another.
    "NonMaxSuppression": f"""g (float[{BOX_COUNT}] scores) => (int64[K, 3] y)
        <int64[3] row = {{1, 1, -1}}, int64[3] all = {{1, {BOX_COUNT}, 4}}, float[1] half = {{0.5}},
         int64[1] most = {{{BOX_COUNT}}}> {{
        s = Reshape(scores, row) boxes = ConstantOfShape(all)
        y = NonMaxSuppression(boxes, s, most, half, half)}}""",
}


@pytest.fixture
def device():
    return "double"


@pytest.fixture(autouse=True)
def _no_passing_failures(gpu):
    """Each one costs a context, which these tests count."""
    gpu.fail_every = 0


def counts(gpu):
    return {
        "frees": gpu.frees,
        "contexts": gpu.contexts_by_strategy.total(),
        "first enqueues": gpu.first_enqueues,
    }


def detect(host, *found_counts):
    scores = [np.float32(np.arange(BOX_COUNT) < count) for count in found_counts]
    answers = host.at_once([("m", {"scores": each}) for each in scores])
    for count, answer in zip(found_counts, answers, strict=True):
        y = answer.outputs["y"]
        assert sorted(y[0] if y.shape == (1, count) else y[:, 2]) == list(range(count))


@pytest.mark.parametrize("strategy", list(Strategy))
@pytest.mark.parametrize("operator", DETECTORS)
def test_a_detector_makes_no_context_and_frees_nothing(host, gpu, operator, strategy):
    host.add("m", DETECTORS[operator], strategy=strategy)
    host.start(streams=3)
    at_ready = counts(gpu)
    for found_count in (10, 11, 12, 50, 200, 0, 512):
        detect(host, found_count)
    detect(host, *range(2, 512, 10))
    assert counts(gpu) == at_ready


def test_temporaries_beyond_all_that_were_seen_cost_a_few_frees_and_no_context(host, gpu):
    host.add("m", DETECTORS["NonZero"])
    host.start(streams=1)
    gpu.temporary_bytes_per_value = 64 << 10  # 512 detections now take 32 MiB
    at_ready = counts(gpu)
    for found_count in range(2, 512, 3):
        detect(host, found_count)
    assert counts(gpu) | {"frees": 0} == at_ready | {"frees": 0}
    assert gpu.frees - at_ready["frees"] <= 12  # two for each doubling
    grown = counts(gpu)
    detect(host, *range(2, 512, 30))
    assert counts(gpu) == grown
    assert host.memory().peak_committed_bytes >= gpu.peak_bytes


@pytest.mark.parametrize("load", ["all", "on-demand"])
@pytest.mark.parametrize("strategy", list(Strategy))
def test_every_serving_context_has_run_when_a_model_is_ready(host, gpu, strategy, load):
    host.add("m", two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE)
    host.start(streams=3, load=load).infer("m", x=rows(1))
    at_ready = counts(gpu)
    assert gpu.live_contexts == (6 if strategy is Strategy.USER_MANAGED else 3)
    send_mixed_traffic(host, ["m"], count=60)
    assert counts(gpu) | {"frees": 0} == at_ready | {"frees": 0}


def test_rtx_compiles_kernels_once_across_evictions_and_starts(host, gpu, tmp_path):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    settings = {"backend": "tensorrt-rtx", "cache_dir": tmp_path / "cache"}
    host.start(**settings)
    (stored,) = tmp_path.rglob("kernels-*")  # already, in case the process is killed
    host.repository.unload("m").result()
    host.repository.load("m").result()
    host.start(**settings).close()
    assert gpu.kernel_compiles == 1

    stored.write_bytes(stored.read_bytes()[:-3])
    assert_right(host.start(**settings).infer("m", x=rows(1)), rows(1))
    host.start(**settings)
    assert gpu.kernel_compiles == 2


def test_a_load_frees_a_few_times_however_many_runs_it_makes(host, gpu, tmp_path):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start(cache_dir=tmp_path / "cache")
    assert gpu.enqueues > 30
    assert gpu.frees == 5  # two blocks and a context for the trials, and two blocks to warm up
    host.start(cache_dir=tmp_path / "cache", load="on-demand")
    frees = gpu.frees
    host.repository.servables["m"].loads_on_demand = True
    host.infer("m", x=rows(1))
    assert gpu.frees - frees <= 3  # and perhaps the stream's first buffer


def test_a_change_of_shape_is_not_timed_as_a_cost_of_each_row():
    class Watch:
        shapes_cost_time, last_rows = True, 0

        def has_room(self, shapes):
            return True

        def run_ns(self, inputs):
            count, last_rows = len(inputs["x"]), self.last_rows
            self.last_rows = count
            return 500_000 + 1000 * count + 3_000_000 * (count != last_rows)

    def make(shapes):
        return {"x": np.zeros(shapes["x"])}

    found = timing._time_on(Watch(), make, (("x", (1, 4)),), range(1, 33))
    assert (found.fixed_ns, found.row_ns) == (500_000, 1000)


@pytest.mark.parametrize("strategy", ["static", "user_managed"])
def test_a_batch_goes_to_the_context_that_last_had_its_shapes(host, gpu, strategy):
    host.add("m", two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE)
    host.start(streams=3)
    for count in (8, 1, 2) * 2:
        host.infer("m", x=rows(count))
    changes = gpu.shape_changes
    for count in (1, 2, 8, 8, 2, 1) * 3:
        assert_right(host.infer("m", x=rows(count)), rows(count))
    assert gpu.shape_changes == changes


def test_no_capture_is_broken_by_another_thread_that_frees(host, gpu):
    host.add("m", two_layers(), strategy="static", contexts=1, **GRAPHS)
    host.start(streams=1)
    allocator, threads = host.backend.allocator, []
    addresses = [allocator.allocate(64) for _ in range(4)]

    def free_meanwhile():
        threads.append(threading.Thread(target=allocator.free, args=(addresses.pop(),)))
        threads[-1].start()
        threads[-1].join(0.05)

    gpu.during_capture = free_meanwhile
    for count in (8, 7, 6, 5):
        for seed in range(5):
            assert_right(host.infer("m", x=rows(count, seed)), rows(count, seed))
        threads[-1].join()
    assert (gpu.captures, gpu.broken_captures) == (4, 0)


def test_a_capture_is_put_off_while_a_context_is_being_made(host, gpu):
    from trtserve.backends.tensorrt.driver import GATE

    host.add("m", two_layers(), strategy="static", contexts=1, **GRAPHS)
    host.start(streams=1)
    with GATE.disturbing():
        for _ in range(8):
            host.infer("m", x=rows(8))
    assert gpu.captures == 0
    assert_right(host.infer("m", x=rows(8)), rows(8))
    assert gpu.captures == 1


def test_failed_captures_end_graphs_only_if_they_come_in_a_row(host, gpu):
    host.add("m", two_layers(), strategy="static", contexts=1, **GRAPHS)
    host.start(streams=1)
    for count in range(8, 0, -1):
        gpu.fail_captures = count % 2 == 0
        for _ in range(3):
            host.infer("m", x=rows(count))
    assert (gpu.captures, host.model("m").engine.replays) == (4, True)


@pytest.mark.parametrize("resizes", [True, False])
def test_a_plan_that_needs_its_largest_block_for_any_shape_serves_and_says_so(
    host, gpu, tmp_path, caplog, resizes
):
    gpu.resizes_activations = resizes
    prebuild(host, tmp_path)
    host.start(streams=1, cache_dir=tmp_path / "cache")
    assert_right(host.infer("m", x=rows(9)), rows(9))
    largest_bytes = host.memory("m").profiles[1].activation_bytes
    assert (host.memory().pool_bytes == largest_bytes) != resizes
    assert ("runtimeActivationResize" in caplog.text) != resizes


def test_headroom_for_outputs_sized_by_the_data_is_halved_after_long_disuse():
    needs, shapes, mib = RunNeeds([ProfileSizes(None)], are_told=True), (("x", (1,)),), 1 << 20

    def io_after(runs, size_bytes):
        for _ in range(runs):
            result = RunResult({}, Need(io_bytes=size_bytes), 0, varying_bytes=size_bytes)
            needs.record(0, shapes, result)
        return needs.expect(0, shapes, Need())[0].io_bytes

    assert io_after(1, 8 * mib) == 16 * mib
    assert [io_after(runs, mib) for runs in (255, 1, 256, 1024)] == [x * mib for x in (16, 8, 4, 4)]


def test_temporaries_that_move_into_a_larger_block_are_not_counted_twice():
    least = least_after(Need(), 0, ShortOfMemoryError(missing_bytes=4000))
    assert least == Need(spare_bytes=4000)
    assert least_after(least, 4000, ShortOfMemoryError(io_bytes=5000)) == Need(io_bytes=5000)

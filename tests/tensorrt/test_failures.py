"""Failures of the device or the library, and a card fuller than the ledger, on the double."""

import time

import numpy as np
import pytest

from tests.support.crowding import MIB, add_heavy, ask, leave_free, loaded
from tests.support.harness import serving, tensor
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    assert_right,
    rows,
    send_mixed_traffic,
    two_layers,
)
from trtserve import cancellation
from trtserve.errors import (
    DeviceError,
    DeviceFullError,
    DeviceLostError,
    InvalidRequestError,
    NotFoundError,
    OutOfMemoryError,
    UnavailableError,
)
from trtserve.memory.ledger import Kind
from trtserve.repository.overhead import taking_turns
from trtserve.repository.servable import State
from trtserve.spec.profiles import Strategy

FAILURES = ["launch", "usage", "execution"]
NONZERO = "g (float[N] x) => (int64[1, K] y) {y = NonZero(x)}"


@pytest.fixture
def device():
    return "double"


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


@pytest.mark.parametrize("failure", [*FAILURES, "memory"])
def test_a_model_that_cannot_run_fails_its_load_and_leaves_no_verdict(host, gpu, tmp_path, failure):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    kind = OutOfMemoryError if failure == "memory" else DeviceError
    for _ in ("at its first load", "and once it has been measured"):
        stored = set(tmp_path.rglob("measured-*"))
        gpu.enqueue_error = failure
        with pytest.raises(kind, match=r"Myelin|API Usage Error|Cask"):
            host.start(cache_dir=tmp_path / "cache")
        assert set(tmp_path.rglob("measured-*")) == stored
        assert not loaded(host)
        gpu.enqueue_error = None
        assert host.start(cache_dir=tmp_path / "cache").model("m").batching.enabled


def test_failures_that_pass_cost_no_load_verdict_or_answer(host, gpu, tmp_path):
    gpu.fail_every = 31
    for strategy in Strategy:
        host.add(strategy, two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE)
    host.start(cache_dir=tmp_path / "cache")
    at_load = gpu.failed_enqueues
    for strategy in Strategy:
        assert host.model(strategy).batching.enabled
        for seed in range(21):
            assert_right(host.infer(strategy, x=rows(3, seed)), rows(3, seed))
    assert 0 < at_load < gpu.failed_enqueues


@pytest.mark.parametrize("failure", [*FAILURES, "memory"])
def test_a_model_that_stops_running_is_not_ready_until_it_runs_again(
    host, gpu, monkeypatch, failure
):
    monkeypatch.setattr("trtserve.repository.recovery.PERIOD_S", 0.05)
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    servable = host.start().repository.servables["m"]
    gpu.enqueue_error = failure
    with pytest.raises((DeviceError, DeviceFullError)) as caught:
        host.infer("m", x=rows(1))
    assert caught.value.http_status == (503 if failure == "memory" else 500)
    wait_until(lambda: not servable.copies and servable.status.has_failed)
    with pytest.raises(NotFoundError, match="no available versions"):
        host.repository.find_available("m", None)
    gpu.enqueue_error = None
    wait_until(lambda: servable.status.state is State.READY)
    assert_right(host.infer("m", x=rows(1)), rows(1))


def test_a_model_that_skips_its_warm_up_has_to_run_before_it_comes_back(host, gpu, monkeypatch):
    monkeypatch.setattr("trtserve.repository.servable.RETRY_AFTER_FAILURE_S", 0)
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, options={"fake_next_exec": True})
    host.start(load="on-demand").infer("m", x=rows(1))
    gpu.enqueue_error = "launch"
    with pytest.raises(DeviceError):
        host.infer("m", x=rows(1))
    wait_until(lambda: not loaded(host))
    with pytest.raises(UnavailableError, match="failed to load: TensorRT failed to run"):
        host.infer("m", x=rows(1))
    gpu.enqueue_error = None
    assert_right(host.infer("m", x=rows(1)), rows(1))


def test_an_unloaded_model_is_not_brought_back(host, gpu, monkeypatch):
    monkeypatch.setattr("trtserve.repository.recovery.PERIOD_S", 0.02)
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.add("other", two_layers(), profiles=SMALL_AND_LARGE)
    host.start()
    gpu.enqueue_error = "launch"
    host.at_once([(name, {"x": rows(1)}) for name in ("m", "other")])
    wait_until(lambda: not loaded(host))
    host.repository.unload("m").result()
    gpu.enqueue_error = None
    wait_until(lambda: loaded(host))
    host.repository.load("other").result()
    assert loaded(host) == {"other"}


def test_one_request_that_always_fails_costs_others_nothing(host, gpu):
    gpu.fail_on_value = 13
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start(streams=1)
    poison = np.full_like(rows(1), 13)
    failure, *answers = host.at_once([("m", {"x": x}) for x in (poison, rows(1), rows(2))])
    assert isinstance(failure, DeviceError)
    assert_right(answers[0], rows(1))
    assert_right(answers[1], rows(2))
    host.repository.load("m").result()  # it comes after the look at the model
    assert (loaded(host), host.model("m").stats.loads) == ({"m"}, 1)


def test_over_http_the_library_gets_the_500_and_the_caller_the_400(host, gpu):
    gpu.fail_on_value, gpu.refuse_on_value = 13, 14
    host.add("m", NONZERO, profiles=[{"dims": {"N": [1, 4, 16]}}])
    with serving(host.folder, "--device", "cuda:0") as server:
        replies = [server.post("m", tensor("x", "FP32", [1], [value])) for value in (13, 14, 15)]
    assert [each.status_code for each in replies] == [500, 400, 200]
    assert "API Usage Error" in replies[0].json()["error"]
    assert "reshape would change volume" in replies[1].json()["error"]


def test_shapes_that_the_model_refuses_are_still_the_callers_fault(host):
    graph = "g (float[N] x) => (float[M, 2] y) <int64[2] s = {-1, 2}> {y = Reshape(x, s)}"
    host.add("m", graph, profiles=[{"dims": {"N": [2, 4, 16]}}])
    with pytest.raises(InvalidRequestError):
        host.start().infer("m", x=np.zeros(3, np.float32))


@pytest.mark.parametrize("has_nvml", [True, False])
def test_what_a_load_takes_outside_the_allocator_is_charged_to_its_model(host, gpu, has_nvml):
    gpu.has_nvml, gpu.engine_overhead_bytes = has_nvml, 20 * MIB
    if not has_nvml:
        gpu.neighbour_step_bytes = 0  # only NVML can tell its memory from ours
    add_heavy(host, "a", "b")
    host.start()
    for name in "ab":
        assert 20 * MIB < host.memory(name).by_kind["overhead"] <= 23 * MIB
    assert host.memory().committed_bytes == gpu.cards[0].process_bytes - gpu.cuda_context_bytes
    host.repository.unload("b").result()
    assert host.memory().by_kind["overhead"] == host.memory("a").by_kind["overhead"]


def test_a_neighbour_that_cannot_be_told_apart_does_not_fail_a_load(host, gpu):
    gpu.has_nvml, gpu.neighbour_step_bytes = False, 500 * MIB
    add_heavy(host, "a")
    ask(host.start(memory_budget="100MiB"), "a")


def test_on_demand_loading_counts_overhead_and_never_fills_the_card(host, gpu):
    gpu.total_bytes, gpu.engine_overhead_bytes, gpu.neighbour_step_bytes = 512 * MIB, 30 * MIB, 0
    add_heavy(host, *(names := [f"m{index}" for index in range(14)]))
    ask(host.start(load="on-demand"), *names)
    assert (len(loaded(host)), gpu.out_of_memories) == (9, 0)


def test_the_plan_counts_overhead(host, gpu):
    gpu.engine_overhead_bytes = 30 * MIB
    add_heavy(host, "a", "b")
    (plan,) = host.plans()
    assert [each.overhead_bytes // (10 * MIB) for each in plan.models] == [3, 3]
    ask(host.start(memory_budget=plan.least_bytes), "a", "b")
    with pytest.raises(OutOfMemoryError, match="outside the allocator"):
        host.start(memory_budget=plan.least_bytes - 10 * MIB)


@pytest.mark.parametrize(
    ("overhead_bytes", "free_bytes"),
    [(MIB, 4 * MIB), (24 * MIB, 20 * MIB)],
    ids=["our allocation fails", "the library's own fails"],
)
def test_a_load_evicts_when_the_card_is_fuller_than_the_ledger(
    host, gpu, overhead_bytes, free_bytes
):
    gpu.engine_overhead_bytes, gpu.neighbour_step_bytes = overhead_bytes, 0
    add_heavy(host, *"abcde")
    ask(host.start(load="on-demand"), *"abcd")
    leave_free(gpu, free_bytes)
    ask(host, "e")
    assert {"c", "d", "e"} <= loaded(host)
    assert "a" not in loaded(host)
    failures = gpu.out_of_memories
    ask(host, *"abcdeabcde")
    assert 0 < failures == gpu.out_of_memories  # it knows by now

    gpu.neighbour_bytes = 0
    ask(host, *"abcde")
    assert len(loaded(host)) == 5


def test_a_run_evicts_when_the_card_is_fuller_than_the_ledger(host, gpu):
    add_heavy(host, *"abc")
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    ask(host.start(load="on-demand"), *"abc")
    host.infer("m", x=rows(1))
    leave_free(gpu, MIB)
    assert_right(host.infer("m", x=rows(2048)), rows(2048))
    assert {"c", "m"} <= loaded(host)
    assert "a" not in loaded(host)


def test_a_run_evicts_when_the_library_itself_runs_out(host, gpu):
    add_heavy(host, *"abc")
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    ask(host.start(load="on-demand"), *"abc")
    host.infer("m", x=rows(1))
    leave_free(gpu, 0)
    gpu.enqueue_needs_bytes = 10 * MIB
    assert_right(host.infer("m", x=rows(1)), rows(1))
    assert {"c", "m"} <= loaded(host)


def test_with_nothing_to_evict_a_full_card_is_a_503_that_says_so(host, gpu):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start().infer("m", x=rows(1))
    leave_free(gpu, 3 * MIB)
    with pytest.raises(UnavailableError, match="Another process may have taken it"):
        host.infer("m", x=rows(2048))
    assert_right(host.infer("m", x=rows(1)), rows(1))
    gpu.neighbour_bytes = 0
    assert_right(host.infer("m", x=rows(2048)), rows(2048))


def test_a_device_that_is_lost_while_full_still_answers_and_stops_the_server(host, gpu):
    gpu.has_nvml = False  # so its free memory is read through CUDA, which fails too
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start(streams=1).infer("m", x=rows(1))
    leave_free(gpu, 0)
    with pytest.raises(UnavailableError):
        host.infer("m", x=rows(2048))
    gpu.fault(700)
    with pytest.raises(UnavailableError):
        host.infer("m", x=rows(2048))
    assert isinstance(host.device.failure, DeviceLostError)


def test_mixed_traffic_is_answered_rightly_while_a_neighbour_comes_and_goes(host, gpu):
    gpu.fail_every, gpu.total_bytes = 101, 256 * MIB
    add_heavy(host, *"abc")
    for strategy in Strategy:
        host.add(strategy, two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE, contexts=2)
    host.start(streams=3, load="on-demand")
    for neighbour_mib in (0, 130, 20, 135, 0):
        ask(host, *"abc")
        host.device.trim()  # so that the traffic has to allocate, whatever it left before
        gpu.neighbour_bytes = min(neighbour_mib * MIB, gpu.cards[0].free_bytes)
        send_mixed_traffic(host, list(Strategy), count=24)
    assert gpu.out_of_memories > 0


def test_tensorrt_may_allocate_on_its_own_thread_while_two_calls_are_under_way(host, gpu):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    allocator = host.start().model("m").engine._allocator
    from trtserve.backends.tensorrt.allocator import Draw  # it needs the library bound

    gpu.first_enqueue_bytes, gpu.allocates_on_own_thread = 3 * MIB, True
    allocator.begin_draw(Draw(None, {}, Kind.CONTEXT))  # as another stream's call would
    before = host.memory("m").by_kind[Kind.CONTEXT]
    assert_right(host.infer("m", x=rows(1)), rows(1))
    allocator.end_draw()
    assert host.memory("m").by_kind[Kind.CONTEXT] == before + 3 * MIB


@pytest.mark.parametrize("load", ["all", "on-demand"])
def test_slow_loads_are_not_refused_for_each_others_overhead(host, gpu, monkeypatch, load):
    monkeypatch.setattr("trtserve.repository.pacing.load_width", lambda: 4)
    monkeypatch.setattr("trtserve.repository.loader._TURN_PATIENCE_S", 0)  # as if each were slow
    gpu.engine_overhead_bytes = 30 * MIB
    for name in "abcd":
        host.add(name, two_layers(), profiles=SMALL_AND_LARGE)
    (plan,) = host.plans(load=load)
    host.start(memory_budget=plan.least_bytes + plan.margin_bytes, load=load)
    requests = [(name, {"x": rows(2048)}) for name in "abcd" * 2]
    assert [each for each in host.at_once(requests) if isinstance(each, Exception)] == []


def test_the_wait_for_a_turn_does_not_count_against_the_load_timeout(host):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    device = host.start().device

    def load():
        cancellation.begin_step("the step before")
        with taking_turns(device, patience_s=2):
            return device.overlaps.is_under_way

    with device.load_turn:  # as a slow load of another model would
        assert cancellation.Task(step_limit_ns=10**9).run(load)

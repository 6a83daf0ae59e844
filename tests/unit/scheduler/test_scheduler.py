"""The dispatcher stepped by hand, with real engines and no threads."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.harness import write_model
from trtserve.backends.contract import ShortOfMemoryError
from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
from trtserve.config.server import ServerConfig
from trtserve.errors import OutOfMemoryError
from trtserve.executor.executor import Device
from trtserve.executor.run import execute
from trtserve.profiler import trials
from trtserve.repository.discovery.catalog import Catalog
from trtserve.repository.repository import Repository
from trtserve.scheduler.requests import Request
from trtserve.scheduler.scheduler import Dispatcher, Job, Refusal
from trtserve.spec import costs

MIB = 1 << 20
# A row is 1 MiB in, and 1 MiB of activations.
WIDTH = MIB // 4
NEGATE = f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{y = Neg(x)}}"
UP_TO_FOUR = {"profiles": [{"dims": {"N": [1, 1, 4]}}]}
ALONE = UP_TO_FOUR | {"batching": {"enabled": False}}


class Bench:
    def __init__(self, folder, budget_bytes, graph, configs, **policy):
        for name, config in configs.items():
            write_model(folder, name, graph, config)
        settings = ServerConfig(
            cache_dir=folder / ".cache",
            memory_budget=budget_bytes,
            device={"kind": "cpu", "stream_count": 3},
        )
        self.device = Device(OnnxRuntimeBackend(settings.device), settings)
        self.repository = Repository(
            Catalog([str(folder)], settings, None).read_each(), settings, [self.device]
        )
        self.budget = self.device.budget
        # Not the device's own, which its streams would take from.
        self.dispatcher = Dispatcher(self.budget, stream_count=3, graph_count=1, **policy)
        self.clock_ns = 0

    def submit(self, name, rows=1):
        model, inputs = (
            self.repository.entries[name].loaded(None),
            {"x": np.ones((rows, WIDTH), "f")},
        )
        self.clock_ns += 1
        request = Request(inputs, self.clock_ns, reply=None, fit=model.fitter.fit(inputs))
        self.dispatcher.submit(model, request)
        return request

    def next(self, stream=0):
        return self.dispatcher.next_job(stream, self.clock_ns)

    def finish(self, job):
        result = execute(job, self.budget.ledger, self.dispatcher.pool, self.dispatcher.buffers)
        self.dispatcher.release(job, result, now_s=0)
        return job.batch.requests

    def close(self):
        self.dispatcher.trim()
        for entry in self.repository.entries.values():
            for model in entry.unpublish():
                model.close()
        self.repository.close()
        self.device.close()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "_SHORT_RUN_NS", 10**12)  # so that no timing decides a batch
    benches = []

    def start(budget_bytes=100 * MIB, graph=NEGATE, policy=(), **configs):
        benches.append(Bench(tmp_path, budget_bytes, graph, configs, **dict(policy)))
        benches[0].repository.start().result()
        return benches[0]

    yield start
    with closing(benches[0]):
        budget = benches[0].budget
    assert budget.free_bytes == budget.limit_bytes
    assert budget.ledger.device.committed.now == budget.ledger.device.requested.now == 0


def test_a_batch_takes_what_is_queued_in_order_up_to_its_profile(bench):
    bench = bench(m=UP_TO_FOUR)
    requests = [bench.submit("m", rows) for rows in (1, 2, 2, 1)]
    assert bench.finish(bench.next()) == requests[:2]
    assert bench.finish(bench.next()) == requests[2:]
    assert bench.next() is None


def test_a_batch_never_lands_in_a_gap_between_profiles(bench):
    bench = bench(m={"profiles": [{"dims": {"N": [1, 1, 2]}}, {"dims": {"N": [4, 4, 8]}}]})
    requests = [bench.submit("m") for _ in range(11)]
    batches = [bench.finish(bench.next()) for _ in range(3)]
    assert batches == [requests[:8], requests[8:10], requests[10:]]


def test_a_flooded_model_does_not_starve_another(bench):
    bench = bench(flooded=ALONE, quiet=ALONE)
    flood = [bench.submit("flooded") for _ in range(5)]
    quiet = bench.submit("quiet")
    assert [bench.finish(bench.next()) for _ in range(3)] == [[flood[0]], [quiet], [flood[1]]]


def test_contexts_bound_a_model_but_not_its_neighbour(bench):
    bench = bench(single=ALONE | {"contexts": 1}, other=ALONE)
    _, second = bench.submit("single"), bench.submit("single")
    running = bench.next(0)
    assert bench.next(1) is None
    other = bench.submit("other")
    assert bench.finish(bench.next(1)) == [other]
    bench.finish(running)
    assert bench.finish(bench.next(1)) == [second]


def test_max_delay_holds_a_batch_until_it_is_due(bench):
    bench = bench(m=UP_TO_FOUR | {"batching": {"max_delay": "1us"}})
    request = bench.submit("m")
    assert bench.next() is None
    assert bench.dispatcher.due_ns == request.arrived_ns + 1000
    bench.clock_ns = bench.dispatcher.due_ns
    assert bench.finish(bench.next()) == [request]


def test_a_batch_waits_for_memory_holding_nothing_and_is_not_overtaken(bench):
    bench = bench(9 * MIB, a=ALONE, b=ALONE)
    bench.submit("a")
    running = bench.next(0)
    free_bytes = bench.budget.free_bytes
    large, small = bench.submit("b", rows=4), bench.submit("a")
    assert bench.next(1) is None
    assert bench.next(2) is None
    assert (bench.budget.free_bytes, bench.dispatcher.memory_waits) == (free_bytes, 1)

    bench.finish(running)
    # Stream 1 gets the room by trimming the idle blocks of stream 0.
    assert bench.finish(bench.next(1)) == [large]
    assert bench.finish(bench.next(1)) == [small]


def test_a_batch_that_cannot_fit_is_split_and_only_a_request_is_refused(bench):
    bench = bench(8 * MIB, m={})
    small, huge = bench.submit("m"), bench.submit("m", rows=9)
    job, refusal = bench.next(0), bench.next(1)
    assert isinstance(job, Job)
    assert isinstance(refusal, Refusal)
    assert (bench.finish(job), refusal.request) == ([small], huge)


def test_requests_of_a_split_batch_still_count_as_queued_and_can_expire(bench):
    bench = bench(m={})
    bench.budget.withhold(92 * MIB)  # after the load, whose trials then had room for the batch
    _, huge = bench.submit("m"), bench.submit("m", rows=7)
    job = bench.next()
    bench.budget.withhold(0)
    assert job.model.queue.retry_count == 1
    assert bench.dispatcher.withdraw(job.model, huge)
    assert (job.model.queue.retry_count, bool(bench.dispatcher.turns)) == (0, False)
    bench.finish(job)


def test_a_switch_that_does_not_fit_waits_for_the_context_that_has_switched(bench):
    profiles = [{"dims": {"N": 1}}, {"dims": {"N": 4}}]
    bench = bench(
        12 * MIB, m={"strategy": "on_profile_change", "contexts": 2, "profiles": profiles}
    )
    bench.submit("m", rows=4)
    bench.finish(bench.next(0))
    _, second = bench.submit("m", rows=4), bench.submit("m", rows=4)
    running = bench.next(0)
    assert bench.next(1) is None
    bench.finish(running)
    assert bench.finish(bench.next(1)) == [second]


def test_a_model_whose_context_comes_free_does_not_overtake_a_wait_for_memory(bench):
    bench = bench(9 * MIB, a=ALONE | {"contexts": 1}, b=ALONE)
    bench.submit("a"), bench.submit("a")
    running = bench.next(0)
    large = bench.submit("b", rows=4)
    assert bench.next(1) is None
    bench.finish(running)
    assert bench.finish(bench.next(0)) == [large]


def test_a_model_that_never_ends_on_made_up_input_still_loads(bench, monkeypatch):
    monkeypatch.setattr(trials, "TIME_LIMIT_S", 0.05)
    squares_until_small = """g (float[N] x) => (float[N] y) <bool go = {1}, float small = {0.01}> {
        y = Loop("", go, x)<body = b (int64 i, bool c, float[N] a) => (bool more, float[N] square) {
            square = Mul(a, a)
            most = ReduceMax<keepdims=0>(square) more = Greater(most, small)}>}"""
    batching = bench(graph=squares_until_small, m={}).repository.entries["m"].loaded(None).batching
    assert not batching.enabled
    assert "didn't end within" in batching.reason


def test_a_context_can_always_go_back_to_the_block_that_it_was_loaded_with(bench):
    """Four rows fit only if the block for one row is gone first."""
    profiles = [{"dims": {"N": 4}}, {"dims": {"N": 1}}]
    config = {"strategy": "on_profile_change", "contexts": 1, "profiles": profiles}
    bench = bench(17 * MIB // 2, m=config)
    for rows in (1, 4, 1, 4):
        request = bench.submit("m", rows)
        assert bench.finish(bench.next()) == [request]


def test_steady_traffic_keeps_its_blocks(bench):
    bench = bench(m=ALONE)
    reserved = []
    for rows in (4, 1, 4, 2):
        bench.submit("m", rows)
        job = bench.next()
        reserved.append(job.reservation.left_bytes)
        bench.finish(job)
    assert reserved[0] > 8 * MIB
    assert reserved[1:] == [0, 0, 0]


@pytest.mark.parametrize(
    ("config", "purpose"),
    [
        ({"profiles": [{"dims": {"N": [1, 1, 10**6]}}]}, "profile '0' at its largest shapes"),
        (UP_TO_FOUR | {"strategy": "static", "contexts": 3}, "holding 12.0 MiB of contexts"),
    ],
)
def test_a_load_that_does_not_fit_leaves_nothing_held(bench, config, purpose):
    with pytest.raises(OutOfMemoryError, match=purpose):
        bench(10 * MIB, m=config)


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_batch_shrinks_to_what_is_free_or_else_waits(bench, shrinks):
    bench = bench(13 * MIB, policy={"shrinks_batches": shrinks}, large=ALONE, m=UP_TO_FOUR)
    bench.submit("large", rows=4)
    running = bench.next(0)
    requests = [bench.submit("m") for _ in range(4)]
    part = bench.next(1)
    assert (part and part.batch.requests) == (requests[:2] if shrinks else None)
    assert bench.dispatcher.memory_waits == (not shrinks)
    bench.finish(running)
    done = bench.finish(part) if part else []
    assert done + bench.finish(bench.next(0)) == requests


def test_the_rest_of_a_shrunken_retry_keeps_its_place(bench):
    bench = bench(13 * MIB, policy={"shrinks_batches": True}, large=ALONE, m=UP_TO_FOUR)
    requests = [bench.submit("m") for _ in range(5)]
    outgrown = bench.next(0)
    with outgrown.reservation:
        bench.dispatcher.release(outgrown, None, now_s=0)
    bench.submit("large", rows=4)
    bench.dispatcher.withdraw(outgrown.model, requests.pop())
    running = bench.next(0)
    bench.dispatcher.retry(outgrown, ShortOfMemoryError(4 * MIB))
    requests.append(bench.submit("m"))
    assert bench.finish(bench.next(1)) == requests[:2]
    bench.finish(running)
    assert bench.finish(bench.next(0)) == requests[2:]
    assert (outgrown.model.queue.depth, outgrown.model.queue.retry_count) == (0, 0)


def test_a_run_waits_for_a_full_pool_and_a_larger_one_is_refused(bench):
    bench = bench(policy={"pool_limit_bytes": 5 * MIB}, m=ALONE, open={})
    bench.submit("m", rows=4)
    bench.submit("m", rows=3)
    running = bench.next(0)
    assert bench.next(1) is None
    bench.finish(running)
    bench.finish(bench.next(1))
    assert sum(map(bench.dispatcher.pool.size_bytes, range(3))) <= 5 * MIB

    bench.submit("open", rows=6)
    job = bench.next(0)
    with pytest.raises(ShortOfMemoryError) as raised:
        bench.finish(job)
    bench.dispatcher.release(job, None, now_s=0)
    bench.dispatcher.retry(job, raised.value)
    assert "Raise device.memory_pool_size" in str(bench.next(0).error)

"""The scheduler, stepped by hand. There is no backend, thread or repository here."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from trtserve.backends.contract import Need, RunResult, ShortOfMemoryError
from trtserve.compiler.validation import Fitter
from trtserve.config.model import ModelConfig
from trtserve.memory.budget import Budget
from trtserve.memory.ledger import Account, Kind
from trtserve.profiler.needs import ProfileSizes, RunNeeds
from trtserve.scheduler.decisions import Free, Job, Refusal
from trtserve.scheduler.model import ScheduledModel
from trtserve.scheduler.requests import Request
from trtserve.scheduler.scheduler import Scheduler
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import Axis, Signature, TensorSpec

MIB, MS = 1 << 20, 1_000_000
X = TensorSpec("x", "FP32", (Axis(name="N", size=None),))
UP_TO_FOUR = {"profiles": [{"dims": {"N": [1, 1, 4]}}]}
ALONE = UP_TO_FOUR | {"batching": {"enabled": False}}
OPEN_ROWS = 4  # of the largest run that a model with no profiles has made
# A row takes 1 MiB of I/O, and 1 MiB of activations.
SIZES = SimpleNamespace(
    replays=False,
    context_state_bytes=0,
    creation_bytes=lambda strategy, profile: 0,
    io_bytes=lambda shapes: shapes[0][1][0] * MIB,
)


class Addresses:
    """An allocator that only hands out numbers."""

    def __init__(self):
        self.in_use, self._next = set(), itertools.count(1)

    def allocate(self, size_bytes):
        self.in_use.add(address := next(self._next))
        return address

    def free(self, address):
        self.in_use.remove(address)


class Bench:
    """It plays the executor's part, and checks that the scheduler itself frees nothing."""

    def __init__(self, budget_bytes, configs, **policy):
        self.budget = Budget(budget_bytes, Addresses())
        self.scheduler = Scheduler(self.budget, stream_count=3, graph_count=1, **policy)
        self.models, self.fitters, self.freed, self.clock_ns = {}, {}, [], 0
        for name, config in configs.items():
            self._load(name, config)

    def submit(self, name, rows=1):
        self.clock_ns += 1
        request = Request({}, self.clock_ns, fit=self.fitters[name].fit({"x": np.empty(rows, "f")}))
        self.scheduler.submit(self.models[name], request)
        return request

    def decide(self, stream=0):
        in_use = set(self.budget.allocator.in_use)
        decision = self.scheduler.schedule(stream, self.clock_ns)
        assert self.budget.allocator.in_use == in_use
        return decision

    def next(self, stream=0):
        """The next decision that isn't a free."""
        while isinstance(decision := self.decide(stream), Free):
            self.free(decision)
        return decision

    def free(self, *frees):
        for free in frees:
            for block in [free.block] if free.block else getattr(free.context, "blocks", ()):
                block.free()
            self.freed.append(free.size_bytes)
            self.scheduler.memory.finish(free)

    def finish(self, job, run_ms=0):
        job.run_ns = run_ms * MS
        memory, sizes, slot, size_bytes = (
            self.scheduler.memory,
            job.sizes,
            job.slot,
            job.batch.rows * MIB,
        )
        with job.reservation as room:
            memory.buffers.block(job.stream, sizes.io_bytes, room)
            if sizes.lease_bytes:
                memory.pool.block(job.stream, sizes.lease_bytes, room)
            if slot.context is None or slot.block_bytes != sizes.own_block_bytes:
                self._give_context(slot, sizes.own_block_bytes, room)
            slot.profile = job.batch.profile
        if max(memory.pool.size_bytes(job.stream), sizes.own_block_bytes) < size_bytes:
            raise ShortOfMemoryError(size_bytes)
        result = RunResult({}, Need(size_bytes, size_bytes), size_bytes)
        assert self.scheduler.release(job, result, now_s=0) is None
        return job.batch.requests

    def close(self):
        self.free(*self.scheduler.trim())
        for slot in (slot for model in self.models.values() for slot in model.slots):
            self._give_context(slot, 0, None)

    def _load(self, name, written):
        config, profiles, sizes = ModelConfig.model_validate(written), [], []
        strategy = config.strategy or Strategy.USER_MANAGED
        for each in written.get("profiles", [None]):
            rows = each and each["dims"]["N"]
            bounds = rows and AxisRange(*(rows if isinstance(rows, list) else [rows] * 3))
            profiles.append(Profile(str(len(profiles)), strategy, {"x": (bounds,)}))
            most = bounds.max if bounds else OPEN_ROWS
            sizes.append(ProfileSizes(bounds and most * MIB, most * MIB, most, most * MIB))
        block_bytes = [each.block_bytes for each in sizes]
        fitter = self.fitters[name] = Fitter(Signature((X,), (X,)), profiles, block_bytes, 32)
        model = self.models[name] = ScheduledModel(
            name,
            config,
            profiles,
            SIZES,
            RunNeeds(sizes, are_told=False),
            Account(self.budget.ledger.device),
            fitter.choose_profile,
            stream_count=3,
            has_slow_setup=False,
        )
        model.merges_requests = config.batching.enabled is not False
        for slot in model.slots:
            if slot.load_block_bytes is not None:
                with self.budget.reserve(slot.load_block_bytes, model.account) as room:
                    self._give_context(slot, slot.load_block_bytes, room)

    @staticmethod
    def _give_context(slot, block_bytes, room):
        """Makes the new block before it frees the old, as TensorRT may."""
        old = slot.context.blocks if slot.context else []
        blocks = [room.allocate(block_bytes, Kind.ACTIVATION)] if block_bytes else []
        slot.context = SimpleNamespace(blocks=blocks, block_bytes=block_bytes)
        for block in old:
            block.free()


@pytest.fixture
def bench():
    benches = []

    def start(budget_bytes=100 * MIB, policy=(), **configs):
        benches.append(Bench(budget_bytes, configs, **dict(policy)))
        return benches[0]

    yield start
    benches[0].close()
    budget = benches[0].budget
    assert (budget.free_bytes, budget.allocator.in_use) == (budget.limit_bytes, set())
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


def run_for(bench, times_ms, count):
    """Keeps each model's queue full on one stream, and returns the time that each has had."""
    used_ms = dict.fromkeys(times_ms, 0)
    for _ in range(count):
        for name in times_ms:
            while bench.models[name].queue.depth < 2:
                bench.submit(name)
        name = (job := bench.next()).model.name
        bench.finish(job, times_ms[name])
        used_ms[name] += times_ms[name]
    return used_ms


def test_busy_models_get_equal_time_and_none_saves_any_up(bench):
    bench = bench(slow=ALONE, quick=ALONE)
    assert run_for(bench, {"slow": 100}, 50) == {"slow": 5000}
    used_ms = run_for(bench, {"slow": 100, "quick": 1}, 505)
    assert abs(used_ms["slow"] - used_ms["quick"]) <= 100


def test_nor_does_one_whose_requests_always_wait_for_their_batch_to_fill(bench):
    bench = bench(busy=ALONE, light=UP_TO_FOUR | {"batching": {"max_delay": "1s"}})
    bench.submit("light")
    run_for(bench, {"busy": 10}, 100)
    bench.clock_ns += 1000 * MS
    bench.models["light"].is_draining = True
    used_ms = run_for(bench, {"busy": 10, "light": 10}, 20)
    assert abs(used_ms["busy"] - used_ms["light"]) <= 20


EXPRESS = 3


@pytest.fixture
def crowded(bench):
    """Returns a bench whose three streams are all in runs of `slow`, which took so long before."""

    def start(slow_ms, other_ms, budget_bytes=100 * MIB, other=ALONE):
        own = bench(budget_bytes, {"has_express": True}, slow=ALONE, other=other)
        for name, run_ms in (("slow", slow_ms), ("other", other_ms)):
            own.submit(name)
            own.finish(own.next(), run_ms)
        for _ in range(4):
            own.submit("slow")
        jobs.extend((own, own.next(stream)) for stream in range(3))
        assert own.next(EXPRESS) is None  # it isn't for the model that has the others
        return own

    jobs = []
    yield start
    for own, job in jobs:
        own.finish(job)


def test_a_short_run_passes_long_ones_on_the_express_stream(crowded):
    bench = crowded(1000, 100)
    request = bench.submit("other")
    assert bench.finish(bench.next(EXPRESS)) == [request]


def test_it_never_takes_half_of_a_retry(crowded):
    bench = crowded(1000, 1, other=UP_TO_FOUR)
    bench.submit("other"), bench.submit("other")
    queue = bench.models["other"].queue
    queue.take(batch := next(iter(queue.candidates(merge=True))))
    queue.retry(batch, Need())
    assert (bench.next(EXPRESS), queue.retry_count) == (None, 2)


def test_runs_that_outlast_their_guess_open_the_express_stream(crowded):
    bench = crowded(1, 1)
    request = bench.submit("other")
    for _ in range(2):
        assert bench.next(EXPRESS) is None
        bench.clock_ns = bench.scheduler.due_ns
    assert bench.finish(bench.next(EXPRESS)) == [request]


@pytest.mark.parametrize(
    ("other_ms", "rows", "budget_mib"), [(101, 1, 100), (1, 9, 100), (1, 1, 7)]
)
def test_it_takes_no_run_that_is_long_or_large_or_has_no_room(crowded, other_ms, rows, budget_mib):
    other = {"profiles": [{"dims": {"N": 1}}, {"dims": {"N": 9}}]}
    bench = crowded(1000, other_ms, budget_mib * MIB, other)
    bench.submit("other", rows)
    assert (bench.next(EXPRESS), bench.freed) == (None, [])
    assert not bench.scheduler.is_short_of_memory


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
    assert bench.scheduler.due_ns == request.arrived_ns + 1000
    bench.clock_ns = bench.scheduler.due_ns
    assert bench.finish(bench.next()) == [request]


def test_a_batch_waits_for_memory_holding_nothing_and_is_not_overtaken(bench):
    bench = bench(9 * MIB, a=ALONE, b=ALONE)
    bench.submit("a")
    running = bench.next(0)
    free_bytes = bench.budget.free_bytes
    large, small = bench.submit("b", rows=4), bench.submit("a")
    assert bench.next(1) is None
    assert bench.next(2) is None
    assert (bench.budget.free_bytes, bench.scheduler.memory_waits) == (free_bytes, 1)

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
    assert bench.scheduler.withdraw(job.model, huge)
    assert (job.model.queue.retry_count, bool(bench.scheduler.turns)) == (0, False)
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
    assert reserved[0] == 8 * MIB
    assert reserved[1:] == [0, 0, 0]


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_batch_shrinks_to_what_is_free_or_else_waits(bench, shrinks):
    bench = bench(13 * MIB, policy={"shrinks_batches": shrinks}, large=ALONE, m=UP_TO_FOUR)
    bench.submit("large", rows=4)
    running = bench.next(0)
    requests = [bench.submit("m") for _ in range(4)]
    part = bench.next(1)
    assert (part and part.batch.requests) == (requests[:2] if shrinks else None)
    assert bench.scheduler.memory_waits == (not shrinks)
    bench.finish(running)
    done = bench.finish(part) if part else []
    assert done + bench.finish(bench.next(0)) == requests


def test_the_rest_of_a_shrunken_retry_keeps_its_place(bench):
    bench = bench(13 * MIB, policy={"shrinks_batches": True}, large=ALONE, m=UP_TO_FOUR)
    requests = [bench.submit("m") for _ in range(5)]
    outgrown = bench.next(0)
    with outgrown.reservation:
        bench.scheduler.release(outgrown, None, now_s=0)
    bench.submit("large", rows=4)
    bench.scheduler.withdraw(outgrown.model, requests.pop())
    running = bench.next(0)
    bench.scheduler.retry(outgrown, ShortOfMemoryError(4 * MIB))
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
    assert sum(map(bench.scheduler.memory.pool.size_bytes, range(3))) <= 5 * MIB

    bench.submit("open", rows=6)
    job = bench.next(0)
    with pytest.raises(ShortOfMemoryError) as raised:
        bench.finish(job)
    bench.scheduler.release(job, None, now_s=0)
    bench.scheduler.retry(job, raised.value)
    assert "Raise device.memory_pool_size" in str(bench.next(0).error)


def test_what_must_go_is_handed_out_one_thing_at_a_time(bench):
    bench = bench(9 * MIB, a=ALONE, b=ALONE | {"strategy": "on_profile_change", "contexts": 1})
    bench.submit("a", rows=2)
    bench.finish(bench.next(0))
    large = bench.submit("b", rows=4)
    free = bench.decide(1)
    assert (type(free), free.size_bytes, free.block.kind) == (Free, 2 * MIB, Kind.ACTIVATION)
    assert bench.decide(2) is None  # it doesn't free more while that one is under way
    bench.free(free)
    assert bench.finish(bench.decide(2)) == [large]
    assert bench.scheduler.memory_waits == 0


def test_steady_traffic_runs_while_something_is_being_freed(bench):
    bench = bench(m=ALONE)
    bench.submit("m"), bench.submit("m")
    first, second = bench.next(0), bench.next(1)
    bench.finish(first)
    frees = bench.scheduler.trim()
    bench.finish(second)
    request = bench.submit("m")
    assert bench.finish(bench.decide(1)) == [request]
    bench.free(*frees)
    assert bench.freed == [MIB, MIB]


def test_a_load_is_told_what_to_free_and_then_gets_its_room(bench):
    bench = bench(10 * MIB, m=ALONE)
    bench.submit("m", rows=4)
    job, ask = bench.next(), (bench.budget.ledger.device, "a load", 5 * MIB, 0)
    assert bench.scheduler.reserve_for_load(*ask) == []
    bench.finish(job)
    bench.free(*bench.scheduler.reserve_for_load(*ask))
    with bench.scheduler.reserve_for_load(*ask) as room:
        assert (room.left_bytes, bench.freed) == (5 * MIB, [4 * MIB])


def test_an_interrupted_context_is_handed_out_to_be_closed(bench):
    bench = bench(m=UP_TO_FOUR | {"strategy": "static", "contexts": 1})
    bench.submit("m")
    job = bench.next()
    context, job.is_interrupted = job.slot.context, True
    with job.reservation:
        free = bench.scheduler.release(job, None, now_s=0)
    assert (free.context, job.slot.context) == (context, None)
    bench.free(free)
    request = bench.submit("m")
    assert bench.finish(bench.next()) == [request]

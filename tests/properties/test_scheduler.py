"""The pool and the budget, under any order of steps. The engines are real, the streams are not."""

import sys
from contextlib import ExitStack, closing
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import reject
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.properties import (
    DEVICES,
    MOST_ROWS,
    ROW_BYTES,
    SWITCHES,
    check_books,
    check_headroom,
    gain_of,
    inputs_for,
    open_site,
    seeded,
    specs,
)
from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import DeviceError, OutOfMemoryError
from trtserve.executor.run import execute, split_outputs
from trtserve.memory.budget import whole_pages
from trtserve.memory.ledger import Kind
from trtserve.scheduler.decisions import Free, Job, Refusal
from trtserve.scheduler.requests import Request
from trtserve.scheduler.scheduler import Scheduler

ANY = st.integers(0, 11)  # which one, of however many there are
SPARE_ROWS = st.sampled_from([999, 0, 0, 4, 10, 60])  # in the budget, above the least


def pick(items, index):
    return list(items)[index % len(items)]


class Streams(RuleBasedStateMachine):
    def __init__(self, site, device):
        super().__init__()
        self.site, self.device, self.undo = site, device, ExitStack()
        self.scheduler = self.load = None
        self.clock_ns = 0
        self.open = []  # accepted, and not yet ended
        self.outcomes = {}  # by stream: of jobs that have been executed, and not yet released
        self.in_use = {}  # by stream: the blocks of its run
        self.freeing = {}  # by stream: what it has been told to free, and hasn't yet
        self.may_free = True  # False while the scheduler decides
        self.waiting = {}  # requests that wait for memory, and since when

    @initialize(data=st.data(), streams=st.integers(2, 3), spare=SPARE_ROWS, shrinks=st.booleans())
    def start(self, data, streams, spare, shrinks):
        drawn = data.draw(st.lists(specs(self.device), min_size=2, max_size=3))
        self.specs, self.streams = dict(zip("abc", drawn, strict=False)), range(streams)
        self.site.put_only(self.specs)
        if self.site.gpu:
            self.site.gpu.switch = data.draw(st.sampled_from(SWITCHES))
        self.plan = self.site.plan(streams, graphs=2)
        budget_bytes = self.plan.least_bytes + spare * ROW_BYTES
        try:
            self.site.start(streams, memory_budget=budget_bytes)
        except OutOfMemoryError:  # a library may keep more than the plan can know of
            reject()
        self.models = [self.site.model(name) for name in self.specs]
        self.budget = self.site.device.budget
        pool_bytes = data.draw(st.sampled_from([None, None, 1, 1.5]))  # in largest leases
        pool_bytes = pool_bytes and whole_pages(int(pool_bytes * self.plan.least_pool_bytes))
        # Not the device's own, which its streams would take from.
        self.scheduler = Scheduler(self.budget, streams, 2, pool_bytes, shrinks_batches=shrinks)
        self.undo.enter_context(self.site.backend.stream())
        self.undo.callback(self.let_go)
        self.watch(type(self.models[0].groups[0].slots[0].context), self.budget.allocator)

    def watch(self, context_type, allocator):
        real_run, real_free = context_type.run, allocator.free

        def run(context, shapes, parts, io, lease, reservation, wanted):
            self.the_books_balance()  # with the leases entered
            result = real_run(context, shapes, parts, io, lease, reservation, wanted)
            # A lease that isn't kept ends with its run, before the job is released.
            blocks = [io, *context.blocks, *([lease] if lease and lease.kept else [])]
            self.in_use[self.executing] = [(each.address, each.size_bytes) for each in blocks]
            return result

        def free(address):
            assert self.may_free
            assert all(address != start for run in self.in_use.values() for start, _ in run)
            real_free(address)

        self.undo.enter_context(patch.object(context_type, "run", run))
        self.undo.enter_context(patch.object(allocator, "free", free))

    @rule(index=ANY, sizes=st.lists(st.integers(1, MOST_ROWS), min_size=1, max_size=4), far=ANY)
    def submit(self, index, sizes, far):
        model = pick(self.models, index)
        if len(model.profiles) > 1:  # its batch may grow into a profile whose contexts are busy
            self.restart_waits(model)
        for rows in sizes:
            self.clock_ns += 1
            more = far if self.is_open(model) else 0
            inputs = inputs_for(self.clock_ns, rows * (1 + more))
            request = Request(inputs, self.clock_ns, fit=model.fitter.fit(inputs))
            self.open.append(request)
            self.scheduler.submit(model, request)

    @rule(index=ANY)
    def withdraw(self, index):
        each = self.open and pick(self.open, index)
        if each and self.scheduler.withdraw(self.model_of(each), each):
            assert all(each not in job.batch.requests for job in self.scheduler.jobs.values())
            self.end(each)
            self.restart_waits(self.model_of(each))

    @rule(indexes=st.lists(ANY, min_size=1, max_size=8))
    def step_streams(self, indexes):
        for index in indexes:
            self.step(pick(self.streams, index))

    @rule(index=ANY, stride=st.integers(0, 1), rows=st.sampled_from([MOST_ROWS, 1, 3]), rounds=ANY)
    def keep_all_streams_busy_then_trim(self, index, stride, rows, rounds):
        """With one model or with each in turn. Random steps seldom crowd a device like this."""
        for stream in list(self.streams) * (2 + rounds // 2):
            if stream not in self.scheduler.jobs and stream not in self.freeing:
                self.submit(index := index + stride, [rows], far=0)
            self.step(stream)
        self.trim()

    @rule(index=ANY)
    def another_process_takes_the_memory(self, index):
        stream, error = pick(self.streams, index), OutOfMemoryError("taken")
        if self.device == "cpu" and stream in self.scheduler.jobs and stream not in self.outcomes:
            with patch.object(self.budget.allocator, "allocate", side_effect=error):
                self.execute(stream, OutOfMemoryError)

    @rule()
    def trim(self):
        free_bytes = self.budget.free_bytes
        assert self.free(self.scheduler.trim()) == self.budget.free_bytes - free_bytes
        if not (self.scheduler.jobs or self.load or self.freeing):
            assert self.budget.free_bytes == self.scheduler.memory.room_bytes()

    @rule(least=st.integers(0, 40), more=st.sampled_from([0, 100]))
    def start_or_end_a_load(self, least, more):
        if self.load:
            return self.end_load()
        room_bytes, sizes = self.scheduler.memory.room_bytes(), (least, least + more)
        least_bytes, wanted_bytes = (rows * ROW_BYTES for rows in sizes)
        arguments = self.budget.ledger.device, "a load", least_bytes, wanted_bytes
        if least_bytes > room_bytes and not self.freeing:
            with pytest.raises(OutOfMemoryError):
                self.scheduler.reserve_for_load(*arguments)
            return None
        while isinstance(load := self.scheduler.reserve_for_load(*arguments), list) and load:
            self.free(load)
        if load:
            self.load = load
            assert least_bytes <= load.left_bytes <= wanted_bytes
        else:
            assert self.scheduler.jobs or self.freeing, "it would wait, and nothing is under way"
        return None

    @invariant()
    def the_books_balance(self):
        jobs, committed_bytes = (
            self.scheduler.jobs.values(),
            self.budget.ledger.device.committed.now,
        )
        reservations = [job.reservation for job in jobs] + [self.load] * bool(self.load)
        sizes = [self.budget.free_bytes, committed_bytes, *(r.left_bytes for r in reservations)]
        assert min(sizes) >= 0
        assert sum(sizes) == self.budget.limit_bytes
        overhead_bytes = self.budget.ledger.device.by_kind[Kind.OVERHEAD]
        assert not self.site.gpu or self.site.gpu.used_bytes == committed_bytes - overhead_bytes
        pool = self.scheduler.memory.pool
        assert sum(map(pool.size_bytes, self.streams)) <= pool.limit_bytes
        check_books(self.budget, self.scheduler.memory, self.models)
        check_headroom(self.budget, self.scheduler.memory, self.models)

    @invariant()
    def running_jobs_share_nothing(self):
        jobs = self.scheduler.jobs.values()
        assert len({job.slot for job in jobs}) == len({job.place for job in jobs}) == len(jobs)
        spans = sorted(span for run in self.in_use.values() for span in run)
        assert all(start + size <= later for (start, size), (later, _) in pairwise(spans))
        assert sum(model.in_flight for model in self.models) == len(self.open)

    @invariant()
    def the_plan_covers_the_peak(self):
        """Here the streams really are all busy at once, which threads seldom manage."""
        if not self.site.gpu or self.site.gpu.switch != "never_shrinks":
            assert self.budget.ledger.device.committed.mark <= self.plan.total_bytes

    def teardown(self):
        with closing(self.site), self.undo:  # the site requires empty books
            if self.scheduler and not sys.exception():
                for index in range(len(self.models)):
                    self.all_work_ends()
                    self.submit(index, [MOST_ROWS] * len(self.streams), far=0)
                self.all_work_ends()
                self.the_plan_covers_the_peak()

    def all_work_ends(self):
        self.end_load()
        for _ in range(100 * len(self.open)):
            for stream in self.streams if self.open else ():
                self.step(stream)
        assert not self.open
        assert not self.scheduler.turns

    def let_go(self):
        """After a failure too, so that the next example starts clean."""
        self.end_load()
        for job in list(self.scheduler.jobs.values()):
            with job.reservation:
                self.scheduler.release(job, None, now_s=0)
        for model in self.models:
            model.queue.depth = model.queue.retry_count = 0
            self.free(self.scheduler.forget(model))
        self.free([*self.freeing.values(), *self.scheduler.trim()])

    def free(self, frees):
        for free in frees:
            if free.block:
                free.block.free()
            elif free.context:
                free.context.close()
            self.scheduler.memory.finish(free)
        return sum(each.size_bytes for each in frees)

    def step(self, stream):
        if stream in self.freeing:
            self.free([self.freeing.pop(stream)])
        elif stream not in self.scheduler.jobs:
            self.claim(stream)
        elif stream not in self.outcomes:
            self.execute(stream)
        else:
            self.release(stream)
        self.the_books_balance()
        self.running_jobs_share_nothing()

    def claim(self, stream):
        with patch.object(self, "may_free", False):
            work = self.scheduler.schedule(stream, self.clock_ns)
        if isinstance(work, Free):
            self.freeing[stream] = work
        elif isinstance(work, Refusal):
            assert self.is_open(work.model), work.error
            self.end(work.request)
        elif isinstance(work, Job):
            self.free([work.free] if work.free else [])
            since_ns = min(self.waiting.values(), default=self.clock_ns)
            assert work.batch.requests[0].arrived_ns <= since_ns, "it overtook a wait for memory"
            self.restart_waits(work.model)  # an older batch, such as a retry, uses up its turn
        elif self.open:
            assert self.scheduler.jobs or self.load or self.freeing, "nothing will wake the work"
            request = self.scheduler._waiting_for_memory
            # An open-ended model may lose its turn to a split or a refusal.
            if request in self.open and not self.is_open(self.model_of(request)):
                self.waiting.setdefault(request, self.clock_ns)

    def execute(self, stream, *failures):
        self.executing, job = stream, self.scheduler.jobs[stream]
        try:
            self.outcomes[stream] = execute(
                job, job.model, self.budget.ledger, self.scheduler.memory
            )
        except (ShortOfMemoryError, DeviceError, *failures) as error:
            self.outcomes[stream] = error.with_traceback(None)

    def release(self, stream):
        job, outcome = self.scheduler.jobs[stream], self.outcomes.pop(stream)
        self.in_use.pop(stream, None)
        result = outcome if isinstance(outcome, RunResult) else None
        self.scheduler.release(job, result, now_s=0)
        if isinstance(outcome, ShortOfMemoryError):
            self.scheduler.retry(job, outcome)
        elif result:
            shares = split_outputs(job.batch, result.outputs, None)
            for request, share in zip(job.batch.requests, shares, strict=True):
                assert gain_of(request.inputs, share) == self.specs[job.model.name].gain
                self.end(request)
        elif len(job.batch.requests) > 1:
            self.scheduler.retry_apart(job.model, job.batch)
        else:
            self.end(*job.batch.requests)

    def end(self, request):
        self.open.remove(request)
        self.waiting.pop(request, None)

    def restart_waits(self, model):
        self.waiting = {each: ns for each, ns in self.waiting.items() if each.model_id != model.id}

    def end_load(self):
        with self.load or ExitStack():
            self.load = None

    def model_of(self, request):
        return next(each for each in self.models if each.id == request.model_id)

    def is_open(self, model):
        return self.specs[model.name].kind == "open"


@pytest.mark.parametrize("device", DEVICES)
def test_any_order_of_steps_keeps_the_books_and_ends_all_work(device, tmp_path):
    with open_site(device, tmp_path) as site:
        run_state_machine_as_test(
            lambda: Streams(site, device), settings=seeded(35, stateful_step_count=20)
        )

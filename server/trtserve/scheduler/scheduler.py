"""Decides what an idle stream does next: run a batch, free memory, or refuse a request.

It only decides. It has no clock, thread or backend, and its executor holds a lock around each call.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from trtserve.backends.contract import RunResult, ShortOfMemoryError, Use
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Budget, Reservation
from trtserve.memory.ledger import Account
from trtserve.profiler.needs import least_after
from trtserve.scheduler.decisions import Decision, Free, Job, Refusal
from trtserve.scheduler.footprint import max_express_bytes
from trtserve.scheduler.memory_plan import MemoryPlan
from trtserve.scheduler.model import ScheduledModel, Slot
from trtserve.scheduler.requests import Batch, Request, shed, timed_out
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import InputShapes

_GraphKey = tuple[ScheduledModel, int, InputShapes]  # with the stream

_RUNS_BEFORE_OWN_CONTEXT = 2
# A context is replaced only once it has gone unused for this many runs for each that is kept.
# Otherwise, traffic of more shapes than there are places would make and close them all the time.
_IDLE_RUNS_PER_SLOT = 32
# The express stream takes a run once all others' runs are this long, and so many times its own.
_LONG_RUN_NS, _LONG_RUN_FACTOR = 5_000_000, 10
_CHARGED_NS = attrgetter("share.charged_ns")


@dataclass(frozen=True)
class Growth:
    """The run that last made the pool grow."""

    model: str
    profile: str
    time: float  # Unix time


class Scheduler:
    """Schedules one device's models onto its streams, within its memory budget."""

    def __init__(
        self,
        budget: Budget,
        stream_count: int,
        graph_count: int,
        pool_limit_bytes: int | None = None,
        *,
        shrinks_batches: bool = False,
        has_express: bool = False,
    ) -> None:
        self.budget = budget
        self.jobs: dict[int, Job] = {}  # those running, by stream
        # One more, for short runs while long ones occupy all the others.
        self.express_stream = stream_count if has_express else None
        self.memory = MemoryPlan(
            budget, self.jobs, stream_count + has_express, pool_limit_bytes, self.express_stream
        )
        self.turns: dict[ScheduledModel, None] = {}  # models with work; the first wins a tie
        self.due_ns: int | None = None  # after `schedule` found nothing: when to ask again
        self.pool_grown_by: Growth | None = None
        self.memory_waits = 0
        self.memory_refusals = 0
        self._shrinks_batches = shrinks_batches
        self._waiting_for_memory: Request | None = None  # the first of the last batch that did
        self._first: ScheduledModel | None = None  # whose batch is being found its memory
        self._charged_ns = 0  # the most that a model had been charged as its run began
        self._stream_count = stream_count
        self._graphs = _GraphSlots(graph_count, self.memory)

    @property
    def is_short_of_memory(self) -> bool:
        """Whether a batch is waiting for memory. Any thread may ask."""
        return self._waiting_for_memory is not None

    def submit(self, model: ScheduledModel, request: Request, *, is_accepted: bool = False) -> None:
        """Queues a request. Unless it `is_accepted` already, a full queue refuses it."""
        model.queue.add(request, is_accepted=is_accepted)
        request.model_id = model.id
        if request.arrived_ns > model.used_ns:
            model.used_ns = request.arrived_ns
        if model.share.charged_ns < self._charged_ns and model not in self.turns:
            model.share.charged_ns = self._charged_ns
        self.turns[model] = None

    def withdraw(self, model: ScheduledModel, request: Request) -> bool:
        """Takes a request out of its queue. Returns False if it isn't waiting there."""
        withdrawn = model.queue.withdraw(request)
        if not model.queue:
            self.turns.pop(model, None)
        return withdrawn

    def schedule(self, stream: int, now_ns: int) -> Decision | None:
        """Returns what the stream should do now, or None if it should sleep.

        The model that has used the least time goes first. No new work overtakes a batch that waits
        for memory, or small runs could starve a large one. Only a retry of its own model's does.
        """
        self.due_ns = None
        if self.memory.changes and self.memory.is_growing(stream):
            return None
        while found := self._next_ready(stream, now_ns):
            model, batch, slot = found
            # Its timer does this too, but the event loop may be late.
            for request in batch.requests:
                is_late = 0 < request.timeout_ns < now_ns - request.arrived_ns
                if is_late and not model.queue.is_retry(batch):
                    self.withdraw(model, request)
                    model.queue.expired_ns = now_ns
                    return Refusal(request, model, timed_out(request))
            if leaving := model.queue.next_to_shed(batch, now_ns):
                self.withdraw(model, leaving)
                return Refusal(leaving, model, shed(leaving, now_ns))
            if model.queue.defer_late(batch, now_ns):
                continue
            refusal = None
            try:
                work = self._claim(stream, model, batch, slot)
            except OutOfMemoryError as error:
                work, refusal = None, error.with_traceback(None)
            if work is None and not self.memory.changes:
                work = self._claim_part(stream, model, batch)
            if isinstance(work, Job):
                self._start(work, now_ns)
                return work
            if stream == self.express_stream:
                return work  # it never waits for memory, and refuses nothing for the want of it
            if work or refusal is None:
                self._wait(model, batch)
                return work
            self._take(model, batch)
            if len(batch.requests) == 1:
                (request,) = batch.requests
                request.least, request.needed_bytes = batch.least, refusal.needed_bytes
                return Refusal(request, model, refusal)
            self.retry_apart(model, batch)
        return None

    def release(self, job: Job, result: RunResult | None, now_s: float) -> Free | None:
        """Takes back a job's context and stream. `result` is None if the run failed.

        A context that was interrupted must not run again, and is returned to be freed.
        """
        model, batch, slot = job.model, job.batch, job.slot
        del self.jobs[job.stream]
        model.share.charged_ns += job.run_ns - job.expected_ns
        if result:
            slot.stream, slot.shapes = job.stream, batch.shapes
            model.share.record(batch.shapes, job.run_ns)
            model.queue.run_ns = job.run_ns
            model.needs.record(batch.profile, batch.shapes, result)
        free = self.memory.take_context(model, slot) if job.is_interrupted else None
        model.groups[batch.profile].idle.append(job.place)
        if model.is_as_loaded(slot):
            self.memory.unmark(slot)
        else:
            self.memory.mark(slot, model, slot.held_bytes)
        model.running_requests -= len(batch.requests)
        if job.grows_pool:
            self.pool_grown_by = Growth(model.name, model.profiles[batch.profile].name, now_s)
        return free

    def retry(self, job: Job, shortage: ShortOfMemoryError | None = None) -> None:
        """Queues a batch again, with more memory if it has outgrown what it had."""
        model, batch = job.model, job.batch
        spare_bytes = job.sizes.spare_bytes
        least = least_after(batch.least, spare_bytes, shortage) if shortage else batch.least
        model.queue.retry(batch, least)
        self._resume(model, batch)

    def retry_apart(self, model: ScheduledModel, batch: Batch) -> None:
        """Queues each request of a batch to run alone, so that only the one at fault fails."""
        model.queue.retry_apart(batch)
        self._resume(model, batch)

    def reserve_for_load(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int
    ) -> Reservation | list[Free]:
        """Reserves memory for a load, or lists what must be freed first.

        With an empty list, ask again when a job or a free has ended. Raises OutOfMemoryError if
        that can't help.
        """
        if self.memory.changes:
            return self.budget.reserve(max(least_bytes, wanted_bytes), owner) or []
        room_bytes = self.memory.room_bytes()
        if least_bytes <= room_bytes:
            size_bytes = max(least_bytes, min(wanted_bytes, room_bytes))
            outcome = self.budget.reserve(size_bytes, owner) or self.memory.take_idle(size_bytes)
            if outcome or self.jobs:
                return outcome
        raise self.budget.refusal(purpose, least_bytes, room_bytes)

    def trim(self) -> list[Free]:
        """Lists all that is idle and can give way: streams' blocks, and further contexts."""
        return self.memory.take_idle(sys.maxsize)

    def forget(self, model: ScheduledModel) -> list[Free]:
        """Drops a model that has no work left. Returns the contexts that traffic made for it."""
        self._graphs.forget(model)
        if self._first is model:
            self._first = None
        return self.memory.take_contexts_of(model)

    def is_anyone_shut_out(self) -> bool:
        """Says whether every stream is busy while a model that has none waits."""
        is_busy = len(self.jobs) - (self.express_stream in self.jobs) == self._stream_count
        return is_busy and any(not each.running_requests for each in self.turns)

    def blocked_ns(self, now_ns: int) -> int:
        """Returns how long the shortest of the runs under way is, or 0 if it isn't a long one."""
        shortest_ns = min(max(x.expected_ns, now_ns - x.started_ns) for x in self.jobs.values())
        return shortest_ns if shortest_ns >= _LONG_RUN_NS else 0

    def _start(self, job: Job, now_ns: int) -> None:
        share = job.model.share
        job.started_ns, job.expected_ns = now_ns, _expected_ns(job.model, job.batch)
        if share.charged_ns > self._charged_ns:
            self._charged_ns = share.charged_ns
        share.charged_ns += job.expected_ns

    def _wait(self, model: ScheduledModel, batch: Batch) -> None:
        """Keeps a batch first in line, while memory is freed for it or until a job ends."""
        self._first = model
        if not self.memory.changes and self._waiting_for_memory is not batch.requests[0]:
            self._waiting_for_memory = batch.requests[0]
            self.memory_waits += 1

    def _resume(self, model: ScheduledModel, batch: Batch) -> None:
        self.turns[model] = None
        for request in [each for each in batch.requests if each.is_abandoned]:
            self.withdraw(model, request)

    def _in_turn(self) -> Iterable[ScheduledModel]:
        if len(self.turns) == 1:
            return self.turns
        models = sorted(self.turns, key=_CHARGED_NS)
        if (first := self._first) and first in self.turns:
            models.remove(first)
            models.insert(0, first)
        return models

    def _next_short(self, stream: int, now_ns: int) -> tuple[ScheduledModel, Batch, Slot] | None:
        """Finds the express stream a run, which is short, small, and has its memory free."""
        if not self.is_anyone_shut_out():
            return None
        self.due_ns = now_ns + _LONG_RUN_NS  # by when the runs under way may have proved long
        if self.memory.changes or not (blocked_ns := self.blocked_ns(now_ns)):
            return None
        for model in (each for each in self._in_turn() if not each.running_requests):
            batches = model.queue.candidates(merge=model.merges_requests)
            batch = next((x for x in batches if x.due_ns <= now_ns or model.is_draining), None)
            while batch:
                slot = model.idle_slot(batch, stream)
                is_short = _LONG_RUN_FACTOR * _expected_ns(model, batch) <= blocked_ns
                if slot and is_short and self._fits_express(stream, model, batch, slot):
                    return model, batch, slot
                batch = None if model.queue.is_retry(batch) else model.queue.first_half(batch)
        return None

    def _fits_express(self, stream: int, model: ScheduledModel, batch: Batch, slot: Slot) -> bool:
        if (sizes := self.memory.sizes_if_free(stream, model, batch, slot)) is None:
            return False
        spare_bytes = sizes.spare_bytes + sizes.likely_spare_bytes + sizes.passing_lease_bytes
        old_bytes = slot.held_bytes if slot.profile != batch.profile else 0
        kinds = sizes.lease_bytes, sizes.io_bytes, spare_bytes, sizes.context_growth_bytes
        models = model, *(each.model for each in self.jobs.values())
        return max(*kinds, old_bytes) <= max_express_bytes(max(x.largest_run_bytes for x in models))

    def _next_ready(self, stream: int, now_ns: int) -> tuple[ScheduledModel, Batch, Slot] | None:
        if stream == self.express_stream:
            return self._next_short(stream, now_ns)
        for model in self._in_turn():
            # Forming its batches takes long when many shapes wait, so it is spared where it can be.
            is_full = model.running_requests and not any(group.idle for group in model.groups)
            for batch in () if is_full else model.queue.candidates(merge=model.merges_requests):
                if batch.due_ns > now_ns and not model.is_draining:
                    self.due_ns = min(batch.due_ns, self.due_ns or batch.due_ns)
                elif slot := model.idle_slot(batch, stream):
                    return model, batch, slot
            # It can't use its turn, and saves no more up than one that has no work.
            model.share.charged_ns = max(model.share.charged_ns, self._charged_ns)
        return None

    def _claim(
        self, stream: int, model: ScheduledModel, batch: Batch, place: Slot
    ) -> Job | Free | None:
        """Takes the context and the memory together, or neither."""
        memory = self.memory
        is_express = stream == self.express_stream
        if self._waiting_for_memory and not is_express and memory.pool.is_oversized(stream):
            # Small runs are queueing for the room that a past large one took.
            return memory.take_block(memory.pool, stream)
        graph_key, graph_slot = None, None
        if (
            model.sizes.replays
            and not (model.frees_leases or is_express)
            and model.groups[batch.profile].strategy is Strategy.USER_MANAGED
        ):
            graph_key = model, stream, batch.shapes
            graph_slot = self._graphs.find(graph_key, batch.profile)
        slot, growth_bytes = graph_slot or place, 0
        if (sizes := memory.sizes_if_held(stream, model, batch, slot)) is None:
            if memory.changes:
                return None
            # A graph is worth memory that is free, but not a wait or a refusal.
            if not (graph_slot and (sizes := memory.sizes_if_free(stream, model, batch, slot))):
                if isinstance(found := memory.sizes_or_free(stream, model, batch, place), Free):
                    return found
                graph_slot, sizes = None, found
            if sizes.likely_spare_bytes:
                left_bytes = self.budget.free_bytes - memory.growth_bytes(stream, sizes)
                sizes.spare_bytes += max(min(sizes.likely_spare_bytes, left_bytes), 0)
            slot, growth_bytes = graph_slot or place, memory.growth_bytes(stream, sizes)
            if not memory.fits_pool(stream, sizes.lease_bytes):
                return None
        reservation = self.budget.reserve(growth_bytes, model.profile_accounts[batch.profile])
        if reservation is None:
            return None
        if not is_express:
            self._waiting_for_memory = None
        self._take(model, batch)
        model.groups[batch.profile].idle.remove(place)
        model.running_requests += len(batch.requests)
        if sizes.context_growth_bytes:
            memory.mark(slot, model, slot.held_bytes + sizes.context_growth_bytes)
        job = self.jobs[stream] = Job(
            stream,
            model,
            batch,
            place,
            slot,
            sizes,
            reservation,
            makes_context=slot.context is None,
            switches_profile=slot.profile != batch.profile,
            grows_pool=growth_bytes > 0 and memory.pool.growth_bytes(stream, sizes.lease_bytes) > 0,
            free=self._graphs.record(graph_key, graph_slot) if graph_key else None,
        )
        return job

    def _claim_part(self, stream: int, model: ScheduledModel, batch: Batch) -> Job | Free | None:
        """Claims the largest of a batch's first half, quarter and so on that fits what is free."""
        while self._shrinks_batches and (half := model.queue.first_half(batch)):
            batch, place = half, model.idle_slot(half, stream)
            if place and self.memory.sizes_if_free(stream, model, batch, place):
                return self._claim(stream, model, batch, place)
        return None

    def _take(self, model: ScheduledModel, batch: Batch) -> None:
        model.queue.take(batch)
        if self._first is model:
            self._first = None
        del self.turns[model]
        if model.queue:
            self.turns[model] = None


def _expected_ns(model: ScheduledModel, batch: Batch) -> int:
    """Guesses a run's time: from traffic, or else from the timings at load. 0 if it has neither."""
    if (run_ns := model.share.expected_ns(batch.shapes)) is not None:
        return run_ns
    cost = batch.requests[0].fit.cost
    return int(cost.fixed_ns + batch.rows * cost.row_ns) if cost else 0


class _GraphSlots:
    """Chooses which user-managed runs get a context of their own, to keep a CUDA graph in.

    A graph belongs to one context, one set of shapes and one stream's addresses, and a context
    keeps only its latest. So keeping many graphs means keeping as many contexts.
    """

    def __init__(self, max_count: int, memory: MemoryPlan) -> None:
        self._max_count = max_count
        self._memory = memory
        self._run_count = 0
        # Both have the most recently used last. A slot stands with the count at its last use.
        self._slots: dict[_GraphKey, tuple[Slot, int]] = {}
        self._recent_runs: dict[_GraphKey, int] = {}

    def find(self, key: _GraphKey, profile: int) -> Slot | None:
        """Returns the run's own slot, or a new one if it recurs. Nothing changes until `record`."""
        if key in self._slots:
            return self._slots[key][0]
        if self._recent_runs.get(key, 0) < _RUNS_BEFORE_OWN_CONTEXT:
            return None
        if len(self._slots) >= self._max_count:
            (model, _, _), (oldest, used) = next(iter(self._slots.items()))
            is_stale = self._run_count - used >= _IDLE_RUNS_PER_SLOT * self._max_count
            if not (is_stale and self._memory.may_close(model, oldest)):
                return None
        return Slot(profile, None, Use.REPLAYING)

    def record(self, key: _GraphKey, slot: Slot | None) -> Free | None:
        """Notes a run, in its own slot or in none. Returns the context that it displaces."""
        self._run_count += 1
        runs = self._recent_runs.pop(key, 0)
        if slot is None:
            self._recent_runs[key] = runs + 1
            if len(self._recent_runs) > self._max_count:
                del self._recent_runs[next(iter(self._recent_runs))]
            return None
        self._slots.pop(key, None)
        self._slots[key] = slot, self._run_count
        if len(self._slots) <= self._max_count:
            return None
        oldest = next(iter(self._slots))
        return self._memory.take_context(oldest[0], self._slots.pop(oldest)[0])

    def forget(self, model: ScheduledModel) -> None:
        for keyed in (self._slots, self._recent_runs):
            for key in [key for key in keyed if key[0] is model]:
                del keyed[key]

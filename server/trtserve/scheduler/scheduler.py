"""Decides what a free stream runs next.

It has no clock and no thread: its device holds a lock around every call.
"""

import sys
from dataclasses import dataclass

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import OutOfMemoryError
from trtserve.executor.instance import Model
from trtserve.memory.budget import Budget, Reservation
from trtserve.memory.ledger import Account
from trtserve.profiler.needs import least_after
from trtserve.scheduler.contexts import Slot
from trtserve.scheduler.graphs import GraphSlots
from trtserve.scheduler.holdings import Holdings
from trtserve.scheduler.jobs import Job, Refusal
from trtserve.scheduler.requests import Batch, Request, timed_out
from trtserve.scheduler.supply import Supply
from trtserve.spec.profiles import Strategy


@dataclass(frozen=True)
class Growth:
    model: str
    profile: str
    time: float  # Unix time


class Dispatcher:
    def __init__(
        self,
        budget: Budget,
        stream_count: int,
        graph_count: int,
        pool_limit_bytes: int | None = None,
        *,
        shrinks_batches: bool = False,
    ) -> None:
        self.budget = budget
        self.holdings = Holdings(budget, stream_count, pool_limit_bytes)
        self._shrinks_batches = shrinks_batches
        self.pool, self.buffers = self.holdings.pool, self.holdings.buffers
        self.pool_grown_by: Growth | None = None
        self.memory_waits = 0
        self.memory_refusals = 0
        self.due_ns: int | None = None  # after `next_job` found none: when to ask again
        self.jobs: dict[int, Job] = {}  # those running, by stream
        self.supply = Supply(budget, self.holdings, self.jobs, stream_count)
        self.turns: dict[Model, None] = {}  # models with work, in the order of their turns
        self._waiting_for_memory: Request | None = None  # the first of the last batch that did
        self._graphs = GraphSlots(graph_count)

    @property
    def is_short_of_memory(self) -> bool:
        """A batch waits for it. Any thread may ask."""
        return self._waiting_for_memory is not None

    def submit(self, model: Model, request: Request, *, is_accepted: bool = False) -> None:
        model.queue.add(request, is_accepted=is_accepted)
        request.model = model
        if request.arrived_ns > model.used_ns:
            model.used_ns = request.arrived_ns
        self.turns[model] = None

    def withdraw(self, model: Model, request: Request) -> bool:
        withdrawn = model.queue.withdraw(request)
        if not model.queue:
            self.turns.pop(model, None)
        return withdrawn

    def next_job(self, stream: int, now_ns: int) -> Job | Refusal | None:
        """Models take turns, so none starves another.

        No new work overtakes a batch that waits for memory, or small runs could starve a large
        one. Only a retry of its own model's goes first, which costs that model one turn.
        """
        self.due_ns = None
        while found := self._next_ready(stream, now_ns):
            model, batch, slot = found
            # Its timer does this too, but the event loop may be late.
            for request in batch.requests:
                if 0 < request.timeout_ns < now_ns - request.arrived_ns and not (
                    model.queue.is_retry(batch) or request.has_begun
                ):
                    self.withdraw(model, request)
                    model.queue.expired_ns = now_ns
                    return Refusal(request, timed_out(request))
            if model.queue.expired_ns and model.queue.defer_late(batch, now_ns):
                continue
            refusal = None
            try:
                job = self._claim(stream, model, batch, slot)
            except OutOfMemoryError as error:
                job, refusal = None, error.with_traceback(None)
            if job := job or self._claim_part(stream, model, batch):
                job.started_ns = now_ns
                return job
            if refusal is None:
                self.memory_waits += self._waiting_for_memory is not batch.requests[0]
                self._waiting_for_memory = batch.requests[0]
                self.turns = {model: None} | self.turns
                return None
            self._take(model, batch)
            if len(batch.requests) == 1:
                (request,) = batch.requests
                request.least, request.needed_bytes = batch.least, refusal.needed_bytes
                return Refusal(request, refusal)
            self.retry_apart(model, batch)
        return None

    def release(self, job: Job, result: RunResult | None, now_s: float) -> None:
        """Takes back the job's context and stream. `result` is None if the run failed."""
        model, batch = job.model, job.batch
        del self.jobs[job.stream]
        if result:
            job.slot.stream, job.slot.shapes = job.stream, batch.shapes
        model.groups[batch.profile].idle.append(job.place)
        if model.is_as_loaded(job.slot):
            self.holdings.unmark(job.slot)
        else:
            self.holdings.mark(job.slot, model, job.slot.held_bytes)
        model.running_requests -= len(batch.requests)
        model.last_used_s = now_s
        model.stats.profile_switches += job.switches_profile
        profile = model.profiles[batch.profile]
        if job.grows_pool:
            self.pool_grown_by = Growth(model.name, profile.name, now_s)
        if result:
            model.needs.record(batch.profile, batch.shapes, result)
            model.stats.runs[model.device.info.id, profile.name, profile.strategy] += 1
            model.stats.batch_rows.observe(batch.rows)

    def retry(self, job: Job, shortage: ShortOfMemoryError) -> None:
        model, batch, spare_bytes = job.model, job.batch, job.sizes.spare_bytes
        model.queue.retry(batch, least_after(batch.least, spare_bytes, shortage))
        self._resume(model, batch)

    def retry_as_it_was(self, model: Model, batch: Batch) -> None:
        model.queue.retry(batch, batch.least)
        self._resume(model, batch)

    def retry_apart(self, model: Model, batch: Batch) -> None:
        model.queue.retry_apart(batch)
        self._resume(model, batch)

    def continue_with(self, model: Model, request: Request) -> None:
        """A split request's next piece."""
        if request.pieces and not request.is_abandoned:
            request.pieces.cut_next(request)
            request.needed_bytes = request.failure_count = request.full_count = 0
            self.submit(model, request, is_accepted=True)

    def reserve_for_load(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int
    ) -> Reservation | None:
        """None: ask again when a job has ended. Raises OutOfMemoryError if that can't help."""
        room_bytes = self.holdings.room_bytes()
        if least_bytes <= room_bytes:
            size_bytes = max(least_bytes, min(wanted_bytes, room_bytes))
            self.supply.free_up(size_bytes)
            reservation = self.budget.reserve(size_bytes, owner)
            if reservation or self.jobs:
                return reservation
        self.memory_refusals += 1
        raise self.budget.refusal(purpose, least_bytes, room_bytes)

    def trim(self) -> int:
        """Frees the blocks of idle streams, and idle contexts that give way. Returns their size."""
        return self.supply.free_up(sys.maxsize)

    def forget(self, model: Model) -> None:
        """Once it has no work left, and before it is closed."""
        self._graphs.forget(model)
        self.holdings.forget(model)

    def _resume(self, model: Model, batch: Batch) -> None:
        self.turns[model] = None
        for request in [each for each in batch.requests if each.is_abandoned]:
            self.withdraw(model, request)

    def _next_ready(self, stream: int, now_ns: int) -> tuple[Model, Batch, Slot] | None:
        for model in self.turns:
            if model.running_requests and not any(group.idle for group in model.groups):
                continue  # without forming its batches, which takes long when many shapes wait
            for batch in model.queue.candidates(merge=model.batching.enabled):
                if batch.due_ns > now_ns and not model.is_draining:
                    self.due_ns = min(batch.due_ns, self.due_ns or batch.due_ns)
                elif slot := model.idle_slot(batch, stream):
                    return model, batch, slot
        return None

    def _claim(self, stream: int, model: Model, batch: Batch, place: Slot) -> Job | None:
        """Takes the context and the memory together, or neither."""
        if self._waiting_for_memory and self.pool.is_oversized(stream):
            self.pool.trim(stream)  # small runs are queueing for the room that a past one took
        graph_key, graph_slot = None, None
        if (
            model.engine.replays
            and not model.frees_leases
            and model.groups[batch.profile].strategy is Strategy.USER_MANAGED
        ):
            graph_key = model, stream, batch.shapes
            graph_slot = self._graphs.find(graph_key, batch.profile, self.supply.may_close)
        slot, growth_bytes = graph_slot or place, 0
        if (sizes := self.supply.sizes_if_held(stream, model, batch, slot)) is None:
            # A graph is worth memory that is free, but not a wait or a refusal.
            if not (
                graph_slot and (sizes := self.supply.sizes_if_free(stream, model, batch, slot))
            ):
                graph_slot, sizes = None, self.supply.sizes_with_room(stream, model, batch, place)
            if sizes.likely_spare_bytes:
                left_bytes = self.budget.free_bytes - self.holdings.growth_bytes(stream, sizes)
                sizes.spare_bytes += max(min(sizes.likely_spare_bytes, left_bytes), 0)
            slot, growth_bytes = graph_slot or place, self.holdings.growth_bytes(stream, sizes)
            if not self.supply.fits_pool(stream, sizes.lease_bytes):
                return None
        reservation = self.budget.reserve(growth_bytes, model.profile_accounts[batch.profile])
        if reservation is None:
            return None
        self._waiting_for_memory = None
        self._take(model, batch)
        model.groups[batch.profile].idle.remove(place)
        model.running_requests += len(batch.requests)
        if graph_key and (replaced := self._graphs.record(graph_key, graph_slot)):
            self.holdings.close(replaced)
        if sizes.context_growth_bytes:
            self.holdings.mark(slot, model, slot.held_bytes + sizes.context_growth_bytes)
        self.jobs[stream] = Job(
            stream,
            model,
            batch,
            place,
            slot,
            sizes,
            reservation,
            makes_context=slot.context is None,
            switches_profile=slot.profile != batch.profile,
            grows_pool=growth_bytes > 0 and self.pool.growth_bytes(stream, sizes.lease_bytes) > 0,
        )
        return self.jobs[stream]

    def _claim_part(self, stream: int, model: Model, batch: Batch) -> Job | None:
        """The largest of its first half, quarter and so on that fits what is free now."""
        while self._shrinks_batches and (half := model.queue.first_half(batch)):
            batch, place = half, model.idle_slot(half, stream)
            if place and self.supply.sizes_if_free(stream, model, batch, place):
                return self._claim(stream, model, batch, place)
        return None

    def _take(self, model: Model, batch: Batch) -> None:
        model.queue.take(batch)
        del self.turns[model]
        if model.queue:
            self.turns[model] = None

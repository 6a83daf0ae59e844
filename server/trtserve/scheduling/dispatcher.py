"""Decides what a free lane runs next.

It has no clock and no thread: its device holds a lock around every call.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Budget, Reservation, whole_pages
from trtserve.memory.ledger import Account
from trtserve.profiles import Strategy
from trtserve.runtime.needs import least_after
from trtserve.scheduling.contexts import Slot
from trtserve.scheduling.graphs import GraphSlots
from trtserve.scheduling.holdings import Holdings
from trtserve.scheduling.model import Model
from trtserve.scheduling.queue import Batch, Request
from trtserve.scheduling.sizing import Sizes, work_out_sizes


@dataclass(slots=True)
class Job:
    """A batch with all that it needs to run. Nothing of this is held by a batch that waits."""

    lane: int
    model: Model
    batch: Batch
    place: Slot  # taken from its group, which bounds how many run at once
    slot: Slot  # that place, or one kept for this run's CUDA graph
    sizes: Sizes
    reservation: Reservation
    makes_context: bool
    switches_profile: bool
    grows_pool: bool

    @property
    def changes_context(self) -> bool:
        return self.makes_context or self.switches_profile


@dataclass(slots=True)
class Refusal:
    """A request that could not fit beside the loaded models, even if nothing else ran."""

    request: Request
    error: OutOfMemoryError


@dataclass(frozen=True)
class Growth:
    model: str
    profile: str
    time: float  # Unix time


class Dispatcher:
    def __init__(
        self,
        budget: Budget,
        lane_count: int,
        graph_count: int,
        pool_limit_bytes: int | None = None,
        *,
        shrinks_batches: bool = False,
    ) -> None:
        self.budget = budget
        self.holdings = Holdings(budget, lane_count, pool_limit_bytes)
        self._shrinks_batches = shrinks_batches
        self.pool, self.buffers = self.holdings.pool, self.holdings.buffers
        self.pool_grown_by: Growth | None = None
        self.memory_waits = 0
        self.memory_refusals = 0
        self.due_ns: int | None = None  # after `next_job` found none: when to ask again
        self.jobs: dict[int, Job] = {}  # those running, by lane
        self._lane_count = lane_count
        self._turns: dict[Model, None] = {}  # models with work, in the order of their turns
        self._waiting_for_memory: Request | None = None  # the first of the last batch that did
        self._graphs = GraphSlots(graph_count)

    @property
    def has_work(self) -> bool:
        return bool(self._turns)

    def submit(self, model: Model, request: Request, *, is_accepted: bool = False) -> None:
        model.queue.add(request, is_accepted=is_accepted)
        request.model, model.used_ns = model, max(model.used_ns, request.arrived_ns)
        self._turns[model] = None

    def withdraw(self, model: Model, request: Request) -> bool:
        withdrawn = model.queue.withdraw(request)
        if not model.queue:
            self._turns.pop(model, None)
        return withdrawn

    def next_job(self, lane: int, now_ns: int) -> Job | Refusal | None:
        """Models take turns, so none starves another.

        No new work overtakes a batch that waits for memory, or small runs could starve a large
        one. Only a retry of its own model's goes first, which costs that model one turn.
        """
        self.due_ns = None
        while found := self._next_ready(lane, now_ns):
            model, batch, slot = found
            try:
                job = self._claim(lane, model, batch, slot) or self._claim_part(lane, model, batch)
            except OutOfMemoryError as error:
                if job := self._claim_part(lane, model, batch):
                    return job
                self._take(model, batch)
                if len(batch.requests) == 1:
                    (request,) = batch.requests
                    request.least, request.needed_bytes = batch.least, error.needed_bytes
                    return Refusal(request, error.with_traceback(None))
                self.retry_apart(model, batch)
                continue
            if job is None:
                self.memory_waits += self._waiting_for_memory is not batch.requests[0]
                self._waiting_for_memory = batch.requests[0]
                self._turns = {model: None} | self._turns
            return job
        return None

    def release(self, job: Job, result: RunResult | None, now_s: float) -> None:
        """Takes back the job's context and lane. `result` is None if the run failed."""
        model, batch = job.model, job.batch
        del self.jobs[job.lane]
        if result:
            job.slot.lane = job.lane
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
        self._turns[model] = None

    def retry_apart(self, model: Model, batch: Batch) -> None:
        model.queue.retry_apart(batch)
        self._turns[model] = None

    def reserve_for_load(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int
    ) -> Reservation | None:
        """None: ask again when a job has ended. Raises OutOfMemoryError if that can't help."""
        room_bytes = self.holdings.room_bytes()
        if least_bytes <= room_bytes:
            size_bytes = max(least_bytes, min(wanted_bytes, room_bytes))
            for _, give_back in self._offers(self._idle_lanes()):
                if size_bytes > self.budget.free_bytes:
                    give_back()
            reservation = self.budget.reserve(size_bytes, owner)
            if reservation or self.jobs:
                return reservation
        self.memory_refusals += 1
        raise self.budget.refusal(purpose, least_bytes, room_bytes)

    def trim(self) -> int:
        """Frees the blocks of idle lanes, and idle contexts that give way. Returns their size."""
        offers = self._offers(self._idle_lanes())
        for _, give_back in offers:
            give_back()
        return sum(size_bytes for size_bytes, _ in offers)

    def provide(self, lease_bytes: int, io_bytes: int) -> None:
        """So that a first run of these sizes needn't allocate, if there is room to spare."""
        if lanes := self._idle_lanes():
            lane = max(lanes, key=self.pool.size_bytes)
            fits = self._fits_pool(lane, lease_bytes, range(self._lane_count))
            self.holdings.provide(lane, lease_bytes if fits else 0, io_bytes)

    def forget(self, model: Model) -> None:
        """Once it has no work left, and before it is closed."""
        self._graphs.forget(model)
        self.holdings.forget(model)

    def _idle_lanes(self) -> list[int]:
        return [lane for lane in range(self._lane_count) if lane not in self.jobs]

    def _offers(self, lanes: list[int]) -> list[tuple[int, Callable[[], object]]]:
        return list(self.holdings.offers(lanes, self._may_close))

    def _may_close(self, model: Model, slot: Slot) -> bool:
        """Closing would wait, under the device's lock, for a sibling that is being made."""
        return not any(
            job.slot is slot or (job.model is model and job.changes_context)
            for job in self.jobs.values()
        )

    def _next_ready(self, lane: int, now_ns: int) -> tuple[Model, Batch, Slot] | None:
        for model in self._turns:
            if not any(group.idle for group in model.groups):
                continue  # without forming its batches, which takes long when many shapes wait
            for batch in model.queue.candidates(merge=model.batching.enabled):
                if batch.due_ns > now_ns and not model.is_draining:
                    self.due_ns = min(batch.due_ns, self.due_ns or batch.due_ns)
                elif slot := model.groups[batch.profile].best_idle(batch.profile, lane):
                    return model, batch, slot
        return None

    def _claim(self, lane: int, model: Model, batch: Batch, place: Slot) -> Job | None:
        """Takes the context and the memory together, or neither."""
        if self._waiting_for_memory and self.pool.is_oversized(lane):
            self.pool.trim(lane)  # small runs are queueing for the room that a past one took
        graph_key, graph_slot = None, None
        if (
            model.engine.replays
            and not model.frees_leases
            and model.groups[batch.profile].strategy is Strategy.USER_MANAGED
        ):
            graph_key = model, lane, batch.shapes
            graph_slot = self._graphs.find(graph_key, batch.profile, self._may_close)
        # A graph is worth memory that is free, but not a wait or a refusal.
        if not (graph_slot and (sizes := self._sizes_if_free(lane, model, batch, graph_slot))):
            graph_slot, sizes = None, self._sizes_with_room(lane, model, batch, place)
        if sizes.likely_spare_bytes:
            left_bytes = self.budget.free_bytes - self.holdings.growth_bytes(lane, sizes)
            sizes.spare_bytes += max(min(sizes.likely_spare_bytes, left_bytes), 0)
        slot, growth_bytes = graph_slot or place, self.holdings.growth_bytes(lane, sizes)
        if not self._fits_pool(lane, sizes.lease_bytes, range(self._lane_count)):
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
        self.jobs[lane] = Job(
            lane,
            model,
            batch,
            place,
            slot,
            sizes,
            reservation,
            makes_context=slot.context is None,
            switches_profile=slot.profile != batch.profile,
            grows_pool=self.pool.growth_bytes(lane, sizes.lease_bytes) > 0,
        )
        return self.jobs[lane]

    def _claim_part(self, lane: int, model: Model, batch: Batch) -> Job | None:
        """The largest of its first half, quarter and so on that fits what is free now."""
        while self._shrinks_batches and (half := model.queue.first_half(batch)):
            batch, place = half, model.groups[half.profile].best_idle(half.profile, lane)
            if place and self._sizes_if_free(lane, model, batch, place):
                return self._claim(lane, model, batch, place)
        return None

    def _work_out_sizes(self, model: Model, batch: Batch, slot: Slot) -> Sizes:
        room_bytes, pool_bytes = self.holdings.room_bytes(), self.pool.limit_bytes
        return work_out_sizes(model, batch, slot, self.budget, room_bytes, pool_bytes)

    def _sizes(self, lane: int, model: Model, batch: Batch, slot: Slot) -> Sizes:
        """The lane first borrows what it can, so there are no more blocks than runs at once."""
        sizes = self._work_out_sizes(model, batch, slot)
        if self.pool.growth_bytes(lane, sizes.lease_bytes):
            leasing = {each for each, job in self.jobs.items() if job.sizes.lease_bytes}
            self.pool.trade_up(lane, sizes.lease_bytes, set(range(self._lane_count)) - leasing)
        if self.buffers.growth_bytes(lane, io_bytes := whole_pages(sizes.io_bytes)):
            self.buffers.trade_up(lane, io_bytes, self._idle_lanes())
        return sizes

    def _is_free(self, lane: int, sizes: Sizes) -> bool:
        is_in_budget = self.holdings.growth_bytes(lane, sizes) <= self.budget.free_bytes
        return is_in_budget and self._fits_pool(lane, sizes.lease_bytes, range(self._lane_count))

    def _fits_pool(self, lane: int, lease_bytes: int, beside: Iterable[int]) -> bool:
        """A running lane counts with the block that it may be about to make."""
        if not self.pool.growth_bytes(lane, lease_bytes):
            return True
        leases = {each: job.sizes.lease_bytes for each, job in self.jobs.items()}
        others = (
            max(self.pool.size_bytes(each), leases.get(each, 0)) for each in beside if each != lane
        )
        return lease_bytes + sum(others) <= self.pool.limit_bytes

    def _sizes_if_free(self, lane: int, model: Model, batch: Batch, slot: Slot) -> Sizes | None:
        try:
            sizes = self._sizes(lane, model, batch, slot)
        except OutOfMemoryError:
            return None
        return sizes if self._is_free(lane, sizes) else None

    def _sizes_with_room(self, lane: int, model: Model, batch: Batch, slot: Slot) -> Sizes:
        """Frees no more than it must, since on a GPU a free stalls everything.

        If they still aren't free, the batch waits. Raises OutOfMemoryError if they never can be.
        """
        sizes = self._sizes(lane, model, batch, slot)
        if self._is_free(lane, sizes):
            return sizes
        others = [each for each in self._idle_lanes() if each != lane]
        # Its own blocks go last, and what goes may be this very context.
        offers = self._offers(others) + list(self.holdings.offers([lane], lambda *_: False))
        if self.jobs:
            freeable_bytes = self.budget.free_bytes + sum(size_bytes for size_bytes, _ in offers)
            if (
                sizes.whole_bytes > freeable_bytes
                or not self._fits_pool(lane, sizes.lease_bytes, self.jobs)
                or any(self._is_free(each, sizes) for each in self.jobs)
            ):
                return sizes  # freeing can't help yet, or a busy lane already has such blocks
        for _, give_back in offers:
            give_back()
            sizes = self._work_out_sizes(model, batch, slot)
            if self._is_free(lane, sizes):
                break
        return sizes

    def _take(self, model: Model, batch: Batch) -> None:
        model.queue.take(batch)
        del self._turns[model]
        if model.queue:
            self._turns[model] = None

"""Decides what a free lane runs next.

It has no clock and no thread: its device holds a lock around every call.
"""

from dataclasses import dataclass

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Budget, Reservation, whole_pages
from trtserve.memory.ledger import Account, Kind
from trtserve.memory.pool import Pool
from trtserve.profiles import Strategy
from trtserve.scheduling.contexts import Slot
from trtserve.scheduling.graphs import GraphSlots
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
    switches_profile: bool
    grows_pool: bool


@dataclass(slots=True)
class Refusal:
    """A request that could not fit even with the device to itself."""

    request: Request
    error: OutOfMemoryError


@dataclass(frozen=True)
class Growth:
    model: str
    profile: str
    time: float  # Unix time


class Dispatcher:
    def __init__(self, budget: Budget, lane_count: int, graph_count: int) -> None:
        self.budget = budget
        self.pool = Pool(budget.ledger, Kind.ACTIVATION, lane_count)
        self.buffers = Pool(budget.ledger, Kind.IO, lane_count)
        self.pool_grown_by: Growth | None = None
        self.memory_waits = 0
        self.memory_refusals = 0
        self.due_ns: int | None = None  # after `next_job` found none: when to ask again
        self.jobs: dict[int, Job] = {}  # those running, by lane
        self._lane_count = lane_count
        self._turns: dict[Model, None] = {}  # models with work, in the order of their turns
        self._waiting_for_memory: Request | None = None  # the first of the last batch that did
        self._graphs = GraphSlots(graph_count)
        # Contexts that traffic has made or resized since the load, with the bytes that each may
        # hold. They give way like the pools, so that one large request can't shut others out.
        self._yielding: dict[Slot, int] = {}
        self._yielding_bytes = 0

    @property
    def has_work(self) -> bool:
        return bool(self._turns)

    def submit(self, model: Model, request: Request) -> None:
        model.queue.add(request)
        self._turns[model] = None

    def withdraw(self, model: Model, request: Request) -> bool:
        withdrawn = model.queue.withdraw(request)
        if not model.queue:
            self._turns.pop(model, None)
        return withdrawn

    def next_job(self, lane: int, now_ns: int) -> Job | Refusal | None:
        """Models take turns, so none starves another.

        Nothing overtakes a batch that waits for memory, or small runs could starve a large one.
        """
        self.due_ns = None
        while found := self._next_ready(now_ns):
            model, batch, slot = found
            try:
                return self._claim(lane, model, batch, slot)
            except OutOfMemoryError as error:
                self._take(model, batch)
                if len(batch.requests) == 1:
                    self.memory_refusals += 1
                    return Refusal(batch.requests[0], error)
                self.retry_apart(model, batch)
        return None

    def release(self, job: Job, result: RunResult | None, now_s: float) -> None:
        """Takes back the job's context and lane. `result` is None if the run failed."""
        model, batch = job.model, job.batch
        del self.jobs[job.lane]
        model.groups[batch.profile].idle.append(job.place)
        is_as_loaded = job.slot.block_bytes == job.slot.load_block_bytes
        self._mark_yielding(job.slot, None if is_as_loaded else job.slot.held_bytes)
        model.running_requests -= len(batch.requests)
        model.last_used_s = now_s
        model.stats.profile_switches += job.switches_profile
        profile_name = model.profiles[batch.profile].name
        if job.grows_pool:
            self.pool_grown_by = Growth(model.name, profile_name, now_s)
        if result:
            model.needs.record(batch.profile, batch.shapes, result)
            model.stats.runs[profile_name] += 1
            model.stats.batch_rows.observe(batch.rows)

    def retry(self, job: Job, shortage: ShortOfMemoryError) -> None:
        model, batch, spare_bytes = job.model, job.batch, job.sizes.spare_bytes
        least = model.needs.record_shortage(batch.profile, batch.least, spare_bytes, shortage)
        model.queue.retry(batch, least)
        self._turns[model] = None

    def retry_apart(self, model: Model, batch: Batch) -> None:
        model.queue.retry_apart(batch)
        self._turns[model] = None

    def reserve_for_load(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int
    ) -> Reservation | None:
        """None: ask again when a job has ended. Raises OutOfMemoryError if that can't help."""
        room_bytes = self._room_bytes()
        if least_bytes <= room_bytes:
            size_bytes = max(least_bytes, min(wanted_bytes, room_bytes))
            if size_bytes > self.budget.free_bytes:
                self.trim()
            reservation = self.budget.reserve(size_bytes, owner)
            if reservation or self.jobs:
                return reservation
        self.memory_refusals += 1
        raise self.budget.refusal(purpose, least_bytes, room_bytes)

    def trim(self) -> None:
        """Gives back the blocks of idle lanes, and closes idle contexts that give way."""
        for lane in range(self._lane_count) - self.jobs.keys():
            self.pool.trim(lane)
            self.buffers.trim(lane)
        for slot in self._yielding.keys() - {job.slot for job in self.jobs.values()}:
            self._close(slot)

    def _close(self, slot: Slot) -> None:
        slot.close()
        self._mark_yielding(slot, None)

    def _mark_yielding(self, slot: Slot, size_bytes: int | None) -> None:
        self._yielding_bytes += (size_bytes or 0) - self._yielding.pop(slot, 0)
        if size_bytes is not None:
            self._yielding[slot] = size_bytes

    def _next_ready(self, now_ns: int) -> tuple[Model, Batch, Slot] | None:
        for model in self._turns:
            if not any(group.idle for group in model.groups):
                continue  # without forming its batches, which takes long when many shapes wait
            for batch in model.queue.candidates(merge=model.batching.enabled):
                if batch.due_ns > now_ns:
                    self.due_ns = min(batch.due_ns, self.due_ns or batch.due_ns)
                elif slot := model.groups[batch.profile].best_idle(batch.profile):
                    return model, batch, slot
        return None

    def _claim(self, lane: int, model: Model, batch: Batch, place: Slot) -> Job | None:
        """Takes the context and the memory together, or neither."""
        graph_key, graph_slot = None, None
        if model.engine.replays and model.groups[batch.profile].strategy is Strategy.USER_MANAGED:
            graph_key = model, lane, batch.shapes
            graph_slot = self._graphs.find(graph_key, batch.profile)
        # A graph is worth memory that is free, but not a wait or a refusal.
        if not (graph_slot and (sizes := self._sizes_if_free(lane, model, batch, graph_slot))):
            graph_slot, sizes = None, self._sizes_after_trim(lane, model, batch, place)
        slot, growth_bytes = graph_slot or place, self._growth_bytes(lane, sizes)
        reservation = self.budget.reserve(growth_bytes, model.profile_accounts[batch.profile])
        if reservation is None:
            self.memory_waits += self._waiting_for_memory is not batch.requests[0]
            self._waiting_for_memory = batch.requests[0]
            self._turns = {model: None} | self._turns
            return None
        self._waiting_for_memory = None
        self._take(model, batch)
        model.groups[batch.profile].idle.remove(place)
        model.running_requests += len(batch.requests)
        if sizes.context_growth_bytes:
            self._mark_yielding(slot, slot.held_bytes + sizes.context_growth_bytes)
        switches_profile = slot.profile != batch.profile
        grows_pool = self.pool.growth_bytes(lane, sizes.lease_bytes) > 0
        job = Job(lane, model, batch, place, slot, sizes, reservation, switches_profile, grows_pool)
        self.jobs[lane] = job
        if graph_key:
            running = [each.slot for each in self.jobs.values()]
            for evicted in self._graphs.record(graph_key, graph_slot, running):
                self._close(evicted)
        return job

    def _sizes_if_free(self, lane: int, model: Model, batch: Batch, slot: Slot) -> Sizes | None:
        try:
            sizes = work_out_sizes(model, batch, slot, self.budget, self._room_bytes())
        except OutOfMemoryError:
            return None
        return sizes if self._growth_bytes(lane, sizes) <= self.budget.free_bytes else None

    def _sizes_after_trim(self, lane: int, model: Model, batch: Batch, slot: Slot) -> Sizes:
        """It trims only if they aren't free. Raises OutOfMemoryError if they never can be."""
        sizes = work_out_sizes(model, batch, slot, self.budget, self._room_bytes())
        if self._growth_bytes(lane, sizes) <= self.budget.free_bytes:
            return sizes
        self.trim()  # which may take this very lane's blocks, and this very context
        return work_out_sizes(model, batch, slot, self.budget, self._room_bytes())

    def _take(self, model: Model, batch: Batch) -> None:
        model.queue.take(batch)
        del self._turns[model]
        if model.queue:
            self._turns[model] = None

    def _room_bytes(self) -> int:
        """What would be free if nothing ran, after a trim."""
        kept_bytes = self.budget.ledger.kept_bytes_outside(self.pool.account, self.buffers.account)
        return self.budget.limit_bytes - kept_bytes + self._yielding_bytes

    def _growth_bytes(self, lane: int, sizes: Sizes) -> int:
        return (
            sizes.context_growth_bytes
            + sizes.spare_bytes
            + self.buffers.growth_bytes(lane, whole_pages(sizes.io_bytes))
            + self.pool.growth_bytes(lane, sizes.lease_bytes)
        )

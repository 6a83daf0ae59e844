"""Finds each run its memory, among what is free and what idle streams and contexts can give up.

It allocates and frees nothing. What must go, it takes out of use and returns as a Free.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, Budget, Saving, whole_pages
from trtserve.memory.ledger import Kind
from trtserve.memory.pool import Pool, pool_refusal
from trtserve.scheduler.decisions import Free, Job, Preallocation, Sizes
from trtserve.scheduler.footprint import FEWER_CONTEXTS, FEWER_MODELS, SMALLER_REQUEST, USE_THE_POOL
from trtserve.scheduler.model import ScheduledModel, Slot
from trtserve.scheduler.requests import Batch
from trtserve.spec.profiles import Strategy

# Something that could be given back: its size, and the call that takes it out of use.
_Offer = tuple[int, Callable[[], Free]]


class MemoryPlan:
    """What a device keeps between runs and can do without: pool blocks, buffers, further contexts.

    It has no lock of its own. `jobs` are the scheduler's: those that are running, by stream.
    """

    def __init__(
        self,
        budget: Budget,
        jobs: Mapping[int, Job],
        stream_count: int,
        pool_limit_bytes: int | None,
        express_stream: int | None = None,
    ) -> None:
        self.pool = Pool(budget.ledger, Kind.ACTIVATION, stream_count, pool_limit_bytes)
        self.buffers = Pool(budget.ledger, Kind.IO, stream_count)
        # Handed out and not yet done. Meanwhile the figures are in motion, so nothing is planned.
        self.changes: set[Free | Preallocation] = set()
        self._budget = budget
        self._jobs = jobs
        self._streams = range(stream_count)
        # Its blocks give way like the others', but are never traded, so that they stay small.
        self._express = express_stream
        # Contexts that traffic has made or resized since the load, with the bytes that each may
        # hold. They give way like the pools, so that one large request can't shut others out.
        self._yielding: dict[Slot | Free, tuple[ScheduledModel, int]] = {}
        self._yielding_bytes = 0

    def room_bytes(self) -> int:
        """Returns what would be free if nothing ran, and all that can give way had done so."""
        kept_bytes = self._budget.ledger.kept_bytes_outside(self.pool.account, self.buffers.account)
        return self._budget.usable_bytes - kept_bytes + self._yielding_bytes

    def growth_bytes(self, stream: int, sizes: Sizes) -> int:
        """Returns what must be reserved for such a run on that stream."""
        return (
            sizes.context_growth_bytes
            + sizes.spare_bytes
            + sizes.passing_lease_bytes
            + self.buffers.growth_bytes(stream, whole_pages(sizes.io_bytes))
            + self.pool.growth_bytes(stream, sizes.lease_bytes)
        )

    def yielding_bytes_by_model(self) -> Counter[ScheduledModel]:
        sizes: Counter[ScheduledModel] = Counter()
        for model, size_bytes in self._yielding.values():
            sizes[model] += size_bytes
        return sizes

    def mark(self, holder: Slot | Free, model: ScheduledModel, size_bytes: int) -> None:
        """Notes that a context of this size can give way."""
        self.unmark(holder)
        self._yielding[holder] = model, size_bytes
        self._yielding_bytes += size_bytes

    def unmark(self, holder: Slot | Free) -> None:
        if old := self._yielding.pop(holder, None):
            self._yielding_bytes -= old[1]

    def take_block(self, pool: Pool, stream: int) -> Free:
        free = Free(pool.size_bytes(stream), block=pool.detach(stream))
        self.changes.add(free)
        return free

    def take_context(self, model: ScheduledModel, slot: Slot) -> Free:
        free = Free(slot.held_bytes, context=slot.detach(), model=model)
        self.unmark(slot)
        self.mark(free, model, free.size_bytes)
        self.changes.add(free)
        return free

    def take_contexts_of(self, model: ScheduledModel) -> list[Free]:
        slots = [x for x, (owner, _) in self._yielding.items() if owner is model]
        return [self.take_context(model, x) for x in slots if isinstance(x, Slot)]

    def take_idle(self, size_bytes: int) -> list[Free]:
        """Takes idle memory out of use, until that much will be free or none is left."""
        frees, free_bytes = [], self._budget.free_bytes
        for offered_bytes, take in self._offers(self._idle_streams()):
            if size_bytes > free_bytes:
                frees.append(take())
                free_bytes += offered_bytes
        return frees

    def plan_preallocation(self, lease_bytes: int, io_bytes: int) -> Preallocation | None:
        """Plans blocks for a first run of these sizes, as far as there is room to spare."""
        if self.changes or not (streams := self._idle_ordinary_streams()):
            return None
        stream = max(streams, key=self.pool.size_bytes)
        room = self._budget.reserve(self.buffers.growth_bytes(stream, io_bytes), self.pool.account)
        if room is None:
            return None
        growth_bytes = self.pool.growth_bytes(stream, lease_bytes)
        if not (self.fits_pool(stream, lease_bytes) and room.grow(growth_bytes)):
            lease_bytes = 0
        self.changes.add(planned := Preallocation(stream, lease_bytes, io_bytes, room))
        return planned

    def finish(self, change: Free | Preallocation) -> None:
        """Notes that the executor has carried a change out."""
        self.changes.remove(change)
        if isinstance(change, Free):
            self.unmark(change)

    def is_growing(self, stream: int) -> bool:
        return any(isinstance(x, Preallocation) and x.stream == stream for x in self.changes)

    def is_freeing(self, model: ScheduledModel) -> bool:
        return any(isinstance(x, Free) and x.model is model for x in self.changes)

    def may_close(self, model: ScheduledModel, slot: Slot) -> bool:
        """Says whether a context is idle, and closing it wouldn't wait for a sibling's making."""
        return not any(
            job.slot is slot or (job.model is model and job.changes_context)
            for job in self._jobs.values()
        )

    def fits_pool(self, stream: int, lease_bytes: int, beside: Iterable[int] | None = None) -> bool:
        """Says whether a stream's block can grow to `lease_bytes` within the pool's limit.

        The blocks of the streams in `beside` count, or by default those of all others.

        A stream that is running counts with the block that it wants.
        """
        if not self.pool.growth_bytes(stream, lease_bytes):
            return True
        leases = {each: job.sizes.lease_bytes for each, job in self._jobs.items()}
        others = (
            max(self.pool.size_bytes(each), leases.get(each, 0))
            for each in beside or self._streams
            if each != stream
        )
        return lease_bytes + sum(others) <= self.pool.limit_bytes

    def sizes_if_held(
        self, stream: int, model: ScheduledModel, batch: Batch, slot: Slot
    ) -> Sizes | None:
        """Sizes a run like an earlier one, if the stream and the context hold all that it needs.

        Steady traffic ends here, and only the rest has its sizes worked out.
        """
        seen = model.needs.seen(batch.profile, batch.shapes)
        if seen is None or slot.stream is None or slot.profile != batch.profile or any(batch.least):
            return None
        block_bytes, io_bytes, live_bytes = seen
        if max(io_bytes, 1) > self.buffers.size_bytes(stream) or model.frees_leases:
            return None
        if model.groups[batch.profile].strategy is Strategy.USER_MANAGED:
            is_held = block_bytes <= self.pool.size_bytes(stream)
            return Sizes(io_bytes, block_bytes, 0, 0, 0, 0, live_bytes) if is_held else None
        if (own_bytes := slot.block_bytes) < max(model.own_block_bytes[batch.profile], 1):
            return None
        return Sizes(io_bytes, 0, own_bytes, 0, 0, 0, min(live_bytes, own_bytes))

    def sizes_if_free(
        self, stream: int, model: ScheduledModel, batch: Batch, slot: Slot
    ) -> Sizes | None:
        """Sizes a run, if it fits what is free now."""
        try:
            sizes = self._sizes(stream, model, batch, slot)
        except OutOfMemoryError:
            return None
        return sizes if self._is_free(stream, sizes) else None

    def sizes_or_free(
        self, stream: int, model: ScheduledModel, batch: Batch, slot: Slot
    ) -> Sizes | Free:
        """Sizes a run, or names the next thing that must be freed for it.

        It frees one thing at a time and no more than it must, since on a GPU a free stalls
        everything. The sizes may not be free yet, and then the batch waits. Raises
        OutOfMemoryError if they never can be.
        """
        sizes = self._sizes(stream, model, batch, slot)
        if self._is_free(stream, sizes):
            return sizes
        others = [each for each in self._idle_streams() if each != stream]
        # Its own blocks go last, and what goes may be this very context.
        offers = [*self._offers(others), *self._block_offers([stream])]
        if self._jobs:
            freeable_bytes = self._budget.free_bytes + sum(size_bytes for size_bytes, _ in offers)
            if (
                sizes.whole_bytes > freeable_bytes
                or not self.fits_pool(stream, sizes.lease_bytes, self._jobs)
                or any(self._is_free(each, sizes) for each in self._jobs)
            ):
                return sizes  # freeing can't help yet, or a busy stream already has such blocks
        return offers[0][1]() if offers else sizes

    def _idle_streams(self) -> list[int]:
        return [x for x in self._streams if x not in self._jobs and not self.is_growing(x)]

    def _idle_ordinary_streams(self) -> list[int]:
        return [each for each in self._idle_streams() if each != self._express]

    def _block_offers(self, streams: list[int]) -> Iterator[_Offer]:
        for stream in streams:
            for pool in (self.pool, self.buffers):
                if size_bytes := pool.size_bytes(stream):
                    yield size_bytes, partial(self.take_block, pool, stream)

    def _offers(self, streams: list[int]) -> list[_Offer]:
        """Lists all that could be given back now, the streams' blocks first."""
        contexts: list[_Offer] = [
            (size_bytes, partial(self.take_context, model, slot))
            for slot, (model, size_bytes) in self._yielding.items()
            if isinstance(slot, Slot) and self.may_close(model, slot)
        ]
        return [*self._block_offers(streams), *contexts]

    def _sizes(self, stream: int, model: ScheduledModel, batch: Batch, slot: Slot) -> Sizes:
        """Sizes a run, and swaps in an idle stream's larger block rather than growing its own."""
        pool, buffers = self.pool, self.buffers
        sizes = _size_run(
            model, batch, slot, self._budget, self.room_bytes(), pool.limit_bytes, self._savings
        )
        if stream == self._express:
            return sizes
        if pool.growth_bytes(stream, sizes.lease_bytes):
            leasing = {each for each, job in self._jobs.items() if job.sizes.lease_bytes}
            pool.trade_up(stream, sizes.lease_bytes, set(self._streams) - leasing - {self._express})
        if buffers.growth_bytes(stream, io_bytes := whole_pages(sizes.io_bytes)):
            buffers.trade_up(stream, io_bytes, self._idle_ordinary_streams())
        return sizes

    def _savings(self, model: ScheduledModel, needed_bytes: int) -> list[Saving]:
        """Lists what could make room for a request to that model."""
        blocks_bytes = further_bytes = 0
        for group in dict.fromkeys(model.groups):
            blocks = [x.load_block_bytes for x in group.slots if x.load_block_bytes is not None]
            blocks_bytes += sum(blocks)
            further_bytes += sum(each + model.sizes.context_state_bytes for each in blocks[1:])
        own_bytes = model.account.kept_committed.now - self.yielding_bytes_by_model()[model]
        return [
            Saving(SMALLER_REQUEST, needed_bytes),
            Saving(USE_THE_POOL, blocks_bytes),
            Saving(FEWER_CONTEXTS, further_bytes),
            Saving(FEWER_MODELS, self._budget.usable_bytes - self.room_bytes() - own_bytes),
        ]

    def _is_free(self, stream: int, sizes: Sizes) -> bool:
        is_in_budget = self.growth_bytes(stream, sizes) <= self._budget.free_bytes
        return is_in_budget and self.fits_pool(stream, sizes.lease_bytes)


def _is_cut_short(model: ScheduledModel, batch: Batch) -> bool:
    return batch.least.block_bytes > 0 and not model.needs.are_told


def _size_run(
    model: ScheduledModel,
    batch: Batch,
    slot: Slot,
    budget: Budget,
    room_bytes: int,
    pool_limit_bytes: int,
    find_savings: Callable[[ScheduledModel, int], list[Saving]],
) -> Sizes:
    """Works out what a batch is given: the least that it needs, and what it probably needs.

    Raises OutOfMemoryError if that least is more than the room.
    """
    engine, profile, least = model.sizes, batch.profile, batch.least
    strategy = model.profiles[profile].strategy
    io_bytes = max(engine.io_bytes(batch.shapes), least.io_bytes)
    block_bytes = whole_pages(max(least.block_bytes, model.own_block_bytes[profile]))
    if slot.context is None:
        state_bytes = engine.creation_bytes(strategy, profile)
    elif slot.profile != profile:
        state_bytes = engine.context_state_bytes
    elif slot.stream is None:  # some of its state may come only with its first run
        state_bytes = max(engine.context_state_bytes + slot.block_bytes - slot.held_bytes, 0)
    else:
        state_bytes = 0
    keeps_block = slot.block_bytes >= block_bytes and (
        strategy is Strategy.STATIC or slot.profile == profile
    )
    # A switch gets no credit for the old block: TensorRT may make the new one first.
    needed_bytes = whole_pages(io_bytes) + state_bytes + least.spare_bytes
    needed_bytes += 0 if keeps_block else block_bytes
    if needed_bytes > room_bytes:
        savings, is_cut_short = find_savings(model, needed_bytes), _is_cut_short(model, batch)
        raise budget.refusal(
            "this request", needed_bytes, room_bytes, savings, is_cut_short=is_cut_short
        )
    is_pooled = strategy is Strategy.USER_MANAGED and not model.frees_leases
    if is_pooled and block_bytes > pool_limit_bytes:
        is_cut_short = _is_cut_short(model, batch)
        raise pool_refusal(
            "this request",
            block_bytes,
            pool_limit_bytes,
            SMALLER_REQUEST,
            is_cut_short=is_cut_short,
        )

    # What is expected may be a guess, and a guess is no reason to refuse: it gets what is left.
    need, live_bytes = model.needs.expect(profile, batch.shapes, least)
    left_bytes = (room_bytes - needed_bytes) // PAGE_BYTES * PAGE_BYTES
    if need.io_bytes > io_bytes:
        least_io_bytes = whole_pages(io_bytes)
        io_bytes = min(need.io_bytes, least_io_bytes + left_bytes)
        left_bytes -= whole_pages(io_bytes) - least_io_bytes
    if keeps_block:
        block_bytes = slot.block_bytes
    elif need.block_bytes > block_bytes:
        block_bytes = min(need.block_bytes, block_bytes + left_bytes)
    if is_pooled:
        block_bytes = min(block_bytes, pool_limit_bytes)
    spare_bytes = least.spare_bytes, max(need.spare_bytes - least.spare_bytes, 0)

    live_bytes = min(live_bytes, block_bytes)
    if is_pooled:
        return Sizes(io_bytes, block_bytes, 0, state_bytes, *spare_bytes, live_bytes)
    if strategy is Strategy.USER_MANAGED:
        return Sizes(io_bytes, 0, 0, state_bytes, *spare_bytes, live_bytes, block_bytes)
    growth_bytes = state_bytes + (0 if keeps_block else block_bytes)
    return Sizes(io_bytes, 0, block_bytes, growth_bytes, *spare_bytes, live_bytes)

"""How much memory a batch is given: the least that it needs, and what it probably needs."""

from dataclasses import dataclass

from trtserve.executor.instance import Model
from trtserve.memory.budget import PAGE_BYTES, Budget, whole_pages
from trtserve.memory.pool import pool_refusal
from trtserve.scheduler.contexts import Slot
from trtserve.scheduler.requests import Batch
from trtserve.spec.profiles import Strategy


@dataclass(slots=True)
class Sizes:
    io_bytes: int
    lease_bytes: int  # of the stream's pool block; 0 unless user-managed
    own_block_bytes: int  # the context's own block; 0 if user-managed
    context_growth_bytes: int  # what making or switching the context allocates
    spare_bytes: int  # for what the library allocates by itself while it runs
    likely_spare_bytes: int  # more of that, to be reserved only if it is free
    live_bytes: int  # what these shapes used last time; 0 if they are new
    passing_lease_bytes: int = 0  # in place of the pool's: a block for this run alone

    @property
    def whole_bytes(self) -> int:
        """For a stream that has no blocks yet."""
        others_bytes = self.context_growth_bytes + self.spare_bytes + self.passing_lease_bytes
        return whole_pages(self.io_bytes) + self.lease_bytes + others_bytes


def work_out_sizes(
    model: Model, batch: Batch, slot: Slot, budget: Budget, room_bytes: int, pool_limit_bytes: int
) -> Sizes:
    """Raises OutOfMemoryError if the least that the batch needs doesn't fit the room."""
    engine, profile, least = model.engine, batch.profile, batch.least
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
        raise budget.refusal("this request", needed_bytes, room_bytes)
    is_pooled = strategy is Strategy.USER_MANAGED and not model.frees_leases
    if is_pooled and block_bytes > pool_limit_bytes:
        raise pool_refusal("this request", block_bytes, pool_limit_bytes)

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

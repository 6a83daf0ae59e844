"""Finds a batch its memory, among what is free and what idle streams and contexts can give back.

It has no lock: the dispatcher calls it.
"""

from collections.abc import Callable, Iterable, Mapping

from trtserve.errors import OutOfMemoryError
from trtserve.executor.instance import Model
from trtserve.memory.budget import Budget, whole_pages
from trtserve.scheduler.contexts import Slot
from trtserve.scheduler.holdings import Holdings
from trtserve.scheduler.jobs import Job
from trtserve.scheduler.requests import Batch
from trtserve.scheduler.sizing import Sizes, work_out_sizes
from trtserve.spec.profiles import Strategy


class Supply:
    def __init__(
        self, budget: Budget, holdings: Holdings, jobs: Mapping[int, Job], stream_count: int
    ) -> None:
        self._budget = budget
        self._holdings = holdings
        self._pool, self._buffers = holdings.pool, holdings.buffers
        self._jobs = jobs  # the dispatcher's own: those running, by stream
        self._stream_count = stream_count

    def free_up(self, size_bytes: int) -> int:
        """Gives idle memory back until that much is free, or none is left. Returns how much."""
        freed_bytes = 0
        for offered_bytes, give_back in self._offers(self._idle_streams()):
            if size_bytes > self._budget.free_bytes:
                give_back()
                freed_bytes += offered_bytes
        return freed_bytes

    def provide(self, lease_bytes: int, io_bytes: int) -> None:
        """So that a first run of these sizes needn't allocate, if there is room to spare."""
        if streams := self._idle_streams():
            stream = max(streams, key=self._pool.size_bytes)
            fits = self.fits_pool(stream, lease_bytes)
            self._holdings.provide(stream, lease_bytes if fits else 0, io_bytes)

    def _idle_streams(self) -> list[int]:
        return [stream for stream in range(self._stream_count) if stream not in self._jobs]

    def _offers(self, streams: list[int]) -> list[tuple[int, Callable[[], object]]]:
        return list(self._holdings.offers(streams, self.may_close))

    def may_close(self, model: Model, slot: Slot) -> bool:
        """Closing would wait, under the device's lock, for a sibling that is being made."""
        return not any(
            job.slot is slot or (job.model is model and job.changes_context)
            for job in self._jobs.values()
        )

    def _work_out_sizes(self, model: Model, batch: Batch, slot: Slot) -> Sizes:
        room_bytes, pool_bytes = self._holdings.room_bytes(), self._pool.limit_bytes
        return work_out_sizes(model, batch, slot, self._budget, room_bytes, pool_bytes)

    def _sizes(self, stream: int, model: Model, batch: Batch, slot: Slot) -> Sizes:
        """The stream first borrows what it can, so there are no more blocks than runs at once."""
        sizes = self._work_out_sizes(model, batch, slot)
        if self._pool.growth_bytes(stream, sizes.lease_bytes):
            leasing = {each for each, job in self._jobs.items() if job.sizes.lease_bytes}
            self._pool.trade_up(stream, sizes.lease_bytes, set(range(self._stream_count)) - leasing)
        if self._buffers.growth_bytes(stream, io_bytes := whole_pages(sizes.io_bytes)):
            self._buffers.trade_up(stream, io_bytes, self._idle_streams())
        return sizes

    def _is_free(self, stream: int, sizes: Sizes) -> bool:
        is_in_budget = self._holdings.growth_bytes(stream, sizes) <= self._budget.free_bytes
        return is_in_budget and self.fits_pool(stream, sizes.lease_bytes)

    def fits_pool(self, stream: int, lease_bytes: int, beside: Iterable[int] | None = None) -> bool:
        """Beside all other streams, or those. A running one counts with the block that it wants."""
        if not self._pool.growth_bytes(stream, lease_bytes):
            return True
        leases = {each: job.sizes.lease_bytes for each, job in self._jobs.items()}
        others = (
            max(self._pool.size_bytes(each), leases.get(each, 0))
            for each in beside or range(self._stream_count)
            if each != stream
        )
        return lease_bytes + sum(others) <= self._pool.limit_bytes

    def sizes_if_held(self, stream: int, model: Model, batch: Batch, slot: Slot) -> Sizes | None:
        """For a run like an earlier one, if the stream and the context have all that it needs.

        Steady traffic ends here, and only the rest has its sizes worked out.
        """
        seen = model.needs.seen(batch.profile, batch.shapes)
        if seen is None or slot.stream is None or slot.profile != batch.profile or any(batch.least):
            return None
        block_bytes, io_bytes, live_bytes = seen
        if max(io_bytes, 1) > self._buffers.size_bytes(stream) or model.frees_leases:
            return None
        if model.groups[batch.profile].strategy is Strategy.USER_MANAGED:
            is_held = block_bytes <= self._pool.size_bytes(stream)
            return Sizes(io_bytes, block_bytes, 0, 0, 0, 0, live_bytes) if is_held else None
        if (own_bytes := slot.block_bytes) < max(model.own_block_bytes[batch.profile], 1):
            return None
        return Sizes(io_bytes, 0, own_bytes, 0, 0, 0, min(live_bytes, own_bytes))

    def sizes_if_free(self, stream: int, model: Model, batch: Batch, slot: Slot) -> Sizes | None:
        try:
            sizes = self._sizes(stream, model, batch, slot)
        except OutOfMemoryError:
            return None
        return sizes if self._is_free(stream, sizes) else None

    def sizes_with_room(self, stream: int, model: Model, batch: Batch, slot: Slot) -> Sizes:
        """Frees no more than it must, since on a GPU a free stalls everything.

        If they still aren't free, the batch waits. Raises OutOfMemoryError if they never can be.
        """
        sizes = self._sizes(stream, model, batch, slot)
        if self._is_free(stream, sizes):
            return sizes
        others = [each for each in self._idle_streams() if each != stream]
        # Its own blocks go last, and what goes may be this very context.
        offers = self._offers(others) + list(self._holdings.offers([stream], lambda *_: False))
        if self._jobs:
            freeable_bytes = self._budget.free_bytes + sum(size_bytes for size_bytes, _ in offers)
            if (
                sizes.whole_bytes > freeable_bytes
                or not self.fits_pool(stream, sizes.lease_bytes, self._jobs)
                or any(self._is_free(each, sizes) for each in self._jobs)
            ):
                return sizes  # freeing can't help yet, or a busy stream already has such blocks
        for _, give_back in offers:
            give_back()
            sizes = self._work_out_sizes(model, batch, slot)
            if self._is_free(stream, sizes):
                break
        return sizes

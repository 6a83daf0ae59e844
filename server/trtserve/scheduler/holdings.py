"""What a device keeps between runs and can do without: pool blocks, buffers, further contexts.

It has no lock: the dispatcher calls it, and says which streams and contexts are in use.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial

from trtserve.executor.instance import Model
from trtserve.memory.budget import Budget, whole_pages
from trtserve.memory.ledger import Kind
from trtserve.memory.pool import Pool
from trtserve.scheduler.contexts import Slot
from trtserve.scheduler.sizing import Sizes


class Holdings:
    def __init__(self, budget: Budget, stream_count: int, pool_limit_bytes: int | None) -> None:
        self.pool = Pool(budget.ledger, Kind.ACTIVATION, stream_count, pool_limit_bytes)
        self.buffers = Pool(budget.ledger, Kind.IO, stream_count)
        self._budget = budget
        # Contexts that traffic has made or resized since the load, with the bytes that each may
        # hold. They give way like the pools, so that one large request can't shut others out.
        self._yielding: dict[Slot, tuple[Model, int]] = {}
        self._yielding_bytes = 0

    def room_bytes(self) -> int:
        """What would be free if nothing ran, and all of this were given back."""
        kept_bytes = self._budget.ledger.kept_bytes_outside(self.pool.account, self.buffers.account)
        return self._budget.usable_bytes - kept_bytes + self._yielding_bytes

    def growth_bytes(self, stream: int, sizes: Sizes) -> int:
        """What must be reserved for such a run on that stream."""
        return (
            sizes.context_growth_bytes
            + sizes.spare_bytes
            + sizes.passing_lease_bytes
            + self.buffers.growth_bytes(stream, whole_pages(sizes.io_bytes))
            + self.pool.growth_bytes(stream, sizes.lease_bytes)
        )

    def provide(self, stream: int, lease_bytes: int, io_bytes: int) -> None:
        """Grows an idle stream's blocks ahead of a run, with memory that is free."""
        for pool, size_bytes in ((self.buffers, io_bytes), (self.pool, lease_bytes)):
            growth_bytes = pool.growth_bytes(stream, size_bytes)
            if growth_bytes and (room := self._budget.reserve(growth_bytes, pool.account)):
                with room:
                    pool.block(stream, size_bytes, room)

    def offers(
        self, idle_streams: Collection[int], may_close: Callable[[Model, Slot], bool]
    ) -> Iterator[tuple[int, Callable[[], object]]]:
        """Lists what could be given back now, pool blocks first: its size, and the call."""
        for stream in idle_streams:
            for pool in (self.pool, self.buffers):
                if size_bytes := pool.size_bytes(stream):
                    yield size_bytes, partial(pool.trim, stream)
        for slot, (model, size_bytes) in self._yielding.items():
            if may_close(model, slot):
                yield size_bytes, partial(self.close, slot)

    def yielding_bytes_by_model(self) -> Counter[Model]:
        sizes: Counter[Model] = Counter()
        for model, size_bytes in self._yielding.values():
            sizes[model] += size_bytes
        return sizes

    def mark(self, slot: Slot, model: Model, size_bytes: int) -> None:
        self.unmark(slot)
        self._yielding[slot] = model, size_bytes
        self._yielding_bytes += size_bytes

    def unmark(self, slot: Slot) -> None:
        if old := self._yielding.pop(slot, None):
            self._yielding_bytes -= old[1]

    def close(self, slot: Slot) -> None:
        slot.close()
        self.unmark(slot)

    def forget(self, model: Model) -> None:
        for slot in [slot for slot, (owner, _) in self._yielding.items() if owner is model]:
            self.close(slot)

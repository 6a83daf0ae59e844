"""A pool: one block for each stream, shared by every model that the stream runs."""

import sys
from collections.abc import Iterable

from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import CUT_SHORT, Block, Reservation
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.units import format_apart, format_size

# Enough that mixed traffic keeps its large block, and few enough that a rare one soon goes.
_RUNS_UNTIL_OVERSIZED = 64


def pool_refusal(
    purpose: str,
    needed_bytes: int,
    limit_bytes: int,
    advice: str = "lower the profile's max",
    *,
    is_cut_short: bool = False,
) -> OutOfMemoryError:
    needed, limit = format_apart(needed_bytes, limit_bytes)
    return OutOfMemoryError(
        f"{purpose} needs at least {needed} ({needed_bytes} bytes) of the pool, which may hold "
        f"{limit} ({limit_bytes} bytes), or {format_size(needed_bytes - limit_bytes)} too little. "
        f"{CUT_SHORT * is_cut_short}Raise device.memory_pool_size, or {advice}"
    )


class Pool:
    """Keeps a block for each stream.

    It is replaced only when it must be, so its address stays put under traffic. It has no lock: a
    stream that runs in its block alone changes it, and the scheduler changes only the others.
    """

    def __init__(
        self, ledger: Ledger, kind: Kind, stream_count: int, limit_bytes: int | None = None
    ) -> None:
        self.limit_bytes = limit_bytes or sys.maxsize  # for all blocks; the scheduler keeps to it
        self.kind = kind
        self.account = Account(ledger.device)
        self._blocks: list[Block | None] = [None] * stream_count
        self._small_runs = [0] * stream_count  # in a row, that needed under half of the block

    def size_bytes(self, stream: int) -> int:
        block = self._blocks[stream]
        return block.size_bytes if block else 0

    def growth_bytes(self, stream: int, size_bytes: int) -> int:
        """Returns what must be reserved before the stream can have a block of this size."""
        return max(size_bytes - self.size_bytes(stream), 0)

    def is_oversized(self, stream: int) -> bool:
        return self._small_runs[stream] >= _RUNS_UNTIL_OVERSIZED

    def block(self, stream: int, size_bytes: int, reservation: Reservation) -> Block:
        """Returns the stream's block, replaced first if it is smaller than `size_bytes`."""
        block = self._blocks[stream]
        if block is None or block.size_bytes < size_bytes:
            if old := self.detach(stream):
                old.free(into=reservation)
            block = reservation.allocate(size_bytes, self.kind, owner=self.account)
            self._blocks[stream] = block
        is_small = 2 * size_bytes < block.size_bytes
        self._small_runs[stream] = self._small_runs[stream] + 1 if is_small else 0
        return block

    def trade_up(self, stream: int, size_bytes: int, streams: Iterable[int]) -> None:
        """Swaps a stream's block for the smallest large enough among `streams`, or the largest."""
        by_size = sorted((stream, *streams), key=self.size_bytes)
        other = next((each for each in by_size if self.size_bytes(each) >= size_bytes), by_size[-1])
        blocks, runs = self._blocks, self._small_runs
        blocks[stream], blocks[other] = blocks[other], blocks[stream]
        runs[stream], runs[other] = runs[other], runs[stream]

    def detach(self, stream: int) -> Block | None:
        """Takes the stream's block out of the pool, and returns it for the caller to free."""
        block, self._blocks[stream], self._small_runs[stream] = self._blocks[stream], None, 0
        return block

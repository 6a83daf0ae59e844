"""A pool: one block for each lane, shared by every model that the lane runs."""

from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Account, Kind, Ledger


class Pool:
    """A lane's block only grows, so that its address stays put under steady traffic.

    It has no lock: a running lane alone touches its block, and the dispatcher touches only
    the blocks of idle lanes.
    """

    def __init__(self, ledger: Ledger, kind: Kind, lane_count: int) -> None:
        self.kind = kind
        self.account = Account(ledger.device)
        self._blocks: list[Block | None] = [None] * lane_count

    def growth_bytes(self, lane: int, size_bytes: int) -> int:
        """What must be reserved before the lane can have a block of this size."""
        block = self._blocks[lane]
        return max(size_bytes - block.size_bytes, 0) if block else size_bytes

    def block(self, lane: int, size_bytes: int, reservation: Reservation) -> Block:
        """The lane's block, replaced first if it is smaller than `size_bytes`."""
        block = self._blocks[lane]
        if block is None or block.size_bytes < size_bytes:
            self.trim(lane, into=reservation)
            block = reservation.allocate(size_bytes, self.kind, owner=self.account)
            self._blocks[lane] = block
        return block

    def trim(self, lane: int, into: Reservation | None = None) -> None:
        block, self._blocks[lane] = self._blocks[lane], None
        if block:
            block.free(into)

"""One model's IGpuAllocator, which enters TensorRT's own allocations in the ledger.

Its callbacks never wait for memory and never evict. They draw on the reservation of the call that
is under way, or return 0.
"""

import logging
import threading
from dataclasses import dataclass, field

from trtserve.backends.contract import MAX_BLOCK_PADDING_BYTES
from trtserve.backends.tensorrt.bindings import trt
from trtserve.errors import TrtserveError
from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Kind

logger = logging.getLogger(__name__)

Held = dict[int, Block]  # an engine's or a context's, by address


@dataclass(eq=False, slots=True)
class Draw:
    """What one call into TensorRT may allocate, and what it did."""

    reservation: Reservation | None
    held: Held
    kind: Kind
    awaited_block_bytes: int = 0  # of an activation block that is due, until it has come
    peak_bytes: int = 0  # the most that it had allocated at once, besides that block
    missing_bytes: int = 0  # by how much the reservation fell short
    failure: TrtserveError | None = None  # the device's own refusal
    new: Held = field(default_factory=dict)

    @property
    def new_bytes(self) -> int:
        return sum(each.size_bytes for each in self.new.values() if each.kind is self.kind)

    @property
    def passing_bytes(self) -> int:
        """Of its peak, what it has given back: the next such call will need that again."""
        return self.peak_bytes and self.peak_bytes - self.new_bytes


class LedgerAllocator(trt.IGpuAllocator):
    """Any thread may call. Whoever holds the lock never calls TensorRT."""

    def __init__(self) -> None:
        super().__init__()
        self._holders: dict[int, Held] = {}  # by address
        self._draws: dict[int, Draw] = {}  # by thread
        # Reentrant, since a failed allocation collects garbage, which may free something.
        self._lock = threading.RLock()

    def begin_draw(self, draw: Draw) -> None:
        with self._lock:
            self._draws[threading.get_ident()] = draw

    def end_draw(self) -> None:
        """What this thread's call has allocated and not freed is kept, as the holder's."""
        with self._lock:
            for block in self._draws.pop(threading.get_ident()).new.values():
                block.keep()

    def allocate(self, size: int, alignment: int, flags: int) -> int:
        """The driver's own alignment is the most that TensorRT asks for."""
        if size == 0:
            return 0
        with self._lock:
            if (draw := self._draw()) is None:
                logger.warning("TensorRT was refused %d bytes, for which nothing is reserved", size)
                return 0
            left_bytes = draw.reservation.left_bytes if draw.reservation else 0
            if draw.reservation is None or size > left_bytes:
                draw.missing_bytes = max(draw.missing_bytes, size - left_bytes)
                return 0
            # TensorRT doesn't say what it is for, so the activation block is known by its size.
            awaited_bytes = draw.awaited_block_bytes
            is_block = awaited_bytes and 0 <= size - awaited_bytes <= MAX_BLOCK_PADDING_BYTES
            try:
                block = draw.reservation.allocate(
                    size, Kind.ACTIVATION if is_block else draw.kind, kept=False
                )
            except TrtserveError as error:
                draw.failure = error.with_traceback(None)
                return 0
            assert block.address is not None
            draw.new[block.address] = draw.held[block.address] = block
            self._holders[block.address] = draw.held
            if is_block:
                draw.awaited_block_bytes = 0
            draw.peak_bytes = max(draw.peak_bytes, draw.new_bytes)
            return block.address

    def deallocate(self, memory: int) -> bool:
        """The driver's free waits for the device, so no queued work can still use the memory."""
        with self._lock:
            if (held := self._holders.pop(memory, None)) is None:
                return memory == 0
            for each in self._draws.values():
                each.new.pop(memory, None)
            # A call may free and then allocate, as a profile switch does.
            draw = self._draws.get(threading.get_ident())
            held.pop(memory).free(into=draw.reservation if draw else None)
            return True

    def reallocate(self, address: int, alignment: int, new_size: int) -> int:
        return 0  # TensorRT takes this for "can't resize", and keeps the old block

    def _draw(self) -> Draw | None:
        """On a thread of TensorRT's own, it can be told only if one call is under way."""
        if draw := self._draws.get(threading.get_ident()):
            return draw
        return next(iter(self._draws.values())) if len(self._draws) == 1 else None

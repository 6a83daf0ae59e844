"""One model's IGpuAllocator, which enters TensorRT's own allocations in the ledger.

Its callbacks never wait for memory and never evict. They draw on the reservation of the call that
is under way, and beyond that on what is free in the budget, or else return 0.
"""

import threading
from dataclasses import dataclass, field

from trtserve.backends.contract import MAX_BLOCK_PADDING_BYTES
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.driver import GATE
from trtserve.errors import TrtserveError
from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Kind

Held = dict[int, Block]  # an engine's or a context's, by address


@dataclass(eq=False, slots=True)
class Draw:
    """What one call into TensorRT may allocate, and what it did."""

    reservation: Reservation | None
    held: Held
    kind: Kind
    awaited_block_bytes: int = 0  # of an activation block that is due, until it has come
    peak_bytes: int = 0  # the most that it had allocated at once, besides that block
    grown_bytes: int = 0  # taken beyond the reservation
    missing_bytes: int = 0  # by how much the reservation fell short, if growing it failed
    failure: TrtserveError | None = None  # the device's own refusal
    new: Held = field(default_factory=dict)

    @property
    def new_bytes(self) -> int:
        return sum(each.size_bytes for each in self.new.values() if each.kind is self.kind)

    @property
    def passing_bytes(self) -> int:
        """The part of its peak that the call gave back, which the next will need again."""
        return self.peak_bytes and self.peak_bytes - self.new_bytes


class LedgerAllocator(trt.IGpuAllocator):
    """Allocates for TensorRT, inside the budget.

    Any thread may call. Whoever holds the lock never calls TensorRT.
    """

    def __init__(self, reservation: Reservation, held: Held) -> None:
        """Books allocations outside any known call to `held`, and the reservation's owner."""
        super().__init__()
        self._reservation, self._held = reservation.another(), held
        self._holders: dict[int, Held] = {}  # by address
        self._draws: dict[int, Draw] = {}  # by thread
        # Reentrant, since a failed allocation collects garbage, which may free something.
        self._lock = threading.RLock()

    def begin_draw(self, draw: Draw) -> None:
        with self._lock:
            self._draws[threading.get_ident()] = draw

    def end_draw(self) -> None:
        """Ends this thread's call. What it has allocated and not freed is kept, as the holder's."""
        with self._lock:
            for block in self._draws.pop(threading.get_ident()).new.values():
                block.keep()

    def allocate(self, size: int, alignment: int, flags: int) -> int:
        """Allocates a block, or returns 0.

        The driver's own alignment is the most that TensorRT asks for.
        """
        if size == 0:
            return 0
        with GATE.disturbing(), self._lock:
            if draw := self._draw():
                return self._allocate(size, draw)
            with self._reservation as reservation:
                address = self._allocate(size, draw := Draw(reservation, self._held, Kind.CONTEXT))
            for block in draw.new.values():
                block.keep()
            for each in () if address else self._draws.values():  # one of them will fail for it
                each.missing_bytes = max(each.missing_bytes, draw.missing_bytes)
                each.failure = each.failure or draw.failure
            return address

    def deallocate(self, memory: int) -> bool:
        """Frees a block.

        The driver's free waits for the device, so no queued work can still use the memory.
        """
        with GATE.disturbing(), self._lock:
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

    def _allocate(self, size: int, draw: Draw) -> int:
        reservation = draw.reservation
        lacking_bytes = max(size - (reservation.left_bytes if reservation else 0), 0)
        if reservation is None or not reservation.grow(lacking_bytes):
            draw.missing_bytes = max(draw.missing_bytes, draw.grown_bytes + lacking_bytes)
            return 0
        draw.grown_bytes += lacking_bytes
        # TensorRT doesn't say what it is for, so the activation block is known by its size.
        awaited_bytes = draw.awaited_block_bytes
        is_block = awaited_bytes and 0 <= size - awaited_bytes <= MAX_BLOCK_PADDING_BYTES
        try:
            block = reservation.allocate(
                size, Kind.ACTIVATION if is_block else draw.kind, kept=False
            )
        except TrtserveError as error:
            # Its frames, and those of its cause, would keep a closed context alive.
            error.__context__ = error.__cause__ = None
            draw.failure = error.with_traceback(None)
            return 0
        assert block.address is not None
        draw.new[block.address] = draw.held[block.address] = block
        self._holders[block.address] = draw.held
        if is_block:
            draw.awaited_block_bytes = 0
        draw.peak_bytes = max(draw.peak_bytes, draw.new_bytes)
        return block.address

    def _draw(self) -> Draw | None:
        """Returns the call that an allocation belongs to.

        On a thread of TensorRT's own, that can be told only if just one is under way.
        """
        if draw := self._draws.get(threading.get_ident()):
            return draw
        return next(iter(self._draws.values())) if len(self._draws) == 1 else None

"""The budget: reserve first, then allocate. A reservation may say no.

Any thread may reserve. A reservation or a block is used by one thread at a time.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self, TypeVar

from trtserve.errors import OutOfMemoryError
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.units import format_apart, format_size

# Activation and I/O blocks are whole pages, so that the books match what the device hands out.
PAGE_BYTES = 4096
CUT_SHORT = "The run was stopped there, so it may need far more. "
_MAX_READINGS = 50
_READING_PAUSE_S = 0.001

T = TypeVar("T")


def whole_pages(size_bytes: int) -> int:
    """Rounds up, to one page at least: no device hands out an empty block."""
    return max(-(-size_bytes // PAGE_BYTES), 1) * PAGE_BYTES


class Saving(NamedTuple):
    """A way to need less memory."""

    advice: str
    size_bytes: int  # the most that it can save


def _helpful(savings: Sequence[Saving], lacking_bytes: int) -> str:
    """Words the savings that could each make up for what is lacking, or else could together."""
    if enough := [each.advice for each in savings if each.size_bytes >= lacking_bytes]:
        return ", or ".join(enough)
    some = [each for each in savings if each.size_bytes > 0]
    is_enough = sum(each.size_bytes for each in some) >= lacking_bytes
    return " and ".join(each.advice for each in some) if is_enough else ""


class Allocator(Protocol):
    def allocate(self, size_bytes: int) -> int:
        """Returns an address aligned for any tensor, or raises if the device has no room."""

    def free(self, address: int) -> None: ...


class Budget:
    def __init__(self, limit_bytes: int, allocator: Allocator) -> None:
        self.limit_bytes = limit_bytes
        self.allocator = allocator
        self.ledger = Ledger()
        self.withheld_bytes = 0  # of the limit, because the device doesn't have them
        self._free_bytes = limit_bytes  # neither reserved, withheld nor in a block
        self._changes_begun = self._changes_ended = 0  # allocations and frees
        self._lock = threading.Lock()

    @property
    def free_bytes(self) -> int:
        return self._free_bytes

    @property
    def usable_bytes(self) -> int:
        return self.limit_bytes - self.withheld_bytes

    def withhold(self, size_bytes: int) -> None:
        """Sets how much of the limit is out of use.

        Reservations stand, so free bytes may be < 0.
        """
        with self._lock:
            self._free_bytes += self.withheld_bytes - size_bytes
            self.withheld_bytes = size_bytes

    def committed_beside(self, read: Callable[[], T]) -> tuple[int, T]:
        """Returns the committed bytes, and a reading of the device while they stood still.

        Under traffic that never stops allocating, it settles for the last reading.
        """
        for _ in range(_MAX_READINGS):
            ended = self._changes_ended
            found = self.ledger.committed_bytes(), read()
            if self._changes_begun == ended:
                break
            time.sleep(_READING_PAUSE_S)
        return found

    def reserve(self, size_bytes: int, owner: Account) -> "Reservation | None":
        if size_bytes:
            with self._lock:
                if size_bytes > self._free_bytes:
                    return None
                self._free_bytes -= size_bytes
        return Reservation(self, size_bytes, owner)

    def refusal(
        self,
        purpose: str,
        needed_bytes: int,
        free_bytes: int,
        savings: Sequence[Saving] = (),
        *,
        is_cut_short: bool = False,
    ) -> OutOfMemoryError:
        """Words a refusal, with those `savings` that could help.

        `is_cut_short`: the need is only as far as a run had got when its memory ran out.
        """
        lacking_bytes, free_bytes = needed_bytes - free_bytes, max(free_bytes, 0)
        needed, free = format_apart(needed_bytes, free_bytes)
        lead = f"{purpose} needs at least {needed} ({needed_bytes} bytes), but"
        budget = f"the memory budget of {format_size(self.limit_bytes)} ({self.limit_bytes} bytes)"
        if lacking_bytes <= 0:
            text = f"{lead} other loads hold that part of {budget} just now. Try again"
        else:
            remedy = "Raise --memory-budget"
            if self.withheld_bytes:
                remedy = (
                    f"The device lacks {format_size(self.withheld_bytes)} of that budget. Another "
                    "process may have taken it: see `nvidia-smi`. Free that"
                )
            if advice := _helpful(savings, lacking_bytes):
                remedy += f", or {advice}"
            text = (
                f"{lead} only {free} ({free_bytes} bytes) of {budget} can be freed for it, which "
                f"is {format_size(lacking_bytes)} too little. {CUT_SHORT * is_cut_short}{remedy}"
            )
        error = OutOfMemoryError(text)
        error.needed_bytes = needed_bytes
        return error

    def _give_back(self, size_bytes: int) -> None:
        with self._lock:
            self._free_bytes += size_bytes

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Marks an allocation or a free, during which the device and the ledger disagree."""
        with self._lock:
            self._changes_begun += 1
        try:
            yield
        finally:
            with self._lock:
                self._changes_ended += 1


@dataclass(eq=False)
class Block:
    """Device memory that stands in the ledger until its one owner frees it."""

    address: int | None  # None: a library allocated it, and frees it itself
    size_bytes: int
    kind: Kind
    owner: Account
    kept: bool  # outlives a run
    _budget: Budget

    def move_to(self, owner: Account) -> None:
        self._budget.ledger.move(self.owner, owner, self.kind, self.size_bytes, kept=self.kept)
        self.owner = owner

    def keep(self) -> None:
        self._budget.ledger.keep(self.owner, self.kind, self.size_bytes)
        self.kept = True

    def free(self, into: "Reservation | None" = None) -> None:
        """Frees the block.

        With `into`, the room goes to that reservation, and no one else can take it.
        """
        with self._budget._changing():
            if self.address is not None:
                self._budget.allocator.free(self.address)
            self._budget.ledger.hold(self.owner, self.kind, -self.size_bytes, kept=self.kept)
        if into is None:
            self._budget._give_back(self.size_bytes)
        else:
            into.left_bytes += self.size_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


@dataclass(eq=False, slots=True)
class Reservation:
    """Room in the budget. Leaving its `with` gives back what wasn't turned into blocks.

    Drawing on it never waits, so a library's allocator callback may do so.
    """

    _budget: Budget
    left_bytes: int
    owner: Account

    def allocate(
        self, size_bytes: int, kind: Kind, *, owner: Account | None = None, kept: bool = True
    ) -> Block:
        self._require(size_bytes)
        with self._budget._changing():
            address = self._budget.allocator.allocate(size_bytes)
            return self._enter(
                Block(address, size_bytes, kind, owner or self.owner, kept, self._budget)
            )

    def grow(self, size_bytes: int) -> bool:
        """Takes that much more, if it is free."""
        more = self._budget.reserve(size_bytes, self.owner)
        if more:
            self.left_bytes += size_bytes
        return more is not None

    def another(self) -> "Reservation":
        """Returns an empty reservation for the same owner."""
        return Reservation(self._budget, 0, self.owner)

    def adopt(self, size_bytes: int, kind: Kind) -> Block:
        """Enters memory that a library allocates by its own means."""
        self._require(size_bytes)
        return self._enter(Block(None, size_bytes, kind, self.owner, True, self._budget))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.left_bytes:
            self._budget._give_back(self.left_bytes)
            self.left_bytes = 0

    def _require(self, size_bytes: int) -> None:
        if size_bytes > self.left_bytes:
            raise OutOfMemoryError(
                f"an allocation of {size_bytes} bytes exceeds the {self.left_bytes} reserved for it"
            )

    def _enter(self, block: Block) -> Block:
        self.left_bytes -= block.size_bytes
        self._budget.ledger.hold(block.owner, block.kind, block.size_bytes, kept=block.kept)
        return block


class Span(Enum):
    """How long a load holds what it reserves."""

    RUN = auto()
    BUILD = auto()  # seconds
    LONG_BUILD = auto()  # minutes
    KEPT = auto()  # until the model is unloaded


class Reserve(Protocol):
    def __call__(
        self,
        owner: Account,
        purpose: str,
        least_bytes: int,
        wanted_bytes: int = 0,
        span: Span = Span.KEPT,
    ) -> Reservation:
        """Reserves for a load: at least `least_bytes`, and up to `wanted_bytes` if it is there.

        It makes room and waits where that helps, and otherwise raises OutOfMemoryError.
        """

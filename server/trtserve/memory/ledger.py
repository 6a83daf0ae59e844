"""The ledger: who holds every byte of one device.

Accounts form a tree: the device, then its models and pools, then each model's profiles. An entry
is made in an account and in all above it, so current figures add up exactly. Marks don't.

Any thread may call. The lock is a leaf: nothing is called while it is held.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from operator import attrgetter

# An account's Figures, in their order, and then its kept bytes.
_levels = attrgetter(
    *("requested.mark", "committed.mark", "kept_requested.mark", "kept_committed.mark"),
    *("requested.now", "committed.now", "kept_committed.now"),
)


class Kind(StrEnum):
    WEIGHTS = "weights"
    CONTEXT = "context"
    ACTIVATION = "activation"
    IO = "io"
    OVERHEAD = "overhead"  # what a load took outside our allocator: kernels, driver state, rounding
    DECLARED = "declared"  # set aside for a Python model, whose own code allocates it


@dataclass(frozen=True)
class Figures:
    """An account's sizes: requested is what the work needs, and committed is what is held for it.

    The first four are high-water marks: at any moment (peak), and of what outlives a run
    (persisting). The last two are current.
    """

    peak_requested_bytes: int
    peak_committed_bytes: int
    persisting_requested_bytes: int
    persisting_committed_bytes: int
    requested_bytes: int
    committed_bytes: int


@dataclass(frozen=True)
class Statement:
    """One account at one instant."""

    figures: Figures
    by_kind: dict[Kind, int]  # committed now
    kept_bytes: int  # committed now, and outliving a run


class _Level:
    """A current value and its high-water mark."""

    __slots__ = ("mark", "now")

    def __init__(self) -> None:
        self.now = self.mark = 0

    def add(self, delta_bytes: int) -> None:
        self.now += delta_bytes
        if self.now > self.mark:
            self.mark = self.now


class Account:
    """One holder's totals in the ledger, which alone changes them."""

    def __init__(self, parent: "Account | None") -> None:
        # This account and those above it, the device last.
        self.lineage: tuple[Account, ...] = (self, *parent.lineage) if parent else (self,)
        self.requested = _Level()
        self.committed = _Level()
        self.kept_requested = _Level()
        self.kept_committed = _Level()
        self.by_kind = dict.fromkeys(Kind, 0)


class Ledger:
    def __init__(self) -> None:
        self.device = Account(None)
        self._lock = threading.Lock()

    def hold(self, account: Account, kind: Kind, delta_bytes: int, *, kept: bool) -> None:
        """Enters memory taken from the device, or given back if negative."""
        with self._lock:
            _hold(account, kind, delta_bytes, kept)

    def move(self, old: Account, new: Account, kind: Kind, size_bytes: int, *, kept: bool) -> None:
        with self._lock:
            _hold(old, kind, -size_bytes, kept)
            _hold(new, kind, size_bytes, kept)

    def keep(self, account: Account, kind: Kind, size_bytes: int) -> None:
        """Notes that memory which was entered for one run outlives it."""
        with self._lock:
            _hold(account, kind, -size_bytes, kept=False)
            _hold(account, kind, size_bytes, kept=True)

    def lend(
        self,
        borrower: Account,
        pools: tuple[Account, Account],
        io_bytes: int,
        lease_bytes: int,
        live_bytes: int,
    ) -> None:
        """Moves what a run borrows from the pools' accounts to the borrower's.

        Negative sizes move it back.

        The pools are those of I/O and of activations. The device's committed total stays as it is.
        The sums are written out, since every run comes here twice.
        """
        (buffers, pool), io, activation = pools, Kind.IO, Kind.ACTIVATION
        with self._lock:
            buffers.committed.now -= io_bytes
            buffers.by_kind[io] -= io_bytes
            pool.committed.now -= lease_bytes
            pool.by_kind[activation] -= lease_bytes
            for each in borrower.lineage:
                level = each.requested
                level.now += io_bytes + live_bytes
                if level.now > level.mark:
                    level.mark = level.now
                if each is not self.device:
                    each.by_kind[io] += io_bytes
                    each.by_kind[activation] += lease_bytes
                    level = each.committed
                    level.now += io_bytes + lease_bytes
                    if level.now > level.mark:
                        level.mark = level.now

    def request(self, account: Account, delta_bytes: int) -> None:
        """Enters what a run needs of the memory that is already committed to it."""
        with self._lock:
            for each in account.lineage:
                each.requested.add(delta_bytes)

    def committed_bytes(self) -> int:
        with self._lock:
            return self.device.committed.now

    def kept_bytes_outside(self, *accounts: Account) -> int:
        """Returns what the device keeps between runs now, leaving out these accounts."""
        with self._lock:
            left_out_bytes = sum(account.kept_committed.now for account in accounts)
            return self.device.kept_committed.now - left_out_bytes

    def restart_marks(self, accounts: list[Account]) -> None:
        with self._lock:
            for each in accounts:
                for level in (
                    each.requested,
                    each.committed,
                    each.kept_requested,
                    each.kept_committed,
                ):
                    level.mark = level.now

    def statements(self, accounts: list[Account]) -> Iterator[tuple[Account, Statement]]:
        """Reads these accounts at one instant, so that they add up under traffic too.

        Only the reading holds the lock, which every run needs. Each statement is made when asked.
        """
        with self._lock:
            levels, kinds = list(map(_levels, accounts)), [x.by_kind.copy() for x in accounts]
        return zip(accounts, map(_statement, levels, kinds), strict=True)


def _hold(account: Account, kind: Kind, delta_bytes: int, kept: bool) -> None:
    # All but the blocks of runs is needed whole, for as long as it is held.
    needed_bytes = 0 if kind in (Kind.ACTIVATION, Kind.IO) else delta_bytes
    for each in account.lineage:
        each.by_kind[kind] += delta_bytes
        each.committed.add(delta_bytes)
        each.requested.add(needed_bytes)
        if kept:
            each.kept_committed.add(delta_bytes)
            each.kept_requested.add(needed_bytes)


def _statement(levels: tuple[int, ...], by_kind: dict[Kind, int]) -> Statement:
    return Statement(Figures(*levels[:-1]), by_kind, levels[-1])

"""Bounds the host memory that callers can make the server hold. Only the event loop uses it."""

from typing import Any, NamedTuple, Self

from trtserve.errors import ServerFullError


class Tally(NamedTuple):
    """The bytes that each of the server's processes holds, and which of those this one is."""

    shares: Any  # a list, or numbers in shared memory
    own: int = 0


class HostBudget:
    """A limit on the bytes that are held for one purpose, such as the bodies being read."""

    def __init__(self, limit_bytes: int, purpose: str, tally: Tally | None = None) -> None:
        self.limit_bytes = limit_bytes
        self.shares, self.own = tally or Tally([0])  # only its reservations change them
        self.purpose = purpose

    @property
    def held_bytes(self) -> int:
        held_bytes: int = sum(self.shares)
        return held_bytes


class HostReservation:
    """One caller's part of a host budget. Leaving its `with` gives back all that it holds."""

    __slots__ = ("_budget", "size_bytes")

    def __init__(self, budget: HostBudget) -> None:
        self._budget = budget
        self.size_bytes = 0

    def require(self, size_bytes: int, overdraft_bytes: int = 0) -> None:
        """Raises UnavailableError unless it could grow by that much.

        While no one else holds anything, any size is let in, so that nothing is refused for good.
        A response has an overdraft, and its own request doesn't count against it.
        """
        budget = self._budget
        limit_bytes = budget.limit_bytes + overdraft_bytes
        others_bytes = budget.held_bytes - self.size_bytes
        used_bytes = others_bytes if overdraft_bytes else budget.held_bytes
        if others_bytes and used_bytes + size_bytes > limit_bytes:
            purpose = "requests and responses" if overdraft_bytes else budget.purpose
            raise ServerFullError(
                f"the server is full: it may hold {limit_bytes} bytes of {purpose}"
            )

    def grow(self, size_bytes: int, overdraft_bytes: int = 0) -> None:
        """Takes that much more, or raises UnavailableError."""
        budget = self._budget
        budget.shares[budget.own] += size_bytes  # first, so that two workers can't both slip in
        if sum(budget.shares) > budget.limit_bytes:
            budget.shares[budget.own] -= size_bytes
            self.require(size_bytes, overdraft_bytes)
            budget.shares[budget.own] += size_bytes
        self.size_bytes += size_bytes

    def adopt(self, size_bytes: int) -> None:
        """Enters bytes that are held already, however full the budget is."""
        self.size_bytes += size_bytes
        self._budget.shares[self._budget.own] += size_bytes

    def release(self, size_bytes: int | None = None) -> None:
        """Gives back that much, or all."""
        size_bytes = self.size_bytes if size_bytes is None else size_bytes
        self.size_bytes -= size_bytes
        self._budget.shares[self._budget.own] -= size_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

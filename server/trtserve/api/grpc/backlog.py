"""Charges what a gRPC connection has received and no call has read. Only the event loop uses it.

A client may send ahead as far as its windows allow, and a window can't be taken back. Windows small
enough to be safe for any number of connections would slow every large message.
"""

from trtserve.errors import UnavailableError
from trtserve.memory.host import HostBudget, HostReservation

FREE_BYTES = 1 << 16  # one read from the socket, so small calls get in however full the server is


class Backlog:
    __slots__ = ("_budget", "_memory", "size_bytes")

    def __init__(self, budget: HostBudget) -> None:
        self._budget, self._memory = budget, HostReservation(budget)
        self.size_bytes = 0  # calls add to it, and `charge` follows after each read

    def charge(self) -> bool:
        """Enters what has come. Returns whether that has a part in an overfull budget."""
        if self.size_bytes <= FREE_BYTES:
            return False
        self._memory.adopt(self.size_bytes - FREE_BYTES - self._memory.size_bytes)
        return self._budget.held_bytes > self._budget.limit_bytes

    def remove(self, size_bytes: int) -> None:
        """Notes that a call has read or dropped that much."""
        self.size_bytes -= size_bytes
        if charged_bytes := self._memory.size_bytes:
            self._memory.release(min(size_bytes, charged_bytes))

    def refusal(self) -> UnavailableError:
        return UnavailableError(
            f"the server is full: it may hold {self._budget.limit_bytes} bytes of "
            f"{self._budget.purpose}, and has dropped what this call had sent ahead"
        )

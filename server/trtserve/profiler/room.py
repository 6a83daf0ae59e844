"""Reserving for work whose size only the library knows, and only by doing it."""

from collections.abc import Callable
from typing import TypeVar

from trtserve.backends.contract import ShortOfMemoryError
from trtserve.memory.budget import Reservation, Reserve
from trtserve.memory.ledger import Account

T = TypeVar("T")


def with_room(
    work: Callable[[Reservation], T],
    reserve: Reserve,
    owner: Account,
    purpose: str,
    least_bytes: int,
    slack_bytes: int = 0,
) -> T:
    """Tries again with more, until it fits or the budget refuses. Slack is taken if it is there."""
    while True:
        with reserve(owner, purpose, least_bytes, least_bytes + slack_bytes) as reservation:
            given_bytes = reservation.left_bytes
            try:
                return work(reservation)
            except ShortOfMemoryError as error:
                least_bytes = given_bytes + error.missing_bytes
                slack_bytes = max(slack_bytes, least_bytes)

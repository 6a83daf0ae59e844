"""Decides how many loads work at once, and keeps those at start-up in their order.

Every wait here is for a load that may never end, so each has a patience. After that, the slow load
no longer counts.
"""

import time
from collections.abc import Callable

from trtserve import cancellation
from trtserve.host_limits import HostLimits
from trtserve.repository.admission import PATIENCE_AT_START_S, ContendedError, Ticket

# For how long a load keeps its core from one that a caller waits for.
_PATIENCE_S = 1.0
# For how long a load at start-up keeps later ones from serving.
_ORDER_PATIENCE_S = 5.0
_HOST_BYTES_PER_LOAD = 1 << 30  # for a compiler's process, which the budget covers only in part
_OPEN_PER_WORKING = 4  # at start-up, with those that have loaded and wait for an earlier one


def load_width() -> int:
    """Returns how many loads this host has the cores and the memory for."""
    limits = HostLimits()
    return max(min(limits.cores(), limits.total_and_free_bytes()[1] // _HOST_BYTES_PER_LOAD), 1)


def _has_turn(ticket: Ticket, width: int) -> bool:
    """Starts a load if fewer than `width` are at work. The caller holds the admission's lock.

    Loads that callers wait for go in their order, and before those of the start-up.
    """
    if ticket.started_s is not None:
        return True
    now_s, others = time.monotonic(), ticket.others
    patience_s = PATIENCE_AT_START_S if ticket.is_at_start else _PATIENCE_S
    working_count = 0
    for other in others:
        if other.started_s is None:
            if (other.is_at_start, other.number) < (ticket.is_at_start, ticket.number):
                return False
        elif not other.is_paused and now_s - other.started_s < patience_s:
            working_count += 1
    recent = (x for x in others if x.started_s and now_s - x.started_s < patience_s)
    if working_count >= width or (
        ticket.is_at_start and len(list(recent)) >= width * _OPEN_PER_WORKING
    ):
        return False
    ticket.started_s = now_s
    ticket.admission.changed.notify_all()
    return True


def await_turn(ticket: Ticket, width: int, gives_up: Callable[[], bool] = lambda: False) -> None:
    """Waits until a load may start."""
    with ticket.admission.changed:
        while not (_has_turn(ticket, width) or gives_up()):
            ticket.admission.wait()


def await_earlier_loads(ticket: Ticket) -> None:
    """Holds a start-up load back from serving until those before it have ended.

    So if not all models fit, the same ones fail at every start, whichever loads fastest. Raises
    ContendedError if an earlier one needs this one's room.
    """
    admission = ticket.admission
    with cancellation.waiting(None), admission.changed:
        while ticket.is_at_start and ticket.has_patience():
            earlier = [x for x in ticket.others if x.is_at_start and x.number < ticket.number]
            if short := [each for each in earlier if each.is_short_of_room]:
                raise ContendedError(short, lambda: not ticket.has_patience())
            since_s = time.monotonic() - _ORDER_PATIENCE_S
            if not any(x.is_paused or (x.started_s or 0) > since_s for x in earlier):
                return
            if not ticket.is_paused:
                ticket.is_paused = True
                admission.changed.notify_all()
            admission.wait()

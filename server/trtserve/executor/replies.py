"""Answers requests from any thread."""

import asyncio
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from trtserve.errors import TrtserveError
from trtserve.scheduler.requests import Answer, Request

Outcomes = Sequence[Answer | TrtserveError]
Reply = Callable[[Sequence[Request], Outcomes], None]


def reply(requests: Sequence[Request], outcomes: Outcomes) -> None:
    """Wakes the event loop once for the whole batch."""
    loop = requests[0].reply.get_loop()
    try:
        loop.call_soon_threadsafe(settle, requests, outcomes)
    except RuntimeError:  # the loop has closed: the server was stopped by force
        return


def yielding_reply(loop: asyncio.AbstractEventLoop) -> Reply:
    """Like `reply`, for that loop's requests, from a thread that has nothing more to do.

    It wakes the loop with the GIL let go. `reply` keeps it, so on a shared core the two threads
    change places several times before the loop can work.
    """
    if sys.platform != "linux":
        return reply
    waiting: deque[tuple[Sequence[Request], Outcomes]] = deque()
    bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def ring(requests: Sequence[Request], outcomes: Outcomes) -> None:
        waiting.append((requests, outcomes))
        os.eventfd_write(bell, 1)

    def attend() -> None:
        os.eventfd_read(bell)
        while waiting:
            settle(*waiting.popleft())

    loop.add_reader(bell, attend)
    weakref.finalize(ring, os.close, bell)  # not before: a stream may outlive the loop
    return ring


def settle(requests: Sequence[Request], outcomes: Outcomes) -> None:
    """On the event loop."""
    for request, outcome in zip(requests, outcomes, strict=True):
        if request.reply.done():  # cancelled, or failed with the server
            continue
        if isinstance(outcome, Answer):
            request.reply.set_result(outcome)
        else:
            request.reply.set_exception(outcome)

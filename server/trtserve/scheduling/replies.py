"""Answers requests from any thread."""

from collections.abc import Sequence
from contextlib import suppress

from trtserve.errors import TrtserveError
from trtserve.scheduling.requests import Answer, Request


def reply(requests: Sequence[Request], outcomes: Sequence[Answer | TrtserveError]) -> None:
    """Wakes the event loop once for the whole batch."""
    with suppress(RuntimeError):  # the loop has closed: the server was stopped by force
        requests[0].reply.get_loop().call_soon_threadsafe(_settle, requests, outcomes)


def _settle(requests: Sequence[Request], outcomes: Sequence[Answer | TrtserveError]) -> None:
    for request, outcome in zip(requests, outcomes, strict=True):
        if request.reply.done():  # cancelled, or failed with the server
            continue
        if isinstance(outcome, TrtserveError):
            request.reply.set_exception(outcome)
        else:
            request.reply.set_result(outcome)

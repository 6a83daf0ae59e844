"""The timeouts of requests that wait for a stream or a load. They run on the event loop."""

import math
import time
from collections.abc import Callable

from trtserve.executor.executor import MAX_WAIT_NS
from trtserve.repository.servable import Entry
from trtserve.scheduler.requests import Request, timed_out

_EXPIRY_RECHECK_S = 0.05
_TIMER_STEP_SHARE = 0.1  # of a timeout
_MAX_TIMER_STEP_S = 0.05


def set_timer(request: Request, timeout_ns: int, action: Callable[[], None]) -> None:
    """Calls the action after the timeout, which is rounded up so that several share a wake-up."""
    loop, timeout_s = request.reply.get_loop(), min(timeout_ns, MAX_WAIT_NS) / 1e9
    step_s = min(timeout_s * _TIMER_STEP_SHARE, _MAX_TIMER_STEP_S)
    timer = loop.call_at(math.ceil((loop.time() + timeout_s) / step_s) * step_s, action)
    request.reply.add_done_callback(lambda _: timer.cancel())


def expire(entry: Entry, request: Request) -> None:
    """Fails a request that still waits. One that runs may yet come back, for more memory."""
    if request.has_begun:
        return
    if entry.withdraw(request):
        if request.model:
            request.model.queue.expired_ns = time.monotonic_ns()
        if not request.reply.done():
            request.reply.set_exception(timed_out(request))
    elif not request.reply.done():
        request.reply.get_loop().call_later(_EXPIRY_RECHECK_S, expire, entry, request)

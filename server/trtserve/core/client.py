"""The front end's side of the boundary: it turns the core's responses into futures."""

import asyncio
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trtserve.core.core import Core
from trtserve.core.fan_out import FanOut, RowSlices, unless_replaced
from trtserve.errors import TrtserveError
from trtserve.spec.messages import MAX_WAIT_NS, Answer, CoreRequest, Receipt, Response, Split

_EXPIRY_RECHECK_S = 0.05
_TIMER_STEP_SHARE = 0.1  # of a timeout
_MAX_TIMER_STEP_S = 0.05


class CoreClient:
    """Sends requests to the core, and keeps their futures and timeouts.

    It is made on an event loop, which alone calls it.
    """

    def __init__(self, core: Core) -> None:
        self.core = core
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._waiting: dict[int, tuple[asyncio.Future[Answer], CoreRequest]] = {}
        self._rung: deque[Sequence[Response]] = deque()
        self._bell: int | None = None
        if sys.platform == "linux":
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._loop.add_reader(self._bell, self._answer_bell)
            weakref.finalize(self, os.close, self._bell)  # not before: a stream may be ringing it
        self._id = core.connect(self._deliver)

    def submit(self, request: CoreRequest) -> tuple[asyncio.Future[Answer], Receipt]:
        """Sends a request, and returns the future of its answer. Raises if it is refused at once.

        Whoever stops waiting for that future must cancel it, and call `abort`.
        """
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._waiting[request.id] = answer, request
        try:
            receipt = self.core.submit(self._id, request)
        except BaseException:
            self._waiting.pop(request.id, None)
            raise
        if receipt.timeout_ns:
            self._set_timer(answer, request, receipt.timeout_ns, self._expire)
        if receipt.delay_ns:
            self._set_timer(answer, request, receipt.delay_ns, self.core.delay)
        return answer, receipt

    async def infer(self, request: CoreRequest) -> Answer:
        """Sends a request, and waits for its answer."""
        try:
            return await self.submit(request)[0]
        finally:
            self.abort(request.id)

    def abort(self, request_id: int) -> None:
        """Drops a request, if it hasn't been answered."""
        if self._waiting.pop(request_id, None):
            self.core.abort(request_id)

    def spawn(
        self, work: Coroutine[Any, Any, Answer], answer: asyncio.Future[Answer] | None = None
    ) -> asyncio.Future[Answer]:
        """Runs a fan-out behind one future, like a request's. Ending that future cancels it."""
        answer = answer or self._loop.create_future()
        task = self._loop.create_task(work)

        def settle(task: asyncio.Task[Answer]) -> None:
            if task.cancelled():
                answer.cancel()
            elif (error := task.exception()) and not answer.done():
                is_ours = isinstance(error, TrtserveError)
                answer.set_exception(error.with_traceback(None) if is_ours else error)
            elif not answer.done():
                answer.set_result(task.result())

        task.add_done_callback(settle)
        answer.add_done_callback(lambda _: task.cancel())
        return answer

    def close(self) -> None:
        """Aborts its requests. Its loop may have closed already."""
        self.core.disconnect(self._id)
        if self._bell is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._bell)

    def _deliver(self, responses: Sequence[Response], is_idle: bool) -> None:
        """Hands responses to the loop, which it wakes once for them all. Any thread may call it.

        A thread that is about to sleep rings the bell, which lets the GIL go. asyncio's own way
        keeps it, so on a shared core the two threads would change places several times.
        """
        if is_idle and self._bell is not None:
            self._rung.append(responses)
            os.eventfd_write(self._bell, 1)
        elif threading.get_ident() == self._thread_id and not self._loop.is_closed():
            self._settle(responses)
        else:
            with suppress(RuntimeError):  # the loop has closed: the server was stopped by force
                self._loop.call_soon_threadsafe(self._settle, responses)

    def _answer_bell(self) -> None:
        assert self._bell is not None
        os.eventfd_read(self._bell)
        while self._rung:
            self._settle(self._rung.popleft())

    def _settle(self, responses: Sequence[Response]) -> None:
        for request_id, outcome in responses:
            if (found := self._waiting.pop(request_id, None)) is None:
                continue
            answer, request = found
            if isinstance(outcome, Answer):
                if not answer.done():
                    answer.set_result(outcome)
            elif isinstance(outcome, Split):
                self._start_slices(answer, request, outcome)
            elif not answer.done():
                answer.set_exception(outcome)

    def _start_slices(
        self, answer: asyncio.Future[Answer], whole: CoreRequest, split: Split
    ) -> None:
        """Answers a request's future by a fan-out, whose end releases the request in the core."""
        self.spawn(self._run_slices(whole, split), answer)
        answer.add_done_callback(lambda _: self.core.abort(whole.id))

    async def _run_slices(self, whole: CoreRequest, split: Split) -> Answer:
        """Runs a request in slices. If a reload comes between two, it starts again."""
        slices = RowSlices(whole, split, self.core.config.max_response_bytes)
        with (
            unless_replaced(self.core, whole.model, whole.version, split.revision),
            FanOut(self, whole.model, whole.version, slices, split.revision) as fan_out,
        ):
            while fan_out:
                for rows, answer in await fan_out.next():
                    slices.add(rows, answer)
            return replace(fan_out.answer(slices.outputs), batch_rows=split.slice_rows)
        return await self.infer(whole.renewed(is_continuation=fan_out.has_run))

    def _set_timer(
        self,
        answer: asyncio.Future[Answer],
        request: CoreRequest,
        timeout_ns: int,
        action: Callable[[int], None],
    ) -> None:
        """Calls the action after the timeout, rounded up so that several share a wake-up."""
        timeout_s = min(timeout_ns, MAX_WAIT_NS) / 1e9
        step_s = min(timeout_s * _TIMER_STEP_SHARE, _MAX_TIMER_STEP_S)
        if request.arrived_ns:
            timeout_s -= (time.monotonic_ns() - request.arrived_ns) / 1e9
        due_s = math.ceil((self._loop.time() + timeout_s) / step_s) * step_s
        timer = self._loop.call_at(due_s, action, request.id)
        answer.add_done_callback(lambda _: timer.cancel())

    def _expire(self, request_id: int) -> None:
        if request_id in self._waiting and not self.core.expire(request_id):
            self._loop.call_later(_EXPIRY_RECHECK_S, self._expire, request_id)

"""The front end's side of the boundary: it turns the core's responses into futures."""

import asyncio
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from trtserve.core.core import Core
from trtserve.core.ensemble import Consume, EnsembleRun
from trtserve.core.fan_out import FanOut, RowSlices, unless_replaced
from trtserve.errors import TrtserveError
from trtserve.memory.host import HostBudget, HostReservation
from trtserve.spec.messages import (
    MAX_WAIT_NS,
    Answer,
    CoreRequest,
    Part,
    Receipt,
    Response,
    Split,
    Steps,
)

_ACKNOWLEDGED_AT_ONCE = 64
_ACKNOWLEDGED_AFTER_S = 0.1  # or a slow reader would pass for one that has stalled
_EXPIRY_RECHECK_S = 0.05
_TIMER_STEP_SHARE = 0.1  # of a timeout
_MAX_TIMER_STEP_S = 0.05

# A future's callback which, for a plain answer, is called at once and not in the loop's next turn.
OnEnd = Callable[[asyncio.Future[Answer]], None] | None


class CoreClient:
    """Sends requests to the core, and keeps their futures and timeouts.

    It is made on an event loop, which alone calls it.
    """

    def __init__(self, core: Core, memory: HostBudget | None = None) -> None:
        """`memory` bounds the tensors that it holds between steps, and for slow readers."""
        self.core = core
        self.memory = memory or HostBudget(core.config.max_pending_bytes, "unanswered requests")
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._waiting: dict[int, tuple[asyncio.Future[Answer], CoreRequest, Consume, OnEnd]] = {}
        self._relays: dict[int, Callable[[object], None]] = {}  # of requests that have had a part
        self._finishing: set[asyncio.Future[Answer]] = set()
        self._rung: deque[Sequence[Response]] = deque()
        self._bell: int | None = None
        if sys.platform == "linux":
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._loop.add_reader(self._bell, self._answer_bell)
            weakref.finalize(self, os.close, self._bell)  # not before: a stream may be ringing it
        self._id = core.connect(self._deliver)

    def submit(
        self, request: CoreRequest, consume: Consume = None, on_end: OnEnd = None
    ) -> tuple[asyncio.Future[Answer], Receipt]:
        """Sends a request, and returns the future of its answer. Raises if it is refused at once.

        Whoever stops waiting for that future must cancel it, and call `abort`. A decoupled model's
        earlier responses go to `consume` first, one at a time, and the model waits if that is slow.
        """
        answer: asyncio.Future[Answer] = self._loop.create_future()
        if on_end:
            answer.add_done_callback(on_end)
        self._waiting[request.id] = answer, request, consume, on_end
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

    def call(
        self, request: CoreRequest, consume: Consume = None, on_end: OnEnd = None
    ) -> asyncio.Future[Answer]:
        """Sends one model's request to another, and counts it. Cancelling the future aborts it."""
        started_ns = time.monotonic_ns()
        try:
            return self.submit(
                request, consume, partial(self._end_call, request, started_ns, on_end)
            )[0]
        except TrtserveError as error:
            self._count_failure(request, error.outcome, started_ns, was_queued=False)
            raise

    async def infer(self, request: CoreRequest) -> Answer:
        """Sends a request, and waits for its answer."""
        try:
            return await self.submit(request)[0]
        finally:
            self.abort(request.id)

    def has_no_more(self, answer: asyncio.Future[Answer]) -> bool:
        """Says whether the part that is being consumed is already known to be a stream's last."""
        return answer in self._finishing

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
        keeps it, so on a shared core the two threads would change places several times. Responses
        keep their order only if they take the same way.
        """
        if threading.get_ident() == self._thread_id and not self._loop.is_closed():
            self._settle(responses)
        elif is_idle and self._bell is not None:
            self._rung.append(responses)
            os.eventfd_write(self._bell, 1)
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
                if relay := self._relays.get(request_id):
                    relay(outcome)
                continue
            answer, request, consume, on_end = found
            if isinstance(outcome, Answer):
                if on_end and not answer.done():
                    answer.remove_done_callback(on_end)
                    answer.set_result(outcome)
                    on_end(answer)
                elif not answer.done():
                    answer.set_result(outcome)
            elif isinstance(outcome, Split):
                self._carry_on(answer, request, self._run_slices(request, outcome))
            elif isinstance(outcome, Steps):
                self._carry_on(answer, request, EnsembleRun(self, request, outcome, consume).run())
            elif isinstance(outcome, Part):
                assert consume is not None
                self._start_relay(answer, request, consume, outcome)
            elif not answer.done():
                answer.set_exception(outcome)

    def _carry_on(
        self, answer: asyncio.Future[Answer], whole: CoreRequest, work: Coroutine[Any, Any, Answer]
    ) -> None:
        """Answers a request's future by further work, whose end releases it in the core."""

        def release(_: object) -> None:
            error = None if answer.cancelled() else answer.exception()
            own = error if isinstance(error, TrtserveError) else None
            self.core.abort(whole.id, own, is_done=not (error or answer.cancelled()))

        self.spawn(work, answer)
        answer.add_done_callback(release)

    def _start_relay(
        self,
        answer: asyncio.Future[Answer],
        request: CoreRequest,
        consume: Callable[[Answer | TrtserveError], Awaitable[None]],
        first: Part,
    ) -> None:
        """Passes a request's parts on, and acknowledges each only once it has been taken."""
        waiting, has_news = deque[object](), asyncio.Event()
        memory = HostReservation(self.memory)

        def add(outcome: object) -> None:
            memory.adopt(outcome.size_bytes if isinstance(outcome, Part) else 0)
            waiting.append(outcome)
            has_news.set()
            look_ahead()

        def look_ahead() -> None:
            if len(waiting) == 1 and isinstance(waiting[0], Answer) and waiting[0].is_empty:
                self._finishing.add(answer)

        async def take() -> Any:
            while not waiting:
                has_news.clear()
                await has_news.wait()
            outcome = waiting.popleft()
            look_ahead()
            return outcome

        async def pass_on() -> Answer:
            count, due_s = 0, 0.0
            while isinstance(part := await take(), Part):
                await consume(part.outcome)
                memory.release(part.size_bytes)
                count, part = count + 1, None
                if count >= _ACKNOWLEDGED_AT_ONCE or not waiting or self._loop.time() > due_s:
                    self.core.acknowledge(request.id, count)
                    count, due_s = 0, self._loop.time() + _ACKNOWLEDGED_AFTER_S
                    await asyncio.sleep(0)
            if not isinstance(part, Answer):
                raise part
            return part

        def end(_: object) -> None:
            del self._relays[request.id]
            self._finishing.discard(answer)
            memory.release()

        self._relays[request.id] = add
        add(first)
        self._carry_on(answer, request, pass_on())
        answer.add_done_callback(end)

    def _end_call(
        self, request: CoreRequest, started_ns: int, on_end: OnEnd, answer: asyncio.Future[Answer]
    ) -> None:
        if on_end:
            on_end(answer)
        if answer.cancelled():
            self.abort(request.id)
            self._count_failure(request, "cancelled", started_ns)
        elif error := answer.exception():
            self._count_failure(request, getattr(error, "outcome", "error"), started_ns)
        else:
            request_ns = time.monotonic_ns() - started_ns
            self.core.record_success(request.model, request_ns, answer.result())

    def _count_failure(
        self, request: CoreRequest, outcome: str, started_ns: int, *, was_queued: bool = True
    ) -> None:
        name, version, request_ns = None, "", time.monotonic_ns() - started_ns
        with suppress(TrtserveError):
            version, name = self.core.resolve(request.model, request.version)[0], request.model
        self.core.record_failure(name, version, outcome, request_ns, was_queued=was_queued)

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

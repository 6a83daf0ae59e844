"""Receives gRPC calls' messages, no faster than the host has room for them.

The library receives a message whole before it tells its size, so no limit of ours can be charged
for it until then. What can be seen is the memory that is left.
"""

import asyncio
import time
from dataclasses import dataclass

from trtserve.api.grpc.inference import Context
from trtserve.errors import InvalidRequestError, UnavailableError
from trtserve.heap import release_freed_heap
from trtserve.host_limits import HostLimits

_LEAST_MARGIN_BYTES = 64 << 20
_MAX_EXPECTED_BYTES = 64 << 20
_COPY_COUNT = 3  # of a message, on its way from the socket to tensors
# A read has room set aside until the free memory has stopped falling for the first of these, and
# for the second at most. So a slow or idle caller soon holds nobody up.
_STILL_S, _MAX_RESERVED_S = 0.05, 1.0
_FALL_BYTES = 1 << 20
_LEAST_TICK_S, _MAX_TICK_S = 0.005, 1.0
_FASTEST_BYTES_PER_S = 4 << 30  # at which messages can fill the host


@dataclass(eq=False)
class _Read:
    limit: asyncio.Timeout
    reserved_bytes: int
    start_s: float = 0


class Receiver:
    """Reads gRPC messages, and makes calls take turns when the host is short of memory.

    Only the event loop calls it.

    Streams have one of their own, so that they hold up no call. Theirs turns them away later, since
    it can't tell an idle stream from one that is sending.
    """

    def __init__(
        self, timeout_s: float | None, max_message_bytes: int, *, is_for_streams: bool = False
    ) -> None:
        self._timeout_s = timeout_s
        self._expected_bytes = min(max_message_bytes, _MAX_EXPECTED_BYTES)
        self._margin_bytes = _LEAST_MARGIN_BYTES + _COPY_COUNT * self._expected_bytes
        # Calls are turned away once the room has fallen this far below `_level_bytes`.
        self._slack_bytes = self._expected_bytes * (2 if is_for_streams else 1)
        self._host = HostLimits()
        self._room_bytes = self._measure_room()
        self._level_bytes = min(self._room_bytes, 0)  # the room when calls were last turned away
        self._reserved_bytes, self._fell_s = 0, 0.0
        # Each holds the oldest first.
        self._queued: dict[_Read, asyncio.Future[None]] = {}
        self._reading: dict[_Read, None] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_hurried = False  # the timer is set for the least tick

    async def message(self, context: Context, *, is_small: bool = False) -> bytes:
        """Returns the call's one message. One that should be small doesn't wait for a turn."""
        expected_bytes = 0 if is_small else self._expected_bytes
        if (content := await self._receive(context, expected_bytes, self._timeout_s)) is None:
            raise InvalidRequestError("the call has no message")
        return content

    async def next_message(self, context: Context, last_bytes: int | None) -> bytes | None:
        """Returns a stream's next message, or None at its end. It expects the last one's size."""
        expected_bytes = self._expected_bytes if last_bytes is None else last_bytes
        return await self._receive(context, expected_bytes, None)

    async def _receive(
        self, context: Context, expected_bytes: int, timeout_s: float | None
    ) -> bytes | None:
        read = _Read(asyncio.timeout(timeout_s), _COPY_COUNT * expected_bytes)
        try:
            async with read.limit:
                if expected_bytes and (self._queued or not self._has_room(read)):
                    turn = self._queued[read] = asyncio.get_running_loop().create_future()
                    self._look_again()
                    await turn
                else:
                    self._begin(read)
                # The library never frees a message whose read was cancelled.
                content = await asyncio.shield(self._start(context))
        except TimeoutError:
            if read in self._reading:
                raise InvalidRequestError("the request took too long to arrive") from None
            raise UnavailableError(
                "the server is full: the messages that are arriving leave the host no memory"
            ) from None
        finally:
            self._queued.pop(read, None)
            self._end(read)
            self._admit()
        return content if isinstance(content, bytes) else None

    def _start(self, context: Context) -> "asyncio.Task[object]":
        """Starts a read as a task.

        No frame of the caller's may name the task, or a traceback would keep its message.
        """
        task = asyncio.create_task(context.read())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[object]") -> None:
        self._tasks.discard(task)
        # Asking for the exception keeps asyncio from logging it, where its call has gone.
        content = None if task.cancelled() or task.exception() else task.result()
        if isinstance(content, bytes) and len(content) > _FALL_BYTES and self._timer:
            self._timer.cancel()  # copying large messages holds up the loop, and so the timer
            self._watch()

    def _has_room(self, read: _Read) -> bool:
        """Says whether a read may begin. A lone one always may, and so may small ones."""
        most_bytes = max(self._room_bytes, _FALL_BYTES)
        return not self._reserved_bytes or self._reserved_bytes + read.reserved_bytes <= most_bytes

    def _begin(self, read: _Read) -> None:
        self._reading[read], read.start_s = None, time.monotonic()
        self._reserved_bytes += read.reserved_bytes
        self._look_again()

    def _end(self, read: _Read) -> None:
        if read in self._reading:
            del self._reading[read]
            self._reserved_bytes -= read.reserved_bytes

    def _admit(self) -> None:
        while self._queued and self._has_room(read := next(iter(self._queued))):
            if not (turn := self._queued.pop(read)).done():
                turn.set_result(None)
                self._begin(read)

    def _measure_room(self) -> int:
        return self._host.total_and_free_bytes()[1] - self._margin_bytes

    def _look_again(self) -> None:
        """Sets the timer that measures the room: before it can fill, or at once if a call waits."""
        if self._timer and (self._is_hurried or not self._queued):
            return
        if self._timer:
            self._timer.cancel()
        self._is_hurried = bool(self._queued)
        filling_s = max(self._room_bytes, self._margin_bytes // 4) / _FASTEST_BYTES_PER_S
        tick_s = _LEAST_TICK_S if self._queued else min(filling_s, _MAX_TICK_S)
        self._timer = asyncio.get_running_loop().call_later(tick_s, self._watch)

    def _watch(self) -> None:
        self._timer, now_s, room_bytes = None, time.monotonic(), self._measure_room()
        if room_bytes < self._room_bytes - _FALL_BYTES:
            self._fell_s = now_s
            if room_bytes < 0:
                release_freed_heap()
                room_bytes = self._measure_room()
        self._room_bytes = room_bytes
        self._shed_if_short()
        reserved_s = _STILL_S if now_s - self._fell_s > _STILL_S else _MAX_RESERVED_S
        for read in self._reading:
            if now_s - read.start_s > reserved_s:
                self._reserved_bytes -= read.reserved_bytes
                read.reserved_bytes = 0
        self._admit()
        if self._reading or self._queued:
            self._look_again()

    def _shed_if_short(self) -> None:
        """Turns away all calls but the oldest, while memory is short and still falling."""
        if self._room_bytes >= self._level_bytes - self._slack_bytes:
            self._level_bytes = min(max(self._level_bytes, self._room_bytes), 0)
            return
        self._level_bytes = self._room_bytes
        for read in list(self._reading)[1:]:
            if not read.limit.expired():
                self._end(read)
                read.limit.reschedule(0)

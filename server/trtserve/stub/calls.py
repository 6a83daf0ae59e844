"""Calls to the server: for another model's answers, and for everything else that has a reply."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from trtserve.stub.errors import TritonModelException
from trtserve.stub.link import handles, link
from trtserve.stub.responses import InferenceResponse, failure, unpack_response
from trtserve.stub.tensor import Tensor, pack
from trtserve.transport import Window

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

    from trtserve.transport import Frame

_TAKEN_AT_ONCE = 64
_TAKEN_AFTER_S = 0.1  # or a slow reader would pass for one that has stalled
# A stream that isn't read holds its producer back, and so perhaps the call that is being waited
# for. After this long, such streams are read ahead, up to a limit.
_READ_AHEAD_AFTER_S = 0.1
_MAX_READ_AHEAD_BYTES = 256 << 20
_LEAST_RESPONSE_BYTES = 1 << 10
_MAX_REPLAYED_BYTES = 8 << 20

_MAIN_THREAD_ID = threading.get_ident()
_numbers = itertools.count(1)
_open: dict[int, Call] = {}


class Call:
    """One request to another model, and its responses. It changes under the link's lock."""

    # Only between `initialize` and `finalize`: the model that it calls may be waiting for either.
    is_allowed = False

    def __init__(self, model: str, fields: list[Any], inputs: list[Tensor], mode: str) -> None:
        """Sends it. `mode` is "wait", "await" or "stream"."""
        if not self.is_allowed:
            raise TritonModelException("BLS is only supported during the 'execute' function.")
        self.number, self.model, self.is_streamed = next(_numbers), model, mode == "stream"
        self.responses: deque[tuple[InferenceResponse, int]] = deque()  # each with its size
        self.has_ended = False
        self.on_response: Callable[[], None] | None = None
        self.unread_bytes = 0
        self._told_s = 0.0
        self._untold_count = 0  # of responses that the server hasn't been told are taken
        blocks_model = mode == "wait" and threading.get_ident() == _MAIN_THREAD_ID
        with link as channel:
            entries = pack(channel, inputs)
            _open[self.number] = self
            channel.outbox.append(
                ("infer", self.number, blocks_model, self.is_streamed, model, entries, fields)
            )

    def next_response(self) -> tuple[InferenceResponse, int] | None:
        """Waits for a response, and returns it with its size. Returns None after the last."""
        self._await_news()
        with link.lock:
            if not self.responses:
                return None
            response, size_bytes = self.responses.popleft()
            self.unread_bytes -= size_bytes
            count = self._untold_count - len(self.responses)
            is_late = not self.responses or time.monotonic() - self._told_s > _TAKEN_AFTER_S
        if count >= (1 if is_late else _TAKEN_AT_ONCE) and not self.has_ended:
            self._tell_taken(count)
        return response, size_bytes

    def only_response(self) -> InferenceResponse:
        self._await_news()
        return self.responses[0][0]

    def read_others_ahead(self) -> None:
        others = [x for x in list(_open.values()) if x is not self and x._untold_count]
        if sum(each.unread_bytes for each in others) < _MAX_READ_AHEAD_BYTES:
            for each in others:
                each._tell_taken(each._untold_count)
        elif any(each.model == self.model for each in others):
            self.cancel()
            text = f"it waits behind {_MAX_READ_AHEAD_BYTES >> 20} MiB of unread responses"
            with link.lock:
                self.add(failure(f"model '{self.model}': {text}. Read those first"), 0, True)

    def add(self, response: InferenceResponse, size_bytes: int, is_final: bool) -> None:
        self.responses.append((response, size_bytes))
        self.unread_bytes += size_bytes
        self._untold_count += 1
        if is_final:
            self.has_ended = True
            _open.pop(self.number, None)
        if self.on_response:
            self.on_response()

    def cancel(self) -> None:
        if not self.has_ended:
            link.send_soon("cancel", self.number)

    def _await_news(self) -> None:
        """Waits. If that is long, it tells the server what it needs to know to find a deadlock."""
        is_main, has_blocked = threading.get_ident() == _MAIN_THREAD_ID, False
        is_plain = is_main and not self.is_streamed and len(_open) == 1
        while not link.wait_for(self._has_news, None if is_plain else _READ_AHEAD_AFTER_S):
            self.read_others_ahead()
            if is_main and self.is_streamed and not has_blocked:
                link.send("blocks", self.number, has_blocked := True)
            elif not is_main and _is_main_thread_at_work():
                link.send("works_beside", self.number)
        if has_blocked:
            link.send("blocks", self.number, False)

    def _has_news(self) -> bool:
        return bool(self.responses) or self.has_ended

    def _tell_taken(self, count: int) -> None:
        with link.lock:
            self._untold_count -= count
            self._told_s = time.monotonic()
        link.send("taken", self.number, count)


def _is_main_thread_at_work() -> bool:
    """Says whether it is anywhere but in a wait for a thread, an event loop or a message."""
    module = sys._current_frames()[_MAIN_THREAD_ID].f_globals.get("__name__", "")
    return not module.startswith(("threading", "selectors", "asyncio", "trtserve."))


class ResponseIterator:
    """Yields a decoupled model's responses. Dropping it cancels the rest.

    As in Triton, a loop that begins after the last response gets them all again. So they are kept,
    but only up to a limit, since a stream may be endless.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._kept: list[InferenceResponse] = []
        self._read_bytes = 0
        self._again: deque[InferenceResponse] = deque()

    def __iter__(self) -> ResponseIterator:
        if self._call.has_ended and not (self._call.responses or self._again):
            if self._read_bytes > _MAX_REPLAYED_BYTES:
                raise TritonModelException(
                    f"responses of over {_MAX_REPLAYED_BYTES >> 20} MiB can be read only once. "
                    "Keep them in a list"
                )
            self._again.extend(self._kept)
        return self

    def __next__(self) -> InferenceResponse:
        if self._again:
            return self._again.popleft()
        if (found := self._call.next_response()) is None:
            raise StopIteration
        response, size_bytes = found
        self._read_bytes += size_bytes
        self._kept.append(response)
        if self._read_bytes > _MAX_REPLAYED_BYTES:
            self._kept.clear()
        return response

    def cancel(self) -> None:
        self._call.cancel()

    def __del__(self) -> None:
        self._call.cancel()


def awaitable(call: Call, loop: asyncio.AbstractEventLoop) -> asyncio.Future[Any]:
    """Returns the future of a call's one response, or of its iterator.

    An iterator blocks the loop while it waits, so it is given only once it has a response.
    """
    future = loop.create_future()
    link.keep_reading()

    def settle() -> None:
        if not future.done():
            future.set_result(ResponseIterator(call) if call.is_streamed else call.responses[0][0])

    def settle_soon() -> None:
        call.on_response = None
        with suppress(RuntimeError):  # its loop has closed
            loop.call_soon_threadsafe(settle)

    def watch() -> None:
        if not future.done():
            call.read_others_ahead()
            loop.call_later(_READ_AHEAD_AFTER_S, watch)

    with link.lock:
        if call.responses:
            settle()
            return future
        call.on_response = settle_soon
    future.add_done_callback(lambda done: call.cancel() if done.cancelled() else None)
    if any(each.is_streamed for each in list(_open.values())):
        loop.call_later(_READ_AHEAD_AFTER_S, watch)
    return future


@handles("response")
def _add_response(frame: Frame, number: int, *fields: Any) -> None:
    tensors, parameters, error, is_final = fields
    if call := _open.get(number):
        size_bytes = (
            0 if is_final else Window.size_of(tensors, parameters, error) + _LEAST_RESPONSE_BYTES
        )
        call.add(unpack_response(frame, tensors, parameters, error), size_bytes, is_final)


_replies: dict[int, tuple[Any, str | None]] = {}


def ask(subject: str, *arguments: object) -> Any:
    """Has the server do something, and returns its result. A refusal is raised."""
    number = next(_numbers)
    link.send("ask", number, subject, *arguments)
    link.wait_for(lambda: number in _replies)
    result, refusal = _replies.pop(number)
    if refusal is not None:
        raise TritonModelException(refusal)
    return result


@handles("reply")
def _add_reply(frame: Frame, number: int, result: Any, refusal: str | None) -> None:
    _replies[number] = result, refusal

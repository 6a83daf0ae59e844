"""Calls to the server: for another model's answers, and for everything else that has a reply."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from trtserve.stub.errors import TritonModelException
from trtserve.stub.link import handles, link
from trtserve.stub.responses import InferenceResponse, failure, unpack_response
from trtserve.stub.tensor import Tensor, pack

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

    from trtserve.transport import Frame

_TAKEN_AT_ONCE = 64
# A stream that isn't read holds its producer back, and so perhaps the call that is being waited
# for. After this long, such streams are read ahead, up to a limit.
_READ_AHEAD_AFTER_S = 0.1
_MAX_READ_AHEAD_BYTES = 256 << 20
_LEAST_RESPONSE_BYTES = 1 << 10

_MAIN_THREAD_ID = threading.get_ident()
_numbers = itertools.count(1)
_open: dict[int, Call] = {}


class Call:
    """One request to another model, and its responses. It changes under the link's lock."""

    def __init__(self, model: str, fields: list[Any], inputs: list[Tensor], mode: str) -> None:
        """Sends it. `mode` is "wait", "await" or "stream"."""
        self.number, self.model, self.is_streamed = next(_numbers), model, mode == "stream"
        self.responses: deque[tuple[InferenceResponse, int]] = deque()  # each with its size
        self.has_ended = False
        self.on_end: Callable[[], None] | None = None
        self.unread_bytes = 0
        self._untold_count = 0  # of responses that the server hasn't been told are taken
        blocks_model = mode == "wait" and threading.get_ident() == _MAIN_THREAD_ID
        with link as channel:
            entries = pack(channel, inputs)
            _open[self.number] = self
            channel.outbox.append(
                ("infer", self.number, blocks_model, self.is_streamed, model, entries, fields)
            )

    def next_response(self) -> InferenceResponse | None:
        """Waits for a response. Returns None after the last."""
        while not link.wait_for(self._has_news, _READ_AHEAD_AFTER_S if len(_open) > 1 else None):
            self.read_others_ahead()
        with link.lock:
            if not self.responses:
                return None
            response, size_bytes = self.responses.popleft()
            self.unread_bytes -= size_bytes
            count = self._untold_count - len(self.responses)
            is_due = count >= _TAKEN_AT_ONCE or (count > 0 and not self.responses)
        if is_due and not self.has_ended:
            self._tell_taken(count)
        return response

    def only_response(self) -> InferenceResponse | None:
        if len(_open) > 1:
            return self.next_response()
        link.wait_for(self.responses.__len__)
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
            if self.on_end:
                self.on_end()

    def cancel(self) -> None:
        if not self.has_ended:
            link.send_soon("cancel", self.number)

    def _has_news(self) -> bool:
        return bool(self.responses) or self.has_ended

    def _tell_taken(self, count: int) -> None:
        with link.lock:
            self._untold_count -= count
        link.send("taken", self.number, count)


class ResponseIterator:
    """Yields a decoupled model's responses. Dropping it cancels the rest."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __iter__(self) -> ResponseIterator:
        return self

    def __next__(self) -> InferenceResponse:
        if (response := self._call.next_response()) is None:
            raise StopIteration
        return response

    def cancel(self) -> None:
        self._call.cancel()

    def __del__(self) -> None:
        self._call.cancel()


def awaitable(call: Call, loop: asyncio.AbstractEventLoop) -> asyncio.Future[Any]:
    """Returns the future of a call's one response, or of its iterator."""
    future = loop.create_future()
    link.keep_reading()

    def settle() -> None:
        if not future.done():
            future.set_result(ResponseIterator(call) if call.is_streamed else call.responses[0][0])

    def settle_soon() -> None:
        call.on_end = None
        with suppress(RuntimeError):  # its loop has closed
            loop.call_soon_threadsafe(settle)

    def watch() -> None:
        if not future.done():
            call.read_others_ahead()
            loop.call_later(_READ_AHEAD_AFTER_S, watch)

    with link.lock:
        if call.is_streamed or call.has_ended:
            settle()
            return future
        call.on_end = settle_soon
    future.add_done_callback(lambda _: call.cancel())
    if any(each.is_streamed for each in list(_open.values())):
        loop.call_later(_READ_AHEAD_AFTER_S, watch)
    return future


@handles("response")
def _add_response(frame: Frame, number: int, *fields: Any) -> None:
    tensors, parameters, error, is_final = fields
    if call := _open.get(number):
        size_bytes = 0 if is_final else sum([x[-1] for x in tensors], _LEAST_RESPONSE_BYTES)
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

"""The core's side of its link to one worker: that worker's requests, and their responses.

Timeouts, slices and an ensemble's steps are all seen to here, so a request crosses only once.
"""

import asyncio
import itertools
import logging
import socket
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trtserve.core.client import CoreClient
from trtserve.errors import TrtserveError
from trtserve.processes.link import Link
from trtserve.spec.messages import NO_EXTRAS, Answer, CoreRequest, Extras
from trtserve.spec.sequences import END
from trtserve.spec.tensors import DATATYPES
from trtserve.transport import Window

logger = logging.getLogger(__name__)


class _Stream:
    """The parts that a worker has been sent of one request's answer, and has yet to take."""

    def __init__(self, request: CoreRequest) -> None:
        self.place = request.model, request.version, request.extras
        self.window = Window()
        self.has_room = asyncio.Event()


class WorkerSession:
    """Only the core's event loop uses it."""

    def __init__(
        self,
        connection: socket.socket,
        client: CoreClient,
        services: Mapping[str, Callable[..., Any]],
        on_change: Callable[[], None],  # when it has drained, and when it has gone
    ) -> None:
        self.is_drained = False
        self._client, self._core, self._on_change = client, client.core, on_change
        self._open: dict[int, tuple[asyncio.Future[Answer], CoreRequest]] = {}  # by the worker's id
        self._streams: dict[int, _Stream] = {}  # until the worker says how each has ended
        self._share: float | TrtserveError = 1.0  # of the last request that awaited its receipt
        # By the ids of a view and a profile, and the revision. Each lasts as long as its view.
        self._origins: dict[tuple[int, int, int], tuple[int, object]] = {}
        self._next_origin = itertools.count().__next__
        self._dead_origins = deque[int]()  # any thread's garbage collection adds to it
        handlers: dict[str, Callable[..., None]] = {
            "submit": self._submit,
            "abort": self._abort,
            "acknowledge": self._acknowledge,
            "success": self._core.record_times,
            "failure": lambda *count: self._core.record_failure(*count[:-1], was_queued=count[-1]),
            "shedding": self._core.record_shedding,
            "flush": self._core.flush,
            "drained": self._note_drained,
        }
        self.link = Link(
            connection, handlers, {**services, "run share": self._run_share}, self._end
        )

    def tend(self, *, tidies: bool) -> None:
        """Gives back the worker's blocks that no response has taken along."""
        self._drop_origins()
        if tidies:
            self.link.channel.tidy()
        self.link.flush()

    def _submit(
        self,
        number: int,
        model: str,
        entries: list[Any],
        version: str | None,
        outputs: tuple[str, ...],
        timeout_ns: int,
        priority: int,
        size_bytes: int,
        is_alone: bool,
        fields: tuple[Any, ...] | None,
        awaits_receipt: bool,
    ) -> None:
        tensor, extras = self.link.frame.tensor, Extras._make(fields) if fields else NO_EXTRAS
        inputs = {each[0]: tensor(each) for each in entries}
        request = CoreRequest(
            model, inputs, version, outputs, timeout_ns, priority, size_bytes, is_alone, extras
        )
        consume = partial(self._send_part, number, request) if extras.is_streamed else None
        try:
            answer, receipt = self._client.submit(request, consume, partial(self._finish, number))
        except Exception as error:
            refusal = _ours(model, error)
            if extras.correlation_id:  # the worker may have sent the next chunk already
                self._core.lose_chunk(model, version, extras, refusal)
            if awaits_receipt:
                self._share = refusal
            else:
                refusal.is_refusal = True
                self.link.tell("error", number, None, refusal)
            return
        self._share = receipt.run_share
        if not answer.done():
            self._open[number] = answer, request

    def _run_share(self) -> float:
        if isinstance(self._share, TrtserveError):
            raise self._share
        return self._share

    def _finish(self, number: int, answer: asyncio.Future[Answer]) -> None:
        found = self._open.pop(number, None)
        if answer.cancelled():
            return
        if error := answer.exception():
            self.link.tell("error", number, None, _ours(found[1].model if found else "", error))
        elif self.link.is_open:
            self._send_answer(number, answer.result(), is_part=False)

    def _send_answer(self, number: int, answer: Answer, *, is_part: bool) -> int:
        """Returns the size of a part."""
        view, link = answer.view, self.link
        key = id(view), id(answer.profile), answer.revision
        if (origin := self._origins.get(key)) is None:
            self._drop_origins()
            origin = self._origins[key] = self._next_origin(), answer.profile
            weakref.finalize(view, _forget, self._origins, key, self._dead_origins).atexit = False
            link.tell("origin", origin[0], (answer.version, answer.revision, view, answer.profile))
        pack = link.channel.pack
        entries = [pack(name, DATATYPES[x.dtype], x) for name, x in answer.outputs.items()]
        size_bytes = Window.size_of(entries, answer.parameters) if is_part else None
        link.tell(
            "answer",
            number,
            size_bytes,
            origin[0],
            entries,
            answer.batch_rows,
            answer.queue_ns,
            answer.compute_ns,
            answer.parameters,
            answer.is_empty,
        )
        return size_bytes or 0

    async def _send_part(
        self, number: int, request: CoreRequest, outcome: Answer | TrtserveError
    ) -> None:
        """Sends a decoupled model's response, and waits while the worker's reader is behind."""
        if (stream := self._streams.get(number)) is None:
            stream = self._streams[number] = _Stream(request)
        if isinstance(outcome, Answer):
            size_bytes = self._send_answer(number, outcome, is_part=True)
        else:
            self.link.tell("error", number, size_bytes := len(str(outcome)), outcome)
        stream.window.add(size_bytes)
        while stream.window.is_full():
            stream.has_room.clear()
            await stream.has_room.wait()

    def _acknowledge(self, number: int, count: int) -> None:
        if stream := self._streams.get(number):
            stream.window.take(count)
            stream.has_room.set()

    def _abort(self, number: int, error: TrtserveError | None, is_done: bool) -> None:
        stream = self._streams.pop(number, None)
        if found := self._open.pop(number, None):
            found[0].cancel()
            self._client.abort(found[1].id)
        elif stream and not is_done:  # it has run, and its caller hasn't had all of its answer
            extras = stream.place[2]
            if extras.correlation_id and not extras.flags & END:
                self._core.lose_chunk(*stream.place, error)

    def _drop_origins(self) -> None:
        while self._dead_origins:
            self.link.tell("drop origin", self._dead_origins.popleft())

    def _note_drained(self) -> None:
        self.is_drained = True
        self._on_change()

    def _end(self) -> None:
        for number in {*self._open, *self._streams}:
            self._abort(number, None, False)
        self._on_change()


def _forget(origins: dict[Any, tuple[int, object]], key: object, dead: deque[int]) -> None:
    dead.append(origins.pop(key)[0])


def _ours(model: str, error: BaseException) -> TrtserveError:
    if isinstance(error, TrtserveError):
        return error.again()
    logger.error("model %r: a request failed", model, exc_info=error)
    return TrtserveError("the request failed; the server's log has the cause")

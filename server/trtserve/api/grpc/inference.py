"""Inference over gRPC: one call, or a stream of them."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import grpc

from trtserve.api.auth.access import Gate
from trtserve.api.auth.keys import Role
from trtserve.api.http.bodies import SMALL_BYTES
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Call, Intake
from trtserve.core.client import CoreClient
from trtserve.errors import TrtserveError
from trtserve.memory.host import HostReservation
from trtserve.protocol.grpc_messages import decode_in_steps, encode_in_steps
from trtserve.protocol.grpc_wire import Received, stream_answer, stream_failure
from trtserve.protocol.request import EMPTY_FINAL, InferRequest
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import finish
from trtserve.spec.sequences import SequenceId

Context = grpc.aio.ServicerContext[Any, Any]

# Past that many unanswered requests, a stream isn't read until its caller takes an answer.
_MAX_STREAM_REQUESTS = 256
# The caller gives up on its own clock, which may be just before the deadline has passed here.
_DEADLINE_SLACK_S = 0.02
_WRITE_TIMEOUT_S = 60


class _Exchange:
    __slots__ = ("_context", "_gate", "_intake", "_received")
    is_alone = False  # gRPC doesn't say what else has come

    def __init__(self, intake: Intake, gate: Gate, received: Received, context: Context) -> None:
        self._gate = gate
        self._intake = intake
        self._received = received
        self._context = context

    def new_call(self, client: CoreClient) -> Call:
        call = Call(client, self._intake, self.watch, self.has_expired)
        if self._gate.has_keys:
            call.authorization = header(self._context, "authorization").encode(errors="replace")
        if forwarding := self._intake.grpc_forwarding:
            given = self._context.invocation_metadata() or ()
            # The values of keys that end in `-bin` are bytes, which no parameter can hold.
            call.forwarded = forwarding.select((k, v) for k, v in given if isinstance(v, str))
        return call

    def read_at_once(self) -> InferRequest | None:
        is_small = self._received.size_bytes <= SMALL_BYTES
        return finish(decode_in_steps(*self._received)) if is_small else None

    async def read(self, call: Call) -> InferRequest:
        with HostReservation(self._intake.reading) as memory:
            memory.grow(self._received.size_bytes)
            return await self._intake.pace(decode_in_steps(*self._received))

    async def read_image(self, call: Call) -> None:
        """Reads nothing, since a message is never a bare file."""

    async def find_sequence_id(self) -> SequenceId:
        given = self._received.message.parameters.get("sequence_id")
        return (given.string_param or given.int64_param or given.uint64_param) if given else 0

    def require_admin(self) -> None:
        given = header(self._context, "authorization")
        self._gate.require(Role.ADMIN, given.encode(errors="replace"))

    def watch(self, reply: asyncio.Future[Any]) -> None:
        """Does nothing, since gRPC itself cancels the call's task, at the deadline too."""

    def write_at_once(self, result: Result, size_bytes: int) -> Parts | None:
        return finish(encode_in_steps(*result)) if size_bytes <= SMALL_BYTES else None

    async def write(self, result: Result, size_bytes: int) -> Parts:
        return await self._intake.pace(encode_in_steps(*result))

    def has_expired(self) -> bool:
        left_s: float | None = self._context.time_remaining()
        return left_s is not None and left_s < _DEADLINE_SLACK_S


def header(context: Context, name: str) -> str:
    given = context.invocation_metadata() or ()
    return next((str(value) for key, value in given if key == name), "")


async def infer_once(
    client: CoreClient, intake: Intake, gate: Gate, received: Received, context: Context
) -> Parts:
    name, version = received.message.model_name, received.message.model_version or None
    exchange = _Exchange(intake, gate, received, context)
    return await infer(exchange.new_call(client), name, version, exchange)


async def infer_stream(
    client: CoreClient,
    intake: Intake,
    gate: Gate,
    messages: AsyncIterator[Received],
    context: Context,
) -> None:
    await _Stream(client, intake, gate, context).serve(messages)


class _Stream:
    """Runs a stream's requests side by side. A failure leaves it open.

    Answers go in the order of their requests. A decoupled model's responses go as they come.
    """

    def __init__(self, client: CoreClient, intake: Intake, gate: Gate, context: Context) -> None:
        self._client = client
        self._intake = intake
        self._gate = gate
        self._context = context
        # With this header, Triton ends the stream with the first failure's status instead.
        self._stops_on_error = header(context, "triton_grpc_error") == "true"
        self._room = asyncio.Semaphore(_MAX_STREAM_REQUESTS)
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_turn: asyncio.Future[None] | None = None  # done once its request has answered
        self._last_chunk: asyncio.Event | None = None  # set once it has been sent on, or has failed
        # It is done at the first failure that ends the stream, or when nothing is left to do.
        self._end: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, messages: AsyncIterator[Received]) -> None:
        reader = self._start(self._read(messages), is_reader=True)
        # An idle stream would otherwise hold up the server's stop.
        closed = asyncio.create_task(self._intake.closed.wait())
        closed.add_done_callback(lambda _: reader.cancel())
        try:
            await self._end
            if reader.cancelled() and self._intake.refusal:
                raise self._intake.refusal.again()
            await reader
        finally:
            closed.cancel()
            for task in self._tasks:
                task.cancel()

    def _start(
        self, work: Coroutine[Any, Any, None], *, is_reader: bool = False
    ) -> asyncio.Task[None]:
        """Starts a task. The reader's own failure is raised only after the answers before it."""

        def note_end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if self._end.done():
                return
            if error and not is_reader:
                self._end.set_exception(error)
            elif task.cancelled() and not is_reader:
                self._end.cancel()
            elif not self._tasks:
                self._end.set_result(None)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(note_end)
        return task

    async def _read(self, messages: AsyncIterator[Received]) -> None:
        async for received in messages:
            await self._room.acquire()
            message, before, turn = received.message, None, None
            if not self._client.core.is_decoupled(
                message.model_name, message.model_version or None
            ):
                before, turn = self._last_turn, self._end.get_loop().create_future()
                self._last_turn = turn
            earlier = sent = None
            if "sequence_id" in message.parameters:
                earlier, sent = self._last_chunk, asyncio.Event()
                self._last_chunk = sent
            self._start(self._answer([received], before, turn, earlier, sent))
            del received, message  # or an idle stream would keep it

    async def _answer(
        self,
        held: list[Received],
        before: asyncio.Future[None] | None,
        turn: asyncio.Future[None] | None,
        earlier: asyncio.Event | None,
        sent: asyncio.Event | None,
    ) -> None:
        """Answers a request, taking it out of `held`, so that its tensors go once it has run.

        A chunk waits until the `earlier` one has been `sent`, since a large one decodes for longer.
        """
        if earlier:
            await earlier.wait()
        message = held[0].message
        request_id, name, version = message.id, message.model_name, message.model_version or None
        wants_empty = (
            EMPTY_FINAL in message.parameters and message.parameters[EMPTY_FINAL].bool_param
        )

        def give_turn() -> None:
            nonlocal turn
            if (own := turn) and before and not before.done():
                before.add_done_callback(lambda _: own.set_result(None))
            elif own:
                own.set_result(None)
            turn = None

        async def emit(response: Parts | TrtserveError) -> None:
            give_turn()  # it wasn't known to be decoupled, before its load
            await self._send(request_id, response, is_final=False)

        exchange = _Exchange(self._intake, self._gate, held.pop(), self._context)
        call = exchange.new_call(self._client)
        call.on_sent = sent.set if sent else None
        response: Parts | TrtserveError
        try:
            response = await infer(call, name, version, exchange, emit)
        except TrtserveError as error:
            response = error.again()
        if sent:
            sent.set()
        is_empty, call.answer = call.answer and call.answer.is_empty, None
        del message, exchange
        if wants_empty or not is_empty:
            await self._send(request_id, response, is_final=True, after=before if turn else None)
        give_turn()
        self._room.release()

    async def _send(
        self,
        request_id: str,
        response: Parts | TrtserveError,
        *,
        is_final: bool,
        after: asyncio.Future[None] | None = None,
    ) -> None:
        if isinstance(response, TrtserveError):
            parts = stream_failure(request_id, self._client.core.public_text(response), is_final)
        else:
            parts = stream_answer(response, is_final)
        content = b"".join(parts)
        if isinstance(response, list):
            response.clear()
        del parts
        with HostReservation(self._intake.pending) as unsent:
            unsent.adopt(len(content))
            if after and not after.done():
                await asyncio.shield(after)
            if self._stops_on_error and isinstance(response, TrtserveError):
                if not self._end.done():
                    self._end.set_exception(response)
                raise asyncio.CancelledError
            try:
                async with self._writing, asyncio.timeout(_WRITE_TIMEOUT_S):
                    await self._context.write(content)
            except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
                self._end.cancel()  # its caller has left, or a status would wait behind the message
                raise asyncio.CancelledError from None

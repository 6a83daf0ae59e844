"""Inference over gRPC: one call, or a stream of them."""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any

from trtserve.api.auth.access import Gate
from trtserve.api.auth.keys import Role
from trtserve.api.chunks import owner_of, sequence_header
from trtserve.api.grpc.rpc import Rpc
from trtserve.api.http.bodies import SMALL_BYTES
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Call, Intake
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import TrtserveError, UnavailableError
from trtserve.memory.host import HostReservation
from trtserve.protocol.grpc_messages import decode_in_steps, encode_in_steps
from trtserve.protocol.grpc_wire import Received, stream_answer, stream_failure
from trtserve.protocol.request import EMPTY_FINAL, InferRequest
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import finish
from trtserve.spec.messages import Extras
from trtserve.spec.sequences import SequenceId

# Past that many unanswered requests, a stream isn't read until its caller takes an answer.
_MAX_STREAM_REQUESTS = 256
_DECODED = Received(None, 0)  # in place of a message, whose memory is then only its tensors'
# They belong to gRPC itself. The values of keys that end in `-bin` are bytes, as no parameter is.
_NOT_METADATA = re.compile(r"te|content-type|grpc-.*|.*-bin")


class _Exchange:
    __slots__ = ("_gate", "_intake", "_received", "_rpc")
    is_alone = False  # gRPC doesn't say what else has come

    def __init__(self, intake: Intake, gate: Gate, received: Received, rpc: Rpc) -> None:
        self._gate = gate
        self._intake = intake
        self._received = received
        self._rpc = rpc

    def new_call(self, client: CoreClient) -> Call:
        call = Call(client, self._intake, self.watch, self._rpc.has_expired)
        if self._gate.has_keys:
            call.authorization = self._rpc.header("authorization")
        if forwarding := self._intake.grpc_forwarding:
            call.forwarded = forwarding.select(
                (key, value.decode(errors="replace"))
                for key, value in self._rpc.headers.items()
                if not _NOT_METADATA.fullmatch(key)
            )
        return call

    def read_at_once(self) -> InferRequest | None:
        message, size_bytes, _, _, refusal = self._received
        if refusal:
            raise refusal.again()
        if size_bytes > SMALL_BYTES:
            return None
        request, self._received = finish(decode_in_steps(message, size_bytes)), _DECODED
        return request

    async def read(self, call: Call) -> InferRequest:
        with HostReservation(self._intake.reading) as memory:
            memory.grow(self._received.size_bytes)
            request = await self._intake.pace(decode_in_steps(*self._received[:-1]))
        self._received = _DECODED
        return request

    async def read_image(self, call: Call) -> None:
        """Reads nothing, since a message is never a bare file."""

    async def find_sequence_id(self) -> SequenceId:
        return _sequence_id(self._received.message)

    def require_admin(self) -> None:
        self._gate.require(Role.ADMIN, self._rpc.header("authorization"))

    def watch(self, reply: asyncio.Future[Any]) -> None:
        """Does nothing, since the call's whole task is cancelled, at its deadline too."""

    def write_at_once(self, result: Result, size_bytes: int) -> Parts | None:
        return finish(encode_in_steps(*result)) if size_bytes <= SMALL_BYTES else None

    async def write(self, result: Result, size_bytes: int) -> Parts:
        return await self._intake.pace(encode_in_steps(*result))


def _sequence_id(message: Any) -> SequenceId:
    given = message.parameters.get("sequence_id")
    return (given.string_param or given.int64_param or given.uint64_param) if given else 0


def lose_chunks(core: Core, gate: Gate, rpc: Rpc, messages: Iterable[Any]) -> None:
    """Ends the sequences of messages that have come, and that will never be run."""
    owner = owner_of(rpc.header("authorization") if gate.has_keys else None)
    places = {(x.model_name, x.model_version or None, _sequence_id(x)) for x in messages}
    for name, version, sequence_id in places:
        if sequence_id and core.has_sequences(name):
            core.lose_chunk(name, version, Extras(correlation_id=sequence_id, owner=owner), None)


async def infer_once(
    client: CoreClient, intake: Intake, gate: Gate, held: list[Received], rpc: Rpc
) -> None:
    """Answers a request, taking it out of `held`, so that its tensors go once it has run."""
    call, running = _start(client, intake, gate, held.pop(), rpc)
    parts = await running
    with HostReservation(intake.pending) as unsent:
        unsent.adopt(sum(map(len, parts)))
        await rpc.write(parts, call.sequence and sequence_header(call.sequence))


def _start(
    client: CoreClient, intake: Intake, gate: Gate, received: Received, rpc: Rpc
) -> tuple[Call, Coroutine[Any, Any, Parts]]:
    name, version = received.message.model_name, received.message.model_version or None
    if received.refusal and not name:
        raise received.refusal.again()
    exchange = _Exchange(intake, gate, received, rpc)
    call = exchange.new_call(client)
    return call, infer(call, name, version, exchange)


async def infer_stream(
    client: CoreClient,
    intake: Intake,
    gate: Gate,
    messages: AsyncIterator[Received],
    rpc: Rpc,
) -> None:
    await _Stream(client, intake, gate, rpc).serve(messages)


class _Stream:
    """Runs a stream's requests side by side. A failure leaves it open.

    Answers go in the order of their requests. A decoupled model's responses go as they come.
    """

    def __init__(self, client: CoreClient, intake: Intake, gate: Gate, rpc: Rpc) -> None:
        self._client = client
        self._intake = intake
        self._gate = gate
        self._rpc = rpc
        # With this header, Triton ends the stream with the first failure's status instead.
        self._stops_on_error = rpc.header("triton_grpc_error") == b"true"
        self._room = asyncio.Semaphore(_MAX_STREAM_REQUESTS)
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_turn: asyncio.Future[None] | None = None  # done once its request has answered
        self._last_chunk: asyncio.Event | None = None  # set once it has been sent on, or has failed
        self._unbegun: dict[asyncio.Event, Any] = {}  # the chunks that wait for an earlier one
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
            lose_chunks(self._client.core, self._gate, self._rpc, self._unbegun.values())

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
        while await self._await_room() and (received := await anext(messages, None)):
            if received.refusal and not isinstance(received.refusal, UnavailableError):
                await self._end_with(received)
            message, before, turn = received.message, None, None
            if not self._client.core.is_decoupled(
                message.model_name, message.model_version or None
            ):
                before, turn = self._last_turn, self._end.get_loop().create_future()
                self._last_turn = turn
            earlier = sent = None
            if "sequence_id" in message.parameters:
                earlier, sent = self._last_chunk, asyncio.Event()
                self._last_chunk, self._unbegun[sent] = sent, message
            self._start(self._answer([received], before, turn, earlier, sent))
            del received, message  # or an idle stream would keep it

    async def _await_room(self) -> bool:
        """Waits before a message is read. A full server reads none from a caller who reads none."""
        pending = self._intake.pending
        while self._writing.locked() and pending.held_bytes > pending.limit_bytes:
            async with self._writing:
                pass
        return await self._room.acquire()

    async def _end_with(self, refused: Received) -> None:
        """Raises for a message that can't be read, once it has been counted as any failure is."""
        if self._last_chunk:
            await self._last_chunk.wait()
        _, failing = _start(self._client, self._intake, self._gate, refused, self._rpc)
        await failing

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
        if sent:
            del self._unbegun[sent]
        message = held[0].message
        request_id, name, version = message.id, message.model_name, message.model_version or None
        wants_empty = (
            EMPTY_FINAL in message.parameters and message.parameters[EMPTY_FINAL].bool_param
        )

        del message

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

        exchange = _Exchange(self._intake, self._gate, held.pop(), self._rpc)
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
        with HostReservation(self._intake.pending) as unsent:
            unsent.adopt(sum(map(len, parts)))
            if after and not after.done():
                await asyncio.shield(after)
            if self._stops_on_error and isinstance(response, TrtserveError):
                if not self._end.done():
                    self._end.set_exception(response)
                raise asyncio.CancelledError
            try:
                async with self._writing:
                    await self._rpc.write(parts)
            except asyncio.CancelledError:
                self._end.cancel()  # its caller has left, or has stopped reading
                raise

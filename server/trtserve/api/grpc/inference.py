"""Inference over gRPC: one call, or a stream of them."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from trtserve.api.http.bodies import SMALL_BYTES
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Call, Intake
from trtserve.core.client import CoreClient
from trtserve.errors import TrtserveError
from trtserve.memory.host import HostReservation
from trtserve.protocol.grpc_messages import decode_in_steps, encode_in_steps
from trtserve.protocol.grpc_wire import Received, stream_answer, stream_failure
from trtserve.protocol.request import InferRequest
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import finish

Context = grpc.aio.ServicerContext[Any, Any]

# Past that many unanswered requests, a stream isn't read until its caller takes an answer.
_MAX_STREAM_REQUESTS = 256
# The caller gives up on its own clock, which may be just before the deadline has passed here.
_DEADLINE_SLACK_S = 0.02
_WRITE_TIMEOUT_S = 60


class _Exchange:
    __slots__ = ("_context", "_intake", "_received")
    is_alone = False  # gRPC doesn't say what else has come

    def __init__(self, intake: Intake, received: Received, context: Context) -> None:
        self._intake = intake
        self._received = received
        self._context = context

    def read_at_once(self) -> InferRequest | None:
        is_small = self._received.size_bytes <= SMALL_BYTES
        return finish(decode_in_steps(*self._received)) if is_small else None

    async def read(self, call: Call) -> InferRequest:
        with HostReservation(self._intake.reading) as memory:
            memory.grow(self._received.size_bytes)
            return await self._intake.pace(decode_in_steps(*self._received))

    async def read_image(self, call: Call) -> None:
        """Reads nothing, since a message is never a bare file."""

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
    client: CoreClient, intake: Intake, received: Received, context: Context
) -> Parts:
    name, version = received.message.model_name, received.message.model_version or None
    exchange = _Exchange(intake, received, context)
    call = Call(client, intake, exchange.watch, exchange.has_expired)
    return await infer(call, name, version, exchange)


async def infer_stream(
    client: CoreClient, intake: Intake, messages: AsyncIterator[Received], context: Context
) -> None:
    """Runs a stream's requests side by side, and answers in order. A failure leaves it open."""
    # With this header, Triton ends the stream with the first failure's status instead.
    stops_on_error = header(context, "triton_grpc_error") == "true"
    room = asyncio.Semaphore(_MAX_STREAM_REQUESTS)
    answers: asyncio.Queue[asyncio.Task[tuple[bytes, TrtserveError | None]] | None] = (
        asyncio.Queue()
    )
    unsent = HostReservation(intake.pending)

    async def answer(received: Received) -> tuple[bytes, TrtserveError | None]:
        try:
            parts = stream_answer(await infer_once(client, intake, received, context))
            failure = None
        except TrtserveError as error:
            parts = stream_failure(received.message.id, client.core.public_text(error))
            failure = error.again()
        content = b"".join(parts)
        unsent.adopt(len(content))
        return content, failure

    async def read() -> None:
        async for received in messages:
            await room.acquire()
            answers.put_nowait(asyncio.create_task(answer(received)))
            del received  # or an idle stream would keep it

    # An idle stream would otherwise hold up the server's stop.
    reader, closed = asyncio.create_task(read()), asyncio.create_task(intake.closed.wait())
    reader.add_done_callback(lambda _: answers.put_nowait(None))
    closed.add_done_callback(lambda _: reader.cancel())
    try:
        while task := await answers.get():
            content, error = await task
            if error and stops_on_error:
                raise error
            await _write(context, content)
            unsent.release(len(content))
            room.release()
            del task, content
        if reader.cancelled() and intake.refusal:
            raise intake.refusal.again()
        await reader
    finally:
        closed.cancel()
        reader.cancel()
        while not answers.empty():
            if task := answers.get_nowait():
                task.cancel()
        unsent.release()


async def _write(context: Context, content: bytes) -> None:
    try:
        async with asyncio.timeout(_WRITE_TIMEOUT_S):
            await context.write(content)
    except TimeoutError:
        raise asyncio.CancelledError from None  # a status would wait behind that message

"""Inference over gRPC: one call, or a stream of them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from trtserve.api.inference import infer
from trtserve.errors import TrtserveError
from trtserve.protocol.grpc_messages import decode_request, encode_response
from trtserve.protocol.request import InferRequest
from trtserve.repository.entry import Entry
from trtserve.repository.repository import Repository
from trtserve.scheduling.model import Model
from trtserve.tensors import Array

Context = grpc.aio.ServicerContext[Any, Any]

# Past that many unanswered requests, a stream isn't read until its caller takes an answer.
_MAX_STREAM_REQUESTS = 256
# The caller gives up on its own clock, which may be just before the deadline has passed here.
_DEADLINE_SLACK_S = 0.02


class _Exchange:
    __slots__ = ("_context", "_message")

    def __init__(self, message: Any, context: Context) -> None:
        self._message = message
        self._context = context

    async def read(self, entry: Entry, version: str | None) -> InferRequest:
        return decode_request(self._message)

    def write(
        self,
        model: Model,
        request: InferRequest,
        outputs: Mapping[str, Array],
        parameters: Mapping[str, object] | None,
    ) -> Any:
        return encode_response(model.name, model.version, request, outputs, parameters)

    def has_expired(self) -> bool:
        left_s: float | None = self._context.time_remaining()
        return left_s is not None and left_s < _DEADLINE_SLACK_S


async def infer_once(repository: Repository, message: Any, context: Context) -> Any:
    """gRPC cancels it at the deadline, or if the caller leaves."""
    version = message.model_version or None
    return await infer(repository, message.model_name, version, _Exchange(message, context))


async def infer_stream(
    repository: Repository, messages: AsyncIterator[Any], context: Context
) -> None:
    """Requests run side by side, and are answered in order. A failure leaves the stream open."""
    # With this header, Triton ends the stream with the first failure's status instead.
    stops_on_error = ("triton_grpc_error", "true") in map(
        tuple, context.invocation_metadata() or ()
    )
    room = asyncio.Semaphore(_MAX_STREAM_REQUESTS)
    answers: asyncio.Queue[asyncio.Task[tuple[Any, TrtserveError | None]] | None] = asyncio.Queue()

    async def read() -> None:
        try:
            async for message in messages:
                await room.acquire()
                answers.put_nowait(asyncio.create_task(_answer(repository, message, context)))
        finally:
            answers.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while task := await answers.get():
            response, error = await task
            if error and stops_on_error:
                raise error
            await context.write(response)
            room.release()
        await reader
    finally:
        reader.cancel()
        while not answers.empty():
            if task := answers.get_nowait():
                task.cancel()


async def _answer(
    repository: Repository, message: Any, context: Context
) -> tuple[Any, TrtserveError | None]:
    response, failure = service_pb2.ModelStreamInferResponse(), None
    try:
        response.infer_response.CopyFrom(await infer_once(repository, message, context))
    except TrtserveError as error:
        failure = error.with_traceback(None)
        response.error_message, response.infer_response.id = str(error), message.id
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return response, failure

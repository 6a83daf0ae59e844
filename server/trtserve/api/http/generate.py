"""Triton's `generate`, and `generate_stream`, which answers in server-sent events."""

import re
from collections.abc import Mapping

import orjson
from starlette.types import Receive, Send

from trtserve.api.http.bodies import Body
from trtserve.api.http.id_search import IdSearch
from trtserve.api.inference import Result, infer, view_of
from trtserve.api.intake import Call
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.protocol.generate import decode_generate, encode_generate
from trtserve.protocol.request import InferRequest
from trtserve.spec.sequences import SequenceId

GENERATE_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/generate(_stream)?")

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)
_NOT_ONE = "generate expects model to produce exactly 1 response. Use generate_stream"


async def generate(
    call: Call, route: re.Match[str], headers: Mapping[bytes, bytes], receive: Receive, send: Send
) -> bytes | None:
    """Returns the response's body, or None if it has sent the response itself.

    It raises for a request that is refused at once. As in Triton, any later failure is the stream's
    last event, and also sets its status if it is the first.
    """
    (name, version, is_streamed), exchange = route.groups(), _Exchange(headers, receive)
    if not is_streamed:
        return await _one_response(call, name, version, exchange)
    has_begun, status = False, 200

    async def write(body: bytes, has_more: bool = True) -> None:
        nonlocal has_begun
        if not has_begun:
            has_begun, headers = True, _EVENT_HEADERS + ((b"retry-after", b"1"),) * (status == 503)
            await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": has_more})

    def event(response: bytes | TrtserveError) -> bytes:
        if isinstance(response, TrtserveError):
            response = orjson.dumps({"error": call.client.core.public_text(response)})
        return b"data: %s\n\n" % response

    try:
        last = await infer(call, name, version, exchange, lambda each: write(event(each)))
    except TrtserveError as error:
        if not call.was_queued:
            raise
        status = error.http_status
        await write(event(error), has_more=False)
    else:
        await write(b"" if call.answer and call.answer.is_empty else event(last), has_more=False)
    return None


async def _one_response(call: Call, name: str, version: str | None, exchange: "_Exchange") -> bytes:
    responses: list[bytes] = []

    async def keep(response: bytes | TrtserveError) -> None:
        if isinstance(response, TrtserveError) or responses:
            raise response if isinstance(response, TrtserveError) else InvalidRequestError(_NOT_ONE)
        responses.append(response)

    last = await infer(call, name, version, exchange, keep)
    if not (call.answer and call.answer.is_empty):
        responses.append(last)
    if len(responses) != 1:
        raise InvalidRequestError(f"model '{name}': {_NOT_ONE}")
    return responses[0]


class _Exchange:
    is_alone = False

    def __init__(self, headers: Mapping[bytes, bytes], receive: Receive) -> None:
        self._headers = headers
        self._search = IdSearch(headers, receive)

    def read_at_once(self) -> None:
        """Reads nothing, since decoding needs the model's inputs."""

    async def read(self, call: Call) -> InferRequest:
        self._intake = call.intake
        with Body(call.intake, call.client.core.config.max_request_bytes) as reader:
            body = await reader.read(self._headers, self._search.receive)
            return decode_generate(body, await view_of(call))

    async def read_image(self, call: Call) -> None:
        """Reads nothing, since the body is always JSON."""

    async def find_sequence_id(self) -> SequenceId:
        return await self._search.finish()

    def require_admin(self) -> None:
        raise AssertionError("this body has no way to name shared memory")

    def write_at_once(self, result: Result, size_bytes: int) -> None:
        """Writes nothing. `write` is as quick for a small response."""

    async def write(self, result: Result, size_bytes: int) -> bytes:
        return await self._intake.pace(encode_generate(*result))

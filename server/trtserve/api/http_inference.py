"""The inference route, as raw ASGI in front of the FastAPI app.

Going through FastAPI's router would cost several times all that is done here, so this path has no
pydantic model or middleware. api/openapi.py describes it.
"""

import asyncio
import re
from collections.abc import Mapping

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve.api.inference import infer
from trtserve.errors import (
    InvalidRequestError,
    TooLargeError,
    TrtserveError,
    UnavailableError,
    UnsupportedEncodingError,
)
from trtserve.protocol import compression
from trtserve.protocol.request import HEADER_LENGTH, InferRequest, decode_raw, decode_request
from trtserve.protocol.response import encode_response
from trtserve.repository.entry import Entry
from trtserve.repository.repository import Repository
from trtserve.scheduling.model import Model
from trtserve.tensors import Array

Headers = list[tuple[bytes, bytes]]

_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_COMPRESSED_ON_THE_LOOP_BYTES = 1 << 15


class _CallerLeftError(TrtserveError):
    outcome = "cancelled"


class InferenceRoute:
    def __init__(self, repository: Repository, other_routes: ASGIApp) -> None:
        self._repository = repository
        self._other_routes = other_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _ROUTE.fullmatch(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            return await self._other_routes(scope, receive, send)
        if scope["method"] == "POST":
            given = dict(scope["headers"])
            exchange = _Exchange(self._repository, given, receive)
            try:
                headers, body = await infer(self._repository, route[1], route[2], exchange)
            except TrtserveError as error:
                status, (headers, body) = error.http_status, error_response(error)
            else:
                status, accepted = 200, given.get(b"accept-encoding")
                if accepted and (encoding := compression.response_encoding(accepted)):
                    headers.append((b"content-encoding", encoding))
                    body = await _compressed(body, encoding)
        else:
            status, headers = 405, [_JSON, (b"allow", b"POST")]
            body = orjson.dumps({"error": f"the method is {scope['method']}, expected POST"})
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})


class _Exchange:
    __slots__ = ("_headers", "_receive", "_repository")

    def __init__(
        self, repository: Repository, headers: dict[bytes, bytes], receive: Receive
    ) -> None:
        self._repository = repository
        self._headers = headers
        self._receive = receive

    async def read(self, entry: Entry, version: str | None) -> InferRequest:
        body = await read_body(
            self._headers, self._receive, self._repository.config.max_request_bytes
        )
        if (header_length := self._headers.get(_HEADER_LENGTH)) == b"0":
            return decode_raw(body, await self._repository.view(entry, entry.source(version)))
        return decode_request(body, header_length)

    def write(
        self,
        model: Model,
        request: InferRequest,
        outputs: Mapping[str, Array],
        parameters: Mapping[str, object] | None,
    ) -> tuple[Headers, bytes]:
        body, json_bytes = encode_response(model.name, model.version, request, outputs, parameters)
        if json_bytes is None:
            return [_JSON], body
        return [_BINARY, (_HEADER_LENGTH, b"%d" % json_bytes)], body

    def has_expired(self) -> bool:
        return False


async def read_body(headers: Mapping[bytes, bytes], receive: Receive, max_bytes: int) -> bytes:
    """Of any route, unpacked."""
    if encoding := headers.get(b"content-encoding"):
        encoding = compression.request_encoding(encoding)
    if (read_bytes := int(headers.get(b"content-length", 0))) > max_bytes:
        raise TooLargeError.of_body(f"{read_bytes} bytes", max_bytes)
    chunks: list[bytes] = []
    read_bytes = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _CallerLeftError("the caller left before the body's end")
        chunks.append(message["body"])
        if (read_bytes := read_bytes + len(chunks[-1])) > max_bytes:  # it declared no length
            raise TooLargeError.of_body(f"{read_bytes} bytes or more", max_bytes)
        if not message["more_body"]:
            break
    if not read_bytes and b"upgrade" in headers and headers.get(b"content-length", b"0") != b"0":
        raise InvalidRequestError(  # uvicorn drops such a body
            "the request offers an Upgrade, which isn't supported. Set the client to HTTP/1.1"
        )
    if encoding:
        return await asyncio.to_thread(
            compression.decompress, b"".join(chunks), encoding, max_bytes
        )
    return b"".join(chunks)


def error_response(error: TrtserveError) -> tuple[Headers, bytes]:
    headers = [_JSON]
    if isinstance(error, UnavailableError):
        headers.append((b"retry-after", b"1"))
    elif isinstance(error, UnsupportedEncodingError):
        headers.append((b"accept-encoding", b"gzip, deflate"))
    return headers, orjson.dumps({"error": str(error)})


async def _compressed(body: bytes, encoding: bytes) -> bytes:
    if len(body) <= _COMPRESSED_ON_THE_LOOP_BYTES:
        return compression.compress(body, encoding)
    return await asyncio.to_thread(compression.compress, body, encoding)

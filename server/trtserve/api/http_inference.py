"""The gate and the inference route, as raw ASGI in front of the FastAPI app.

Going through FastAPI's router would cost several times all that is done here, so this path has no
pydantic model or middleware. api/openapi.py describes it.
"""

import asyncio
import re
from collections.abc import Iterator

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve.api.access import Gate
from trtserve.api.bodies import SMALL_BYTES, Body, declared_length
from trtserve.api.connection import Connection
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Intake
from trtserve.api.keys import Role
from trtserve.errors import (
    CallerLeftError,
    InvalidRequestError,
    TrtserveError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedEncodingError,
)
from trtserve.protocol import compression, response
from trtserve.protocol.request import (
    HEADER_LENGTH,
    InferRequest,
    decode_in_steps,
    decode_raw,
    decode_request,
)
from trtserve.protocol.response import Parts
from trtserve.repository.entry import Entry
from trtserve.repository.repository import Repository
from trtserve.scheduling.requests import Answer

Headers = list[tuple[bytes, bytes]]

_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
# A browser can't send a key for the last two, which say nothing of this server's models.
_OPEN_PATHS = frozenset({"/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json"})
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_WRITE_BYTES = 1 << 20


class InferenceRoute:
    def __init__(
        self, repository: Repository, intake: Intake, gate: Gate, other_routes: ASGIApp
    ) -> None:
        self._repository = repository
        self._intake = intake
        self._gate = gate
        self._other_routes = other_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, given = _ROUTE.fullmatch(scope["path"]), dict(scope["headers"])
        try:
            if route is None or self._gate.has_keys:
                self._admit(scope["path"], given)
            if route is None:
                return await self._other_routes(scope, receive, send)
            if scope["method"] == "POST":
                exchange = _Exchange(self._repository, self._intake, given, scope, receive)
                status, (headers, parts) = (
                    200,
                    await infer(self._repository, self._intake, route[1], route[2], exchange),
                )
            else:
                status, headers = 405, [_JSON, (b"allow", b"POST")]
                parts = [orjson.dumps({"error": f"the method is {scope['method']}, expected POST"})]
        except TrtserveError as error:
            status, (headers, body) = error.http_status, error_response(error, self._repository)
            parts = [body]
        except asyncio.CancelledError:
            return None  # the caller has left, or the server is being stopped by force
        size_bytes = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        headers.append((b"content-length", b"%d" % size_bytes))
        if self._intake.refusal:
            headers.append((b"connection", b"close"))
        elif (
            status == 200
            and size_bytes <= SMALL_BYTES
            and scope["state"]["connection"].respond(headers, b"".join(parts))
        ):
            return None
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size_bytes <= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": b"".join(parts)})
        else:
            await self._send_large(parts, size_bytes, send)
        if status == 503:
            await scope["state"]["connection"].rest(self._intake.await_retry_turn)
        return None

    def _admit(self, path: str, headers: dict[bytes, bytes]) -> None:
        # Where loads are off, it is for their route to say so.
        is_load = (
            path.startswith("/v2/repository/models/") and self._repository.config.allow_load_calls
        )
        role = Role.ADMIN if is_load or path.startswith("/v2/memory/trim") else Role.INFER
        self._gate.require(
            Role.NONE if path in _OPEN_PATHS else role, headers.get(b"authorization")
        )
        if role is Role.ADMIN:
            self._gate.require_own_page(headers.get(b"origin"), headers.get(b"host"))

    async def _send_large(self, parts: Parts, size_bytes: int, send: Send) -> None:
        """As fast as the caller takes it. Until then it counts against the allowance."""
        self._intake.pending.held_bytes += size_bytes
        try:
            for piece in _pieces(parts):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._intake.pending.held_bytes -= size_bytes


class _Exchange:
    __slots__ = ("_connection", "_headers", "_intake", "_receive", "_repository")

    def __init__(
        self,
        repository: Repository,
        intake: Intake,
        headers: dict[bytes, bytes],
        scope: Scope,
        receive: Receive,
    ) -> None:
        self._repository = repository
        self._intake = intake
        self._headers = headers
        self._connection: Connection = scope["state"]["connection"]
        self._receive = receive

    async def read(self, entry: Entry, version: str | None) -> InferRequest:
        headers, max_bytes = self._headers, self._repository.config.max_request_bytes
        header_length, declared_bytes = headers.get(_HEADER_LENGTH), declared_length(headers)
        if (
            0 <= declared_bytes <= min(SMALL_BYTES, max_bytes)
            and header_length != b"0"
            and b"content-encoding" not in headers
        ):
            return decode_request(await self._read_small(), header_length)
        if declared_bytes <= max_bytes:
            entry.require_room(version)
        with Body(self._intake, max_bytes) as reader:
            body = await reader.read(headers, self._receive)
            if header_length == b"0":
                return decode_raw(body, await self._repository.view(entry, entry.source(version)))
            if len(body) <= SMALL_BYTES:
                return decode_request(body, header_length)
            return await self._intake.pace(decode_in_steps(body, header_length))

    async def _read_small(self) -> bytes:
        body: bytes = b""
        while (message := await self._receive())["type"] != "http.disconnect":
            body += bytes(message["body"])
            if not message["more_body"]:
                return body
        raise CallerLeftError("the caller left before the body's end")

    def watch(self, reply: asyncio.Future[Answer]) -> None:
        self._connection.awaited = reply
        if self._connection.is_lost:
            reply.cancel()

    async def write(self, result: Result, size_bytes: int) -> tuple[Headers, Parts]:
        self._connection.awaited, max_bytes = None, self._repository.config.max_response_bytes
        if size_bytes <= SMALL_BYTES:
            body, json_bytes = response.encode_response(*result)
            if len(body) > max_bytes:
                raise InvalidRequestError.of_outputs(max_bytes)
            parts: Parts = [body]
        else:
            parts, json_bytes = await self._intake.pace(
                response.encode_in_steps(*result, max_bytes)
            )
        headers = [_JSON] if json_bytes is None else [_BINARY, (_HEADER_LENGTH, b"%d" % json_bytes)]
        accepted = self._headers.get(b"accept-encoding")
        if accepted and (encoding := compression.response_encoding(accepted)):
            headers.append((b"content-encoding", encoding))
            if sum(map(len, parts)) <= SMALL_BYTES:
                return headers, compression.compress(parts, encoding)
            # zlib works without the GIL.
            return headers, await asyncio.to_thread(compression.compress, parts, encoding)
        return headers, parts

    def has_expired(self) -> bool:
        return False


def error_response(error: TrtserveError, repository: Repository) -> tuple[Headers, bytes]:
    headers = [_JSON]
    if isinstance(error, UnavailableError):
        headers.append((b"retry-after", b"1"))
    elif isinstance(error, UnauthorizedError):
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, UnsupportedEncodingError):
        headers.append((b"accept-encoding", b"gzip, deflate"))
    return headers, orjson.dumps({"error": repository.public_text(error)})


def _pieces(parts: Parts) -> Iterator[memoryview]:
    for part in (memoryview(each) for each in parts):
        for start in range(0, len(part), _WRITE_BYTES):
            yield part[start : start + _WRITE_BYTES]

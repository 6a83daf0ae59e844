"""Reads a request, finds what it is about, and has a replica answer it. It runs in Ray's proxy."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from urllib.parse import quote

import orjson
from starlette.types import Message, Receive, Scope

from trtserve.api.auth.hosts import HostCheck
from trtserve.api.chunks import owner_of
from trtserve.api.control import see_through
from trtserve.api.http.bodies import Body
from trtserve.api.http.id_search import IdSearch
from trtserve.api.http.text_routes import TEXT_CALLS
from trtserve.api.intake import Intake
from trtserve.errors import NotFoundError, TrtserveError
from trtserve.ray_serve.fleet_calls import CONTROL, handler_of
from trtserve.ray_serve.messages import Call, Introduction, LostChunk, Reply
from trtserve.ray_serve.roster import Peer, Roster
from trtserve.tasks.text.parsing import parse_in_steps

_REPLICA = re.compile(r"/replicas/([0-9]{1,6})(/.*|)", re.DOTALL)
_MODEL = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?")
_MODEL_STATUS = re.compile(r"/v2/status/models/(?P<name>[^/]+)")
_OF_ONE_REPLICA = frozenset(
    {
        "/metrics",
        "/v2/events",
        "/v2/memory",
        "/v2/memory/timeline",
        "/v2/models/stats",
        "/v2/status",
    }
)
_ENCODING = b"content-encoding"
_LONGEST_CHUNK_PATH = 1024  # no model has a longer one, and the roster may keep it


class _TooSlowError(TrtserveError):
    http_status = 408


class _Terms:
    """What the front enforces. Replicas tell it, since Ray keeps a router when arguments change."""

    def __init__(self, given: Introduction, earlier: "_Terms | None") -> None:
        self.given, self.config = given, given.config
        is_same = earlier and earlier.config.reading_bytes == self.config.reading_bytes
        self.intake: Intake = earlier.intake if earlier and is_same else Intake(self.config)
        has_keys = self.config.api_keys is not None
        self.hosts = HostCheck(
            self.config.allowed_hosts, given.address, given.address, has_keys=has_keys
        )


class Front:
    """Only the proxy's event loop calls it. Keys and rights are for the replicas to check."""

    def __init__(self) -> None:
        self.roster = Roster()
        self._terms: _Terms | None = None

    async def respond(self, scope: Scope, receive: Receive) -> AsyncGenerator[list[Message], None]:
        """Yields the ASGI messages of the response, as many at a time as there are."""
        if scope["type"] != "http":
            yield [{"type": "websocket.close", "code": 1008}]
            return
        root = scope["root_path"].rstrip("/")
        path, rank = scope["path"].removeprefix(root), None
        if named := _REPLICA.fullmatch(path):
            path, rank = named[2], int(named[1])
        call = Call(scope["method"], path, dict(scope["headers"]), b"", scope["query_string"])
        try:
            peer, reply = await self._answer(call._replace(rank=rank), root, receive)
        except TrtserveError as error:
            peer, reply = None, Reply.of_error(path, error)
        start: Message = {"type": "http.response.start", "status": reply.status}
        if not (peer and reply.stream_id):
            start["headers"] = [*reply.headers, (b"content-length", b"%d" % len(reply.body))]
            yield [start, _piece(reply)]
            return
        try:
            with self.roster.busy(peer):
                yield [{**start, "headers": list(reply.headers)}, _piece(reply)]
                while reply.stream_id:
                    reply = await _more(peer, reply.stream_id)
                    yield [_piece(reply)]
        finally:
            if reply.stream_id:  # the caller has left
                see_through(_end(peer, reply.stream_id))

    async def _answer(self, call: Call, root: str, receive: Receive) -> tuple[Peer | None, Reply]:
        given = await self.roster.refresh()
        if self._terms is None or self._terms.given is not given:
            self._terms = _Terms(given, self._terms)
        terms, path, headers = self._terms, call.path, call.headers
        terms.hosts.require(headers.get(b"host"), headers.get(b"origin"))
        if not path or (path == "/" and call.rank is None):
            location = quote(f"{root}/replicas/{call.rank or 0}/").encode()
            return None, Reply(307, ((b"location", location),))
        if call.rank is None and path in _OF_ONE_REPLICA:
            raise NotFoundError(f"each replica has its own: see {root}/replicas/0{path}")
        named = _MODEL.match(path) if len(path) <= _LONGEST_CHUNK_PATH else None
        if (rank := call.rank) is None or call.method != "POST" or not named:
            return await self._pass_on(terms, call, receive)
        # It may be a chunk. If it gets no further, its sequence mustn't go on one chunk short.
        search = IdSearch(headers, receive)

        async def lose(*, was_cancelled: bool) -> None:
            if sequence_id := await search.finish():
                name, version = named.groups()
                owner = owner_of(headers.get(b"authorization"))
                chunk = LostChunk(rank, name, version, sequence_id, owner, was_cancelled)
                await self.roster.lose_chunk(chunk)

        try:
            return await self._pass_on(terms, call, search.receive)
        except TrtserveError:
            await see_through(lose(was_cancelled=False))
            raise
        except asyncio.CancelledError:  # its caller has left, or Ray's own time limit has passed
            see_through(lose(was_cancelled=True))
            raise

    async def _pass_on(
        self, terms: _Terms, call: Call, receive: Receive
    ) -> tuple[Peer | None, Reply]:
        path, headers = call.path, dict(call.headers)
        handler = handler_of(call.method, path) if call.rank is None else None
        # A body is unpacked here only if it is read here, as one proxy works for all replicas.
        is_read_here = handler is not None or path in TEXT_CALLS
        encoding = None if is_read_here else headers.pop(_ENCODING, None)
        # The body is kept for a second try, so it counts until the answer.
        with Body(terms.intake, terms.config.max_request_bytes) as reader:
            try:
                async with asyncio.timeout(terms.config.read_timeout_ns / 1e9 or None):
                    body = await reader.read(headers, receive)
            except TimeoutError:
                raise _TooSlowError("the request took too long to arrive") from None
            for name in (_ENCODING, b"content-length", b"transfer-encoding"):
                headers.pop(name, None)
            if encoding:
                headers[_ENCODING] = encoding
            call = call._replace(headers=headers, body=body, model=await _model(terms, path, body))
            if handler:
                return None, await handler(self.roster, call)
            return await self.roster.send(call)


async def _model(terms: _Terms, path: str, body: bytearray) -> str | None:
    name = None
    if named := _MODEL.match(path) or CONTROL.fullmatch(path) or _MODEL_STATUS.fullmatch(path):
        name = named["name"]
    elif path in TEXT_CALLS:
        with suppress(TrtserveError):  # a server says what is wrong, to one who has a key
            fields = await terms.intake.pace(parse_in_steps(body.copy()))
            name = fields.get("model") if isinstance(fields, dict) else None
        if isinstance(name, str):  # OWNER/REPO goes where REPO is
            name = name.rpartition("/")[2]
    # Every replica loads those that are preloaded, so they share the work.
    return name if isinstance(name, str) and not terms.config.preloads(name) else None


async def _more(peer: Peer, stream_id: int) -> Reply:
    """Fetches a stream's next events. As on one server, a failure is its last event."""
    try:
        reply: Reply = await peer.ask("continue_stream", stream_id)
    except TrtserveError as error:
        return Reply(503, body=b"data: %s\n\n" % orjson.dumps({"error": str(error)}))
    return reply


async def _end(peer: Peer, stream_id: int) -> None:
    with suppress(TrtserveError):
        await peer.ask("end_stream", stream_id)


def _piece(reply: Reply) -> Message:
    return {"type": "http.response.body", "body": reply.body, "more_body": bool(reply.stream_id)}

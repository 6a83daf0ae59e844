"""What the front and the replicas say to each other."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypedDict

import orjson

from trtserve.api.http.connection import Headers
from trtserve.api.http.text_schemas import error_field
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError, UnavailableError
from trtserve.spec.sequences import SequenceId

_JSON = (b"content-type", b"application/json")


class Report(TypedDict):
    """A replica's state. Ray sends all of them to every proxy when any one changes."""

    serial: int  # rises with each change
    rank: int
    replica_count: int
    names_digest: str  # stands for the names of the models in its sources
    held: dict[str, float]  # each one's share of the budget; 0 during its first load


class Introduction(NamedTuple):
    """What a front must know of a replica before it sends it a call."""

    config: ServerConfig
    address: str  # on which Ray's proxies listen
    report: Report
    names: frozenset[str] | None  # None: the front has said that it knows them
    age_s: float  # since before it read its sources


class Call(NamedTuple):
    method: str
    path: str  # unescaped, and without /replicas/N
    headers: Mapping[bytes, bytes]  # without the body's length
    body: bytes | bytearray = b""
    query: bytes = b""
    model: str | None = None  # None: any replica will do
    rank: int | None = None  # the replica that the caller has named


class LostChunk(NamedTuple):
    """A sequence's chunk that has failed in the front, so that its replica may not have it."""

    rank: int
    model: str
    version: str | None
    sequence_id: SequenceId
    owner: str  # stands for its caller's key
    was_cancelled: bool


class Reply(NamedTuple):
    status: int
    headers: Headers = ()  # without the body's length
    body: bytes = b""
    stream_id: int = 0  # with which to ask for more of the body. 0: there is no more.
    is_leaving: bool = False  # it failed on a replica that is stopping or has lost its device
    report: Report | None = None  # after a call that may have changed what the replica has

    @classmethod
    def of_json(cls, body: object) -> Self:
        return cls(200, (_JSON,), orjson.dumps(body))

    @classmethod
    def of_error(cls, path: str, error: TrtserveError) -> Self:
        """Words a refusal as a server would. The error's text must be fit for any caller."""
        body = orjson.dumps({"error": error_field(path, error.http_status, str(error), error)})
        headers: Headers = (_JSON,)
        if isinstance(error, UnavailableError):
            headers += ((b"retry-after", b"%d" % error.retry_after_s),)
        return cls(error.http_status, headers, body)

"""The other replicas of a fleet, for the calls that must cover all of them.

A proxy sends each call to one replica. That one finds the rest by DNS, and calls them over HTTP
with its caller's own key, so it has no rights that its caller lacks. Inference never comes here.
"""

import asyncio
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote
from weakref import WeakValueDictionary

import orjson

from trtserve.config.peers import split_peer
from trtserve.config.server import ServerConfig
from trtserve.core.metadata import IndexRow, State
from trtserve.errors import InvalidRequestError, NotFoundError, UnavailableError

SCOPE_HEADER = "trtserve-scope"
_CONNECT_S = 3.0
_REPORT_S = 5.0
_LIVENESS_PERIOD_S, _LIVENESS_S = 1.0, 10.0
_MAX_CAUSE_CHARACTERS = 500
_MAX_NAMED_FAILURES = 3
_DOWN = "it isn't running"

Header = Callable[[str], bytes]  # gives one of a caller's headers, or nothing
_turns = WeakValueDictionary[str, asyncio.Lock]()  # by model


class _Answer(NamedTuple):
    replica: str
    body: Any = None
    fault: str | None = None


class Fleet:
    """The fleet, as one call reaches it. It is made on the event loop, for that call."""

    def __init__(self, config: ServerConfig, header: Header) -> None:
        if (scope := header(SCOPE_HEADER)) not in (b"", b"replica"):
            raise InvalidRequestError(f"the header {SCOPE_HEADER} can only be 'replica'")
        self._peers = [] if scope else [split_peer(x, config.port) for x in config.peers]
        self._headers = {SCOPE_HEADER.encode(): b"replica"}
        if authorization := header("authorization"):
            self._headers[b"authorization"] = authorization.strip()

    async def index(self, own: list[IndexRow]) -> list[IndexRow]:
        """Merges the replicas' indexes. One that doesn't answer serves nothing, and is left out."""
        if not self._peers:
            return own
        answers = await self._ask_all("POST", "/v2/repository/index", timeout_s=_REPORT_S)
        rows = (IndexRow(**row) for each in answers for row in each.body or ())
        return await asyncio.to_thread(lambda: merge_index([*own, *rows]))

    async def control(self, name: str, verb: str, parameters: dict[str, object]) -> None:
        if not self._peers:  # as when the call has come from a replica, which holds the turn
            return
        path = f"/v2/repository/models/{quote(name, safe='')}/{verb}"
        async with _turns.setdefault(name, asyncio.Lock()):  # or replicas might end up differing
            await self._change_all(path, {"parameters": parameters})

    async def trim(self) -> int:
        return sum(each["freed_bytes"] for each in await self._change_all("/v2/memory/trim", {}))

    async def report(self) -> dict[str, Any]:
        """Returns the body of GET /v2/fleet."""
        if not self._peers:
            raise NotFoundError("this server is in no fleet. Name its replicas with --peers")
        memories, events = await asyncio.gather(
            *(self._ask_all("GET", f"/v2/{x}", timeout_s=_REPORT_S) for x in ("memory", "events"))
        )
        events_of = {each.replica: each.body["events"] for each in events if each.body}
        replicas = [
            {"replica": x.replica, "error": x.fault}
            if x.fault
            else {"replica": x.replica, "memory": x.body, "events": events_of.get(x.replica, [])}
            for x in memories
        ]
        return {"replicas": replicas}

    async def _change_all(self, path: str, body: object) -> list[Any]:
        """Raises unless every running replica has done it. One that starts reads its files anew."""
        answers = await self._ask_all("POST", path, body) if self._peers else []
        if failed := [x for x in answers if x.fault not in (None, _DOWN)]:
            causes = "; ".join(f"{x.replica}: {x.fault}" for x in failed[:_MAX_NAMED_FAILURES])
            raise UnavailableError(
                f"{len(failed)} of {len(answers)} replicas haven't followed, and the rest have. "
                f"Send the call again. {causes}"
            )
        return [each.body for each in answers if not each.fault]

    async def _addresses(self) -> list[str]:
        found = set()
        for host, port in self._peers:
            try:
                places = await asyncio.get_running_loop().getaddrinfo(
                    host, port, type=socket.SOCK_STREAM
                )
            except socket.gaierror as error:
                raise UnavailableError(f"peers: '{host}' can't be looked up: {error}") from None
            # A replica that has addresses of both families must count once.
            family = min(each[0] for each in places)
            ips = {str(each[4][0]) for each in places if each[0] == family}
            found |= {f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips}
        return sorted(found)

    async def _ask_all(
        self, method: str, path: str, body: object = None, timeout_s: float | None = None
    ) -> list[_Answer]:
        """Calls every replica, this one too. With no limit, it waits while a replica is live."""
        import httpx  # which a server with no peers never needs

        async def ask(address: str) -> _Answer:
            asking = asyncio.create_task(
                client.request(method, f"http://{address}{path}", json=body)
            )
            try:
                while not (await asyncio.wait([asking], timeout=_LIVENESS_PERIOD_S))[0]:
                    if timeout_s is None:
                        await client.get(f"http://{address}/v2/health/live", timeout=_LIVENESS_S)
                if (answer := asking.result()).status_code == 200:
                    return _Answer(address, await asyncio.to_thread(_read, answer.content))
                if (
                    await client.get(f"http://{address}/v2/health/ready", timeout=_LIVENESS_S)
                ).status_code == 503:
                    return _Answer(address, fault=_DOWN)  # it is stopping
                return _Answer(address, fault=_cause(answer.status_code, answer.content))
            except httpx.HTTPError as error:
                cause = f"it doesn't answer ({str(error) or type(error).__name__})"
                return _Answer(address, fault=_DOWN if _was_refused(error) else cause)
            except orjson.JSONDecodeError:
                return _Answer(address, fault="it doesn't answer as a trtserve server does")
            finally:
                asking.cancel()

        async with httpx.AsyncClient(
            headers=self._headers,
            timeout=httpx.Timeout(timeout_s, connect=_CONNECT_S),
            limits=httpx.Limits(max_connections=None),
            trust_env=False,  # or keys might go to a proxy
            verify=False,  # it speaks no TLS, and reading the certificates would hold up the loop
        ) as client:
            return await asyncio.gather(*map(ask, await self._addresses()))


def merge_index(rows: Iterable[IndexRow]) -> list[IndexRow]:
    """Gives each version its best state on any replica, and a reason if it isn't loaded on any."""
    states = [State.READY, State.LOADING, State.UNLOADING, State.UNAVAILABLE, None]
    best: dict[tuple[str, str | None], IndexRow] = {}
    for row in sorted(rows, key=lambda each: states.index(each.state)):
        best.setdefault((row.name, row.version), row)
    versioned = {name for name, version in best if version}
    merged = (row for row in best.values() if row.version or row.name not in versioned)
    return sorted(merged, key=lambda row: (row.name, int(row.version or 0)))


def _read(content: bytes) -> Any:
    return orjson.loads(content) if content else None


def _cause(status: int, content: bytes) -> str:
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        return str(orjson.loads(content)["error"])[:_MAX_CAUSE_CHARACTERS]
    return f"it answers with the status {status}"


def _was_refused(error: BaseException | None) -> bool:
    while error and not isinstance(error, ConnectionRefusedError):
        error = error.__cause__ or error.__context__
    return error is not None

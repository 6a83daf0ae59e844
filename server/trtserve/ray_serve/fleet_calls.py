"""The calls that cover every replica: the index, load, unload, trim and the fleet's report.

Each replica is asked with the caller's own headers, so it is they who check its key.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson

from trtserve.api.control import see_through
from trtserve.api.fleet import merge_index
from trtserve.core.metadata import IndexRow
from trtserve.errors import UnavailableError
from trtserve.ray_serve.messages import Call, Reply
from trtserve.ray_serve.roster import Peer, ReplicaEndedError, Roster

CONTROL = re.compile(r"/v2/repository/models/(?P<name>[^/]+)/(?P<verb>load|unload)")

_REPORT_S = 5.0

Handler = Callable[[Roster, Call], Awaitable[Reply]]


def handler_of(method: str, path: str) -> Handler | None:
    if method == "POST" and CONTROL.fullmatch(path):
        return _control
    return _HANDLERS.get((method, path))


async def _control(roster: Roster, call: Call) -> Reply:
    """Sees it through even if its caller leaves, or replicas would be left with other versions."""
    work = _load if call.path.endswith("/load") else _unload
    return await see_through(work(roster, call))


async def _load(roster: Roster, call: Call) -> Reply:
    """Loads it where its requests go. The rest follow only then, so a broken one reaches none."""
    home, reply = await roster.send(call)
    if reply.status != 200:
        return reply
    fields = json.loads(call.body.strip() or b"{}")  # which that replica has found sound
    parameters = (fields.get("parameters") or {}) | {"on_demand": True}
    refresh = call._replace(body=orjson.dumps({"parameters": parameters}), model=None)
    return await _have_others_follow(roster, home, refresh) or reply


async def _unload(roster: Roster, call: Call) -> Reply:
    """One replica goes first, so that a call which is refused is kept for no other."""
    home, reply = await roster.send(call := call._replace(model=None))
    if reply.status != 200:
        return reply
    return await _have_others_follow(roster, home, call) or reply


async def _have_others_follow(roster: Roster, home: Peer, call: Call) -> Reply | None:
    """Returns the first failure, if there is one."""
    roster.note_change(call.path.rpartition("/")[0], call)
    others = [each for each in roster.listed if each.key != home.key]
    return _failure(await _change(roster, others, call))


async def _trim(roster: Roster, call: Call) -> Reply:
    if not (replies := await _change(roster, roster.listed, call)):
        raise UnavailableError("no replica is running")
    return _failure(replies) or Reply.of_json(
        {"freed_bytes": sum(orjson.loads(each.body)["freed_bytes"] for each in replies)}
    )


async def _change(roster: Roster, peers: Iterable[Peer], call: Call) -> list[Reply]:
    """Leaves out those that have ended, since their replacements start with nothing loaded."""

    async def change(peer: Peer) -> Reply | None:
        try:
            return await roster.send_to(peer, call)
        except ReplicaEndedError:
            return None
        except UnavailableError as error:
            return Reply.of_error(call.path, error)

    return [each for each in await asyncio.gather(*map(change, peers)) if each]


async def _index(roster: Roster, call: Call) -> Reply:
    """Merges the indexes. A replica that doesn't answer serves nothing, and is left out."""

    async def read(peer: Peer) -> Reply | None:
        with suppress(UnavailableError):
            return await _read(roster, peer, call)
        return None

    def merge() -> Reply:
        rows = (IndexRow(**row) for each in replies for row in orjson.loads(each.body))
        return Reply.of_json([each.model_dump(exclude_none=True) for each in merge_index(rows)])

    if not (replies := [each for each in await asyncio.gather(*map(read, roster.listed)) if each]):
        raise UnavailableError("no replica has answered")
    return _failure(replies) or await asyncio.to_thread(merge)


async def _report(roster: Roster, call: Call) -> Reply:
    refusals: list[Reply] = []

    async def row(rank: int) -> dict[str, Any]:
        try:
            peer = roster.choose(call._replace(rank=rank))
            memory = await _read(roster, peer, call._replace(path="/v2/memory"))
            events = await _read(roster, peer, call._replace(path="/v2/events"))
        except UnavailableError as error:
            return {"replica": str(rank), "error": str(error)}
        if failure := _failure([memory, events]):
            if failure.status < 500:  # it is about the caller, such as for a wrong key
                refusals.append(failure)
            return {"replica": str(rank), "error": orjson.loads(failure.body)["error"]}
        report = {"replica": str(rank), "memory": orjson.Fragment(memory.body)}
        return report | {"events": orjson.loads(events.body)["events"]}

    rows = await asyncio.gather(*map(row, range(roster.replica_count)))
    return _failure(refusals) or Reply.of_json({"replicas": rows})


async def _read(roster: Roster, peer: Peer, call: Call) -> Reply:
    try:
        async with asyncio.timeout(_REPORT_S):
            return await roster.send_to(peer, call)
    except TimeoutError:
        raise UnavailableError(f"it hasn't answered in {_REPORT_S:g} s") from None


def _failure(replies: Iterable[Reply]) -> Reply | None:
    return next((each for each in replies if each.status != 200), None)


_HANDLERS: dict[tuple[str, str], Handler] = {
    ("POST", "/v2/repository/index"): _index,
    ("POST", "/v2/memory/trim"): _trim,
    ("GET", "/v2/fleet"): _report,
}

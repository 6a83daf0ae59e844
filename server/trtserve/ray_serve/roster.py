"""The replicas as one front knows them: which of them answer, and what each one holds."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from trtserve.errors import TrtserveError, UnavailableError
from trtserve.ray_serve.messages import Call, Introduction, LostChunk, Reply, Report
from trtserve.ray_serve.placement import Placement

MAX_CALLS = 4096  # that a front has on one replica, or that wait for any

_PATIENCE_S = 1.0  # for a new replica to introduce itself, before requests are placed without it
_RETRY_S = 0.25
_POLL_S = 0.005


class ReplicaLostError(UnavailableError):
    """A replica gave no answer. It may still be running."""


class ReplicaEndedError(ReplicaLostError):
    """A replica has ended, or is about to."""


class Peer(Protocol):
    """The way to one replica."""

    key: str

    @property
    def report(self) -> Report | None:
        """The latest that Ray has passed on."""

    async def ask(self, method: str, argument: object) -> Any:
        """Calls a method of its `Responder`. Raises ReplicaLostError if it gives no answer."""


@dataclass
class _Member:
    peer: Peer
    report: Report
    names_digest: str  # of the names that `Placement` has, which may be behind the report
    call_count: int = 0


@dataclass
class _Change:
    """A load or an unload, which a replica that Ray doesn't list just then would miss."""

    call: Call
    made_s: float
    told: set[str]  # the replicas' keys


class Roster:
    """A replica is a member from its introduction until it fails to answer.

    Any thread may replace `listed`. The rest is for the proxy's event loop.
    """

    def __init__(self) -> None:
        self.listed: Sequence[Peer] = ()  # by Ray, which notices a death only after a while
        self._seen: Sequence[Peer] = self.listed
        self._keys: set[str] = set()  # of those
        self._members: dict[str, _Member] = {}
        self._placement = Placement()
        self._names: dict[str, frozenset[str]] = {}  # by digest
        self._meetings: dict[str, asyncio.Task[None]] = {}
        self._awaited: dict[str, float] = {}  # of those, the ones that requests wait for, and until
        self._latest: Introduction | None = None
        self._waiting_count = 0
        self._untold: dict[LostChunk, None] = {}  # of replicas that are out of reach, in order
        self._changes: dict[str, _Change] = {}  # each model's latest, in order

    async def refresh(self) -> Introduction:
        """Catches up with Ray, and waits until there is a member. Returns the newest's terms."""
        while True:
            if self.listed is not self._seen:
                self._catch_up()
            if self._awaited:
                now_s = time.monotonic()
                self._awaited = {key: x for key, x in self._awaited.items() if now_s < x}
            if self._latest and self._members and not self._awaited:
                return self._latest
            if self._waiting_count >= MAX_CALLS:
                raise UnavailableError("too many requests are waiting for a replica to start")
            self._waiting_count += 1
            try:
                await asyncio.sleep(_POLL_S if self._awaited else _RETRY_S)
            finally:
                self._waiting_count -= 1

    @property
    def replica_count(self) -> int:
        """How many there should be."""
        reports = [each.report for each in self._members.values()]
        return max((max(x["replica_count"], x["rank"] + 1) for x in reports), default=0)

    def choose(self, call: Call) -> Peer:
        """Returns the member for a call. It must follow `refresh`, unless the call names one."""
        if call.rank is not None:
            if peer := self._peer_at(call.rank):
                return peer
            raise UnavailableError(f"replica {call.rank} isn't running")
        if key := call.model and self._placement.choose(call.model, time.monotonic()):
            return self._members[key].peer
        return min(self._members.values(), key=lambda each: each.call_count).peer

    async def send(self, call: Call) -> tuple[Peer, Reply]:
        """Has the chosen replica answer, or another if that one is lost. Returns which it was."""
        try:
            return await self._send_once(call)
        except ReplicaLostError:
            if call.rank is not None:
                raise
            return await self._send_once(call)  # and no more: this call may be what ended it

    async def send_to(self, peer: Peer, call: Call) -> Reply:
        if (member := self._members.get(peer.key)) and member.call_count >= MAX_CALLS:
            raise UnavailableError(f"replica {member.report['rank']} has too many requests")
        try:
            with self.busy(peer):
                reply: Reply = await peer.ask("answer", call)
            if reply.is_leaving:
                raise ReplicaEndedError("a replica stopped before it answered")
        except ReplicaLostError:
            self._drop(peer.key)
            self._meet(peer)
            raise
        if reply.report:
            self._note(peer, reply.report)
        return reply

    @contextmanager
    def busy(self, peer: Peer) -> Iterator[None]:
        """Counts a call that the replica has in hand."""
        if member := self._members.get(peer.key):
            member.call_count += 1
        try:
            yield
        finally:
            if member:
                member.call_count -= 1

    def note_change(self, model: str, call: Call) -> None:
        """Keeps a call that all listed replicas are getting, for those that are still starting."""
        self._changes.pop(model, None)
        self._changes[model] = _Change(call, time.monotonic(), {each.key for each in self.listed})
        if len(self._changes) > MAX_CALLS:
            del self._changes[next(iter(self._changes))]

    async def lose_chunk(self, chunk: LostChunk) -> None:
        """Tells its replica: now, or else before that is a member again."""
        if peer := self._peer_at(chunk.rank):
            with suppress(ReplicaLostError):
                await _tell(peer, chunk)
                return
        self._untold[chunk] = None
        if len(self._untold) > MAX_CALLS:
            del self._untold[next(iter(self._untold))]
        if peer:
            self._drop(peer.key)
            self._meet(peer)

    def _peer_at(self, rank: int) -> Peer | None:
        return next((x.peer for x in self._members.values() if x.report["rank"] == rank), None)

    async def _send_once(self, call: Call) -> tuple[Peer, Reply]:
        await self.refresh()
        peer = self.choose(call)
        return peer, await self.send_to(peer, call)

    def _catch_up(self) -> None:
        earlier, self._seen = self._keys, self.listed
        self._keys = {each.key for each in self._seen}
        for key in earlier - self._keys:
            self._drop(key)
        for peer in self._seen:
            if peer.key not in self._members:  # Ray may have left it out for a while
                self._meet(peer, is_awaited=peer.key not in earlier)
            elif report := peer.report:
                self._note(peer, report)

    def _note(self, peer: Peer, report: Report) -> None:
        """Takes in a member's report, unless a later one has come by a quicker way."""
        member = self._members.get(peer.key)
        if member is None or report["serial"] < member.report["serial"]:
            return
        digest = report["names_digest"]
        if digest not in self._names:
            self._meet(peer, is_awaited=True)
            digest = member.names_digest
        if (report["serial"], digest) != (member.report["serial"], member.names_digest):
            member.report, member.names_digest = report, digest
            self._placement.report(peer.key, self._names[digest], report["held"])

    def _drop(self, key: str) -> None:
        if self._members.pop(key, None):
            self._placement.remove(key)

    def _meet(self, peer: Peer, *, is_awaited: bool = False) -> None:
        if peer.key not in self._meetings:
            self._meetings[peer.key] = asyncio.create_task(self._have_introduced(peer))
            if is_awaited:
                self._awaited[peer.key] = time.monotonic() + _PATIENCE_S

    async def _have_introduced(self, peer: Peer) -> None:
        """Asks until the replica is a member whose names are known, or Ray has given it up."""
        try:
            while any(each.key == peer.key for each in self.listed):
                known = self._names.copy()
                try:
                    given = await peer.ask("introduce", frozenset(known))
                    if given:
                        await self._tell_losses(peer, given.report["rank"])
                        await self._tell_changes(peer, time.monotonic() - given.age_s)
                except TrtserveError:
                    given = None
                self._awaited.pop(peer.key, None)
                if given and peer.key in self._keys:
                    member = self._admit(peer, given, known)
                    if member.names_digest == member.report["names_digest"]:
                        return
                await asyncio.sleep(_RETRY_S)
        finally:
            del self._meetings[peer.key]

    async def _tell_losses(self, peer: Peer, rank: int) -> None:
        while chunks := [each for each in self._untold if each.rank == rank]:
            for chunk in chunks:
                await _tell(peer, chunk)
                self._untold.pop(chunk, None)

    async def _tell_changes(self, peer: Peer, born_s: float) -> None:
        """Passes on the calls that a replica has missed since it began to read its sources."""
        while missed := [
            x for x in self._changes.values() if x.made_s > born_s and peer.key not in x.told
        ]:
            for change in missed:
                await peer.ask("answer", change.call)
                change.told.add(peer.key)

    def _admit(
        self, peer: Peer, given: Introduction, known: Mapping[str, frozenset[str]]
    ) -> _Member:
        report, digest = given.report, given.report["names_digest"]
        names = self._names.setdefault(digest, known.get(digest) or given.names or frozenset())
        if peer.key not in self._members:
            self._latest = given._replace(names=None)
            self._members[peer.key] = _Member(peer, report, digest)
            self._placement.report(peer.key, names, report["held"])
        member = self._members[peer.key]
        # Ray may have brought a later report meanwhile, which it won't bring again.
        reports = filter(None, (report, member.report, peer.report))
        self._note(peer, max(reports, key=lambda each: each["serial"]))
        in_use = {each.names_digest for each in self._members.values()}
        self._names = {key: each for key, each in self._names.items() if key in in_use}
        return member


async def _tell(peer: Peer, chunk: LostChunk) -> None:
    """Raises only if the replica is out of reach. No caller's chunk may keep it from the fleet."""
    try:
        await peer.ask("lose_chunk", chunk)
    except TrtserveError as error:
        if isinstance(error, ReplicaLostError):
            raise

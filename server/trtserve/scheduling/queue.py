"""One model's waiting requests, and the batches that they form. No clock, thread or device."""

import asyncio
from bisect import insort, insort_left
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING

from trtserve.backends.contract import Need
from trtserve.config.queue import LEAST_URGENT, BatchingConfig, QueueConfig
from trtserve.errors import QueueTimeoutError, UnavailableError
from trtserve.profiles import Profile
from trtserve.runtime.fitting import Fit, with_rows
from trtserve.tensors import Array, InputShapes

if TYPE_CHECKING:
    from trtserve.scheduling.model import Model

_NOTHING = Need()
_NO_FIT = Fit((), 0, None, 0)


@dataclass(slots=True)
class Answer:
    outputs: Mapping[str, Array]
    profile: Profile
    batch_rows: int
    queue_ns: int
    compute_ns: int


@dataclass(slots=True, eq=False)
class Request:
    inputs: Mapping[str, Array]
    arrived_ns: int
    reply: "asyncio.Future[Answer]"  # touched only on the event loop
    version: str | None = None
    outputs: Collection[str] = ()  # those that it names
    level: int = LEAST_URGENT  # of priority
    is_delayed: bool = False  # its timeout has put it behind the others of its level
    size_bytes: int = 0  # of its inputs
    timeout_ns: int = 0  # after which it must not start. 0: none
    is_abandoned: bool = False  # no one waits for its answer
    # These two are set when a model takes it, which may be after a load.
    model: "Model | None" = None
    fit: Fit = _NO_FIT
    # And these if it has been too large for the room that there was.
    least: Need = _NOTHING
    needed_bytes: int = 0

    def place(self) -> tuple[int, bool, int]:
        """The lower goes first."""
        return self.level, self.is_delayed, self.arrived_ns


@dataclass(slots=True, eq=False)
class Batch:
    requests: list[Request]
    shapes: InputShapes
    rows: int
    profile: int
    due_ns: int = 0  # until then, it waits for company
    least: Need = _NOTHING  # above that once it has outgrown what it was given
    whole: "Batch | None" = None  # the retry that it is the first part of


def queue_full(limit: int, unit: str = "requests") -> UnavailableError:
    return UnavailableError(f"Exceeds maximum queue size of {limit} {unit}")


def timed_out(request: Request) -> QueueTimeoutError:
    return QueueTimeoutError(
        f"Request timeout expired after {request.timeout_ns / 1e6:g} ms in the queue"
    )


class RequestQueue:
    def __init__(
        self,
        config: QueueConfig,
        batching: BatchingConfig,
        choose_profile: Callable[[InputShapes], int | None],
    ) -> None:
        # The limits are on those that wait to start. A retry has the place of the run that it was.
        self.depth = 0
        self.retry_count = 0
        self._waiting_bytes = 0
        self._config = config
        self._least_max_size = min(config.policy(x).max_size for x in (0, *config.by_priority))
        self._max_bytes = config.max_bytes
        self._max_delay_ns = batching.max_delay_ns
        self._preferred_rows = frozenset(batching.preferred_sizes)
        self._choose_profile = choose_profile
        self._lines: dict[Hashable, deque[Request]] = {}  # by Fit.key, each in order; none is empty
        self._retries: list[Batch] = []

    def __bool__(self) -> bool:
        return bool(self._lines or self._retries)

    def add(self, request: Request, *, is_accepted: bool = False) -> None:
        if request.needed_bytes:
            self.retry(self._alone(request), request.least)
            return
        is_roomy = self._waiting_bytes + request.size_bytes <= self._max_bytes
        if not (is_accepted or (is_roomy and self.depth < self._least_max_size)):
            self._require_room(request)
        if (line := self._lines.get(request.fit.key)) is None:
            self._lines[request.fit.key] = deque([request])
        elif line[-1].place() <= request.place():
            line.append(request)
        else:
            insort(line, request, key=Request.place)
        self.depth += 1
        self._waiting_bytes += request.size_bytes

    def withdraw(self, request: Request) -> bool:
        """False if it isn't here."""
        if request in self._lines.get(request.fit.key, ()):
            self._remove(request)
            return True
        for batch in self._retries:
            if request in batch.requests:
                self.take(batch)
                self._put_back(each for each in batch.requests if each is not request)
                return True
        return False

    def candidates(self, merge: bool) -> Iterator[Batch]:
        """What could run next: retries, then a batch for each shape, the most urgent first."""
        yield from self._retries
        for line in sorted(self._lines.values(), key=lambda line: line[0].place()):
            if not (merge and line[0].fit.max_rows):
                yield self._alone(line[0])
                continue
            yield (batch := self._merged(line))
            if batch.due_ns and self._preferred_rows and (part := self._preferred_part(batch)):
                yield part

    def is_retry(self, batch: Batch) -> bool:
        return batch in self._retries

    def first_half(self, batch: Batch) -> Batch | None:
        """A candidate in its place. None if it has only one request."""
        if len(batch.requests) < 2:
            return None
        half = self._merged(deque(batch.requests[: len(batch.requests) // 2]))
        half.whole = batch if batch in self._retries else batch.whole
        return half

    def take(self, batch: Batch) -> None:
        if whole := batch.whole:  # the rest go back to their line
            batch.whole = None
            self.take(whole)
            self._put_back(whole.requests)
        if batch in self._retries:
            self._retries.remove(batch)
            self.retry_count -= len(batch.requests)
        else:
            for request in batch.requests:
                self._remove(request)

    def retry(self, batch: Batch, least: Need) -> None:
        batch.least = least
        self._retries.append(batch)
        self.retry_count += len(batch.requests)

    def retry_apart(self, batch: Batch) -> None:
        """Each request runs alone, so that only the one at fault fails."""
        for request in batch.requests:
            self.retry(self._alone(request), _NOTHING)

    def _require_room(self, request: Request) -> None:
        depth, max_size = self.depth, self._config.policy(request.level).max_size
        if depth >= max_size and (self._config.priority_levels or 1) > 1:
            depth = sum(each.level == request.level for each in chain(*self._lines.values()))
        if depth >= max_size:
            raise queue_full(max_size)
        if self.depth and self._waiting_bytes + request.size_bytes > self._max_bytes:
            raise queue_full(self._max_bytes, "bytes")

    def _put_back(self, requests: Iterable[Request]) -> None:
        for request in reversed([*requests]):
            insort_left(
                self._lines.setdefault(request.fit.key, deque()), request, key=Request.place
            )
            self.depth += 1
            self._waiting_bytes += request.size_bytes

    def _preferred_part(self, batch: Batch) -> Batch | None:
        """Its longest start that has a preferred size, which needn't wait."""
        totals = list(accumulate(request.fit.rows for request in batch.requests))
        for count in range(len(totals), 0, -1):
            if totals[count - 1] in self._preferred_rows:
                part = self._merged(deque(batch.requests[:count]))
                part.due_ns = 0
                return part
        return None

    def _remove(self, request: Request) -> None:
        line = self._lines[request.fit.key]
        line.remove(request)
        self.depth -= 1
        self._waiting_bytes -= request.size_bytes
        if not line:
            del self._lines[request.fit.key]

    def _alone(self, request: Request) -> Batch:
        profile = self._choose_profile(request.fit.shapes)
        assert profile is not None, "a request that fits no profile is never queued"
        return Batch([request], request.fit.shapes, request.fit.rows, profile)

    def _merged(self, line: deque[Request]) -> Batch:
        first = line[0]
        requests: list[Request] = []
        rows = 0
        for request in line:
            if requests and rows + request.fit.rows > first.fit.max_rows:
                break
            requests.append(request)
            rows += request.fit.rows
        is_full = rows >= first.fit.max_rows or len(requests) < len(line)
        due_ns = 0
        if self._max_delay_ns and not is_full:
            due_ns = min(request.arrived_ns for request in requests) + self._max_delay_ns

        # Profiles may leave gaps between their row counts. The first request alone always fits.
        while (
            profile := self._choose_profile(shapes := with_rows(first.fit.shapes, rows))
        ) is None:
            rows -= requests.pop().fit.rows
        return Batch(requests, shapes, rows, profile, due_ns)

"""The dynamic batcher: one model's waiting requests, and the batches that they form."""

from bisect import bisect_left, insort, insort_left
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, takewhile
from typing import NamedTuple

from trtserve.backends.contract import Need
from trtserve.compiler.validation import with_rows
from trtserve.config.queue import BatchingConfig, QueueConfig
from trtserve.scheduler.patience import LEAST_WAIT_NS, Patience
from trtserve.scheduler.requests import Batch, Request, queue_full
from trtserve.spec.costs import RunCost
from trtserve.spec.tensors import InputShapes

_NEAR_LENGTHS = 32  # that are weighed for one batch, which bounds the time that takes
# By a line's key: the lines that it pays to pad together, itself among them; the longest last.
_Groups = dict[Hashable, list[deque[Request]]]


ChooseProfile = Callable[[InputShapes], int | None]


class DynamicBatcher:
    """Groups requests by shape, priority and cost. It has no clock, thread or device."""

    def __init__(
        self,
        config: QueueConfig,
        batching: BatchingConfig,
        choose_profile: ChooseProfile,
    ) -> None:
        # The limits are on those that wait to start. A retry has the place of the run that it was.
        self.depth = 0
        self.taken_places = 0  # without further slices, which have the place of their first
        self.retry_count = 0
        self.expired_ns = 0  # when a request last timed out here. Any thread may set it.
        self.run_ns = 0  # how long its model's last run took
        self._waiting_bytes = 0
        self._config = config
        self._least_max_size = min(config.policy(x).max_size for x in (0, *config.by_priority))
        self._max_bytes = config.max_bytes
        self._max_delay_ns = batching.max_delay_ns
        self._preferred_rows = frozenset(batching.preferred_sizes)
        self._choose_profile = choose_profile
        self._lines: dict[Hashable, deque[Request]] = {}  # by Fit.key, each in order; none is empty
        self._retries: list[Batch] = []
        self._patience: dict[int, Patience] = {}  # by level, while callers are leaving
        self._deferred: dict[Request, None] = {}  # that those have made late, the oldest first

    def __bool__(self) -> bool:
        return bool(self._lines or self._retries)

    def add(self, request: Request, *, is_accepted: bool = False) -> None:
        if request.needed_bytes:
            self.retry(self._batch_of([request]), request.least)
            return
        is_roomy = self._waiting_bytes + request.size_bytes <= self._max_bytes
        if not (is_accepted or (is_roomy and self.taken_places < self._least_max_size)):
            self._require_room(request)
        if (line := self._lines.get(request.fit.key)) is None:
            self._lines[request.fit.key] = deque([request])
        elif (
            (last := line[-1]).level <= request.level
            and last.arrived_ns <= request.arrived_ns
            and not (last.is_delayed or last.is_late)
        ):
            line.append(request)
        else:
            insort(line, request, key=Request.place)
        self.depth += 1
        if not request.is_continuation:
            self.taken_places += 1
            self._waiting_bytes += request.size_bytes

    def waiting(self) -> list[Request]:
        return [*chain(*self._lines.values(), *(each.requests for each in self._retries))]

    def has_room_for(self, size_bytes: int) -> bool:
        return not self.taken_places or self._waiting_bytes + size_bytes <= self._max_bytes

    def withdraw(self, request: Request) -> bool:
        """Removes a request. Returns False if it isn't waiting here."""
        if request in self._lines.get(request.fit.key, ()):
            self._remove([request])
            return True
        for batch in self._retries:
            if request in batch.requests:
                self.take(batch)
                self._put_back(each for each in batch.requests if each is not request)
                return True
        return False

    def candidates(self, merge: bool) -> Iterable[Batch]:
        """Lists what could run next: retries, then a batch for each shape, the most urgent first.

        A batch starts with its shape's oldest request, so none is passed over for a fuller batch.
        """
        if self.depth == 1 and not (self._retries or self._max_delay_ns):
            (line,) = self._lines.values()
            return [self._batch_of([line[0]])]
        return self._each_candidate(merge)

    def _each_candidate(self, merge: bool) -> Iterator[Batch]:
        yield from self._retries
        groups: _Groups = {}  # empty once it has been offered, since it can't run so
        for line in sorted(self._lines.values(), key=_urgency):
            fit = line[0].fit
            if not (merge and fit.max_rows):
                yield self._batch_of([line[0]])
                continue
            if fit.family and fit.key not in groups:
                groups |= self._groups_near(line, groups)
            if fit.family and len(group := groups[fit.key]) > 1:
                groups |= {each[0].fit.key: [] for each in group}
                others = sorted(chain(*(x for x in group if x is not line)), key=Request.place)
                yield from self._offers([*line, *others], group[-1][0].fit.max_rows)
            yield from self._offers(line, fit.max_rows)

    def note_gone(self, request: Request, now_ns: int, *, has_expired: bool) -> None:
        """Learns from a request that has been withdrawn, if it was for waiting too long."""
        if has_expired:
            self.expired_ns = now_ns
        elif request.is_abandoned and (wait_ns := now_ns - request.arrived_ns) >= LEAST_WAIT_NS:
            self._forget_stale(now_ns)
            self._patience.setdefault(request.level, Patience()).note_left(wait_ns, now_ns)

    def next_to_shed(self, batch: Batch, now_ns: int) -> Request | None:
        """Returns a request to refuse before that batch runs, since its caller would leave."""
        if not self._patience or batch in self._retries:
            return None
        self._forget_stale(now_ns)
        for request in (*islice(self._deferred, 1), *batch.requests):
            if self._will_leave(request, now_ns) and self._patience[request.level].sheds():
                return request
        return None

    def defer_late(self, batch: Batch, now_ns: int) -> bool:
        """Moves requests that have used half their time to the back, while others run out of it.

        In plain order each would start just before its timeout, or just before its caller left, and
        no answer would be in time. Returns whether the order has changed.
        """
        if not (self.expired_ns or self._patience or self._deferred) or batch in self._retries:
            return False
        if self._restore_patient(now_ns):
            return True
        waiting = [each for each in batch.requests if not each.is_late]
        leaving = [each for each in waiting if self._will_leave(each, now_ns)]
        late = [
            each
            for each in waiting
            if now_ns - self.expired_ns < each.timeout_ns < 2 * (now_ns - each.arrived_ns)
            or each in leaving
        ]
        self._move(late, is_late=True)
        self._deferred.update(dict.fromkeys(leaving))
        return bool(late)

    def is_retry(self, batch: Batch) -> bool:
        return batch in self._retries

    def first_half(self, batch: Batch) -> Batch | None:
        """Returns a batch of the first half of its requests, or None if it has only one."""
        if len(batch.requests) < 2:
            return None
        half = self._batch_of(batch.requests[: len(batch.requests) // 2])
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
            self._remove(batch.requests)

    def retry(self, batch: Batch, least: Need) -> None:
        batch.least = least
        self._retries.append(batch)
        self.retry_count += len(batch.requests)

    def retry_apart(self, batch: Batch) -> None:
        """Queues each of its requests as a batch of its own."""
        for request in batch.requests:
            self.retry(self._batch_of([request]), Need())

    def _forget_stale(self, now_ns: int) -> None:
        for level in [key for key, each in self._patience.items() if each.is_stale(now_ns)]:
            del self._patience[level]

    def _will_leave(self, request: Request, now_ns: int) -> bool:
        """Says whether it has waited about as long as those who left. It notes one who stays on."""
        patience, wait_ns = self._patience.get(request.level), now_ns - request.arrived_ns
        if patience is None or request.is_patient or request.follows_other_runs:
            return False
        if wait_ns > patience.outwaited_ns:
            request.is_patient = True
            patience.note_stayed()
            return False
        return wait_ns > self._max_delay_ns + patience.late_ns(self.run_ns)

    def _restore_patient(self, now_ns: int) -> bool:
        """Gives their places back to deferred requests whose callers have stayed after all."""
        patient = [*takewhile(lambda each: not self._will_leave(each, now_ns), self._deferred)]
        for request in patient:
            request.is_patient = True  # so that it gives way only once
        self._move(patient, is_late=False)
        return bool(patient)

    def _move(self, requests: Sequence[Request], *, is_late: bool) -> None:
        self._remove(requests)
        for request in requests:
            request.is_late = is_late
        self._put_back(requests)

    def _require_room(self, request: Request) -> None:
        depth, max_size = self.taken_places, self._config.policy(request.level).max_size
        if depth >= max_size and (self._config.priority_levels or 1) > 1:
            waiting = chain(*self._lines.values())
            depth = sum(x.level == request.level and not x.is_continuation for x in waiting)
        if depth >= max_size:
            raise queue_full(max_size)
        if not self.has_room_for(request.size_bytes):
            raise queue_full(self._max_bytes, "bytes")

    def _put_back(self, requests: Iterable[Request]) -> None:
        for request in reversed([*requests]):
            insort_left(
                self._lines.setdefault(request.fit.key, deque()), request, key=Request.place
            )
            self.depth += 1
            if not request.is_continuation:
                self.taken_places += 1
                self._waiting_bytes += request.size_bytes

    def _preferred_part(self, batch: Batch) -> Batch | None:
        """Returns the start of a batch that needn't wait for more requests, by Triton's rule.

        That is the longest of a preferred size. With none, once the largest preferred size has been
        passed, it is as many as stay within that size, and one at least.
        """
        totals = list(accumulate(request.fit.rows for request in batch.requests))
        for count in range(len(totals), 0, -1):
            if totals[count - 1] in self._preferred_rows:
                return self._batch_of(batch.requests[:count])
        if totals[-1] > (largest := max(self._preferred_rows)):
            return self._batch_of(batch.requests[: max(bisect_left(totals, largest), 1)])
        return None

    def _remove(self, requests: Sequence[Request]) -> None:
        self.depth -= len(requests)
        key: Hashable = None
        for request in requests:
            if request.fit.key is not key:  # hashing it is slow, and most share one
                key, line = request.fit.key, self._lines[request.fit.key]
            line.remove(request)
            if request.is_late:
                self._deferred.pop(request, None)
            if not request.is_continuation:
                self.taken_places -= 1
                self._waiting_bytes -= request.size_bytes
            if not line:
                del self._lines[key]

    def _groups_near(self, line: deque[Request], placed: Container[Hashable]) -> _Groups:
        """Groups this line and those of the nearest lengths that aren't yet in a group."""
        family, free = line[0].fit.family, (x for k, x in self._lines.items() if k not in placed)
        lines = sorted((x for x in free if x[0].fit.family == family), key=_length)
        place = bisect_left(lines, _length(line), key=_length)
        start = max(min(place - _NEAR_LENGTHS // 2, len(lines) - _NEAR_LENGTHS), 0)
        lines = lines[start : start + _NEAR_LENGTHS]
        waiting = [
            Waiting(sum(each.fit.rows for each in own), fit.max_rows, fit.cost)
            for own in lines
            if (fit := own[0].fit).cost
        ]
        groups = (lines[each.start : each.stop] for each in cheapest_groups(waiting))
        return {each[0].fit.key: group for group in groups for each in group}

    def _offers(self, waiting: Sequence[Request], max_rows: int) -> Iterator[Batch]:
        """Yields a batch of as many as one run takes. If it must wait, also one that needn't."""
        requests: list[Request] = []
        rows, is_late = 0, waiting[0].is_late
        for request in waiting:
            if requests and (rows + request.fit.rows > max_rows or request.is_late > is_late):
                break
            requests.append(request)
            rows += request.fit.rows
        waits = self._max_delay_ns and rows < max_rows and len(requests) == len(waiting)
        due_ns = min(each.arrived_ns for each in requests) + self._max_delay_ns if waits else 0
        batch = self._batch_of(requests)
        batch.due_ns = due_ns
        yield batch
        if due_ns and self._preferred_rows and (part := self._preferred_part(batch)):
            yield part

    def _batch_of(self, requests: list[Request]) -> Batch:
        """Makes a batch of as many of them as a profile takes. The first alone always fits."""
        fit = requests[0].fit
        while len(requests) > 1:
            rows, longest = sum([each.fit.rows for each in requests]), fit
            if fit.family:
                longest = max((each.fit for each in requests), key=lambda each: each.run_length)
            profile = self._choose_profile(shapes := with_rows(longest.shapes, rows))
            if profile is not None:
                return Batch(requests, shapes, rows, profile, longest.run_length)
            requests.pop()
        profile = self._choose_profile(fit.shapes)
        assert profile is not None, "a request that fits no profile is never queued"
        return Batch(requests, fit.shapes, fit.rows, profile, fit.run_length)


def _urgency(line: deque[Request]) -> tuple[int, bool, int]:
    return line[0].place()


def _length(line: deque[Request]) -> int:
    return line[0].fit.run_length


class Waiting(NamedTuple):
    """A summary of the waiting requests that have one length."""

    rows: int
    max_rows: int  # in one run of that length
    cost: RunCost


def cheapest_groups(lengths: Sequence[Waiting]) -> list[range]:
    """Divides lengths, shortest first, into the groups that take least time when padded together.

    Padding saves a run's fixed cost, and adds to each row's. Judging each pair alone wouldn't do:
    thirty short requests may each be cheaper beside a long one than alone, yet cheapest together.
    """
    totals_ns, starts = [0.0], []  # for each count of lengths: its cost, and its last group
    for end, (_, max_rows, (fixed_ns, row_ns)) in enumerate(lengths):
        best_ns, best_start, rows = float("inf"), end, 0
        for start in range(end, -1, -1):
            own = lengths[start]
            if own.rows * (row_ns - own.cost.row_ns) > own.cost.fixed_ns * _runs(own.rows, own):
                break  # its padding costs more than runs of its own would
            rows += own.rows
            total_ns = totals_ns[start] + -(-rows // max_rows) * fixed_ns + rows * row_ns
            if total_ns < best_ns:
                best_ns, best_start = total_ns, start
        totals_ns.append(best_ns)
        starts.append(best_start)
    groups, end = [], len(lengths)
    while end:
        groups.append(range(starts[end - 1], end))
        end = starts[end - 1]
    return groups


def _runs(rows: int, length: Waiting) -> int:
    return -(-rows // length.max_rows)

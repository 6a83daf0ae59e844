"""What the person on call must be able to look up: loads, evictions, refusals and restarts.

Like the log, to which each is also written, the journal belongs to the process, and any thread may
add to it. A message may name models, tensors and sizes, and never a request's values or ids.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

logger = logging.getLogger(__name__)

MAX_PER_KIND = 64  # so that a storm of one kind pushes out no other
MERGE_S = 60.0
_MAX_MESSAGE_CHARACTERS = 2000  # the log has the whole


class Kind(StrEnum):
    LOAD = "load"
    LOAD_FAILURE = "load_failure"
    UNLOAD = "unload"
    EVICTION = "eviction"
    REFUSAL = "refusal"  # for want of device memory
    SHEDDING = "shedding"
    REBUILD = "rebuild"
    RESTART = "restart"
    SIGNATURE_CHANGE = "signature_change"


_LEVELS = {
    Kind.LOAD_FAILURE: logging.ERROR,
    Kind.RESTART: logging.ERROR,
    Kind.REFUSAL: logging.WARNING,
    Kind.SHEDDING: logging.WARNING,
    Kind.SIGNATURE_CHANGE: logging.WARNING,
}
_AT_CALLERS_RATE = frozenset({Kind.REFUSAL, Kind.SHEDDING})


@dataclass(kw_only=True)
class Event:
    time: float  # Unix time, like `last_time`
    kind: Kind
    model: str | None  # None: it is about the server
    message: str
    bytes: int | None = None  # that were taken, given back or asked for
    device: str | None = None
    for_model: str | None = None  # for whose sake
    count: int = 1
    last_time: float | None = None  # of its last repeat


class Journal:
    """Keeps the latest events of each kind."""

    def __init__(self) -> None:
        self.on_new: Callable[[], None] = lambda: None  # called on the thread that has added it
        self._by_kind: dict[Kind, dict[tuple[float, str | None], Event]] = {x: {} for x in Kind}
        self._open: dict[tuple[Kind, str | None], Event] = {}  # in which repeats are counted
        self._changed: dict[int, Event] = {}  # by id, of those that are kept
        self._lock = threading.Lock()

    def count_repeat(self, kind: Kind, model: str | None) -> bool:
        """Counts it in a recent event of that kind and model. Returns False if there is none."""
        now_s = time.time()
        with self._lock:
            event = self._open.get((kind, model))
            if event is None or not 0 <= now_s - event.time < MERGE_S:
                return False
            event.count, event.last_time = event.count + 1, now_s
            self._changed[id(event)] = event
            return True

    def add(self, event: Event) -> None:
        with self._lock:
            self._keep(event)
            self._changed[id(event)] = event
            if event.kind in _AT_CALLERS_RATE:
                self._open[event.kind, event.model] = event
        self.on_new()

    def events(self) -> list[Event]:
        """Returns copies, the oldest first."""
        with self._lock:
            kept = [replace(x) for each in self._by_kind.values() for x in each.values()]
        return sorted(kept, key=lambda each: each.time)

    def take_changed(self) -> list[Event]:
        """Returns what is new or has been repeated since the last call, for another process."""
        with self._lock:
            changed, self._changed = self._changed, {}
            return [replace(each) for each in changed.values()]

    def adopt(self, events: Iterable[Event]) -> None:
        """Takes in what another process's `take_changed` has given."""
        with self._lock:
            for each in events:
                self._keep(each)

    def _keep(self, event: Event) -> None:
        kept = self._by_kind[event.kind]
        kept[event.time, event.model] = event
        if len(kept) > MAX_PER_KIND:
            oldest = kept.pop(next(iter(kept)))
            self._changed.pop(id(oldest), None)
            if self._open.get((oldest.kind, oldest.model)) is oldest:
                del self._open[oldest.kind, oldest.model]


journal = Journal()


def record(
    kind: Kind,
    model: str | None,
    message: str,
    *,
    size_bytes: int | None = None,
    device: str | None = None,
    for_model: str | None = None,
    level: int | None = None,
) -> None:
    """Adds an event to the journal and the log. A repeat that callers cause is only counted."""
    if kind in _AT_CALLERS_RATE and journal.count_repeat(kind, model):
        return
    event = Event(
        time=time.time(),
        kind=kind,
        model=model,
        message=message[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode(),
        bytes=size_bytes,
        device=device,
        for_model=for_model,
    )
    journal.add(event)
    facts = {"model": model, "bytes": size_bytes, "device": device, "for_model": for_model}
    fields = {"event": {"kind": kind} | {key: x for key, x in facts.items() if x is not None}}
    logger.log(level or _LEVELS.get(kind, logging.INFO), "%s", message, extra={"fields": fields})

"""A model's name: the versions that serve under it, and the requests that wait for them."""

import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

from trtserve.errors import NotFoundError, TrtserveError, UnavailableError
from trtserve.executor.executor import Device
from trtserve.executor.instance import Model
from trtserve.executor.replies import reply
from trtserve.protocol.json_data import show
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.prepared import Prepared
from trtserve.repository.text.model import TextModel
from trtserve.scheduler.requests import Request, queue_full
from trtserve.scheduler.stats import ModelStats

# A broken model under traffic would otherwise keep the loader busy, and evict others for nothing.
RETRY_AFTER_FAILURE_S = 5.0
# Triton words its refusal of a version differently if it once served it.
_MAX_FORMER_VERSIONS = 64
_MAX_FORMER_STATS = 2

# For each device that it is on, its versions.
Copies = dict[Device, dict[str, Model]]


class State(StrEnum):
    """Triton's words."""

    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"


class Entry:
    """Its versions and its replicas load and unload together.

    Only the loader's thread changes what is loaded, and it replaces each dict whole, so any thread
    reads them. A model leaves `copies` before it stops taking requests. The lock guards the
    handover of waiting requests, and is taken before the device's.
    """

    def __init__(self, name: str, *, loads_on_demand: bool) -> None:
        self.name = name
        self.sources: dict[str, ModelSource] = {}  # by version, the highest last, like the rest
        # By the device's name too: GPUs of one model share what is compiled and measured.
        self.prepared: dict[tuple[str, str], Prepared] = {}
        self.copies: Copies = {}
        self.text: TextModel | None = None  # of its highest version, while that is loaded
        self.stats: dict[str, ModelStats] = {}  # of a few former versions too
        self.state: State | None = None  # None: it has never been loaded
        self.reason = ""
        self.has_failed = False  # its last load, which the reason is then about
        self.ignored: list[str] = []  # the fields of its Triton config that the log has named
        self.loads_on_demand = loads_on_demand  # an unload call turns this off, until a load call
        self.is_swapping = False
        self.is_unloading = False
        self.failed_at_s: float | None = None  # its last load, on the monotonic clock
        self._highest: ModelSource | None = None
        self._former_versions: tuple[str, ...] = ()  # the most recent last
        self._waiting: dict[Request, None] = {}
        self._has_told_loader = False
        self._lock = threading.Lock()

    @property
    def models(self) -> list[Model]:
        """All that are loaded."""
        return [model for versions in self.copies.values() for model in versions.values()]

    def loaded(self, version: str | None) -> Model | None:
        """Of that version, or the highest, the replica with the least work."""
        best = None
        for versions in self.copies.values():
            model = next(reversed(versions.values())) if version is None else versions.get(version)
            if best is None or (model and model.in_flight < best.in_flight):
                best = model
        return best

    def has_replaced(self, text: TextModel) -> bool:
        """Whether what serves is no longer the model that this belongs to."""
        with self._lock:
            return bool(self.copies) and self.text is not text

    def any_prepared(self, version: str) -> Prepared | None:
        """The one that serves, if it is loaded."""
        names = [device.info.name for device in self.copies] + [name for name, _ in self.prepared]
        return next(filter(None, (self.prepared.get((name, version)) for name in names)), None)

    @property
    def waiting(self) -> list[Request]:
        with self._lock:
            return list(self._waiting)

    def queue_depths(self) -> Counter[str]:
        """By version: the requests that wait for a stream or a load."""
        depths = Counter(each.version or max(self.sources, key=int) for each in self.waiting)
        for model in self.models:
            depths[model.version] += model.queue.depth
        return depths

    def set_sources(self, sources: Sequence[ModelSource]) -> None:
        self.add_stats(sources)
        by_version = {each.version: each for each in sources}
        former = (x for x in (*self._former_versions, *self.sources) if x not in by_version)
        self._former_versions = tuple(former)[-_MAX_FORMER_VERSIONS:]
        self.sources = by_version
        self._highest = sources[-1] if sources else None

    def add_stats(self, sources: Sequence[ModelSource]) -> None:
        stats = {each.version: ModelStats() for each in sources} | self.stats
        self.stats = dict(sorted(stats.items(), key=lambda item: int(item[0])))

    def drop_former(self, latest: Sequence[ModelSource]) -> None:
        """Drops the counts of versions and profiles that it no longer has, after a load.

        `latest` is what that load was of. The highest few versions that are still in the model's
        folder keep theirs, for a rollback.
        """
        current = {*self.sources, *(each.version for each in latest)}
        stored = [x for x in self.stats if x in latest[0].stored_versions and x not in current]
        kept = current.union(stored[-_MAX_FORMER_STATS:])
        self.stats = {version: each for version, each in self.stats.items() if version in kept}
        for model in self.models:
            profiles, runs = {(x.name, x.strategy) for x in model.profiles}, model.stats.runs
            for key in list(runs):
                if key[0] == model.device.info.id and key[1:] not in profiles:
                    del runs[key]

    def stats_of(self, version: str) -> ModelStats:
        """Returns a version's counts, or zeros if the loader has just dropped that version."""
        return self.stats.get(version) or ModelStats()

    def source(self, version: str | None) -> ModelSource:
        """The statuses and words here and below are Triton's, which clients match on."""
        if version is None and self._highest:
            return self._highest
        sources = self.sources
        if not sources or version is None:
            raise self._not_ready(None, self.reason)
        if version in sources:
            return sources[version]
        only = f"only version {', '.join(sources)}"
        if version in self._former_versions:
            raise self._not_ready(version, f"there is now {only}")
        shown = version if re.fullmatch(r"-?[0-9]{1,20}", version) else show(version)
        raise NotFoundError(
            f"Request for unknown model: '{self.name}' version {shown} is not found, {only}"
        )

    def require_available(self, version: str | None) -> None:
        """That it takes a new request."""
        if self.is_unloading:
            raise self._not_ready(version, "it is being unloaded")
        if not self.copies:
            self.require_loadable(version)

    def require_loadable(self, version: str | None) -> None:
        """That it is loaded, or that a request may wait until it is."""
        if self.copies or self.is_swapping:
            return
        if self.loads_on_demand:
            failed_at_s = self.failed_at_s
            if failed_at_s is None or time.monotonic() - failed_at_s > RETRY_AFTER_FAILURE_S:
                return
            raise self.load_failure()
        raise self._not_ready(version, self.reason or "it isn't loaded")

    def load_failure(self) -> UnavailableError:
        return UnavailableError(f"'{self.name}' failed to load: {self.reason}")

    def submit(self, request: Request, is_alone: bool = False) -> bool:
        """Queues it, or lets it wait for a load. True: the loader must now be told."""
        model = None if self.is_unloading else self.loaded(request.version)
        if model and model.device.submit(model, request, is_alone=is_alone):
            return False
        with self._lock:
            self.require_available(request.version)
            if self._try_submit(request):
                return False
            queue, waiting = self.source(request.version).config.queue, self._waiting
            if len(waiting) >= queue.max_size:
                raise queue_full(queue.max_size)
            if waiting and sum(x.size_bytes for x in (request, *waiting)) > queue.max_bytes:
                raise queue_full(queue.max_bytes, "bytes")
            return self._add_waiting(request)

    def take_back(self, request: Request) -> bool:
        """An accepted request, for which the loader has to make room. It returns as `submit`."""
        with self._lock:
            return not request.is_abandoned and self._add_waiting(request)

    def attend(self) -> bool:
        """The loader has come. Returns whether anyone still waits."""
        with self._lock:
            self._has_told_loader = False
            return bool(self._waiting)

    def withdraw(self, request: Request) -> bool:
        """False if it is running, or has been answered."""
        with self._lock:
            if request in self._waiting:
                del self._waiting[request]
                return True
            return request.model is not None and request.model.device.withdraw(
                request.model, request
            )

    def abandon(self, request: Request) -> None:
        """If it is running, that run is its last."""
        request.is_abandoned = True
        self.withdraw(request)

    def require_room(self, version: str | None, size_bytes: int = 0) -> None:
        """A first look, before a large body is read. Only queueing it can tell for sure."""
        queue, model = self.source(version).config.queue, self.loaded(version)
        if model and (queue.priority_levels or 1) == 1:
            max_size = queue.policy(1).max_size
            if model.queue.depth >= max_size:
                raise queue_full(max_size)
        if model and not model.queue.has_room_for(size_bytes):
            raise queue_full(queue.max_bytes, "bytes")

    def delay(self, request: Request) -> None:
        with self._lock:
            if request.model is None:
                request.is_delayed = True
            else:
                request.model.device.delay(request.model, request)

    def publish(
        self, copies: Copies, sources: Sequence[ModelSource], text: TextModel | None
    ) -> None:
        """The waiting requests go straight to the queues, so no eviction can come between."""
        with self._lock:
            self.copies, self.state, self.failed_at_s = copies, State.READY, None
            self.text = text
            self.set_sources(sources)
            waiting, self._waiting = self._waiting, {}
            for request in sorted(waiting, key=Request.place):  # a stream may start each at once
                try:
                    self.source(request.version)
                    is_queued = self._try_submit(request, is_accepted=True)
                    assert is_queued, "a model takes requests for as long as it is published"
                except TrtserveError as error:
                    reply([request], [error.with_traceback(None)])

    def unpublish(self) -> list[Model]:
        with self._lock:
            models, self.copies, self.text = self.models, {}, None
        return models

    def fail_waiting(self, error: TrtserveError) -> None:
        with self._lock:
            waiting, self._waiting, self._has_told_loader = self._waiting, {}, False
        for request in waiting:
            reply([request], [error])

    def _not_ready(self, version: str | None, why: str) -> TrtserveError:
        lead = f"Request for unknown model: '{self.name}'"
        if version is None:
            return NotFoundError(f"{lead} has no available versions: {why}")
        return UnavailableError(f"{lead} version {version} is not at ready state: {why}")

    def _add_waiting(self, request: Request) -> bool:
        self._waiting[request] = None
        has_told, self._has_told_loader = self._has_told_loader, True
        return not has_told

    def _try_submit(self, request: Request, *, is_accepted: bool = False) -> bool:
        model = self.loaded(request.version)
        return model is not None and model.device.submit(model, request, is_accepted=is_accepted)

"""A servable: a model's name, with its versions, its state, and the requests that wait for it."""

import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from trtserve.errors import NotFoundError, TrtserveError, UnavailableError
from trtserve.executor.declared import DeclaredInstance, EnsembleInstance
from trtserve.executor.executor import DeviceExecutor, Queues, Respond
from trtserve.executor.instance import ModelInstance
from trtserve.executor.stats import ModelStats
from trtserve.protocol.json_data import show
from trtserve.repository.artifact import Artifact
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.signatures import Signatures, signature_of
from trtserve.repository.text.model import TextModel
from trtserve.scheduler.requests import Request, queue_full
from trtserve.scheduler.sequences import SequenceBatcher, as_chunk
from trtserve.spec.messages import Response
from trtserve.spec.traffic import ShapeHistogram
from trtserve.tuner.automatic import AutoModel

# A broken model under traffic would otherwise be loaded over and over, evicting others.
RETRY_AFTER_FAILURE_S = 5.0
# Triton words its refusal of a version differently if it once served it.
_MAX_FORMER_VERSIONS = 64
_MAX_FORMER_STATS = 2

Instance = ModelInstance | DeclaredInstance
# For each device that it is on, its instances by version.
Copies = dict[DeviceExecutor, dict[str, Instance]]
# By the device's name and the version: GPUs of one model share what is compiled and measured.
Artifacts = dict[tuple[str, str], Artifact]


class Loaded(NamedTuple):
    """A load that has succeeded, and doesn't serve yet."""

    copies: Copies
    artifacts: Artifacts
    described: dict[str, Described]
    text: TextModel | None = None

    def close(self) -> None:
        for versions in self.copies.values():
            for instance in versions.values():
                instance.close()


class State(Enum):
    NEW = auto()  # it has never been loaded
    LOADING = auto()
    READY = auto()
    RELOADING = auto()  # the old copy serves while the new one loads
    SWAPPING = auto()  # the old copy has made way, and requests wait for the new one
    UNLOADING = auto()  # by a call. It finishes what it has accepted, and takes nothing new.
    UNLOADED = auto()  # by a call, an eviction or idleness, or a load call has failed
    FAILED = auto()  # a request's load has failed, or it no longer runs. The next try must wait.


_TRANSITIONS = {
    State.NEW: {State.LOADING, State.UNLOADED, State.FAILED},
    State.LOADING: {State.READY, State.UNLOADED, State.FAILED},
    State.READY: {State.RELOADING, State.UNLOADING, State.UNLOADED},
    State.RELOADING: {State.READY, State.SWAPPING},
    State.SWAPPING: {State.READY, State.UNLOADED},
    State.UNLOADING: {State.UNLOADED},
    State.UNLOADED: {State.LOADING, State.FAILED},
    State.FAILED: {State.LOADING, State.UNLOADED},
}


class Status(NamedTuple):
    """Where a servable stands. It is replaced whole, so any thread reads it without a lock."""

    state: State
    reason: str = ""  # for callers
    has_failed: bool = False  # its last load, which the reason is then about
    failed_s: float = -math.inf  # when it was last FAILED, on the monotonic clock

    @property
    def must_wait(self) -> bool:
        """Whether a request's load has failed too lately for another to be tried."""
        return time.monotonic() - self.failed_s <= RETRY_AFTER_FAILURE_S


class Servable:
    """One model, whose versions and replicas load and unload together.

    Its own loads and unloads come one at a time, but another model's load may evict it at any
    moment. So every change of state is made under its lock, which is taken before a device's. The
    event loop takes that lock too, so nothing slow happens under it. Each dict is replaced whole.
    """

    def __init__(
        self,
        name: str,
        devices: Mapping[str, DeviceExecutor],
        queues: Mapping[str, Queues],
        respond: Respond,
        *,
        loads_on_demand: bool,
        on_change: Callable[[str], None] = lambda _: None,  # after its state or its sources change
        status: Status = Status(State.NEW),  # noqa: B008
    ) -> None:
        self.name = name
        self.status = status
        self.is_ready = False  # its state is READY, which every request asks
        self.loads_on_demand = loads_on_demand  # an unload call turns this off, until a load call
        self.sources: dict[str, ModelSource] = {}  # by version, the highest last, like the rest
        self.artifacts: Artifacts = {}  # an engine's
        self.described: dict[str, Described] = {}  # any other model's, by version
        self.signatures: Signatures = {}  # of its last load, which an eviction doesn't forget
        self.is_only_a_step = False  # it was loaded for an ensemble, and for nothing else
        self.copies: Copies = {}  # an instance leaves these before it stops taking requests
        self.text: TextModel | None = None  # of its highest version, while that is loaded
        self.stats: dict[str, ModelStats] = {}  # of a few former versions too
        self.shapes = ShapeHistogram()  # of all versions' requests
        self.sequences: dict[str, SequenceBatcher] = {}  # by version. The core's lock guards them.
        self.ignored: list[str] = []  # the fields of its Triton config that the log has named
        self.is_coming_back = False  # a restarted core has yet to load it
        self._on_change = on_change
        self._devices = devices
        self._queues = queues
        self._respond = respond
        self._highest: ModelSource | None = None
        self._former_versions: tuple[str, ...] = ()  # the most recent last
        self._waiting: dict[Request, None] = {}  # for a load, or for room
        self._splits: set[Request] = set()  # whose senders are running their slices or steps
        self._has_asked_manager = False
        self._lock = threading.Lock()

    @property
    def instances(self) -> list[Instance]:
        return [each for versions in self.copies.values() for each in versions.values()]

    @property
    def held_bytes(self) -> int:
        """What its instances keep between runs, on all devices."""
        return sum(each.account.kept_committed.now for each in self.instances)

    @property
    def step_models(self) -> list[str]:
        """The models that it calls, if it is an ensemble."""
        return self._highest.config.step_models if self._highest else []

    @property
    def is_in_service(self) -> bool:
        """Says whether it is loaded, or a request would load it."""
        return bool(self.copies) or self.loads_on_demand

    @property
    def is_evictable(self) -> bool:
        """Whether it isn't pinned, and a request could bring it back as it is.

        A Python model's code may hold the state of its open sequences.
        """
        if self.described and any(x.limits and x.open_count for x in self.sequences.values()):
            return False
        return self.loads_on_demand and not any(x.config.pinned for x in self.sources.values())

    @property
    def is_in_hand(self) -> bool:
        """Whether its own worker is unloading or examining it, so that no other may evict it."""
        return self.status.state is State.UNLOADING or any(x.is_suspect for x in self.instances)

    @property
    def is_busy(self) -> bool:
        """Whether it has requests in hand, or is being reloaded."""
        is_reloading = self.status.state is State.RELOADING
        return is_reloading or bool(self._splits) or any(x.in_flight for x in self.instances)

    @property
    def waiting(self) -> list[Request]:
        with self._lock:
            return list(self._waiting)

    @property
    def open_count(self) -> int:
        """Counts the requests whose slices or steps are under way."""
        return len(self._splits)

    @property
    def learns_profiles(self) -> bool:
        return any(isinstance(each.compiled, AutoModel) for each in self.artifacts.values())

    def has_handed_on(self, request: Request) -> bool:
        """Says whether a request's sender is running its slices or its steps."""
        return request in self._splits

    def is_waiting(self, request: Request) -> bool:
        return request in self._waiting

    def loaded(self, version: str | None) -> Instance | None:
        """Returns the replica with the least work, of that version or of the highest."""
        best = None
        for versions in self.copies.values():
            own = next(reversed(versions.values())) if version is None else versions.get(version)
            if best is None or (own and own.in_flight < best.in_flight):
                best = own
        return best

    def loaded_text(self) -> tuple[TextModel, int] | None:
        """Returns its text model, with the revision that it belongs to, if that is loaded."""
        with self._lock:
            instance = self.loaded(None)
            return (self.text, instance.revision) if self.text and instance else None

    def artifact(self, version: str) -> Artifact | None:
        """Returns a version's artifact: the one that serves, if it is loaded."""
        artifacts = self.artifacts
        names = [device.info.name for device in self.copies] + [name for name, _ in artifacts]
        return next(filter(None, (artifacts.get((name, version)) for name in names)), None)

    def remember(self, described: Described) -> None:
        """Keeps what a reading has found of a version, unless a load has come first."""
        with self._lock:
            if not self.copies and self.sources.get(described.source.version) == described.source:
                self.described = self.described | {described.source.version: described}

    def is_current(self) -> bool:
        """Says whether the files of its last load are unchanged. It reads the disk."""
        described, artifacts = self.described.values(), self.artifacts.values()
        return all(map(Described.is_current, described)) and all(
            map(Artifact.is_current, artifacts)
        )

    def queue_depths(self) -> Counter[str]:
        """Counts the requests that wait for a stream or a load, by version."""
        depths = Counter(each.version or max(self.sources, key=int) for each in self.waiting)
        for instance in self.instances:
            depths[instance.version] += instance.queue.depth
        depths.update({version: each.held_count for version, each in self.sequences.items()})
        return depths

    def source(self, version: str | None) -> ModelSource:
        """Returns a version's source. The errors are in Triton's words, which clients match on."""
        if version is None and self._highest:
            return self._highest
        sources = self.sources
        if not sources or version is None:
            raise self._not_ready(None, self.status.reason)
        if version in sources:
            return sources[version]
        only = f"only version {', '.join(sources)}"
        if version in self._former_versions:
            raise self._not_ready(version, f"there is now {only}")
        shown = version if re.fullmatch(r"-?[0-9]{1,20}", version) else show(version)
        if shown != version:
            only += f": failed to get model version from specified version string {shown}"
        raise NotFoundError(
            f"Request for unknown model: '{self.name}' version {shown} is not found, {only}"
        )

    def set_sources(self, sources: Sequence[ModelSource]) -> None:
        self.add_stats(sources)
        by_version = {each.version: each for each in sources}
        former = (x for x in (*self._former_versions, *self.sources) if x not in by_version)
        self._former_versions = tuple(former)[-_MAX_FORMER_VERSIONS:]
        self.sources = by_version
        self._highest = sources[-1] if sources else None
        self._on_change(self.name)

    def add_stats(self, sources: Sequence[ModelSource]) -> None:
        stats = {each.version: ModelStats() for each in sources} | self.stats
        self.stats = dict(sorted(stats.items(), key=lambda item: int(item[0])))

    def stats_of(self, version: str) -> ModelStats:
        """Returns a version's counts, or zeros if a load has just dropped that version."""
        return self.stats.get(version) or ModelStats()

    def drop_former(self, latest: Sequence[ModelSource]) -> None:
        """Drops the counts of versions and profiles that it no longer has, after a load.

        `latest` is what that load was of. The highest few versions that are still in the model's
        folder keep theirs, for a rollback.
        """
        current = {*self.sources, *(each.version for each in latest)}
        stored = [x for x in self.stats if x in latest[0].stored_versions and x not in current]
        kept = current.union(stored[-_MAX_FORMER_STATS:])
        self.stats = {version: each for version, each in self.stats.items() if version in kept}
        for instance in self.instances:
            profiles, runs = {(x.name, x.strategy) for x in instance.profiles}, instance.stats.runs
            for key in list(runs):
                if key[0] == instance.device_info.id and key[1:] not in profiles:
                    del runs[key]

    # Requests

    def require_available(self, version: str | None, *, is_accepted: bool = False) -> None:
        """Raises unless it is loaded, or a request may wait until it is."""
        state, reason, _, _ = status = self.status
        if state is State.UNLOADING:
            if not (is_accepted and self.copies):
                raise self._not_ready(version, "it is being unloaded")
        elif state not in (State.READY, State.RELOADING, State.SWAPPING):
            if not self.loads_on_demand:
                raise self._not_ready(version, reason or "it isn't loaded")
            if state is State.FAILED and status.must_wait:
                raise self.load_failure()

    def load_failure(self) -> UnavailableError:
        return UnavailableError(f"'{self.name}' failed to load: {self.status.reason}")

    def require_room(self, version: str | None, size_bytes: int = 0) -> None:
        """Refuses early if its queue is full. Only queueing a request can tell for sure."""
        queue, instance = self.source(version).config.queue, self.loaded(version)
        if instance and (queue.priority_levels or 1) == 1:
            max_size = queue.policy(1).max_size
            if instance.queue.taken_places >= max_size:
                raise queue_full(max_size)
        if instance and not instance.queue.has_room_for(size_bytes):
            raise queue_full(queue.max_bytes, "bytes")

    def submit(self, request: Request, is_alone: bool = False) -> bool:
        """Queues a request, or lets it wait for a load. True: the manager must now be told."""
        # A sequence has one chunk here at a time, and its slot bounds how many do.
        is_accepted = request.is_continuation or (
            request.chunk is not None and not self.step_models
        )
        if self.is_ready and self._queue(request, is_accepted, is_alone, None):
            return False
        responses: list[Response] = []
        with self._lock:
            self.require_available(request.version, is_accepted=request.is_slice or is_accepted)
            if not self._queue(request, is_accepted, False, responses):
                if not is_accepted:
                    self._require_room_to_wait(request)
                return self._add_waiting(request)
        if responses:
            self._respond(responses)
        return False

    def take_back(self, request: Request) -> bool:
        """Lets a request wait until room has been made for it. It returns as `submit` does."""
        with self._lock:
            return not request.is_abandoned and self._add_waiting(request)

    def withdraw(self, request: Request, *, has_expired: bool = False) -> bool:
        """Takes a request out of wherever it waits. False if it is running, or is answered."""
        with self._lock:
            if request in self._waiting:
                del self._waiting[request]
                return True
            queues = self._queues.get(request.executor_id)
            return queues is not None and queues.withdraw(request, has_expired=has_expired)

    def abandon(self, request: Request) -> None:
        """Drops a request whose caller has left. If it is running, that run is its last."""
        request.is_abandoned = True
        self._splits.discard(request)
        self.withdraw(request)

    def delay(self, request: Request) -> None:
        with self._lock:
            if queues := self._queues.get(request.executor_id):
                queues.delay(request)
            else:
                request.is_delayed = True

    def flush(self) -> None:
        """Has its batches run at once from now on, without waiting to fill."""
        for device, versions in self.copies.items():
            for each in versions.values():
                device.flush(each) if isinstance(each, ModelInstance) else each.flush()

    def acknowledge(self) -> bool:
        """Notes that the manager has come for the waiting requests. Returns whether any wait."""
        with self._lock:
            self._has_asked_manager = False
            return bool(self._waiting)

    def requeue(self) -> bool:
        """Moves the waiting requests to its instances' queues. False if it isn't loaded."""
        with self._lock:
            if not self.copies:
                return False
            responses = self._queue_waiting()
        self._respond(responses)
        return True

    def fail_waiting(self, error: TrtserveError, requests: Sequence[Request] | None = None) -> None:
        """Fails those of the waiting requests, or all."""
        with self._lock:
            failed = [x for x in requests or list(self._waiting) if self._waiting.pop(x, 1) is None]
        self._respond([(each.id, error) for each in failed])

    # Changes of state

    def begin_load(self) -> list[DeviceExecutor]:
        """Notes that a load has begun. Returns the devices on which it serves meanwhile."""
        with self._lock:
            if self.copies:
                self._move(State.RELOADING, self.status.reason, self.status.has_failed)
            else:
                self._move(State.LOADING, "it is still loading")
            return list(self.copies)

    def publish(self, loaded: Loaded, sources: Sequence[ModelSource]) -> list[Instance]:
        """Puts a load into service, and returns the instances that it replaces.

        The waiting requests go straight to the new queues, so no eviction can come between.
        """
        _freed_after_the_lock = self.text, self.artifacts
        views = {version: x.view for each in loaded.copies.values() for version, x in each.items()}
        self.signatures = {version: signature_of(view) for version, view in views.items()}
        with self._lock:
            replaced = self.instances
            self.copies, self.artifacts, self.described, self.text = loaded
            self.set_sources(sources)
            self._move(State.READY)
            responses = self._queue_waiting()
        self._respond(responses)
        return replaced

    def defer_load(self, sources: Sequence[ModelSource]) -> None:
        """Has the next request load these sources, in place of whatever it has had.

        It must not be loaded. It reads the disk.
        """
        is_same = list(self.sources.values()) == list(sources) and self.is_current()
        _freed_after_the_lock = self.artifacts
        with self._lock:
            if not is_same:
                self.artifacts, self.described = {}, {}
                self.set_sources(sources)
            self.loads_on_demand = True
            if self.status.state is not State.NEW:
                self.status = self.status._replace(failed_s=-math.inf)
                self._move(State.UNLOADED, "its next request loads it")
        self.drop_former(sources)

    def note_load(
        self, failure: str | None, *, must_wait: bool = False, has_failed: bool = True
    ) -> None:
        """Notes a load that has changed nothing, because it failed or had nothing to do.

        With `must_wait`, requests are refused for a while rather than starting another. Without
        `has_failed`, the failure says nothing about the model.
        """
        with self._lock:
            if self.copies:
                self._move(State.READY, failure or "", failure is not None)
            elif failure is not None:
                if must_wait:
                    self.status = self.status._replace(failed_s=time.monotonic())
                is_failed = must_wait or self.status.must_wait
                self._move(State.FAILED if is_failed else State.UNLOADED, failure, has_failed)

    def begin_unload(self) -> bool:
        """Stops taking new requests. False if accepted ones still need it to be loaded first."""
        with self._lock:
            if not self.copies and (self._waiting or self._splits):
                return False
            self.loads_on_demand = False
            self._move(State.UNLOADING if self.copies else State.UNLOADED, "unloaded")
            return True

    def is_drained(self) -> bool:
        with self._lock:
            return not (self._waiting or self.is_busy)

    def unpublish(self, reason: str) -> list[Instance]:
        """Takes its instances out of service, and returns them for the caller to retire."""
        _freed_after_the_lock = self.text
        with self._lock:
            instances, state = self.instances, self.status.state
            if state is State.RELOADING:
                self._move(State.SWAPPING, "it is being reloaded")
            elif state is State.READY:
                self._move(State.UNLOADED, reason)
            self.copies, self.text = {}, None
        return instances

    def end_unload(self) -> None:
        with self._lock:
            self._move(State.UNLOADED, "unloaded")

    def _move(self, state: State, reason: str = "", has_failed: bool = False) -> None:
        old = self.status.state
        assert state is old or state in _TRANSITIONS[old], f"'{self.name}': {old} to {state}"
        failed_s = -math.inf if state is State.READY else self.status.failed_s
        self.status = Status(state, reason, has_failed, failed_s)
        self.is_ready = state is State.READY
        self.is_coming_back &= state is State.LOADING
        self._on_change(self.name)

    def _not_ready(self, version: str | None, why: str) -> TrtserveError:
        if self.is_coming_back:
            return UnavailableError(f"'{self.name}' is being loaded again, after a restart")
        lead = f"Request for unknown model: '{self.name}'"
        if version is None:
            return NotFoundError(f"{lead} has no available versions: {why}")
        return UnavailableError(f"{lead} version {version} is not at ready state: {why}")

    def _require_room_to_wait(self, request: Request) -> None:
        queue, waiting = self.source(request.version).config.queue, self._waiting
        if len(waiting) >= queue.max_size:
            raise queue_full(queue.max_size)
        if waiting and sum(x.size_bytes for x in (request, *waiting)) > queue.max_bytes:
            raise queue_full(queue.max_bytes, "bytes")

    def _add_waiting(self, request: Request) -> bool:
        self._waiting[request] = None
        has_asked, self._has_asked_manager = self._has_asked_manager, True
        return not has_asked

    def _queue_waiting(self) -> list[Response]:
        waiting, self._waiting = self._waiting, {}
        responses: list[Response] = []
        for request in sorted(waiting, key=Request.place):  # a stream may start each at once
            try:
                self.source(request.version)
                is_queued = self._queue(request, True, False, responses)
                assert is_queued, "an instance takes requests for as long as it is published"
            except TrtserveError as error:
                responses.append((request.id, error.with_traceback(None)))
        return responses

    def _take_chunk(self, request: Request, instance: Instance) -> Instance:
        """Adds its controls and states to a chunk, and returns the replica that is to run it."""
        chunk, view = request.chunk, instance.view
        assert chunk is not None
        if isinstance(instance, ModelInstance):
            chunk.enter(instance.lineage, "the model was reloaded")
        elif replicas := [
            x[instance.version] for x in self.copies.values() if instance.version in x
        ]:
            instance = replicas[chunk.slot // instance.declared.config.instances % len(replicas)]
        instance.fitter.check_outputs(chunk.outputs)
        request.inputs, request.outputs = as_chunk(self.name, view, chunk, request.extras)
        return instance

    def _queue(
        self, request: Request, is_accepted: bool, is_alone: bool, splits: list[Response] | None
    ) -> bool:
        """Validates a request and queues it on an instance. False if none takes it.

        One that goes back to its sender, for its slices or its steps, is noted instead, which needs
        the lock. Whoever holds that gives `splits`, and sends what is appended there afterwards.
        """
        if (instance := self.loaded(request.version)) is None:
            return False
        if request.chunk and instance.view.sequence:
            instance = self._take_chunk(request, instance)
        elif request.outputs:
            instance.fitter.check_outputs(request.outputs)
        if isinstance(instance, ModelInstance):
            request.fit = (instance.fit_slice if request.is_slice else instance.fit)(request.inputs)
            if not request.fit.piece_rows:
                device = self._devices[instance.device_info.id]
                return device.submit(instance, request, is_accepted=is_accepted, is_alone=is_alone)
        elif not isinstance(instance, EnsembleInstance):
            instance.validate(request)
            return instance.submit(request, is_accepted=is_accepted)
        if splits is None:
            return False
        if isinstance(instance, ModelInstance):
            splits.append((request.id, instance.split(request.fit, request.arrived_ns)))
        else:
            instance.validate(request)
            if len(self._splits) >= (most := instance.declared.config.queue.max_size):
                raise queue_full(most)
            splits.append((request.id, instance.steps(request)))
        self._splits.add(request)
        if request.is_abandoned:  # checked second, since `abandon` sets it first
            self._splits.discard(request)
        return True

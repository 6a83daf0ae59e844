"""The boundary between the front end and the models.

The front end hands in a request, and gets a response by its id. Everything else that it learns is a
snapshot. Only plain data crosses: no future, lock, servable or device. An import contract keeps the
front end from reaching around it.
"""

import asyncio
import importlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

from trtserve import events
from trtserve.backends.contract import Recipe
from trtserve.compiler.resolve.declared import declared_view
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.core import metadata
from trtserve.core.sequences import Sequences
from trtserve.errors import (
    DeviceLostError,
    InvalidRequestError,
    OutsideProfilesError,
    QueueTimeoutError,
    TrtserveError,
    UnavailableError,
)
from trtserve.executor.declared import DeclaredInstance
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.stats import ModelStats
from trtserve.observability.reports import Reports
from trtserve.repository.catalog import Catalog, Found
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable
from trtserve.repository.text.model import TextModel
from trtserve.scheduler.requests import Request, timed_out
from trtserve.scheduler.sequences import lost
from trtserve.spec.ensemble import Step
from trtserve.spec.messages import (
    MAX_WAIT_NS,
    Answer,
    Capacity,
    CoreRequest,
    Extras,
    Part,
    Receipt,
    Response,
    Split,
    Steps,
)
from trtserve.spec.tensors import Array
from trtserve.spec.traffic import ShapeCount
from trtserve.spec.views import View

# It is called from any thread, with whether that thread is about to sleep.
Deliver = Callable[[Sequence[Response], bool], None]


_KEEP_OPEN = frozenset({Part, Split, Steps})  # responses after which a request goes on
_receipt = lru_cache(256)(Receipt)  # few differ, and finding one is quicker than making it


class Core:
    """Runs requests on models, and describes them, all in plain data.

    Any thread may call. The methods that wait for a load are coroutines. One that the front end
    calls needs its twin in processes/remote_core.py.
    """

    is_remote = False

    def __init__(
        self,
        models: Found,
        config: ServerConfig,
        devices: Sequence[DeviceExecutor],
        catalog: Catalog | None = None,
    ) -> None:
        self.config = config
        # For the command that starts and closes it. The front end never touches it.
        self.repository = Repository(models, config, devices, self._respond, catalog)
        self._without_paths = self.repository.without_paths
        self._sequences = Sequences(
            lambda: self.repository.servables,
            config.max_total_state_bytes,
            self._enqueue_chunk,
            lambda failed: self._respond([(request.id, error) for request, error in failed]),
        )
        self.repository.python.note_taken = self._note_taken
        self.reports = Reports(self.repository)
        self.has_gpu = any(each.backend.capabilities.device_kind == "cuda" for each in devices)
        self._clients: dict[int, Deliver] = {}
        self._client_ids = itertools.count()
        self._open: dict[int, tuple[int, Servable, Request]] = {}  # by id, with the client's

    # Inference

    def connect(self, deliver: Deliver) -> int:
        """Adds a client, whose responses go to `deliver`. Returns its id."""
        self._clients[client_id := next(self._client_ids)] = deliver
        return client_id

    def disconnect(self, client_id: int) -> None:
        """Removes a client, and aborts its requests."""
        for request_id, (own_id, _, _) in self._open.copy().items():
            if own_id == client_id:
                self.abort(request_id)
        del self._clients[client_id]

    def submit(self, client_id: int, sent: CoreRequest) -> Receipt:
        """Queues a request, or raises if it is refused at once. Its response may come first."""
        repository = self.repository
        servable = repository.servables.get(sent.model) or repository.find(sent.model)
        source, timeout_ns = servable.source(sent.version), sent.timeout_ns
        level, reject_ns, delay_ns = (
            source.config.queue.terms(sent.priority) if sent.priority else source.usual_terms
        )
        if sent.is_continuation:
            timeout_ns = delay_ns = 0
        elif reject_ns:
            timeout_ns = min(timeout_ns or reject_ns, reject_ns)
        request = Request(
            sent.inputs,
            sent.arrived_ns or time.monotonic_ns(),
            sent.id,
            sent.version,
            sent.outputs,
            level,
            sent.size_bytes,
            timeout_ns,
            sent.is_slice,
            sent.is_continuation,
            sent.extras,
        )
        self._open[sent.id] = client_id, servable, request
        try:
            sequence_id = sent.extras.correlation_id
            if source.config.sequences or (
                sequence_id and self._sequences.takes(source, sequence_id)
            ):
                self._sequences.add(servable, source, request, sent.is_alone)
            else:
                if sent.model in repository.oversized.names:
                    repository.oversized.refuse_if_known(servable, source.version, request)
                self._enqueue(servable, request, sent.is_alone)
        except BaseException:
            if self._open.pop(sent.id, None) and not request.is_slice:
                _record_refusal(servable, request.inputs)
            raise
        rows, max_rows = request.fit.rows, request.fit.max_rows
        return _receipt(timeout_ns, delay_ns, rows / max_rows if 0 < rows < max_rows else 1.0)

    def abort(
        self, request_id: int, error: TrtserveError | None = None, *, is_done: bool = False
    ) -> None:
        """Drops a request, which then gets no response. If it is running, that run is its last.

        For one that its sender has carried on, `is_done` or the `error` says how that has ended.
        """
        if found := self._open.pop(request_id, None):
            _, servable, request = found
            if not request.is_slice:  # one that went on in slices or steps ends here too
                servable.shapes.record(request.inputs, not servable.has_handed_on(request))
            servable.abandon(request)
            self.repository.rebuilds.withdraw(servable, request)
            if request.sequences is not None:
                self._sequences.end(servable, request, None if is_done else lost(error))

    def has_sequences(self, name: str) -> bool:
        """Says whether losing a chunk to a model may matter."""
        servable = self.repository.servables.get(name)
        return servable is not None and (
            bool(servable.sequences)
            or any(
                x.config.sequences or self._sequences.has_stateful_steps(x)
                for x in servable.sources.values()
            )
        )

    def lose_chunk(
        self, name: str, version: str | None, extras: Extras, error: TrtserveError | None
    ) -> None:
        """Ends a sequence whose chunk has failed outside the core. No `error`: its caller left."""
        if servable := self.repository.servables.get(name):
            self._sequences.lose(
                servable, version, extras.correlation_id, extras.owner, lost(error)
            )

    def expire(self, request_id: int) -> bool:
        """Fails a request whose timeout has passed. False if it runs, and may yet wait again."""
        if (found := self._open.get(request_id)) is None:
            return True
        _, servable, request = found
        is_held = self.repository.rebuilds.withdraw(servable, request)
        if request.sequences is not None and request.chunk is None:
            # Its turn may be coming on another thread, and it must not run then.
            is_held = request.is_abandoned = True
        if is_waiting := is_held or servable.withdraw(request, has_expired=True):
            self._respond([(request_id, timed_out(request))])
        return is_waiting

    def delay(self, request_id: int) -> None:
        """Puts a request behind the others of its priority."""
        if found := self._open.get(request_id):
            found[1].delay(found[2])

    def acknowledge(self, request_id: int, count: int) -> None:
        """Says that so many parts of a request's answer have been taken, so that more may come."""
        if found := self._open.get(request_id):
            self.repository.python.acknowledge(found[2].executor_id, request_id, count)

    def record_step(self, name: str, version: str, step: Step, time_ns: int) -> None:
        """Counts the time of an ensemble's step, with its wait."""
        servable = self.repository.servables.get(name)
        if servable and (
            times := servable.stats_of(version).step_ns.get((step.number, step.model))
        ):
            times.observe(time_ns)

    def record_ensemble_run(self, name: str, answer: Answer) -> None:
        if servable := self.repository.servables.get(name):
            stats = servable.stats_of(answer.version)
            stats.batch_rows.observe(answer.batch_rows)
            stats.record_batch(answer.batch_rows, 1, (0, answer.compute_ns, 0), time.time())

    def record_success(self, name: str, request_ns: int, answer: Answer) -> None:
        """Counts a call that has been answered."""
        self.record_times(name, answer.version, request_ns, answer.queue_ns, answer.compute_ns)

    def record_times(
        self, name: str, version: str, request_ns: int, queue_ns: int, compute_ns: int
    ) -> None:
        servable = self.repository.servables.get(name)
        if servable and (stats := servable.stats.get(version)):
            stats.record_success(request_ns, queue_ns, compute_ns)

    def record_failure(
        self, name: str | None, version: str, outcome: str, request_ns: int, *, was_queued: bool
    ) -> None:
        """Counts a call that has failed. With no name, it counts for an unknown model."""
        stats: ModelStats | None = self.repository.unknown_stats
        if name is not None:
            servable = self.repository.servables.get(name)
            stats = servable.stats.get(version) if servable else None
        if stats:
            stats.record_failure(outcome, request_ns, was_queued=was_queued)

    def record_shedding(self, name: str | None, cause: str) -> None:
        """Notes that a call was turned away in an overload. With no name, before it was read."""
        subject = "the server" if name is None else f"model '{name}'"
        events.record(events.Kind.SHEDDING, name, f"{subject} is turning requests away: {cause}")

    # What a request can be checked against before it is sent

    def resolve(self, name: str, version: str | None) -> tuple[str, ModelConfig]:
        """Returns the version that would serve and its config, or raises if there is none."""
        source = self.repository.find(name).source(version)
        return source.version, source.config

    def resolve_if_ready(self, name: str, version: str | None) -> tuple[str, ModelConfig] | None:
        """Returns what `resolve` does if the model serves just now, and otherwise None."""
        servable = self.repository.servables.get(name)
        if servable is None or not servable.is_ready:
            return None
        source = servable.source(version)
        return source.version, source.config

    def require_available(self, name: str, version: str | None) -> None:
        """Raises unless a model is loaded, or would load on demand."""
        self.repository.find_available(name, version)

    async def require_ready(self, name: str, version: str | None) -> None:
        """Raises unless it and its steps are available, and its own code says it is ready."""
        servable, _ = self.repository.find_available(name, version)
        instance, reason = servable.loaded(version), self.repository.why_not_serving(servable)
        if isinstance(instance, DeclaredInstance):
            reason = reason or await instance.ask_readiness()
        if reason:
            raise InvalidRequestError(
                f"model '{name}' is not ready: {self.repository.without_paths(reason)}"
            )

    def is_decoupled(self, name: str, version: str | None) -> bool:
        """Says whether a model is known to send any number of responses."""
        servable = self.repository.servables.get(name)
        instance = servable.loaded(version) if servable and servable.described else None
        return isinstance(instance, DeclaredInstance) and instance.declared.is_decoupled

    def require_room(self, name: str, version: str | None, size_bytes: int = 0) -> None:
        """Raises if a model's queue is full, so that a large body needn't be read."""
        self.repository.find(name).require_room(version, size_bytes)

    def validate(
        self, name: str, version: str | None, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> None:
        """Raises if a model that is loaded would refuse such tensors. No value is read."""
        servable = self.repository.find(name)
        if (instance := servable.loaded(version)) and not instance.view.sequence:
            try:
                instance.fitter.check_outputs(outputs)
                instance.fitter.fit(inputs)
            except InvalidRequestError as error:
                if not (isinstance(error, OutsideProfilesError) and servable.learns_profiles):
                    _record_refusal(servable, inputs)
                    raise

    def capacity(self, name: str, version: str | None) -> Capacity:
        servable = self.repository.find(name)
        instance, queue = servable.loaded(version), servable.source(version).config.queue
        devices = servable.copies or self.repository.devices
        return Capacity(
            sum(each.info.stream_count for each in devices),
            queue.policy(queue.level_of(0)).max_size,
            instance.batching.enabled if instance else None,
            (instance and instance.batching.enabled and instance.batching.max_rows) or 1,
        )

    def revision(self, name: str, version: str | None) -> int | None:
        """Returns the revision that serves now, or None if the model isn't loaded."""
        servable = self.repository.servables.get(name)
        instance = servable.loaded(version) if servable else None
        return instance.revision if instance else None

    def task_models(self) -> list[metadata.TaskModel]:
        """Lists the available models that embed, rerank or classify."""
        return list(metadata.task_models(self.repository))

    def name_under_v1(self, name: str) -> str:
        return metadata.name_under_v1(self.repository, name)

    async def view(self, name: str, version: str | None) -> View:
        """Returns a model's tensors as clients see them. It needn't be loaded."""
        servable = self.repository.find(name)
        source = servable.source(version)
        if instance := servable.loaded(source.version):
            return instance.view
        if source.config.ensemble:
            with source.locating_faults():
                return declared_view(source.config)
        if source.config.backend:
            task = self.repository.readings.describe(servable, source)
            return (await asyncio.wrap_future(task)).declaration.view
        return (await self._recipe(servable, source)).view

    async def text_model(self, name: str) -> tuple[TextModel, int] | None:
        """Returns a model's tokenizer and text settings, and their revision. It needn't be loaded.

        The wait is bounded like one in the model's queue. None if it takes no text.
        """
        repository, servable = self.repository, self.repository.find(name)
        if found := servable.loaded_text():
            return found
        _, timeout_ns, _ = servable.source(None).usual_terms
        task = repository.workers.submit(name, partial(repository.manager.text_model, servable))
        try:
            async with asyncio.timeout(min(timeout_ns, MAX_WAIT_NS) / 1e9 or None):
                return await asyncio.wrap_future(task)
        except TimeoutError:
            raise QueueTimeoutError(
                f"Request timeout expired after {timeout_ns / 1e6:g} ms, waiting for the load"
            ) from None

    # Metadata and model control

    def has_model(self, name: str) -> bool:
        return name in self.repository.servables

    async def describe(self, name: str, version: str | None) -> metadata.ModelMetadata:
        servable, source = self.repository.find_available(name, version)
        if not source.config.is_engine:
            view = await self.view(name, source.version)
            return metadata.describe_declared(servable, source, view, version)
        recipe = await self._recipe(servable, source)
        return metadata.describe_model(self.repository, servable, source, recipe, version)

    async def triton_config(self, name: str, version: str | None) -> Any:
        """Returns a model's config as Triton's message. It imports gRPC's libraries."""
        # The first time, this takes long enough to be kept off the event loop.
        await asyncio.to_thread(importlib.import_module, "trtserve.repository.triton_config")
        from trtserve.repository.triton_config import served_config

        servable, source = self.repository.find_available(name, version)
        view = await self.view(name, source.version)
        return served_config(servable, source, view, self.repository.devices)

    def shapes(self, name: str) -> list[ShapeCount]:
        """Lists the shapes of a model's requests, the most frequent first."""
        return self.repository.find(name).shapes.counts()

    def capabilities(self) -> metadata.Capabilities:
        return metadata.describe_backends(self.repository.devices)

    def index(self) -> list[metadata.IndexRow]:
        """Lists every model in the sources, loaded or not. It reads the disk."""
        return list(metadata.index_rows(self.repository))

    def require_load_calls(self) -> None:
        """Raises unless models may be loaded and unloaded by calls."""
        if self.is_stopping:
            raise UnavailableError("the server is stopping")
        if not self.config.allow_load_calls:
            raise UnavailableError(
                "explicit model load / unload is not allowed if polling is enabled, or load calls "
                "are off. Start the server with --model-control-mode=explicit, or with "
                "allow_load_calls"
            )

    async def load(
        self, name: str, triton_json: str | None, *, on_demand: bool = False
    ) -> list[str]:
        """Returns what the load has changed of the model's inputs and outputs."""
        task = self.repository.load(name, triton_json, on_demand=on_demand)
        return await asyncio.wrap_future(task)

    async def unload(self, name: str, *, with_steps: bool = False) -> None:
        await asyncio.wrap_future(self.repository.unload(name, with_steps=with_steps))

    def trim(self) -> int:
        """Gives idle pool blocks and buffers back to the devices. Returns how much that was."""
        return sum(each.trim() for each in self.repository.devices)

    # Health and stopping

    @property
    def failure(self) -> DeviceLostError | None:
        return self.repository.failure

    @property
    def why_not_ready(self) -> str | None:
        return self.repository.why_not_ready

    @property
    def is_stopping(self) -> bool:
        return self.repository.startup.is_stopping

    def begin_stop(self) -> None:
        """Fails readiness from now on. A signal handler may call it."""
        self.repository.startup.is_stopping = True

    def flush(self) -> None:
        """Has every batch run at once, since no more requests will come to fill it."""
        for servable in self.repository.servables.values():
            servable.flush()

    def cancel_loads(self) -> None:
        self.repository.cancel_loads()

    def watch_runs(self) -> None:
        """Stops overlong runs, ends idle sequences, and samples memory. Call it every 50 ms."""
        self._sequences.expire()
        self.reports.sample_if_due()
        for device in self.repository.devices:
            device.watch(self.config.run_timeout_ns, self.config.watchdog_ns)

    def public_text(self, error: TrtserveError) -> str:
        """Returns an error's message for a caller, without the server's paths.

        One about the request is left alone, or a caller could probe for paths with its own text.
        """
        if isinstance(error, InvalidRequestError) or error.is_verbatim:
            return str(error)
        return self._without_paths(str(error))

    async def _recipe(self, servable: Servable, source: ModelSource) -> Recipe:
        readings = self.repository.readings
        if artifact := servable.artifact(source.version):
            return artifact.compiled.recipe
        if recipe := await asyncio.wrap_future(readings.recipe(source)):
            return recipe
        return (await asyncio.wrap_future(readings.compile(servable, source))).compiled.recipe

    def _enqueue(self, servable: Servable, request: Request, is_alone: bool) -> None:
        try:
            if servable.submit(request, is_alone):
                self.repository.serve_waiting(servable)
        except OutsideProfilesError as error:
            self.repository.rebuilds.hold(servable, request, error)

    def _enqueue_chunk(self, servable: Servable, request: Request, is_alone: bool) -> None:
        try:
            servable.source(request.version)
        except TrtserveError as error:
            raise error.within("the sequence has ended with the version that it began on") from None
        if not request.is_abandoned:
            self._enqueue(servable, request, is_alone)

    def _note_taken(self, request_id: int) -> None:
        if found := self._open.get(request_id):
            self._sequences.end(found[1], found[2], None)

    def _respond(self, responses: Sequence[Response], is_idle: bool = False) -> None:
        """Sends each response to its client, unless its request has been aborted."""
        by_client: defaultdict[int, list[Response]] = defaultdict(list)
        for response in responses:
            if (kind := type(response[1])) is OutsideProfilesError:  # it has waited for a load
                if (refusal := self._hold(*response)) is None:
                    continue
                response = response[0], refusal
            if kind in _KEEP_OPEN:
                found = self._open.get(response[0])
            elif (found := self._open.pop(response[0], None)) and not found[2].is_slice:
                found[1].shapes.record(found[2].inputs, kind is not Answer)
                if found[2].sequences is not None:
                    outcome = cast(Answer | TrtserveError, response[1])
                    response = response[0], self._sequences.settle(found[1], found[2], outcome)
            if found:
                by_client[found[0]].append(response)
        for client_id, own in by_client.items():
            if deliver := self._clients.get(client_id):
                deliver(own, is_idle)

    def _hold(self, request_id: int, error: Any) -> TrtserveError | None:
        """Lets a request wait for a rebuild, or returns what it is to be answered with."""
        try:
            if found := self._open.get(request_id):
                self.repository.rebuilds.hold(found[1], found[2], error)
        except TrtserveError as refusal:
            return refusal.with_traceback(None)
        return None


def _record_refusal(servable: Servable, inputs: Mapping[str, Array]) -> None:
    """Counts a request that was refused at once, unless it names inputs that the model lacks."""
    instance = servable.loaded(None)
    if instance is None or inputs.keys() <= instance.view.inputs.keys():
        servable.shapes.record(inputs, True)

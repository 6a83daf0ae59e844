"""The models that the server knows, loaded or not, and the calls that change that."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from trtserve import cancellation
from trtserve.backends.contract import Recipe
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.resolve.declared import Interface
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    ConfigError,
    DeviceLostError,
    NotFoundError,
    OutOfMemoryError,
    TrtserveError,
)
from trtserve.executor.declared import DeclaredInstance
from trtserve.executor.executor import DeviceExecutor, Queues, Respond
from trtserve.executor.instance import ModelInstance
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.executor.stats import ModelStats
from trtserve.protocol.json_data import show
from trtserve.repository import recovery
from trtserve.repository.admission import Ticket
from trtserve.repository.artifact import read_recipe
from trtserve.repository.described import Described
from trtserve.repository.discovery.catalog import CALLER_ORIGIN, Catalog, Found
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.ensembles import EnsembleResolver, unknown_model
from trtserve.repository.manager import FileCheck, Manager
from trtserve.repository.oversized import OversizedRequests
from trtserve.repository.paths import PathHider
from trtserve.repository.placement import compilers_for
from trtserve.repository.polling import Poller
from trtserve.repository.servable import Servable, State, Status
from trtserve.repository.startup import Startup
from trtserve.repository.watch import QUIET_S, Reading
from trtserve.repository.workers import Workers
from trtserve.scheduler.requests import Request
from trtserve.spec.messages import MAX_WAIT_NS

logger = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_CHECKS_PER_TIMEOUT = 4
_IDLE_CHECK_LIMITS_S = (0.05, 10.0)
_MAX_REMOVED_NAMES = 4  # the index shows the last few as unloaded


class Repository:
    """Owns the servables, the threads that load them, and the build cache. Any thread may call.

    `servables` is replaced whole, so reading it needs no lock.
    """

    def __init__(
        self,
        models: Found,
        config: ServerConfig,
        devices: Sequence[DeviceExecutor],
        respond: Respond,
        catalog: Catalog | None = None,
    ) -> None:
        """Makes a servable for each model, and loads none. With no catalog, nothing is re-read."""
        self.config = config
        self.devices = devices
        self.servables: dict[str, Servable] = {}
        self.unknown_stats = ModelStats()  # requests for names and versions that aren't here
        self.startup = Startup(models, config)
        self.workers = Workers()
        self.without_paths = PathHider([config.cache_dir, *(catalog.paths if catalog else ())]).hide
        self._cache = BuildCache(config.cache_dir, config.max_cache_bytes)
        self._devices = {each.info.id: each for each in devices}
        queues: dict[str, Queues] = {**self._devices}
        self.python = PythonRuntime(respond, queues, config.run_timeout_ns)
        self.manager = Manager(
            config,
            devices,
            self._cache,
            lambda: self.servables.values(),
            self.without_paths,
            self.python,
            lambda source: EnsembleResolver(self._sources_of, self._interface).describe(source),
        )
        self.oversized = OversizedRequests(self.manager.admission)
        self._catalog = catalog
        self._new_servable = partial(
            Servable,
            devices=self._devices,
            queues=queues,
            respond=respond,
            loads_on_demand=config.load == "on-demand",
        )
        self._recovery = recovery.Recovery(self.manager, self.workers)
        self._removed_names: list[str] = []  # the most recent last
        self._readings: dict[str, tuple[ModelSource, Future[Any]]] = {}  # under way
        self._lock = threading.Lock()  # among those who add and remove names
        for name, found in models.items():
            reason = "it is still loading" if name in self.startup.models else ""
            self.servables[name] = self._new_servable(name, status=Status(State.NEW, reason))
            if not isinstance(found, ConfigError):
                self.servables[name].set_sources(found)
            elif not reason:
                logger.warning("model '%s' can't be loaded: %s", name, found)
                self.manager.record_failure(self.servables[name], found)
        self._poller = None
        if catalog and config.poll_interval_ns:
            self._poller = Poller(catalog, self._load_changed, self._remove_missing)
        for device in devices:
            device.respond, device.take_refused = respond, self._take_refused
            device.report_suspect = self._examine
        self._start_chores()

    @property
    def why_not_ready(self) -> str | None:
        if self.startup.is_stopping or self.failure:
            return "it is stopping"
        return self.startup.why_not_ready

    @property
    def is_loading(self) -> bool:
        """Whether any load or unload is under way, even one that has been left behind."""
        admission = self.manager.admission
        return self.workers.is_busy() or bool(admission.tickets or admission.leaving)

    @property
    def failure(self) -> DeviceLostError | None:
        return next((each.failure for each in self.devices if each.failure), None)

    def find(self, name: str) -> Servable:
        if (servable := self.servables.get(name)) is None:
            raise NotFoundError(f"Request for unknown model: {show(name)} is not found")
        return servable

    def find_available(self, name: str, version: str | None) -> tuple[Servable, ModelSource]:
        """Finds a model that takes requests. One that would load on demand counts as such."""
        servable = self.find(name)
        source = servable.source(version)
        servable.require_available(version)
        return servable, source

    def why_not_serving(self, servable: Servable, outer: tuple[str, ...] = ()) -> str | None:
        """Says what keeps an available model from answering: its processes, or one of its steps."""
        for each in servable.instances if servable.described else ():
            if isinstance(each, DeclaredInstance) and (reason := each.why_not_ready):
                return self.without_paths(reason)
        for name in servable.step_models if servable.name not in outer else ():
            try:
                step, _ = self.find_available(name, None)
            except TrtserveError as error:
                return f"its step '{name}' is not ready: {error}"
            if reason := self.why_not_serving(step, (*outer, servable.name)):
                return f"its step '{name}' is not ready: {reason}"
        return None

    def names(self) -> list[str]:
        """Lists all names, with those that have appeared since the start. It reads the disk."""
        return sorted({*self.servables, *(self._catalog.names() if self._catalog else ())})

    def start(self) -> Future[None]:
        """Loads the models of the start-up. Each serves as soon as it has loaded."""
        return self.workers.submit("", self._start)

    def load(self, name: str, triton_json: str | None = None) -> Future[None]:
        """Reads a model's folder again, and loads or swaps it."""
        return self.workers.submit(name, partial(self._load_by_call, name, triton_json))

    def unload(self, name: str, *, with_steps: bool = False) -> Future[None]:
        """Unloads a model. It is done when its accepted work has ended and its memory is back.

        `with_steps`: so are the models that were loaded only as its steps.
        """
        return self._submit_unload(name, partial(self._unload_by_call, name, with_steps))

    def read_recipe(self, source: ModelSource) -> Future[Recipe | None]:
        """Reads what a model's metadata needs, even while it loads. Callers share one reading."""
        compiler = compilers_for(source, [each.backend for each in self.devices])[0]
        return self._read(source, partial(read_recipe, source, compiler, self.config))

    def describe(self, servable: Servable, source: ModelSource) -> Future[Described]:
        """Finds a Python model's tensors, which may take running its code, without loading it."""

        def describe() -> Described:
            from trtserve.repository.python.loader import describe_python

            if (known := servable.described.get(source.version)) and known.source == source:
                return known
            found = describe_python(source, self.config, self.python)
            if not servable.copies:
                servable.described = servable.described | {source.version: found}
            return found

        return self._read(source, describe)

    def _read(self, source: ModelSource, read: Callable[[], T]) -> Future[T]:
        key = f"{source.name}/{source.version}"  # which is no model's name, so a worker of its own
        if (under_way := self._readings.get(key)) and under_way[0] is source:
            return under_way[1]
        reading = self.workers.submit(key, partial(self.manager.read, source.name, read))
        self._readings[key] = source, reading
        reading.add_done_callback(lambda _: self._readings.pop(key, None))
        return reading

    def serve_waiting(self, servable: Servable) -> None:
        """Has the manager see to a servable's waiting requests."""

        def serve() -> None:
            try:
                self.manager.serve_waiting(servable)
            except Exception:
                logger.exception("model '%s': its load failed", servable.name)
                failure = TrtserveError("its load failed; the server's log has the cause")
                servable.fail_waiting(failure)

        self.workers.submit(servable.name, serve)

    def cancel_loads(self) -> None:
        """Cancels every load, and all later ones, since the server is stopping."""
        self.startup.is_stopping = True
        self.manager.cancel_all("its load was cancelled, since the server is stopping")

    def close(self) -> None:
        """Unloads everything. It comes before the devices close, whose streams finish the work."""
        self.cancel_loads()
        self.python.stop_all()
        self.workers.close()
        for servable in self.servables.values():
            self.manager.admission.evict(servable, "the server has stopped")
        self.python.close()
        self._cache.close()

    def _start(self) -> None:
        def load_if_due(name: str, found: Reading, ticket: Ticket) -> None:
            with ticket:
                if self.startup.is_due(name):
                    self._load_found(name, found, ticket=ticket)

        def load(name: str, found: Reading, ticket: Ticket) -> Future[None]:
            return self.workers.submit(name, partial(load_if_due, name, found, ticket))

        self.startup.run(self.manager, lambda: self.servables, load, self._poller)
        self._cache.start_trimming()

    def _start_chores(self) -> None:
        config = self.config
        if idle_ns := min(
            filter(None, (config.idle_timeout_ns, config.device.pool_idle_timeout_ns)), default=0
        ):
            least_s, most_s = _IDLE_CHECK_LIMITS_S
            period_s = min(max(idle_ns / 1e9 / _IDLE_CHECKS_PER_TIMEOUT, least_s), most_s)
            self.workers.repeat(self._give_back_idle, period_s)
        if self._poller:
            self.workers.repeat(self.poll, min(config.poll_interval_ns, MAX_WAIT_NS) / 1e9)
        if any(each.backend.capabilities.device_kind == "cuda" for each in self.devices):
            self.workers.repeat(self._recover, recovery.PERIOD_S)

    def poll(self) -> float | None:
        """Looks for changes. After one it asks to come again soon, not after a long interval."""
        if not (self._poller and self.startup.has_ended) or self.startup.is_stopping:
            return None
        self._poller.poll()
        self.startup.note_poll(self._poller, self.servables)
        return QUIET_S if self._poller.is_waiting else None

    def _give_back_idle(self) -> None:
        if idle_ns := self.config.idle_timeout_ns:
            self.manager.unload_idle(idle_ns)
        if idle_ns := self.config.device.pool_idle_timeout_ns:
            for device in self.devices:
                device.trim_if_idle(idle_ns)

    def _recover(self) -> None:
        for device in self.devices:
            with suppress(TrtserveError):  # a lost device is found out by its next run
                device.pressure.refresh()
        self._recovery.bring_back()

    def _examine(self, instance: ModelInstance) -> None:
        device = self._devices[instance.device_info.id]
        self._recovery.examine(self.servables[instance.name], device, instance)

    def _take_refused(self, instance: ModelInstance, request: Request, error: Exception) -> bool:
        """Takes a request that doesn't fit, if an eviction or a load's end may make room for it."""
        servable, device = self.servables[instance.name], self._devices[instance.device_info.id]
        if self.config.load != "on-demand":
            if not self.is_loading:
                return False
        elif isinstance(error, OutOfMemoryError) and self.oversized.is_hopeless(
            servable, device, instance, request, error
        ):
            return False
        # It names no bytes if it is too large for the pool, which no eviction mends.
        if not 0 < request.needed_bytes <= device.budget.limit_bytes:
            return False
        if servable.take_back(request):
            self.serve_waiting(servable)
        return True

    def _known(self, name: str) -> Servable:
        is_new = name not in self.servables and self._catalog and name in self._catalog.names()
        with self._lock:
            if is_new and name not in self.servables:
                self.servables = self.servables | {name: self._new_servable(name)}
            return self.find(name)

    def _load_by_call(self, name: str, triton_json: str | None, *, is_step: bool = False) -> None:
        lead = f"failed to load {show(name)}"  # Triton's words, which clients match on
        unread = f"{lead}, failed to poll from model repository"
        try:
            found: Reading = list(self._known(name).sources.values())
            if self._catalog and not (is_step and self._has_callers_config(name)):
                found = self._catalog.read(name, triton_json)
        except NotFoundError as error:
            raise error.within(unread) from None
        except ConfigError as error:
            found, lead = error, unread
        try:
            self._load_found(name, found, rereads=True, is_step=is_step)
        except TrtserveError as error:
            raise error.within(lead) from None
        finally:
            self._forget_deleted(name)

    def _load_changed(self, name: str, found: Reading, check_files: FileCheck) -> Future[None]:
        self.manager.cancel_polled_load(name, found if isinstance(found, list) else [])
        return self.workers.submit(name, partial(self._load_found, name, found, check_files))

    def _load_found(
        self,
        name: str,
        found: Reading,
        check_files: FileCheck = None,
        ticket: Ticket | None = None,
        *,
        rereads: bool = False,
        is_step: bool = False,
    ) -> None:
        """Loads what was read of a model. A fatal failure is logged by whoever ends the server.

        `rereads`: an ensemble's steps are read again too. `is_step`: an ensemble has asked for it.
        """
        with self._lock:
            if name not in self.servables or name in self._removed_names:
                self._removed_names = [each for each in self._removed_names if each != name]
                self.servables = self.servables | {name: self._new_servable(name)}
            servable = self.servables[name]
        old_copies = servable.copies
        try:
            if isinstance(found, ConfigError):
                raise found
            if found[0].config.ensemble:
                self._load_steps(servable, found, rereads=rereads, is_at_start=bool(ticket))
            self.manager.load(servable, found, check_files, ticket)
        except TrtserveError as error:
            if not (ticket and (self.config.exit_on_error or self.startup.is_stopping)):
                logger.error("model '%s' failed to load: %s", name, str(error))
            self.manager.record_failure(servable, error)
            if ticket:
                self.startup.note_failure(name, error)
            raise
        servable.is_only_a_step = is_step and (servable.is_only_a_step or not old_copies)
        self.startup.stop_awaiting(name)
        if servable.copies is not old_copies and not (ticket or is_step):
            self._check_callers_again(name)

    # Ensembles

    def _load_steps(
        self, servable: Servable, found: list[ModelSource], *, rereads: bool, is_at_start: bool
    ) -> None:
        """Loads an ensemble's steps side by side, once it is known that they form no cycle."""

        def sources_of(name: str) -> Sequence[ModelSource]:
            if not (rereads and self._catalog and name in self._catalog.names()):
                return self._sources_of(name)
            is_kept = self._has_callers_config(name)
            return self._sources_of(name) if is_kept else self._catalog.read(name)

        def load(name: str) -> None:
            step = self._known(name)
            if rereads:
                self._load_by_call(name, None, is_step=True)
            elif is_at_start and step.status.has_failed:
                raise step.load_failure()
            elif not step.copies:
                self._load_found(name, list(step.sources.values()), is_step=True)

        def load_all() -> None:
            EnsembleResolver(sources_of).models_of(found[-1])
            names = found[-1].config.step_models
            loads = {name: self.workers.submit(name, partial(load, name)) for name in names}
            with cancellation.waiting(None):  # each has limits of its own
                for name, each in loads.items():
                    try:
                        cancellation.result_of(each)
                    except TrtserveError as error:  # in Triton's words
                        lead = f"ensemble '{servable.name}' depends on '{name}', which has failed"
                        raise error.within(lead) from None

        if not servable.sources:
            servable.set_sources(found)
        self.manager.read(servable.name, load_all)

    def _check_callers_again(self, name: str) -> None:
        """Loads anew the ensembles that serve with that model, or that polling couldn't load."""

        def load(caller: Servable) -> None:
            if caller.copies or (self._poller and caller.status.has_failed):
                is_only_a_step = caller.is_only_a_step
                self._load_found(caller.name, list(caller.sources.values()))
                caller.is_only_a_step = is_only_a_step

        for each in self.servables.values():
            if name in each.step_models:
                self.workers.submit(each.name, partial(load, each))

    def _has_callers_config(self, name: str) -> bool:
        """Says whether a model serves with a load call's config, which a reading would lose."""
        servable = self.servables.get(name)
        triton = servable.source(None).triton if servable and servable.copies else None
        return triton is not None and triton.origin == CALLER_ORIGIN

    def _sources_of(self, name: str) -> Sequence[ModelSource]:
        if (servable := self.servables.get(name)) is None or name in self._removed_names:
            raise unknown_model(name, list(self.servables))
        if not servable.sources:
            raise ConfigError(servable.status.reason or "it hasn't been loaded")
        return list(servable.sources.values())

    def _interface(self, source: ModelSource) -> Interface:
        """Returns what an ensemble must know of a step, which needn't be loaded for that."""
        servable = self.find(source.name)
        if source.config.backend:
            return cancellation.result_of(self.describe(servable, source)).interface
        if artifact := servable.artifact(source.version):
            return Interface(artifact.compiled.recipe.view)
        if recipe := cancellation.result_of(self.read_recipe(source)):
            return Interface(recipe.view)
        task = self.workers.submit(source.name, partial(self.manager.compile, servable, source))
        return Interface(cancellation.result_of(task).compiled.recipe.view)

    # Unloading

    def _submit_unload(self, name: str, operation: Callable[[], None]) -> Future[None]:
        end = self.manager.announce_unload(name)

        def unload() -> None:
            try:
                operation()
            finally:
                end()

        return self.workers.submit(name, unload)

    def _unload(self, servable: Servable) -> None:
        self._recovery.forget(servable)
        self.manager.unload(servable)
        self.startup.stop_awaiting(servable.name)

    def _unload_by_call(self, name: str, with_steps: bool) -> None:
        servable = self._known(name)
        steps = servable.step_models if with_steps and servable.copies else []
        self._unload(servable)
        self._forget_deleted(name)
        for step in filter(None, map(self.servables.get, steps)):
            callers = (x for x in self.servables.values() if step.name in x.step_models)
            if step.is_only_a_step and not any(each.copies for each in callers):
                self.unload(step.name, with_steps=True).result()

    def _remove_missing(self, name: str) -> Future[None]:
        """Unloads a model that has left its source, and drops all that is kept for it."""

        def remove() -> None:
            if (servable := self.servables.get(name)) and name not in self._removed_names:
                self._unload(servable)
                with self._lock:
                    self._forget(servable)

        return self._submit_unload(name, remove)

    def _forget_deleted(self, own_name: str) -> None:
        """Drops the models that are out of service, and that no source holds any more."""

        def is_unused(servable: Servable) -> bool:
            is_wanted = servable.copies or (servable.loads_on_demand and servable.sources)
            is_busy = servable.name != own_name and self.workers.is_busy(servable.name)
            return not (is_wanted or is_busy or servable.name in self._removed_names)

        unused = {name for name, each in self.servables.items() if is_unused(each)}
        if unused and self._catalog:
            deleted = unused.difference(self._catalog.names(), self.startup.failed)
            with self._lock:  # an operation counts as busy before it looks its servable up
                for name in sorted(deleted):
                    if (servable := self.servables.get(name)) and is_unused(servable):
                        self._forget(servable)

    def _forget(self, servable: Servable) -> None:
        name = servable.name
        servable.loads_on_demand = False  # a request that has already found it must not load it
        self._recovery.forget(servable)
        self.startup.stop_awaiting(name)
        names = [*self._removed_names, name]
        self._removed_names, forgotten = names[-_MAX_REMOVED_NAMES:], names[:-_MAX_REMOVED_NAMES]
        kept = {key: each for key, each in self.servables.items() if key not in forgotten}
        status = Status(State.UNLOADED, "unloaded")
        self.servables = kept | {
            name: self._new_servable(name, loads_on_demand=False, status=status)
        }

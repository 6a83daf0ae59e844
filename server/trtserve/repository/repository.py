"""The models that the server knows, loaded or not, and the calls that change that."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from trtserve import events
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
from trtserve.executor.executor import DeviceExecutor, Queues, Respond
from trtserve.executor.instance import ModelInstance
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.executor.stats import ModelStats
from trtserve.protocol.json_data import show
from trtserve.repository import rebuilds, recovery
from trtserve.repository.admission import Ticket
from trtserve.repository.catalog import Catalog, Found
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.ensembles import EnsembleResolver
from trtserve.repository.manager import FileCheck, Manager, record_load_failure, record_unload
from trtserve.repository.oversized import OversizedRequests
from trtserve.repository.paths import PathHider
from trtserve.repository.polling import Poller
from trtserve.repository.readings import Readings
from trtserve.repository.servable import Servable, State, Status
from trtserve.repository.signatures import changes_between
from trtserve.repository.startup import Startup
from trtserve.repository.steps import Steps
from trtserve.repository.watch import QUIET_S, Reading
from trtserve.repository.workers import Workers
from trtserve.scheduler.requests import Request
from trtserve.spec.messages import MAX_WAIT_NS

logger = logging.getLogger(__name__)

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
            self._describe_ensemble,
        )
        self.readings = Readings(config, devices, self.python, self.workers, self.manager)
        self._steps = Steps(lambda: self.servables, catalog, self.workers)
        self.oversized = OversizedRequests(self.manager.admission)
        self._catalog = catalog
        # A core that has workers sets these four, which any thread calls.
        self.on_change: Callable[[str], None] = lambda _: None  # of that model's state
        self.on_loaded: Callable[[Servable], None] = lambda _: None  # other than on demand
        self.on_reread: Callable[[Servable], None] = lambda _: None  # and left for a request
        self.on_unloaded: Callable[[str], None] = lambda _: None  # by a call
        self._held_out: set[str] = set()
        self._new_servable = partial(
            Servable,
            devices=self._devices,
            queues=queues,
            respond=respond,
            loads_on_demand=config.load == "on-demand",
            on_change=lambda name: self.on_change(name),
        )
        self._recovery = recovery.Recovery(self.manager, self.workers)
        self._respond = respond
        self.rebuilds = rebuilds.Rebuilds(
            config, self.manager, self.workers, respond, self._resubmit
        )
        self._mismatched: set[Servable] = set()  # ensembles that a step's reload has stopped
        self._removed_names: list[str] = []  # the most recent last
        self._lock = threading.Lock()  # among those who add and remove names
        for name, found in models.items():
            reason = "it is still loading" if name in self.startup.models else ""
            self.servables[name] = self._new_servable(name, status=Status(State.NEW, reason))
            if not isinstance(found, ConfigError):
                self.servables[name].set_sources(found)
            elif not reason:
                text = f"model '{name}' can't be loaded: {found}"
                events.record(events.Kind.LOAD_FAILURE, name, text, level=logging.WARNING)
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

    def why_not_serving(self, servable: Servable) -> str | None:
        reason = self._steps.why_not_serving(servable)
        return reason and self.without_paths(reason)

    def names(self) -> list[str]:
        """Lists all names, with those that have appeared since the start. It reads the disk."""
        return sorted({*self.servables, *(self._catalog.names() if self._catalog else ())})

    def hold_out(self, name: str, reason: str, *, has_failed: bool) -> None:
        """Keeps a model out of service until a call or a change loads it. It precedes `start`."""
        if servable := self.servables.get(name):
            servable.loads_on_demand = False
            servable.note_load(reason, has_failed=has_failed)
            self.startup.stop_awaiting(name)
            self._held_out.add(name)

    def start(self) -> Future[None]:
        """Loads the models of the start-up. Each serves as soon as it has loaded."""
        return self.workers.submit("", self._start)

    def load(
        self, name: str, triton_json: str | None = None, *, on_demand: bool = False
    ) -> Future[list[str]]:
        """Reads a model's folder again, and loads or swaps it. Gives its signature's changes.

        `on_demand`: where models load on demand, one that isn't loaded is left for a request.
        """
        return self.workers.submit(name, partial(self._load_by_call, name, triton_json, on_demand))

    def unload(self, name: str, *, with_steps: bool = False) -> Future[None]:
        """Unloads a model. It is done when its accepted work has ended and its memory is back.

        `with_steps`: so are the models that were loaded only as its steps.
        """
        return self._submit_unload(name, partial(self._unload_by_call, name, with_steps))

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
                    is_step = self.find(name).is_only_a_step and self.find(name).is_coming_back
                    self._load_found(name, found, ticket=ticket, is_step=is_step)

        def load(name: str, found: Reading, ticket: Ticket) -> Future[None]:
            return self.workers.submit(name, partial(load_if_due, name, found, ticket))

        if self.config.peers and self._catalog:
            self._catch_up(self._catalog)
        self.startup.run(self.manager, lambda: self.servables, load, self._poller)
        self._cache.start_trimming()

    def _catch_up(self, catalog: Catalog) -> None:
        """Takes in what a fleet's load calls may have deployed while the ports weren't yet open."""
        for name, found in catalog.read_each().items():
            known = list(self.servables[name].sources.values()) if name in self.servables else []
            if isinstance(found, list) and found != known:
                with suppress(TrtserveError):  # which has been recorded
                    self.load(name, on_demand=True).result()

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
            self.workers.repeat(
                lambda: self.rebuilds.look(self.servables.values()), rebuilds.PERIOD_S
            )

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

    def _resubmit(self, servable: Servable, request: Request) -> None:
        try:
            servable.source(request.version)
            if not request.is_abandoned and servable.submit(request):
                self.serve_waiting(servable)
        except TrtserveError as error:
            self._respond([(request.id, error.with_traceback(None))])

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

    def _load_by_call(self, name: str, triton_json: str | None, on_demand: bool) -> list[str]:
        lead = f"failed to load {show(name)}"  # Triton's words, which clients match on
        unread = f"{lead}, failed to poll from model repository"
        try:
            found: Reading = list(self._known(name).sources.values())
            found = self._catalog.read(name, triton_json) if self._catalog else found
        except NotFoundError as error:
            raise error.within(unread) from None
        except ConfigError as error:
            found, lead = error, unread
        servable = self._revived(name)
        former = servable.signatures
        try:
            if on_demand:
                self._reread(name, found)
            else:
                self._load_found(name, found, rereads=True)
        except TrtserveError as error:
            raise error.within(lead) from None
        finally:
            self._forget_deleted(name)
        return changes_between(former, servable.signatures)

    def _reread(self, name: str, found: Reading) -> None:
        """Brings a model and its steps up to date, and loads only those that are loaded already."""
        servable, config = self._revived(name), self.config
        if isinstance(found, ConfigError) or config.load != "on-demand" or config.preloads(name):
            self._load_found(name, found, rereads=True)
            return
        if found[0].config.ensemble:
            if not servable.sources:
                servable.set_sources(found)
            reread = partial(self._steps.load, found[-1], self._reread, rereads=True)
            self.manager.read(name, reread)
        if servable.copies:
            self._load_found(name, found, is_step=servable.is_only_a_step, loads_steps=False)
        else:
            servable.defer_load(found)
            self.on_reread(servable)
            self._check_callers(name)

    def _revived(self, name: str) -> Servable:
        """Returns a model's servable, which is a new one if it had gone from its source."""
        with self._lock:
            if name not in self.servables or name in self._removed_names:
                self._removed_names = [each for each in self._removed_names if each != name]
                self.servables = self.servables | {name: self._new_servable(name)}
            return self.servables[name]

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
        loads_steps: bool = True,
    ) -> None:
        """Loads what was read of a model. A fatal failure is logged by whoever ends the server.

        `rereads`: an ensemble's steps are read again too. `is_step`: an ensemble has asked for it.
        """
        servable = self._revived(name)
        old_copies = servable.copies
        try:
            if isinstance(found, ConfigError):
                raise found
            if found[0].config.ensemble and loads_steps:
                if not servable.sources:
                    servable.set_sources(found)
                load = partial(self._load_step, rereads=rereads, is_at_start=bool(ticket))
                self.manager.read(name, partial(self._steps.load, found[-1], load, rereads=rereads))
            self.manager.load(servable, found, check_files, ticket)
        except TrtserveError as error:
            if not (ticket and (self.startup.ends_with(name) or self.startup.is_stopping)):
                record_load_failure(name, error)
            self.manager.record_failure(servable, error)
            if ticket:
                self.startup.note_failure(name, error)
            raise
        servable.is_only_a_step = is_step and (servable.is_only_a_step or not old_copies)
        self.startup.stop_awaiting(name)
        self.on_loaded(servable)
        self._mismatched.discard(servable)
        if servable.copies is not old_copies and not ticket:
            self._check_callers(name)

    def _check_callers(self, name: str) -> None:
        for each in self._steps.callers_of(name):
            if not self._steps.is_awaiting(each.name):
                self.workers.submit(each.name, partial(self._check_again, each))

    def _load_step(self, name: str, found: Reading, *, rereads: bool, is_at_start: bool) -> None:
        step = self._known(name)
        if is_at_start and name in self._held_out:  # its ensembles serve again when it does
            return
        if is_at_start and step.status.has_failed:
            raise step.load_failure()
        if rereads or not step.copies:
            self._load_found(name, found, rereads=rereads, is_step=True)

    def _check_again(self, ensemble: Servable) -> None:
        """Checks an ensemble against a step that has been loaded, without loading the others.

        If they no longer match, it is out of service until they do, since its answers would be
        other than its config says.
        """
        is_wanted = ensemble in self._mismatched or (self._poller and ensemble.status.has_failed)
        if not (ensemble.copies or is_wanted):
            return
        is_only_a_step = ensemble.is_only_a_step
        try:
            self._load_found(ensemble.name, list(ensemble.sources.values()), loads_steps=False)
        except ConfigError as error:
            if ensemble.copies:
                self._mismatched.add(ensemble)
                self.manager.admission.evict(ensemble, "its steps have changed")
                record_unload(ensemble, 0, ", since its steps have changed")
                self.manager.record_failure(ensemble, error)
        ensemble.is_only_a_step = is_only_a_step

    def _describe_ensemble(self, source: ModelSource) -> Described:
        def interface_of(step: ModelSource) -> Interface:
            return self.readings.interface(self.find(step.name), step)

        return EnsembleResolver(self._steps.sources_of, interface_of).describe(source)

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
        self._mismatched.discard(servable)
        self.manager.unload(servable)
        self.startup.stop_awaiting(servable.name)

    def _unload_by_call(self, name: str, with_steps: bool) -> None:
        servable = self._known(name)
        steps = servable.step_models if with_steps and servable.copies else []
        self.on_unloaded(name)
        self._unload(servable)
        self._forget_deleted(name)
        self._drop_left_over(steps)

    def _drop_left_over(self, names: Sequence[str]) -> None:
        """Unloads steps that are no longer needed. On demand, a request still brings one back."""
        for step in map(self.find, self._steps.left_over(names)):
            if step.loads_on_demand:
                reason = "its ensemble was unloaded; its next request loads it"
                size_bytes = step.held_bytes
                evict = partial(self.manager.admission.evict, step, reason)
                self.workers.submit(step.name, evict).result()
                record_unload(step, size_bytes, " with its ensemble")
                self._drop_left_over(step.step_models)
            else:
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

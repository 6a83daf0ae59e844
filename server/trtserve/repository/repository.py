"""The models that the server knows, loaded or not, and the calls that change that."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from trtserve.backends.contract import Backend, Recipe
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    ConfigError,
    DeviceLostError,
    InvalidRequestError,
    NotFoundError,
    QueueTimeoutError,
    TrtserveError,
)
from trtserve.executor.executor import MAX_WAIT_NS, Device
from trtserve.executor.instance import Model
from trtserve.protocol.json_data import show
from trtserve.repository import recovery
from trtserve.repository.compiling import read_recipe
from trtserve.repository.discovery.catalog import Catalog, Found
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.manager import Lifecycle
from trtserve.repository.paths import PathHider
from trtserve.repository.placement import compilers_for
from trtserve.repository.polling import Poller
from trtserve.repository.servable import Entry, State
from trtserve.repository.text.model import TextModel
from trtserve.repository.timers import expire, set_timer
from trtserve.repository.watch import QUIET_S
from trtserve.repository.worker import Chore, Worker
from trtserve.scheduler.requests import Request
from trtserve.scheduler.stats import ModelStats
from trtserve.spec.tensors import Array
from trtserve.spec.views import View

logger = logging.getLogger(__name__)

_IDLE_CHECKS_PER_TIMEOUT = 4
_IDLE_CHECK_LIMITS_S = (0.05, 10.0)
_MAX_START_WAIT_S = 30.0  # for files that are being written
_START_POLL_S = 0.25
_MAX_REMOVED_NAMES = 4  # the index shows the last few as unloaded


class Repository:
    """Owns the models, the loader's thread and the build cache.

    Only that thread changes `entries`, and it replaces the dict whole, so any thread reads it.
    """

    def __init__(
        self,
        models: Found,
        config: ServerConfig,
        devices: Sequence[Device],
        catalog: Catalog | None = None,
    ) -> None:
        """Without a catalog, nothing is looked for again."""
        self.devices = devices
        self.entries: dict[str, Entry] = {}
        self.unknown_stats = ModelStats()  # requests for names and versions that aren't here
        self.config = config
        self.is_stopping = False  # any thread may set it
        self._catalog = catalog
        self._starting = {name: found for name, found in models.items() if config.preloads(name)}
        self._has_started = config.load != "all" and not config.preload
        self._failed_at_start: frozenset[str] = frozenset()
        self._unfinished_at_start: frozenset[str] = frozenset()  # whose files are being written
        self._removed_names: list[str] = []  # the most recent last
        self._cache = BuildCache(config.cache_dir, config.max_cache_bytes)
        self.without_paths = PathHider([config.cache_dir, *(catalog.paths if catalog else ())]).hide
        self._lifecycle = Lifecycle(
            config, devices, self._cache, lambda: self.entries.values(), self.without_paths
        )
        self._recovery = recovery.Recovery(self._lifecycle, lambda: self.entries.values())
        for name, found in models.items():
            entry = self.entries[name] = self._new_entry(name)
            if name in self._starting:
                entry.reason = "it is still loading"
            if not isinstance(found, ConfigError):
                entry.set_sources(found)
            elif name not in self._starting:
                logger.warning("model '%s' can't be loaded: %s", name, found)
                self._lifecycle.record_failure(entry, found)
        self._poller = None
        if catalog and config.poll_interval_ns:
            self._poller = Poller(catalog, self._load_found, self._remove)
        self._worker = Worker(self._chores())
        for device in devices:
            device.take_refused, device.report_suspect = self._take_refused, self._examine

    @property
    def why_not_ready(self) -> str | None:
        """No load after start-up changes it, except one that mends a model that had failed."""
        if self.is_stopping or self.failure:
            return "it is stopping"
        if not self._has_started:
            return "models are loading"
        needs_all = self.config.strict_readiness or self.config.exit_on_error
        if needs_all and (unfinished := self._unfinished_at_start):
            return f"model '{min(unfinished)}' waits for files that are being written"
        if self.config.strict_readiness and (failed := self._failed_at_start):
            return f"model '{min(failed)}' failed to load"
        return None

    @property
    def is_loading(self) -> bool:
        return self._worker.is_busy

    @property
    def failure(self) -> DeviceLostError | None:
        return next((each.failure for each in self.devices if each.failure), None)

    def public_text(self, error: TrtserveError) -> str:
        """One about the request is left alone: a caller could probe for paths with its own text."""
        return (
            str(error) if isinstance(error, InvalidRequestError) else self.without_paths(str(error))
        )

    def hurry(self) -> None:
        """No more requests will come, so no batch waits for company."""
        for entry in self.entries.values():
            for model in entry.models:
                model.device.hurry(model)

    def find(self, name: str) -> Entry:
        if (entry := self.entries.get(name)) is None:
            raise NotFoundError(f"Request for unknown model: {show(name)} is not found")
        return entry

    def find_available(self, name: str, version: str | None) -> tuple[Entry, ModelSource]:
        """A model that loads on demand is: clients ask about it before their first request."""
        entry = self.find(name)
        source = entry.source(version)
        entry.require_available(version)
        return entry, source

    def names(self) -> list[str]:
        """With those that have appeared in the sources since the start. It reads the disk."""
        return sorted({*self.entries, *(self._catalog.names() if self._catalog else ())})

    def infer(
        self,
        entry: Entry,
        inputs: Mapping[str, Array],
        version: str | None = None,
        outputs: Collection[str] = (),
        timeout_ns: int = 0,
        priority: int = 0,
        size_bytes: int = 0,
        is_alone: bool = False,
    ) -> Request:
        """Queues a request from the event loop, or refuses it at once.

        `timeout_ns` and the model's own both bound its wait, for a load too; 0 is none.
        `is_alone` is as for `Device.submit`.
        """
        loop, source = asyncio.get_running_loop(), entry.source(version)
        level, reject_ns, delay_ns = (
            source.config.queue.terms(priority) if priority else source.usual_terms
        )
        if reject_ns:
            timeout_ns = min(timeout_ns or reject_ns, reject_ns)
        request = Request(
            inputs,
            time.monotonic_ns(),
            loop.create_future(),
            version,
            outputs,
            level,
            False,
            size_bytes,
            timeout_ns,
        )
        if entry.submit(request, is_alone):
            self._serve_waiting(entry)
        if timeout_ns:
            set_timer(request, timeout_ns, partial(expire, entry, request))
        if delay_ns:
            set_timer(request, delay_ns, partial(entry.delay, request))
        return request

    def backend_for(self, source: ModelSource) -> Backend:
        """The first of those that could serve it."""
        return compilers_for(source, [device.backend for device in self.devices])[0]

    async def view(self, entry: Entry, source: ModelSource) -> View:
        """Of a model that needn't be loaded."""
        if model := entry.loaded(source.version):
            return model.view
        return (await self.recipe(entry, source)).view

    async def recipe(self, entry: Entry, source: ModelSource) -> Recipe:
        if prepared := entry.any_prepared(source.version):
            return prepared.compiled.recipe
        backend = self.backend_for(source)
        if recipe := await asyncio.to_thread(read_recipe, source, backend, self.config):
            return recipe
        task = self._worker.submit(partial(self._lifecycle.prepare, entry, source))
        return (await asyncio.wrap_future(task)).compiled.recipe

    async def text_model(self, entry: Entry) -> TextModel | None:
        """Of a model that needn't be loaded. The wait for it is bounded like one in its queue."""
        if text := entry.text:
            return text
        _, timeout_ns, _ = entry.source(None).usual_terms
        task = self._worker.submit(partial(self._lifecycle.text_model, entry))
        try:
            async with asyncio.timeout(min(timeout_ns, MAX_WAIT_NS) / 1e9 or None):
                return await asyncio.wrap_future(task)
        except TimeoutError:
            raise QueueTimeoutError(
                f"Request timeout expired after {timeout_ns / 1e6:g} ms, waiting for the load"
            ) from None

    def start(self) -> Future[None]:
        """Each model that loads at start-up serves as soon as it has."""
        return self._worker.submit(self._start)

    def load(self, name: str, triton_json: str | None = None) -> Future[None]:
        """Reads its folder again, and loads or swaps it."""
        return self._worker.submit(partial(self._load, name, triton_json))

    def unload(self, name: str) -> Future[None]:
        """Done when its accepted work has ended and its memory is back."""
        return self._worker.submit(partial(self._unload_by_call, name))

    def close(self) -> None:
        """Before the devices, whose streams finish the accepted work."""
        self._worker.close()
        for entry in self.entries.values():
            for model in entry.unpublish():
                model.device.retire(model)
        self._cache.close()

    def _new_entry(self, name: str) -> Entry:
        return Entry(name, loads_on_demand=self.config.load == "on-demand")

    def _start(self) -> None:
        for name, found in self._starting.items():
            if self._poller and not self._poller.take_at_start(name, found):
                self._unfinished_at_start |= {name}
                continue
            try:
                self._load_found(name, found, is_fatal=bool(self.config.exit_on_error))
            except TrtserveError as error:
                if self.config.exit_on_error or isinstance(error, DeviceLostError):
                    raise error.within(f"model '{name}'") from None
                self._failed_at_start |= {name}
        if self._unfinished_at_start:
            self._await_files()
        self._starting, self._has_started = {}, True
        self._cache.start_trimming()

    def _await_files(self) -> None:
        """Polls often for a while, and leaves the rest of the wait to the usual polls."""
        deadline_s = time.monotonic() + _MAX_START_WAIT_S
        while self._unfinished_at_start and time.monotonic() < deadline_s and not self.is_stopping:
            time.sleep(_START_POLL_S)
            self._poll_once()

    def _poll_once(self) -> None:
        assert self._poller is not None
        self._poller.poll()
        ended = {name for name in self._unfinished_at_start if not self._poller.waits_for(name)}
        entries = (self.entries[name] for name in ended if name in self.entries)
        self._failed_at_start |= {x.name for x in entries if x.sources and not x.copies}
        self._unfinished_at_start -= ended

    def _chores(self) -> list[Chore]:
        chores, config = [], self.config
        if idle_ns := min(
            filter(None, (config.idle_timeout_ns, config.device.pool_idle_timeout_ns)), default=0
        ):
            least_s, most_s = _IDLE_CHECK_LIMITS_S
            period_s = min(max(idle_ns / 1e9 / _IDLE_CHECKS_PER_TIMEOUT, least_s), most_s)
            chores.append(Chore(self._give_back_idle, period_s))
        if self._poller:
            chores.append(Chore(self._poll, min(config.poll_interval_ns, MAX_WAIT_NS) / 1e9))
        if any(each.backend.capabilities.device_kind == "cuda" for each in self.devices):
            chores.append(Chore(self._recover, recovery.PERIOD_S))
        return chores

    def _recover(self) -> None:
        for device in self.devices:
            with suppress(TrtserveError):  # a lost device is found out by its next run
                device.pressure.refresh()
        self._recovery.bring_back()

    def _examine(self, model: Model) -> None:
        self._worker.submit(partial(self._recovery.examine, self.entries[model.name], model))

    def _poll(self) -> float | None:
        """Polls, and comes again soon after a change, so that a long interval isn't spent twice."""
        if not (self._poller and self._has_started):
            return None
        self._poll_once()
        return QUIET_S if self._poller.is_waiting else None

    def _give_back_idle(self) -> None:
        if idle_ns := self.config.idle_timeout_ns:
            self._lifecycle.unload_idle(idle_ns)
        if idle_ns := self.config.device.pool_idle_timeout_ns:
            for device in self.devices:
                device.trim_if_idle(idle_ns)

    def _known(self, name: str) -> Entry:
        if name not in self.entries and self._catalog and name in self._catalog.names():
            self.entries = self.entries | {name: self._new_entry(name)}
        return self.find(name)

    def _load(self, name: str, triton_json: str | None) -> None:
        lead = f"failed to load {show(name)}"  # Triton's words, which clients match on
        unread = f"{lead}, failed to poll from model repository"
        try:
            found: list[ModelSource] | ConfigError = list(self._known(name).sources.values())
            found = self._catalog.read(name, triton_json) if self._catalog else found
        except NotFoundError as error:
            raise error.within(unread) from None
        except ConfigError as error:
            found, lead = error, unread
        try:
            self._load_found(name, found)
        except TrtserveError as error:
            raise error.within(lead) from None
        finally:
            self._remove_deleted()

    def _load_found(
        self,
        name: str,
        found: list[ModelSource] | ConfigError,
        check_files: Callable[[], None] | None = None,
        *,
        is_fatal: bool = False,
    ) -> None:
        """Loads what was read of a model. A fatal failure is logged by whoever ends the server."""
        if name not in self.entries or name in self._removed_names:
            self._removed_names = [each for each in self._removed_names if each != name]
            self.entries = self.entries | {name: self._new_entry(name)}
        try:
            if isinstance(found, ConfigError):
                raise found
            self._lifecycle.load(self.entries[name], found, check_files)
        except TrtserveError as error:
            if not is_fatal:
                logger.error("model '%s' failed to load: %s", name, str(error))
            self._lifecycle.record_failure(self.entries[name], error)
            raise
        self._stop_awaiting(name)

    def _stop_awaiting(self, name: str) -> None:
        """Readiness no longer depends on how this model fared at start-up."""
        self._failed_at_start -= {name}
        self._unfinished_at_start -= {name}

    def _unload(self, entry: Entry) -> None:
        self._recovery.forget(entry)
        self._lifecycle.unload(entry)
        self._stop_awaiting(entry.name)

    def _unload_by_call(self, name: str) -> None:
        self._unload(self._known(name))
        self._remove_deleted()

    def _remove_deleted(self) -> None:
        """Removes the models that are out of service, and that no source holds any more."""
        unused = {
            name
            for name, entry in self.entries.items()
            if not entry.copies and not (entry.loads_on_demand and entry.sources)
        }.difference(self._removed_names)
        if unused and self._catalog:
            for name in sorted(unused.difference(self._catalog.names(), self._failed_at_start)):
                self._remove(name)

    def _remove(self, name: str) -> None:
        """Unloads a model that has left its source, and drops all that is kept for it."""
        if (entry := self.entries.get(name)) is None or name in self._removed_names:
            return
        if entry.copies or entry.waiting:
            self._unload(entry)
        self._recovery.forget(entry)
        self._stop_awaiting(name)
        trace = Entry(name, loads_on_demand=False)
        trace.state, trace.reason = State.UNAVAILABLE, "unloaded"
        names = [*self._removed_names, name]
        self._removed_names, forgotten = names[-_MAX_REMOVED_NAMES:], names[:-_MAX_REMOVED_NAMES]
        kept = {key: each for key, each in self.entries.items() if key not in forgotten}
        self.entries = kept | {name: trace}
        entry.loads_on_demand = False  # a request that has already found it must not load it

    def _serve_waiting(self, entry: Entry) -> None:
        self._worker.submit(partial(self._lifecycle.serve_waiting, entry)).add_done_callback(
            partial(_fail_waiting_on_a_bug, entry)
        )

    def _take_refused(self, request: Request) -> bool:
        """On a stream's thread. An eviction, or the end of a swap, may yet make room for it."""
        assert request.model is not None
        may_get_room = self.config.load == "on-demand" or (self.is_loading and self._has_started)
        # It names no bytes if it is too large for the pool, which no eviction mends.
        if not (
            may_get_room and 0 < request.needed_bytes <= request.model.device.budget.limit_bytes
        ):
            return False
        entry = self.entries[request.model.name]
        if entry.take_back(request):
            self._serve_waiting(entry)
        return True


def _fail_waiting_on_a_bug(entry: Entry, task: Future[None]) -> None:
    if error := task.exception():
        logger.error("model '%s': its load failed", entry.name, exc_info=error)
        entry.fail_waiting(TrtserveError("its load failed; the server's log has the cause"))

"""The models that the server knows, loaded or not, and the calls that change that."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby

from trtserve.backends.contract import Backend
from trtserve.config.server import ServerConfig
from trtserve.errors import NotFoundError, QueueTimeoutError, TrtserveError
from trtserve.protocol.json_data import show
from trtserve.repository.catalog import Catalog
from trtserve.repository.compiling import read_signature
from trtserve.repository.entry import Entry
from trtserve.repository.lifecycle import Lifecycle
from trtserve.repository.placement import compilers_for
from trtserve.repository.sources import ModelSource
from trtserve.repository.worker import Worker
from trtserve.runtime.cache import BuildCache
from trtserve.scheduling.device import MAX_WAIT_NS, Device
from trtserve.scheduling.queue import Request
from trtserve.scheduling.replies import reply
from trtserve.scheduling.stats import ModelStats
from trtserve.tensors import Array, Signature

logger = logging.getLogger(__name__)

_IDLE_CHECKS_PER_TIMEOUT = 4
_IDLE_CHECK_LIMITS_S = (0.05, 10.0)


class Repository:
    """Owns the models, the loader's thread and the build cache.

    Only that thread changes `entries`, and it replaces the dict whole, so any thread reads it.
    """

    def __init__(
        self,
        sources: Sequence[ModelSource],
        config: ServerConfig,
        devices: Sequence[Device],
        catalog: Catalog | None = None,
    ) -> None:
        """Without a catalog, nothing is looked for again."""
        self.devices = devices
        self.entries: dict[str, Entry] = {}
        self.unknown_stats = ModelStats()  # requests for names and versions that aren't here
        self.is_ready = config.load != "all"
        self.config = config
        self._catalog = catalog
        for name, versions in groupby(sources, key=lambda source: source.name):
            self.entries[name] = self._new_entry(name)
            self.entries[name].set_sources(list(versions))
        self._cache = BuildCache(config.cache_dir)
        self._lifecycle = Lifecycle(config, devices, self._cache, lambda: self.entries.values())
        timeouts_ns = config.idle_timeout_ns, config.device.pool_idle_timeout_ns
        idle_ns, (least_s, most_s) = min(filter(None, timeouts_ns), default=0), _IDLE_CHECK_LIMITS_S
        period_s = min(max(idle_ns / 1e9 / _IDLE_CHECKS_PER_TIMEOUT, least_s), most_s)
        self._worker = Worker(self._give_back_idle, period_s if idle_ns else None)
        for device in devices:
            device.take_refused = self._take_refused

    @property
    def is_loading(self) -> bool:
        return self._worker.is_busy

    def find(self, name: str) -> Entry:
        if (entry := self.entries.get(name)) is None:
            raise NotFoundError(f"Request for unknown model: {show(name)} is not found")
        return entry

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
    ) -> Request:
        """Queues a request from the event loop, or refuses it at once.

        The shorter of `timeout_ns` and the model's bounds its wait, for a load too; 0 is none.
        """
        loop = asyncio.get_running_loop()
        own_timeout_ns = entry.source(version).config.queue.timeout_ns
        request = Request(inputs, time.monotonic_ns(), loop.create_future(), version, outputs)
        if entry.submit(request):
            self._serve_waiting(entry)
        if timeout_ns or own_timeout_ns:
            timeout_ns = min(filter(None, (timeout_ns, own_timeout_ns, MAX_WAIT_NS)))
            timer = loop.call_later(timeout_ns / 1e9, _expire, entry, request, timeout_ns)
            request.reply.add_done_callback(lambda _: timer.cancel())
        return request

    def backend_for(self, source: ModelSource) -> Backend:
        """The first of those that could serve it."""
        return compilers_for(source, [device.backend for device in self.devices])[0]

    async def signature(self, entry: Entry, source: ModelSource) -> Signature:
        """Of a model that needn't be loaded."""
        if prepared := entry.any_prepared(source.version):
            return prepared.compiled.recipe.signature
        if signature := await asyncio.to_thread(
            read_signature, source, self.backend_for(source), self.config
        ):
            return signature
        task = self._worker.submit(partial(self._lifecycle.prepare, entry, source))
        return (await asyncio.wrap_future(task)).compiled.recipe.signature

    def start(self) -> Future[None]:
        """With `--load all`, each model serves as soon as it has loaded, and a failure ends it."""
        return self._worker.submit(self._load_all)

    def load(self, name: str) -> Future[None]:
        """Reads its folder again, and loads or swaps it."""
        return self._worker.submit(partial(self._load, name))

    def unload(self, name: str) -> Future[None]:
        """Done when its accepted work has ended and its memory is back."""
        return self._worker.submit(lambda: self._lifecycle.unload(self._known(name)))

    def close(self) -> None:
        """Before the devices, whose lanes finish the accepted work."""
        self._worker.close()
        for entry in self.entries.values():
            for model in entry.unpublish():
                model.device.retire(model)
        self._cache.close()

    def _new_entry(self, name: str) -> Entry:
        entry = Entry(name, loads_on_demand=self.config.load == "on-demand")
        entry.reason = "it is still loading" if not self.is_ready else ""
        return entry

    def _load_all(self) -> None:
        for name, entry in self.entries.items() if self.config.load == "all" else ():
            try:
                self._lifecycle.load(entry, list(entry.sources.values()))
            except TrtserveError as error:
                self._lifecycle.record_failure(entry, error)
                raise error.within(f"model '{name}'") from None
        self.is_ready = True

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

    def _load(self, name: str) -> None:
        entry = self._known(name)
        try:
            sources = self._catalog.read(name) if self._catalog else list(entry.sources.values())
            self._lifecycle.load(entry, sources)
        except TrtserveError as error:
            logger.error("model '%s' failed to load: %s", name, error)
            self._lifecycle.record_failure(entry, error)
            raise

    def _serve_waiting(self, entry: Entry) -> None:
        self._worker.submit(partial(self._lifecycle.serve_waiting, entry)).add_done_callback(
            partial(_fail_waiting_on_a_bug, entry)
        )

    def _take_refused(self, request: Request) -> bool:
        """On a lane's thread. An eviction, or the end of a swap, may yet make room for it."""
        assert request.model is not None
        may_get_room = self.config.load == "on-demand" or (self.is_loading and self.is_ready)
        # It names no bytes if it is too large for the pool, which no eviction mends.
        if not (
            may_get_room and 0 < request.needed_bytes <= request.model.device.budget.limit_bytes
        ):
            return False
        entry = self.entries[request.model.name]
        if entry.take_back(request):
            self._serve_waiting(entry)
        return True


def _expire(entry: Entry, request: Request, timeout_ns: int) -> None:
    if entry.withdraw(request):
        message = f"Request timeout expired after {timeout_ns / 1e6:g} ms in the queue"
        reply([request], [QueueTimeoutError(message)])


def _fail_waiting_on_a_bug(entry: Entry, task: Future[None]) -> None:
    if error := task.exception():
        logger.error("model '%s': its load failed", entry.name, exc_info=error)
        entry.fail_waiting(TrtserveError("its load failed; the server's log has the cause"))

"""Loads, swaps, evicts and unloads. All of it runs on the loader's thread, one thing at a time."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError, OutOfMemoryError, TrtserveError
from trtserve.memory.budget import Span
from trtserve.repository.entry import Entry, State
from trtserve.repository.loader import Loader, Prepared
from trtserve.repository.room import Room, is_evictable, retire
from trtserve.repository.sources import ModelSource
from trtserve.runtime.cache import BuildCache
from trtserve.scheduling.device import Device
from trtserve.scheduling.model import Model
from trtserve.scheduling.replies import reply

logger = logging.getLogger(__name__)


class Lifecycle:
    def __init__(
        self,
        config: ServerConfig,
        device: Device,
        cache: BuildCache,
        entries: Callable[[], Iterable[Entry]],
    ) -> None:
        self._config = config
        self._device = device
        self._cache = cache
        self._entries = entries

    def load(self, entry: Entry, sources: Sequence[ModelSource]) -> None:
        """Or swaps, if it is loaded and has changed. If that fails, the old copy serves on."""
        old_prepared, was_loaded = entry.prepared, bool(entry.models)
        is_same = list(entry.sources.values()) == list(sources)
        if was_loaded and is_same and all(each.is_current() for each in old_prepared.values()):
            entry.reason = ""
            return
        if not entry.sources:
            entry.set_sources(sources)
        entry.is_swapping = was_loaded
        try:
            self._load(entry, sources, is_demanded=False)
        except TrtserveError as error:
            if was_loaded and not entry.models:
                with suppress(TrtserveError):  # the first failure is the one to report
                    self._restore(entry)
            self.record_failure(entry, error)
            raise
        finally:
            entry.is_swapping = False

    def record_failure(self, entry: Entry, error: TrtserveError) -> None:
        if isinstance(error, DeviceLostError):
            self._device.fail(error)
        entry.reason = str(error)
        if not entry.models:
            entry.state = State.UNAVAILABLE

    def serve_waiting(self, entry: Entry) -> None:
        """Requests wait because it isn't loaded, or because they didn't fit."""
        if not entry.attend():
            return
        if entry.models:
            self._publish(entry, entry.models)
            return
        try:
            entry.require_loadable(None)
        except TrtserveError as error:
            entry.fail_waiting(error)
            return
        try:
            self._load(entry, list(entry.sources.values()), is_demanded=True)
        except TrtserveError as error:
            logger.error("model '%s' failed to load: %s", entry.name, error)
            self.record_failure(entry, error)
            entry.failed_at_s = time.monotonic()
            entry.fail_waiting(entry.load_failure())

    def unload(self, entry: Entry) -> None:
        entry.is_unloading = True
        try:
            # An accepted request may wait for a load, and come back again for want of room.
            while True:
                self.serve_waiting(entry)
                for model in entry.models.values():
                    self._device.drain(model)
                if not entry.waiting:
                    break
            entry.loads_on_demand = False
            retire(entry, self._device, "unloaded")
        finally:
            entry.is_unloading = False
        self._device.trim()  # the pool may have grown for this model alone
        logger.info("unloaded model '%s'", entry.name)

    def unload_idle(self, idle_ns: int) -> None:
        since_ns, has_unloaded = time.monotonic_ns() - idle_ns, False
        for entry in self._entries():
            models = entry.models.values()
            is_idle = all(each.used_ns < since_ns and not each.in_flight for each in models)
            if models and is_idle and is_evictable(entry):
                retire(entry, self._device, "idle; its next request loads it")
                logger.info("unloaded model '%s', which was idle", entry.name)
                has_unloaded = True
        if has_unloaded:
            self._device.trim()

    def prepare(self, entry: Entry, source: ModelSource) -> Prepared:
        """Compiles it, without loading it."""
        prepared = self._prepared(entry, source, self._loader(entry), is_demanded=True)
        if not entry.models and entry.sources.get(source.version) == source:
            entry.prepared = entry.prepared | {source.version: prepared}
        return prepared

    def _load(self, entry: Entry, sources: Sequence[ModelSource], *, is_demanded: bool) -> None:
        started_s, loader = time.monotonic(), self._loader(entry)
        if not entry.models:
            entry.state, entry.reason = State.LOADING, "it is still loading"
        entry.add_stats(sources)
        try:
            prepared = {
                each.version: self._prepared(entry, each, loader, is_demanded=is_demanded)
                for each in sources
            }
            if is_demanded:
                entry.prepared = prepared  # even if it doesn't fit now, its sizes will be known
            # A caller waits, and its own run warms the model up.
            self._bring_up(entry, prepared, loader, warms_up=not is_demanded)
        except TrtserveError:
            raise
        except Exception:
            logger.exception("model '%s': its load failed", entry.name)
            raise TrtserveError("an unexpected error; the server's log has the cause") from None
        logger.info(
            "loaded model '%s' in %.0f ms", entry.name, (time.monotonic() - started_s) * 1e3
        )

    def _restore(self, entry: Entry) -> None:
        """From the build cache, since its source has been replaced."""
        self._bring_up(entry, entry.prepared, self._loader(entry), warms_up=False)

    def _bring_up(
        self, entry: Entry, prepared: dict[str, Prepared], loader: Loader, *, warms_up: bool
    ) -> None:
        models: dict[str, Model] = {}
        with ExitStack() as undo:
            for version, each in prepared.items():
                models[version] = loader.load(each, entry.stats[version], warms_up=warms_up)
                undo.callback(models[version].close)
            loader.admit(models.values())
            undo.pop_all()
        old_models, entry.prepared, entry.reason = entry.models, prepared, ""
        entry.loads_on_demand = self._config.load == "on-demand"
        for model in models.values():
            model.stats.loads += 1
        if old_models:
            entry.publish(models)
            for model in old_models.values():
                self._device.retire(model)
        else:
            self._publish(entry, models)

    def _publish(self, entry: Entry, models: dict[str, Model]) -> None:
        """First it makes room for the waiting requests that have been too large."""
        room = Room(self._device, self._entries, entry)
        for request in entry.waiting:
            if request.needed_bytes:
                try:
                    room.make("this request", request.needed_bytes, Span.RUN)
                except OutOfMemoryError as error:
                    if entry.withdraw(request):
                        reply([request], [error.with_traceback(None)])
                else:
                    for model in models.values():
                        model.wanted_run_bytes = max(model.wanted_run_bytes, request.needed_bytes)
        entry.publish(models)

    def _loader(self, entry: Entry) -> Loader:
        # An old copy makes way only if it can be brought back.
        may_go = entry.is_swapping and all(each.is_loadable() for each in entry.prepared.values())
        room = Room(self._device, self._entries, entry, is_swap=may_go)
        return Loader(self._config, self._device, self._cache, room)

    @staticmethod
    def _prepared(
        entry: Entry, source: ModelSource, loader: Loader, *, is_demanded: bool
    ) -> Prepared:
        """An evicted model comes back as it was: only a load call looks for changes."""
        known = entry.prepared.get(source.version)
        is_usable = Prepared.is_loadable if is_demanded else Prepared.is_current
        if known and known.source == source and is_usable(known):
            return known
        return loader.prepare(source)

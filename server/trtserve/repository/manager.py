"""Loads, swaps, evicts and unloads. All of it runs on the loader's thread, one thing at a time."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from weakref import ref

from trtserve.backends.hashed_files import again_if_changed
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError, OutOfMemoryError, TrtserveError
from trtserve.executor.executor import Device
from trtserve.executor.replies import reply
from trtserve.memory.budget import Span
from trtserve.repository.admission import Room, is_evictable, retire
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import devices_for
from trtserve.repository.placer import Placer
from trtserve.repository.prepared import Prepared
from trtserve.repository.servable import Copies, Entry, State
from trtserve.repository.text.model import TextModel, open_text

logger = logging.getLogger(__name__)

_MAX_REASON_CHARACTERS = 8000  # every refusal and every status report repeats it

# It is called once a load has read the model's files, and raises if they are not to be served.
FileCheck = Callable[[], None] | None


class Lifecycle:
    def __init__(
        self,
        config: ServerConfig,
        devices: Sequence[Device],
        cache: BuildCache,
        entries: Callable[[], Iterable[Entry]],
        without_paths: Callable[[str], str],
    ) -> None:
        self._without_paths = without_paths
        self._config = config
        self._devices = devices
        self._cache = cache
        self._entries = entries

    def load(
        self, entry: Entry, sources: Sequence[ModelSource], check_files: FileCheck = None
    ) -> None:
        """Loads a model, or swaps it if it has changed. If that fails, the old copy serves on."""
        old_devices, old_sources = list(entry.copies), list(entry.sources.values())
        is_same = old_devices and old_sources == list(sources)
        if is_same and all(each.is_current() for each in entry.prepared.values()):
            entry.reason, entry.has_failed = "", False
            entry.drop_former(sources)
            return
        if not entry.sources:
            entry.set_sources(sources)
        entry.is_swapping = bool(old_devices)
        _old_text = entry.text  # kept alive, in case the old copy has to come back
        try:
            self._load(entry, sources, is_demanded=False, check_files=check_files)
        except TrtserveError:
            if old_devices and not entry.copies:
                # From the build cache, since its source has been replaced.
                with suppress(TrtserveError):  # the first failure is the one to report
                    self._bring_up(
                        entry, old_sources, old_devices, len(old_devices), is_demanded=True
                    )
            raise
        finally:
            entry.is_swapping = False
            entry.drop_former(sources)

    def record_failure(self, entry: Entry, error: TrtserveError) -> None:
        if isinstance(error, DeviceLostError):
            self._devices[0].fail(error)  # it ends the process, whichever it was
        text = str(error)[:_MAX_REASON_CHARACTERS]
        entry.reason, entry.has_failed = self._without_paths(text), True  # callers see it
        if not entry.copies:
            entry.state = State.UNAVAILABLE

    def serve_waiting(self, entry: Entry) -> None:
        """Requests wait because it isn't loaded, or because they didn't fit."""
        if not entry.attend():
            return
        sources = list(entry.sources.values())
        if entry.copies:
            self._publish(entry, entry.copies, sources, entry.text)
            return
        try:
            entry.require_loadable(None)
        except TrtserveError as error:
            entry.fail_waiting(error)
            return
        self.load_as_it_was(entry)

    def load_as_it_was(self, entry: Entry) -> None:
        try:
            self._load(entry, list(entry.sources.values()), is_demanded=True)
        except TrtserveError as error:
            self._fail_demand(entry, error)

    def text_model(self, entry: Entry) -> TextModel | None:
        """For a call that has to tokenise before it can wait for the load, which then shares it."""
        if entry.copies:
            return entry.text
        entry.require_loadable(None)
        source = entry.source(None)
        try:
            return _text_of([self.prepare(entry, source)], source)
        except TrtserveError as error:
            self._fail_demand(entry, error)
            raise entry.load_failure() from None

    def unload(self, entry: Entry) -> None:
        entry.is_unloading = True
        try:
            # An accepted request may wait for a load, and come back again for want of room.
            while True:
                self.serve_waiting(entry)
                for model in entry.models:
                    model.device.drain(model)
                if not entry.waiting:
                    break
            entry.loads_on_demand, devices = False, list(entry.copies) or self._devices
            retire(entry, "unloaded")
        finally:
            entry.is_unloading = False
        for device in devices:
            device.trim()  # the pool may have grown for this model alone
        logger.info("unloaded model '%s'", entry.name)

    def unload_idle(self, idle_ns: int) -> None:
        since_ns = time.monotonic_ns() - idle_ns
        devices: set[Device] = set()
        for entry in self._entries():
            is_idle = all(each.used_ns < since_ns and not each.in_flight for each in entry.models)
            if entry.copies and is_idle and is_evictable(entry):
                devices.update(entry.copies)
                retire(entry, "idle; its next request loads it")
                logger.info("unloaded model '%s', which was idle", entry.name)
        for device in devices:
            device.trim()

    def prepare(self, entry: Entry, source: ModelSource) -> Prepared:
        """Compiles it, without loading it."""
        devices, _ = devices_for(source, self._devices)
        placer = Placer(self._config, self._cache, self._entries, entry, devices[:1])
        placer.prepare([source], is_demanded=True)
        if not entry.copies and entry.sources.get(source.version) == source:
            entry.prepared = entry.prepared | placer.prepared
        (prepared,) = placer.prepared.values()
        return prepared

    def _fail_demand(self, entry: Entry, error: TrtserveError) -> None:
        logger.error("model '%s' failed to load: %s", entry.name, error)
        self.record_failure(entry, error)
        entry.failed_at_s = time.monotonic()
        entry.fail_waiting(entry.load_failure())

    def _load(
        self,
        entry: Entry,
        sources: Sequence[ModelSource],
        *,
        is_demanded: bool,
        check_files: FileCheck = None,
    ) -> None:
        started_s = time.monotonic()
        if not entry.copies:
            entry.state, entry.reason = State.LOADING, "it is still loading"
        entry.add_stats(sources)
        if (triton := sources[0].triton) and triton.ignored != entry.ignored:
            if triton.ignored:
                logger.info(
                    "%s: these have no effect here: %s", triton.origin, ", ".join(triton.ignored)
                )
            entry.ignored = triton.ignored
        try:
            devices, count = devices_for(sources[0], self._devices)
            bring_up = partial(self._bring_up, entry, sources, devices, count)
            again_if_changed(partial(bring_up, is_demanded=is_demanded, check_files=check_files))
        except TrtserveError:
            raise
        except OSError as error:  # its files may be changing or going
            raise TrtserveError(f"a file can't be used: {error}") from None
        except Exception:
            logger.exception("model '%s': its load failed", entry.name)
            raise TrtserveError("an unexpected error; the server's log has the cause") from None
        load_s = time.monotonic() - started_s
        for each in sources:
            entry.stats[each.version].load_s = load_s
        logger.info("loaded model '%s' in %.0f ms", entry.name, load_s * 1e3)

    def _bring_up(
        self,
        entry: Entry,
        sources: Sequence[ModelSource],
        devices: Sequence[Device],
        count: int,
        *,
        is_demanded: bool,
        check_files: FileCheck = None,
    ) -> None:
        """On `count` of the devices. If it is demanded, the caller's own run warms it up."""
        placer = Placer(self._config, self._cache, self._entries, entry, devices)
        placer.prepare(sources, is_demanded=is_demanded)
        if is_demanded:  # even if it doesn't fit now, its sizes will be known
            entry.prepared = placer.prepared
        text = _text_of(placer.prepared.values(), sources[-1])
        if check_files:
            check_files()
        copies = placer.load(count, warms_up=not is_demanded)
        old_models, entry.prepared, entry.reason = entry.models, placer.prepared, ""
        entry.loads_on_demand, entry.has_failed = self._config.load == "on-demand", False
        for each in sources:
            entry.stats[each.version].loads += 1
        if old_models:
            entry.publish(copies, sources, text)
            for model in old_models:
                model.device.retire(model)
        else:
            self._publish(entry, copies, sources, text)

    def _publish(
        self, entry: Entry, copies: Copies, sources: Sequence[ModelSource], text: TextModel | None
    ) -> None:
        """First it makes room for the waiting requests that have been too large."""
        for request in entry.waiting:
            if not request.needed_bytes:
                continue
            try:
                for device in copies:
                    room = Room(device, self._entries, entry)
                    room.make("this request", request.needed_bytes, Span.RUN)
            except OutOfMemoryError as error:
                if entry.withdraw(request):
                    reply([request], [error.with_traceback(None)])
            else:
                for model in (each for versions in copies.values() for each in versions.values()):
                    model.wanted_run_bytes = max(model.wanted_run_bytes, request.needed_bytes)
        entry.publish(copies, sources, text)


def _text_of(prepared: Iterable[Prepared], source: ModelSource) -> TextModel | None:
    own = [each for each in prepared if each.source.version == source.version]
    known = next(filter(None, (each.text and each.text() for each in own)), None)
    if text := known or open_text(source, own[0].compiled.recipe):
        for each in own:
            each.text = ref(text)
    return text

"""Loads, reloads and unloads servables.

Each call runs on that model's own worker thread, which alone records how a load has ended. The slow
part runs on a further thread, as a task that can be cancelled and has a time limit for each step.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import ref

from trtserve import cancellation, crash_marks, events
from trtserve.backends.hashed_files import again_if_changed
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    DeviceLostError,
    HostFullError,
    LoadCancelledError,
    OutOfMemoryError,
    TrtserveError,
)
from trtserve.executor.declared import EnsembleInstance
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.memory.budget import Span
from trtserve.memory.ledger import Account
from trtserve.repository import pacing
from trtserve.repository.admission import Admission, ContendedError, Ticket, UnwantedError
from trtserve.repository.artifact import Artifact
from trtserve.repository.described import Described
from trtserve.repository.discovery.python_files import code_stamps
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import Placer, devices_for
from trtserve.repository.servable import Artifacts, Copies, Loaded, Servable
from trtserve.repository.signatures import changes_between
from trtserve.repository.text.model import TextModel, open_text
from trtserve.tuner.automatic import Learned
from trtserve.units import format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_REASON_CHARACTERS = 8000  # every refusal and every status report repeats it
# A load that an unload finds under way gets this long, so that a quick one answers its callers.
UNLOAD_PATIENCE_S = 5.0
FILES_CHANGED = "its files have changed since it was loaded. Load it again"
_DRAIN_POLL_S = 0.002
_MAX_TRIES_PAST_CALLERS = 6
_TRIES_PAST_ONE_CALLER = 2  # so that the others are spared, if its memory is enough
_CALLERS_END_S = 0.05  # for them to finish the requests whose calls were refused

# It is called once a load has read the model's files, and raises if they are not to be served.
FileCheck = Callable[[], None] | None


class _Purpose(NamedTuple):
    """What a task is for, which decides who may cancel it."""

    name: str
    polled: object = None  # if a poll began it: what a later poll must have changed to cancel it


class Manager:
    """Carries out the operations on servables, and keeps the tasks that can be cancelled."""

    def __init__(
        self,
        config: ServerConfig,
        devices: Sequence[DeviceExecutor],
        cache: BuildCache,
        servables: Callable[[], Iterable[Servable]],
        without_paths: Callable[[str], str],
        python: PythonRuntime,
        describe_ensemble: Callable[[ModelSource], Described],
    ) -> None:
        self.admission = Admission(devices, servables)
        self.width = pacing.load_width()
        self._without_paths = without_paths
        self._config = config
        self._devices = devices
        self._cache = cache
        self._python = python
        self._describe_ensemble = describe_ensemble
        self._lock = threading.Lock()  # for the three below
        self._tasks: dict[cancellation.Task, _Purpose] = {}
        self._unloads: Counter[str] = Counter()  # that have been asked for, and haven't ended
        self._stop_reason: str | None = None

    def load(
        self,
        servable: Servable,
        sources: Sequence[ModelSource],
        check_files: FileCheck = None,
        ticket: Ticket | None = None,
    ) -> None:
        """Loads a model, or swaps it if it has changed. If that fails, the old copy serves on.

        The caller records a failure. A load at start-up brings its own ticket.
        """
        old_sources = list(servable.sources.values())
        is_same = servable.copies and old_sources == list(sources)
        if is_same and servable.is_current():
            servable.note_load(None)
            servable.drop_former(sources)
            return
        if not servable.sources:
            servable.set_sources(sources)
        _old_text = servable.text  # kept alive, in case the old copy has to come back
        old_devices = servable.begin_load()
        try:
            self._load(servable, sources, is_demanded=False, check_files=check_files, ticket=ticket)
        except TrtserveError:
            if old_devices and not servable.copies:
                # From the build cache, since its source has been replaced.
                with suppress(TrtserveError):  # the first failure is the one to report
                    self._load(servable, old_sources, is_demanded=True, devices=old_devices)
            raise
        finally:
            self.admission.end_swap(servable)
            servable.drop_former(sources)

    def rebuild(self, servable: Servable, old: Artifact, learned: Learned) -> Artifacts:
        """Compiles a version with other profiles. It changes nothing, so any thread may call it."""
        with self.ticket(servable) as ticket:
            placer = Placer(self._config, self._cache, ticket, self.devices_of(old.source))
            self.run(ticket, partial(placer.rebuild, old.source, learned))
        if any(each.source_stamps != old.source_stamps for each in placer.artifacts.values()):
            raise TrtserveError(FILES_CHANGED)
        return placer.artifacts

    def swap(self, servable: Servable, old: Artifact, rebuilt: Artifacts) -> None:
        """Puts a rebuilt version into service. If that fails, the old one serves on."""
        if not servable.is_in_service or old not in servable.artifacts.values():
            raise LoadCancelledError("the model was reloaded or unloaded meanwhile")
        sources, _old_text = list(servable.sources.values()), servable.text
        old_devices = servable.begin_load()
        try:
            self._load(servable, sources, is_demanded=True, rebuilt=rebuilt)
        except TrtserveError:
            try:
                if old_devices and not servable.copies:
                    self._load(servable, sources, is_demanded=True, devices=old_devices)
                reason = None if servable.copies else "evicted; its next request loads it"
                servable.note_load(reason, has_failed=False)
            except TrtserveError as error:
                self._fail_demand(servable, error)
            raise
        finally:
            self.admission.end_swap(servable)
            servable.drop_former(sources)

    def devices_of(self, source: ModelSource) -> list[DeviceExecutor]:
        return devices_for(source, self._devices)[0]

    def load_as_it_was(self, servable: Servable) -> None:
        """Brings back a model that is out of service, without looking for changes to its files."""
        for count in range(1, _MAX_TRIES_PAST_CALLERS + 1):
            servable.begin_load()
            try:
                self._load(servable, list(servable.sources.values()), is_demanded=True)
            except TrtserveError as error:
                is_last, of_all = count == _MAX_TRIES_PAST_CALLERS, count > _TRIES_PAST_ONE_CALLER
                if is_last or not self._refuse_calls_in_the_way(servable, error, of_all):
                    self._fail_demand(servable, error)
                elif servable.waiting:
                    continue
            return

    def _refuse_calls_in_the_way(
        self, servable: Servable, error: TrtserveError, of_all: bool
    ) -> bool:
        """Fails only the calls whose callers hold the memory that it lacks, if there are any.

        Those callers can then be evicted, so its other requests may still be answered.
        """
        if not isinstance(error, OutOfMemoryError):
            return False
        if calls := self.admission.calls_in_the_way(servable, of_all=of_all):
            logger.warning("model '%s' doesn't fit beside its callers: %s", servable.name, error)
            servable.note_load("it didn't fit beside a model that called it", has_failed=False)
            lead = f"'{servable.name}' doesn't fit beside the model that calls it"
            servable.fail_waiting(error.within(lead), calls)
            time.sleep(_CALLERS_END_S)
        return bool(calls)

    def serve_waiting(self, servable: Servable) -> None:
        """Sees to the requests that wait because it isn't loaded, or because they didn't fit."""
        if not servable.acknowledge():
            return
        try:
            if copies := servable.copies:
                with self.ticket(servable) as ticket:
                    self.run(ticket, partial(_make_room_for_waiting, ticket, copies))
                    if servable.requeue():
                        return
            servable.require_available(None)
        except TrtserveError as error:
            servable.fail_waiting(error.again())
        else:
            self.load_as_it_was(servable)

    def compile(self, servable: Servable, source: ModelSource) -> Artifact:
        """Compiles a model, without loading it."""
        with self.ticket(servable) as ticket:
            placer = Placer(self._config, self._cache, ticket, self.devices_of(source)[:1])
            self.run(ticket, partial(placer.compile, [source], is_demanded=True))
        if not servable.copies and servable.sources.get(source.version) == source:
            servable.artifacts = servable.artifacts | placer.artifacts
        (artifact,) = placer.artifacts.values()
        return artifact

    def text_model(self, servable: Servable) -> tuple[TextModel, int] | None:
        """Returns a model's text model and revision, for a call that must tokenise before a load.

        That load then shares it. None if the model takes no text.
        """
        if servable.copies:
            return servable.loaded_text()
        servable.require_available(None)
        source = servable.source(None)
        try:
            artifact = self.compile(servable, source)
            with self.ticket(servable) as ticket:
                text = self.run(ticket, partial(_text_of, [artifact], source))
        except TrtserveError as error:
            self._fail_demand(servable, error)
            raise servable.load_failure() from None
        return (text, artifact.revision) if text else None

    def unload(self, servable: Servable) -> None:
        """Finishes a model's accepted work, and gives its memory back."""
        while not servable.begin_unload():
            self.serve_waiting(servable)
            time.sleep(_DRAIN_POLL_S)
        copies = servable.copies
        while copies:  # a request may come back for want of room, or with its next slice
            self.serve_waiting(servable)
            for device, versions in copies.items():
                for each in versions.values():
                    device.drain(each) if isinstance(each, ModelInstance) else each.drain()
            if servable.is_drained():
                break
            time.sleep(_DRAIN_POLL_S)
        size_bytes = servable.held_bytes
        self.admission.evict(servable, "unloaded")
        servable.end_unload()
        for device in copies or self._devices:
            device.trim()  # the pool may have grown for this model alone
        if copies:
            record_unload(servable, size_bytes)
        else:
            logger.info("unloaded model '%s', which held nothing", servable.name)

    def unload_idle(self, idle_ns: int) -> None:
        """Unloads every model that has been unused that long. Any thread may call it."""
        since_ns = time.monotonic_ns() - idle_ns
        devices: set[DeviceExecutor] = set()
        for servable in self.admission.servables():
            with self.admission.changed:
                is_used = any(each.used_ns >= since_ns for each in servable.instances)
                is_kept = is_used or servable.is_busy or servable.is_in_hand
                if is_kept or not (servable.copies and servable.is_evictable):
                    continue
                devices.update(servable.copies)
                size_bytes = servable.held_bytes
                instances = self.admission.withdraw(servable, "idle; its next request loads it")
            self.admission.retire(instances)
            record_unload(servable, size_bytes, ", since it was idle")
        for device in devices:
            device.trim()

    def record_failure(
        self, servable: Servable, error: TrtserveError, *, must_wait: bool = False
    ) -> None:
        if isinstance(error, DeviceLostError):
            self._devices[0].fail(error)  # it ends the process, whichever it was
        reason = self._without_paths(str(error)[:_MAX_REASON_CHARACTERS])  # callers see it
        servable.note_load(reason, must_wait=must_wait)

    def cancel_polled_load(self, name: str, found: Sequence[ModelSource]) -> None:
        """Cancels a model's load if a poll began it, since a later poll has found other files."""
        polled = _polled(found)
        with self._lock:
            for task, purpose in self._tasks.items():
                if purpose.name == name and purpose.polled not in (None, polled):
                    task.cancel("its files changed during the load, which will be made again")

    def cancel_all(self, reason: str) -> None:
        """Cancels every load, and all later ones. Any thread may call it."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            for task in self._tasks:
                task.cancel(reason)

    def announce_unload(self, name: str) -> Callable[[], None]:
        """Has a model's loads cancelled from now on, until what it returns is called."""

        def end() -> None:
            with self._lock:
                self._unloads -= Counter([name])

        with self._lock:
            self._unloads[name] += 1
            for task, purpose in self._tasks.items():
                self._heed_cancellations(purpose.name, task)
        return end

    def ticket(self, servable: Servable, *, is_at_start: bool = False) -> Ticket:
        return Ticket(self.admission, servable, is_at_start=is_at_start)

    def run(
        self,
        ticket: Ticket,
        work: Callable[[], T],
        discard: Callable[[T], None] = lambda _: None,
        *,
        polled: object = None,
    ) -> T:
        """Does slow work for a model as a task, in its turn. It raises only TrtserveError."""
        with self._task(_Purpose(ticket.servable.name, polled)) as task:
            return task.run(partial(self._work_in_turn, ticket, work), discard)

    def read(self, name: str, work: Callable[[], T]) -> T:
        """Reads a model's files as a task, which may download them. It waits for no turn."""

        def read() -> T:
            cancellation.begin_step("downloading or reading it")
            return work()

        with self._task(_Purpose(name)) as task:
            return task.run(read)

    @contextmanager
    def _task(self, purpose: _Purpose) -> Iterator[cancellation.Task]:
        task, name = cancellation.Task(self._config.load_timeout_ns), purpose.name
        with self._lock:
            self._tasks[task] = purpose
            self._heed_cancellations(name, task)
        try:
            yield task
        except TrtserveError:
            raise
        except OSError as error:  # its files may be changing or going
            raise TrtserveError(f"a file can't be used: {error}") from None
        except Exception:
            logger.exception("model '%s': its load failed", name)
            raise TrtserveError("an unexpected error; the server's log has the cause") from None
        finally:
            with self._lock:
                del self._tasks[task]

    def _heed_cancellations(self, name: str, task: cancellation.Task) -> None:
        if self._stop_reason:
            task.cancel(self._stop_reason)
        elif self._unloads[name]:
            task.cancel("its load was cancelled by an unload", after_s=UNLOAD_PATIENCE_S)

    def _work_in_turn(self, ticket: Ticket, work: Callable[[], T]) -> T:
        """Repeats the work for as long as other loads are what keeps it from its memory."""
        with ticket:  # which keeps its claims counted even if this thread is left behind
            pacing.await_turn(ticket, self.width)
            has_had_host = False
            while True:
                cancellation.begin_step("waiting for memory")
                board, name = crash_marks.board, ticket.servable.name
                try:
                    with board.marking(name, is_load=True) if board else nullcontext():
                        return work()
                except ContendedError as contended:
                    elders, is_over = contended.elders, contended.is_over
                except HostFullError:
                    with self.admission.changed:
                        working = [x for x in ticket.others if x.started_s]
                    elders = [each for each in working if each.number < ticket.number]
                    if not working or (has_had_host and not elders):
                        raise
                    has_had_host, is_over = not elders, None
                cancellation.begin_step("waiting for another model's load to end")
                ticket.await_any_of(elders, is_over)

    def _fail_demand(self, servable: Servable, error: TrtserveError) -> None:
        record_load_failure(servable.name, error)
        self.record_failure(servable, error, must_wait=True)
        servable.fail_waiting(servable.load_failure())

    def _load(
        self,
        servable: Servable,
        sources: Sequence[ModelSource],
        *,
        is_demanded: bool,
        check_files: FileCheck = None,
        ticket: Ticket | None = None,
        devices: Sequence[DeviceExecutor] = (),
        rebuilt: Artifacts | None = None,
    ) -> None:
        """Loads a model on the devices that its config asks for, or on all of those given."""
        started_s = time.monotonic()
        servable.add_stats(sources)
        if (triton := sources[0].triton) and triton.ignored != servable.ignored:
            if ignored := ", ".join(triton.ignored):
                logger.info("%s: these have no effect here: %s", triton.origin, ignored)
            servable.ignored = triton.ignored
        suited, count = (
            (devices, len(devices)) if devices else devices_for(sources[0], self._devices)
        )
        with ticket or self.ticket(servable) as ticket:
            bring_up = partial(
                self._bring_up, ticket, sources, suited, count, is_demanded, check_files, rebuilt
            )
            work = partial(again_if_changed, bring_up)
            loaded = self.run(ticket, work, Loaded.close, polled=check_files and _polled(sources))
            for each in sources:
                servable.stats[each.version].loads += 1
                servable.stats[each.version].load_s = time.monotonic() - started_s
            servable.loads_on_demand = self._config.load == "on-demand"
            with self.admission.changed:  # so that no load counts it twice, or not at all
                former, replaced = servable.signatures, servable.publish(loaded, sources)
                size_bytes = servable.held_bytes
                self.admission.leaving |= dict.fromkeys(replaced, servable)
                self.admission.end_swap(servable)
                ticket.close()
        load_s = time.monotonic() - started_s
        self.admission.retire(replaced)
        name, device = servable.name, ", ".join(each.info.id for each in loaded.copies)
        for change in changes_between(former, servable.signatures):
            events.record(events.Kind.SIGNATURE_CHANGE, name, f"model '{name}': {change}")
        why = " with new profiles" if rebuilt else " for a request" * is_demanded
        events.record(
            events.Kind.LOAD,
            name,
            f"loaded model '{name}'{why} in {load_s * 1e3:.0f} ms. It holds "
            f"{format_size(size_bytes)}",
            size_bytes=size_bytes,
            device=device,
        )

    def _bring_up(
        self,
        ticket: Ticket,
        sources: Sequence[ModelSource],
        devices: Sequence[DeviceExecutor],
        count: int,
        is_demanded: bool,
        check_files: FileCheck,
        rebuilt: Artifacts | None,
    ) -> Loaded:
        """Compiles and loads a model. One that is demanded is warmed up by its caller's own run."""
        servable = ticket.servable
        placer = Placer(self._config, self._cache, ticket, devices, rebuilt)
        if sources[0].config.ensemble:
            return self._bring_up_ensemble(servable, sources, devices[0])
        if sources[0].config.backend:
            from trtserve.repository.python.loader import PythonLoader  # most servers have none

            loader = PythonLoader(self._config, self._python, ticket, placer)
            return loader.load(sources, devices, count, check_files, warms_up=not is_demanded)
        placer.compile(sources, is_demanded=is_demanded)
        cancellation.begin_step("reading its tokenizer")
        if is_demanded and not rebuilt:  # even if it doesn't fit now, its sizes will be known
            servable.artifacts = placer.artifacts
        text = _text_of(placer.artifacts.values(), sources[-1])
        if check_files:
            check_files()
        loaded = Loaded(placer.load(count, warms_up=not is_demanded), placer.artifacts, {}, text)
        with ExitStack() as undo:
            undo.callback(loaded.close)
            if not servable.copies:
                _make_room_for_waiting(ticket, loaded.copies)
            pacing.await_earlier_loads(ticket)
            undo.pop_all()
        return loaded

    def _bring_up_ensemble(
        self, servable: Servable, sources: Sequence[ModelSource], device: DeviceExecutor
    ) -> Loaded:
        cancellation.begin_step("checking its steps")
        loaded = Loaded({device: {}}, {}, {x.version: self._describe_ensemble(x) for x in sources})
        for version, each in loaded.described.items():
            assert each.graph is not None
            account, stats = Account(device.budget.ledger.device), servable.stats[version]
            instance = EnsembleInstance(each.declaration, each.graph, device.info, account, stats)
            loaded.copies[device][version] = instance
        return loaded


def record_unload(servable: Servable, size_bytes: int, why: str = "") -> None:
    text = f"unloaded model '{servable.name}'{why}. It held {format_size(size_bytes)}"
    events.record(events.Kind.UNLOAD, servable.name, text, size_bytes=size_bytes)


def record_load_failure(name: str, error: TrtserveError) -> None:
    events.record(events.Kind.LOAD_FAILURE, name, f"model '{name}' failed to load: {error}")


def _polled(found: Sequence[ModelSource]) -> object:
    """Returns what must differ for a poll to cancel an earlier one's load.

    A Python model may write files as it starts, so for it that is its code and its config.
    """
    return (list(found), code_stamps(found)) if found and found[0].config.backend else object()


def _make_room_for_waiting(ticket: Ticket, copies: Copies) -> None:
    """Evicts for the waiting requests that have been too large, and fails those it can't help."""
    servable = ticket.servable
    for request in servable.waiting:
        if not (needed_bytes := request.needed_bytes):
            continue
        try:
            for device in copies:
                claim = ticket.claim(device, may_evict=True)
                is_wanted = partial(servable.is_waiting, request)
                claim.make_room("this request", needed_bytes, Span.RUN, is_wanted=is_wanted)
                claim.run_bytes = max(claim.run_bytes, needed_bytes)
        except OutOfMemoryError as error:
            servable.fail_waiting(error.with_traceback(None), [request])
        except UnwantedError:
            continue
        else:
            for instance in (each for versions in copies.values() for each in versions.values()):
                instance.wanted_run_bytes = max(instance.wanted_run_bytes, needed_bytes)


def _text_of(artifacts: Iterable[Artifact], source: ModelSource) -> TextModel | None:
    own = [each for each in artifacts if each.source.version == source.version]
    known = next(filter(None, (each.text and each.text() for each in own)), None)
    compiled = own[0].compiled
    if text := known or open_text(source, compiled.recipe, compiled.export):
        for each in own:
            each.text = ref(text)
    return text

"""Makes trial runs at load time: on the load's own thread, outside the streams, in the budget."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from trtserve import cancellation
from trtserve.backends.contract import Context, Need, RunResult, ShortOfMemoryError, Use
from trtserve.errors import DeviceError, InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, Block, Reservation, Reserve, Span, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.profiler.engine import LoadedEngine, with_reservation
from trtserve.profiler.needs import least_after
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array, InputShapes, Shape

# A loop in a model may never end on synthetic input.
TIME_LIMIT_S = 30.0


class _TimeLimitError(InvalidRequestError):
    pass


class Subject(NamedTuple):
    """The context on which a run is made."""

    get: Callable[[], Context]  # it makes one if there is none
    discard: Callable[[], None]
    takes_lease: bool = True


class _Memory(NamedTuple):
    io: Block
    lease: Block | None  # None if only contexts with blocks of their own have asked
    room: Reservation  # for what the library allocates by itself


class TrialRunner:
    """Runs a loaded engine, and finds the memory for each run.

    Between runs it holds one user-managed context, since making one can be slow. Where a free
    stalls the device it holds its blocks too, unless `others_wait` for memory. It lets them go
    before it reserves, since an eviction waits for runs that may need their room.
    """

    def __init__(
        self,
        loaded: LoadedEngine,
        ledger: Ledger,
        reserve: Reserve,
        others_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self.has_slow_setup = loaded.has_slow_setup
        self.runs_on_thread = loaded.runs_on_thread
        self.was_cut_short = False  # by the budget or the clock, so its findings hold only here
        self._loaded = loaded
        self._engine = loaded.engine
        self._signature = loaded.recipe.signature
        self._needs = loaded.needs
        self._first_run = loaded.first_run
        self._owner = loaded.account
        self._ledger = ledger
        self._reserve = reserve
        self._others_wait = others_wait
        self._held: tuple[int, Context] | None = None  # with its profile
        self._memory: _Memory | None = None
        self._holding = ExitStack()  # frees that memory
        self._largest = Need()  # of all runs made or queried, if blocks are held

    def run(
        self, profile: int, inputs: Mapping[str, Array], subject: Subject | None = None
    ) -> dict[str, Array]:
        """Runs the inputs on a profile, with more memory until they fit, and returns the outputs.

        Raises InvalidRequestError if the model refuses them, or OutOfMemoryError. A failure of the
        device is raised only if it comes again on a new context.
        """
        is_trial, subject = subject is None, subject or self._own(profile)
        shapes, least, has_failed = self._signature.shapes_of(inputs), Need(), False
        while True:
            try:
                result = self._try(subject, profile, shapes, inputs, least)
            except BaseException as error:
                self.was_cut_short |= isinstance(error, OutOfMemoryError | _TimeLimitError)
                if not (self.has_slow_setup and type(error) is InvalidRequestError):
                    subject.discard()  # it may have been interrupted, or left in any state
                if has_failed or not isinstance(error, DeviceError):
                    raise
                has_failed = True
                continue
            if isinstance(result, Need):
                least = result
                continue
            if is_trial and self._first_run.is_due:
                self._first_run.look_at(result)
            return result.outputs

    def query(
        self, profile: int, shapes: Mapping[str, Shape], subject: Subject | None = None
    ) -> Need | None:
        """Learns what such a run needs without making it. None if the backend can't tell."""
        subject, sizes = subject or self._own(profile), tuple(shapes.items())
        context = subject.get()
        try:
            with self.reserve(self._owner, "a context", 0, 0, Span.RUN) as room:
                need = context.query(sizes, room)
        except InvalidRequestError:
            return None
        except ShortOfMemoryError:
            subject.discard()
            return None
        if need:
            self._needs.record(profile, sizes, RunResult({}, need, need.block_bytes))
            self._raise_largest(need if subject.takes_lease else Need(io_bytes=need.io_bytes))
        return need

    @contextmanager
    def stopwatch(self, profile: int) -> Iterator["Stopwatch"]:
        """Gives a Stopwatch, in the memory that the profile has needed, so no size changes."""
        sizes = self._needs.sizes[profile]
        need = Need(sizes.block_bytes, whole_pages(sizes.io_bytes), sizes.spare_bytes)
        was_cut_short, self.was_cut_short = self.was_cut_short, True  # unless it gets its room
        context = self._context(profile)
        is_sound = False
        try:
            with self._memory_for(need, need) as memory:
                self.was_cut_short = was_cut_short
                with _time_limit(context), suppress(ShortOfMemoryError):
                    yield Stopwatch(self._loaded, context, memory)
                    is_sound = self.has_slow_setup  # elsewhere it may have been interrupted
        finally:
            if not is_sound:
                self._close_context()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_context()
        self._free_memory()

    def _own(self, profile: int) -> Subject:
        return Subject(partial(self._context, profile), self._close_context)

    def _close_context(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1].close()

    def _free_memory(self) -> None:
        self._memory = None
        self._holding.close()

    def reserve(
        self,
        owner: Account,
        purpose: str,
        least_bytes: int,
        wanted_bytes: int = 0,
        span: Span = Span.KEPT,
    ) -> Reservation:
        """Frees the blocks that it holds, and then reserves.

        Whoever makes a subject's context calls it too.
        """
        self._free_memory()
        return self._reserve(owner, purpose, least_bytes, wanted_bytes, span)

    def _context(self, profile: int) -> Context:
        if self._held and self._held[0] != profile and self.has_slow_setup:
            context = self._held[1]
            with suppress(ShortOfMemoryError), self._empty_room() as room:
                context.select_profile(profile, 0, room)
                self._held = profile, context
        if self._held is None or self._held[0] != profile:
            self._close_context()
            engine, strategy = self._engine, Strategy.USER_MANAGED
            use = Use.CHECKING if self._first_run.is_due else Use.TRIAL
            self._held = (
                profile,
                with_reservation(
                    lambda room: engine.create_context(strategy, profile, 0, room, use),
                    self.reserve,
                    self._owner,
                    "a context",
                    engine.creation_bytes(strategy, profile),
                ),
            )
        return self._held[1]

    def _empty_room(self) -> Reservation:
        """Returns an empty reservation, which can still grow by what is free."""
        if self._memory:
            return self._memory.room.another()
        return self.reserve(self._owner, "a context", 0, 0, Span.RUN)

    def _raise_largest(self, need: Need) -> None:
        if self.has_slow_setup:
            old = self._largest
            self._largest = Need(
                max(old.block_bytes, need.block_bytes and whole_pages(need.block_bytes)),
                max(old.io_bytes, whole_pages(need.io_bytes)),
            )

    @contextmanager
    def _memory_for(self, least: Need, wanted: Need) -> Iterator[_Memory]:
        """Gives the blocks for one run.

        The sizes of blocks are whole pages. What is wanted is taken as far as there is room.
        """
        self._raise_largest(wanted)
        held = self._memory
        if (
            held is None
            or least.block_bytes > (held.lease.size_bytes if held.lease else 0)
            or least.io_bytes > held.io.size_bytes
            or least.spare_bytes > held.room.left_bytes
        ):
            held = self._allocate(least, Need(*map(max, wanted, self._largest)))
        try:
            yield held
        finally:
            if not self.has_slow_setup or self._others_wait():
                self._free_memory()

    def _allocate(self, least: Need, wanted: Need) -> _Memory:
        room = self.reserve(self._owner, "a run", sum(least), sum(wanted), Span.RUN)
        keep = self._holding.enter_context
        keep(room)
        try:
            io_bytes = wanted.io_bytes if room.left_bytes >= sum(wanted) else least.io_bytes
            io = keep(room.allocate(io_bytes, Kind.IO, kept=False))
            most_bytes = (room.left_bytes - least.spare_bytes) // PAGE_BYTES * PAGE_BYTES
            lease = None
            if lease_bytes := min(wanted.block_bytes, most_bytes):
                lease = keep(room.allocate(lease_bytes, Kind.ACTIVATION, kept=False))
        except BaseException:
            self._free_memory()
            raise
        self._memory = _Memory(io, lease, room)
        return self._memory

    def _try(
        self,
        subject: Subject,
        profile: int,
        shapes: InputShapes,
        inputs: Mapping[str, Array],
        least: Need,
    ) -> RunResult | Need:
        """Makes one try at a run. Returns its result, or the least that the next try needs."""
        context = subject.get()
        need, _ = self._needs.expect(profile, shapes, least)
        # On a GPU what is expected includes headroom, which is no reason to refuse.
        known_bytes = least.io_bytes if self.has_slow_setup else need.io_bytes
        io_bytes = whole_pages(max(self._engine.io_bytes(shapes), known_bytes))
        least_lease, lease_bytes = whole_pages(least.block_bytes), need.block_bytes
        if not self._needs.seen(profile, shapes):
            lease_bytes = max(lease_bytes, self._needs.extrapolate(shapes))
        if not subject.takes_lease:
            least_lease = lease_bytes = 0
        with self._memory_for(
            Need(least_lease, io_bytes, least.spare_bytes),
            Need(lease_bytes, max(whole_pages(need.io_bytes), io_bytes), need.spare_bytes),
        ) as (io, lease, room):
            parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
            spare_bytes = room.left_bytes
            try:
                with _time_limit(context):
                    given = lease if subject.takes_lease else None
                    result = context.run(shapes, parts, io, given, room)
            except ShortOfMemoryError as shortage:
                if shortage.missing_bytes:
                    subject.discard()
                return least_after(least, spare_bytes, shortage)
            self._needs.record(profile, shapes, result)
            # In and out again: it is for the device's peak, which covers load-time runs too.
            requested_bytes = result.need.io_bytes + (result.live_bytes if given else 0)
            self._ledger.request(self._owner, requested_bytes)
            self._ledger.request(self._owner, -requested_bytes)
            return result


@dataclass(frozen=True)
class Stopwatch:
    """Times runs on one context, in blocks that stay as they are."""

    _loaded: LoadedEngine
    _context: Context
    _memory: _Memory

    @property
    def shapes_cost_time(self) -> bool:
        """Whether the first run after any change of shape is slower than the next."""
        return self._loaded.has_slow_setup

    def has_room(self, shapes: InputShapes) -> bool:
        return self._loaded.engine.io_bytes(shapes) <= self._memory.io.size_bytes

    def run_ns(self, inputs: Mapping[str, Array]) -> int | None:
        """Times one run. Returns None if it outgrows the blocks."""
        shapes = self._loaded.recipe.signature.shapes_of(inputs)
        parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
        started_ns, used_ns = time.perf_counter_ns(), time.thread_time_ns()
        try:
            self._context.run(shapes, parts, *self._memory)
        except ShortOfMemoryError as shortage:
            if shortage.missing_bytes:
                raise
            return None
        took_ns, used_ns = time.perf_counter_ns() - started_ns, time.thread_time_ns() - used_ns
        # The thread's own clock leaves out the other work of a busy machine, but may be coarse.
        return min(took_ns, used_ns or took_ns) if self._loaded.runs_on_thread else took_ns


@contextmanager
def _time_limit(context: Context) -> Iterator[None]:
    timer = threading.Timer(TIME_LIMIT_S, context.interrupt)
    deadline_s = time.monotonic() + TIME_LIMIT_S
    timer.start()
    try:
        with cancellation.interrupting(context.interrupt):
            yield
    except InvalidRequestError:
        if time.monotonic() < deadline_s:
            raise
        raise _TimeLimitError(f"the run didn't end within {TIME_LIMIT_S:g} s") from None
    finally:
        timer.cancel()
        timer.join()  # so that it never touches a closed context

"""Runs at load time: on the loader's thread, outside the lanes, inside the budget."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from trtserve.backends.contract import Context, Need, RunResult, ShortOfMemoryError, Use
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, Block, Reservation, Reserve, Span, whole_pages
from trtserve.memory.ledger import Kind, Ledger
from trtserve.profiles import Strategy
from trtserve.runtime.needs import least_after
from trtserve.runtime.room import with_room
from trtserve.tensors import Array, InputShapes, Shape

if TYPE_CHECKING:
    from trtserve.runtime.load import LoadedEngine

# A loop in a model may never end on made-up input.
TIME_LIMIT_S = 30.0


class _TimeLimitError(InvalidRequestError):
    pass


class TrialRunner:
    """Between runs it holds one user-managed context, since making one can be slow."""

    def __init__(self, loaded: "LoadedEngine", ledger: Ledger, reserve: Reserve) -> None:
        self._loaded = loaded
        self._engine = loaded.engine
        self._signature = loaded.recipe.signature
        self._needs = loaded.needs
        self._first_run = loaded.first_run
        self._owner = loaded.account
        self._slack_bytes = loaded.slack_bytes
        self._ledger = ledger
        self._reserve = reserve
        self._held: tuple[int, Context] | None = None  # with its profile
        self.was_cut_short = False  # by the budget or the clock, so its findings hold only here

    def run(self, profile: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Raises InvalidRequestError if the model refuses the inputs, or OutOfMemoryError."""
        shapes, least = self._signature.shapes_of(inputs), Need()
        try:
            while isinstance(result := self._try(profile, shapes, inputs, least), Need):
                least = result
        except BaseException as error:
            self.was_cut_short |= isinstance(error, OutOfMemoryError | _TimeLimitError)
            self.close()  # it may have been interrupted
            raise
        return result

    def foresee(self, profile: int, shapes: Mapping[str, Shape]) -> bool:
        """Learns what such a run needs without making it. False if the backend can't tell."""
        context, sizes = self._context(profile), tuple(shapes.items())
        try:
            with self._reserve(self._owner, "a context", 0, self._slack_bytes, Span.RUN) as room:
                need = context.foresee(sizes, room)
        except (InvalidRequestError, ShortOfMemoryError):
            self.close()
            return False
        if need:
            self._needs.record(profile, sizes, RunResult({}, need, need.block_bytes))
        return need is not None

    @contextmanager
    def stopwatch(self, profile: int) -> Iterator["Stopwatch"]:
        """In no more memory than the profile's runs have needed so far, so no size changes."""
        sizes = self._needs.sizes[profile]
        io_bytes = whole_pages(sizes.io_bytes)
        least_bytes = io_bytes + sizes.block_bytes + sizes.spare_bytes
        with ExitStack() as held:
            held.callback(self.close)  # it may have been interrupted
            was_cut_short, self.was_cut_short = self.was_cut_short, True  # unless it gets its room
            context = self._context(profile)
            room = held.enter_context(
                self._reserve(
                    self._owner, "a run", least_bytes, least_bytes + self._slack_bytes, Span.RUN
                )
            )
            io = held.enter_context(room.allocate(io_bytes, Kind.IO, kept=False))
            lease = held.enter_context(
                room.allocate(sizes.block_bytes, Kind.ACTIVATION, kept=False)
            )
            self.was_cut_short = was_cut_short
            held.enter_context(_time_limit(context))
            with suppress(ShortOfMemoryError):
                yield Stopwatch(self._loaded, context, io, lease, room)

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1].close()

    def _context(self, profile: int) -> Context:
        if self._held is None or self._held[0] != profile:
            self.close()
            engine, strategy = self._engine, Strategy.USER_MANAGED
            use = Use.CHECKING if self._first_run.is_due else Use.TRIAL
            self._held = (
                profile,
                with_room(
                    lambda room: engine.create_context(strategy, profile, 0, room, use),
                    self._reserve,
                    self._owner,
                    "a context",
                    engine.creation_bytes(strategy, profile),
                    self._slack_bytes,
                ),
            )
        return self._held[1]

    def _try(
        self, profile: int, shapes: InputShapes, inputs: Mapping[str, Array], least: Need
    ) -> dict[str, Array] | Need:
        """The outputs, or the least that the next try needs."""
        context = self._context(profile)
        need, _ = self._needs.expect(profile, shapes, least)
        io_bytes = whole_pages(max(self._engine.io_bytes(shapes), need.io_bytes))
        least_bytes = io_bytes + whole_pages(least.block_bytes) + least.spare_bytes
        wanted_bytes = io_bytes + need.block_bytes + need.spare_bytes + self._slack_bytes
        with ExitStack() as held:
            room = held.enter_context(
                self._reserve(self._owner, "a run", least_bytes, wanted_bytes, Span.RUN)
            )
            io = held.enter_context(room.allocate(io_bytes, Kind.IO, kept=False))
            most_bytes = (room.left_bytes - least.spare_bytes) // PAGE_BYTES * PAGE_BYTES
            lease_bytes = min(need.block_bytes, most_bytes)
            lease = held.enter_context(room.allocate(lease_bytes, Kind.ACTIVATION, kept=False))

            parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
            spare_bytes = room.left_bytes
            try:
                with _time_limit(context):
                    result = context.run(shapes, parts, io, lease, room)
            except ShortOfMemoryError as shortage:
                if shortage.missing_bytes:
                    self.close()
                return least_after(least, spare_bytes, shortage)
            self._needs.record(profile, shapes, result)
            # In and out again: it is for the device's peak, which covers load-time runs too.
            self._ledger.request(self._owner, result.need.io_bytes + result.live_bytes)
            self._ledger.request(self._owner, -result.need.io_bytes - result.live_bytes)
            if self._first_run.is_due:
                self._first_run.look_at(result)
            return result.outputs


@dataclass(frozen=True)
class Stopwatch:
    _loaded: "LoadedEngine"
    _context: Context
    _io: Block
    _lease: Block
    _room: Reservation

    def has_room(self, shapes: InputShapes) -> bool:
        return self._loaded.engine.io_bytes(shapes) <= self._io.size_bytes

    def run_ns(self, inputs: Mapping[str, Array]) -> int | None:
        """None if it outgrows the blocks."""
        shapes = self._loaded.recipe.signature.shapes_of(inputs)
        parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
        started_ns, used_ns = time.perf_counter_ns(), time.thread_time_ns()
        try:
            self._context.run(shapes, parts, self._io, self._lease, self._room)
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
        yield
    except InvalidRequestError:
        if time.monotonic() < deadline_s:
            raise
        raise _TimeLimitError(f"the run didn't end within {TIME_LIMIT_S:g} s") from None
    finally:
        timer.cancel()
        timer.join()  # so that it never touches a closed context

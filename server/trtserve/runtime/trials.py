"""Runs at load time: on the loader's thread, outside the lanes, inside the budget."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from trtserve.backends.contract import Context, Engine, Need, ShortOfMemoryError, Use
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, Reserve, Span, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.profiles import Strategy
from trtserve.runtime.needs import RunNeeds, least_after
from trtserve.runtime.room import with_room
from trtserve.tensors import Array, InputShapes, Signature

# A loop in a model may never end on made-up input.
TIME_LIMIT_S = 30.0


class _TimeLimitError(InvalidRequestError):
    pass


class TrialRunner:
    """Between runs it holds one user-managed context, since making one can be slow."""

    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        needs: RunNeeds,
        ledger: Ledger,
        reserve: Reserve,
        owner: Account,
        slack_bytes: int,
    ) -> None:
        self._engine = engine
        self._signature = signature
        self._needs = needs
        self._ledger = ledger
        self._reserve = reserve
        self._owner = owner
        self._slack_bytes = slack_bytes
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

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1].close()

    def _context(self, profile: int) -> Context:
        if self._held is None or self._held[0] != profile:
            self.close()
            engine, strategy = self._engine, Strategy.USER_MANAGED
            self._held = (
                profile,
                with_room(
                    lambda room: engine.create_context(strategy, profile, 0, room, Use.TRIAL),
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
            io = room.allocate(io_bytes, Kind.IO, kept=False)
            held.callback(io.free)
            most_bytes = (room.left_bytes - least.spare_bytes) // PAGE_BYTES * PAGE_BYTES
            lease = room.allocate(min(need.block_bytes, most_bytes), Kind.ACTIVATION, kept=False)
            held.callback(lease.free)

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
            return result.outputs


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

"""Runs at load time: on the loader's thread, outside the lanes, inside the budget."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from trtserve.backends.contract import BlockTooSmallError, Context, Engine
from trtserve.errors import InvalidRequestError
from trtserve.memory.budget import PAGE_BYTES, Reserve, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.profiles import Strategy
from trtserve.runtime.needs import ActivationNeeds
from trtserve.tensors import Array, InputShapes

# A loop in a model may never end on made-up input.
TIME_LIMIT_S = 30.0


class TrialRunner:
    """Each run gets a context and blocks of its own, and leaves nothing held."""

    def __init__(
        self,
        engine: Engine,
        needs: ActivationNeeds,
        ledger: Ledger,
        reserve: Reserve,
        owner: Account,
    ) -> None:
        self._engine = engine
        self._needs = needs
        self._ledger = ledger
        self._reserve = reserve
        self._owner = owner

    def run(self, profile: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Raises InvalidRequestError if the model refuses the inputs, or OutOfMemoryError."""
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        min_bytes = 0
        while True:
            try:
                return self._try(profile, shapes, inputs, min_bytes)
            except BlockTooSmallError as error:
                min_bytes = error.min_bytes

    def _try(
        self, profile: int, shapes: InputShapes, inputs: Mapping[str, Array], min_bytes: int
    ) -> dict[str, Array]:
        engine = self._engine
        io_bytes = engine.io_bytes(shapes)
        fixed_bytes = whole_pages(io_bytes) + engine.context_state_bytes
        wanted_bytes = self._needs.expect(profile, shapes, min_bytes).block_bytes
        least_bytes = whole_pages(min_bytes)
        with ExitStack() as held:
            reservation = held.enter_context(
                self._reserve(
                    self._owner, "a run", fixed_bytes + least_bytes, fixed_bytes + wanted_bytes
                )
            )
            lease_bytes = (reservation.left_bytes - fixed_bytes) // PAGE_BYTES * PAGE_BYTES
            context = engine.create_context(Strategy.USER_MANAGED, profile, 0, reservation)
            held.callback(context.close)
            io = reservation.allocate(whole_pages(io_bytes), Kind.IO, kept=False)
            held.callback(io.free)
            lease = reservation.allocate(lease_bytes, Kind.ACTIVATION, kept=False)
            held.callback(lease.free)

            parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
            with _time_limit(context):
                result = context.run(shapes, parts, io, lease)
            self._needs.record(profile, shapes, result)
            # In and out again: it is for the device's peak, which covers load-time runs too.
            self._ledger.request(self._owner, io_bytes + result.live_bytes)
            self._ledger.request(self._owner, -io_bytes - result.live_bytes)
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
        raise InvalidRequestError(f"the run didn't end within {TIME_LIMIT_S:g} s") from None
    finally:
        timer.cancel()
        timer.join()  # so that it never touches a closed context

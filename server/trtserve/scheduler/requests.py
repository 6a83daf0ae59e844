"""A request, a batch of them, and an answer."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtserve.backends.contract import Need
from trtserve.compiler.validation import Fit
from trtserve.config.queue import LEAST_URGENT
from trtserve.errors import QueueTimeoutError, UnavailableError
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Array, InputShapes

if TYPE_CHECKING:
    from trtserve.executor.instance import Model
    from trtserve.executor.pieces import Pieces

_NOTHING = Need()
_NO_FIT = Fit((), 0, None, 0)


@dataclass(slots=True)
class Answer:
    outputs: Mapping[str, Array]
    profile: Profile
    batch_rows: int
    queue_ns: int
    compute_ns: int


@dataclass(slots=True, eq=False)
class Request:
    inputs: Mapping[str, Array]
    arrived_ns: int
    reply: "asyncio.Future[Answer]"  # touched only on the event loop
    version: str | None = None
    outputs: Collection[str] = ()  # those that it names
    level: int = LEAST_URGENT  # of priority
    is_delayed: bool = False  # its timeout has put it behind the others of its level
    size_bytes: int = 0  # of its inputs
    timeout_ns: int = 0  # after which it must not start. 0: none
    is_abandoned: bool = False  # no one waits for its answer
    # These two are set when a model takes it, which may be after a load.
    model: "Model | None" = None
    fit: Fit = _NO_FIT
    # And these if it has been too large for the room that there was.
    least: Need = _NOTHING
    needed_bytes: int = 0
    # Since its last good run: those that the device has failed, and those that found it full.
    failure_count: int = 0
    full_count: int = 0
    pieces: "Pieces | None" = None  # if it is split. `inputs` and `fit` are then one piece's.
    is_late: bool = False  # under overload, it has given way to those that can be in time

    @property
    def has_begun(self) -> bool:
        """Then its timeout no longer applies, though it waits between its pieces."""
        return self.pieces is not None and self.pieces.done_rows > 0

    def count_failure(self, *, is_full: bool) -> int:
        """Returns how many of that kind came before."""
        if is_full:
            self.full_count += 1
            return self.full_count - 1
        self.failure_count += 1
        return self.failure_count - 1

    def place(self) -> tuple[int, bool, int]:
        """The lower goes first."""
        gives_way = (self.is_delayed or self.is_late) and not self.has_begun
        return self.level, gives_way, self.arrived_ns


@dataclass(slots=True, eq=False)
class Batch:
    requests: list[Request]
    shapes: InputShapes
    rows: int
    profile: int
    length: int = 0  # along the padded axis, if there is one
    due_ns: int = 0  # until then, it waits for company
    least: Need = _NOTHING  # above that once it has outgrown what it was given
    whole: "Batch | None" = None  # the retry that it is the first part of


def queue_full(limit: int, unit: str = "requests") -> UnavailableError:
    return UnavailableError(f"Exceeds maximum queue size of {limit} {unit}")


def timed_out(request: Request) -> QueueTimeoutError:
    return QueueTimeoutError(
        f"Request timeout expired after {request.timeout_ns / 1e6:g} ms in the queue"
    )

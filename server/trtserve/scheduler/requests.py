"""A request as it waits in a queue, and a batch of them."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from trtserve.backends.contract import Need
from trtserve.compiler.validation import Fit
from trtserve.config.queue import LEAST_URGENT
from trtserve.errors import OverloadedError, QueueFullError, QueueTimeoutError, UnavailableError
from trtserve.spec.messages import NO_EXTRAS, Extras
from trtserve.spec.tensors import Array, InputShapes

_NOTHING = Need()
_NO_FIT = Fit((), 0, None, 0)


@dataclass(slots=True, eq=False)
class Chunk:
    """What a request has of its sequence, once its turn has come."""

    inputs: Mapping[str, Array]  # these two are as its caller gave them
    outputs: Collection[str]
    slot: int
    states: Mapping[str, Array]
    home: Hashable  # what has run its sequence so far. None: it is the first.
    is_taken: bool = False  # by a decoupled model, which may answer it after later ones

    def enter(self, home: Hashable, loss: str) -> None:
        """Raises unless it may run there. `loss` says what it would mean if it may not."""
        if self.home not in (None, home):
            raise UnavailableError(f"the sequence has ended, since {loss}. Start it again")
        self.home = home


@dataclass(slots=True, eq=False)
class Request:
    """A request that has been accepted. It names its model and its executor only by ids."""

    inputs: Mapping[str, Array]
    arrived_ns: int
    id: int = 0
    version: str | None = None
    outputs: Collection[str] = ()  # those that it names
    level: int = LEAST_URGENT  # of priority
    size_bytes: int = 0  # of its inputs
    timeout_ns: int = 0  # after which it must not start. 0: none
    is_slice: bool = False  # these three are as in CoreRequest
    is_continuation: bool = False
    extras: Extras = NO_EXTRAS
    sequences: object = None  # the sequence batcher that has it, if it is a chunk
    chunk: Chunk | None = None
    is_delayed: bool = False  # its timeout has put it behind the others of its level
    is_late: bool = False  # under overload, it has given way to those that can be in time
    is_patient: bool = False  # it has waited for longer than any caller who left
    is_abandoned: bool = False  # no one waits for its answer
    # These three are set when a model's queue takes it, which may be after a load.
    executor_id: str = ""
    model_id: int = 0
    fit: Fit = _NO_FIT
    # And these if it has been too large for the room that there was.
    least: Need = _NOTHING
    needed_bytes: int = 0
    # Its runs that the device has failed, and those that found the device full.
    failure_count: int = 0
    full_count: int = 0

    def count_failure(self, *, is_full: bool) -> int:
        """Counts a failed run, and returns how many of that kind came before."""
        if is_full:
            self.full_count += 1
            return self.full_count - 1
        self.failure_count += 1
        return self.failure_count - 1

    @property
    def follows_other_runs(self) -> bool:
        """Whether refusing it would waste earlier runs: as a slice, a chunk or a chunk's step."""
        is_step_of_chunk = self.extras.ensembles and self.extras.correlation_id
        return bool(self.is_continuation or self.chunk or is_step_of_chunk)

    def place(self) -> tuple[int, bool, int]:
        """Returns its sort key in the queue. The lower goes first."""
        return self.level, self.is_delayed or self.is_late, self.arrived_ns


@dataclass(slots=True, eq=False)
class Batch:
    """Requests that share one run."""

    requests: list[Request]
    shapes: InputShapes
    rows: int
    profile: int
    length: int = 0  # along the padded axis, if there is one
    due_ns: int = 0  # until then, it waits for more requests
    least: Need = _NOTHING  # above that once it has outgrown what it was given
    whole: "Batch | None" = None  # the retry that it is the first part of


def queue_full(limit: int, unit: str = "requests") -> QueueFullError:
    return QueueFullError(f"Exceeds maximum queue size of {limit} {unit}")


def shed(request: Request, now_ns: int) -> OverloadedError:
    return OverloadedError(
        f"it is overloaded: callers are leaving before their turn, and this request has waited for "
        f"{(now_ns - request.arrived_ns) / 1e6:.0f} ms. Try again later"
    )


def timed_out(request: Request) -> QueueTimeoutError:
    text = f"Request timeout expired after {request.timeout_ns / 1e6:g} ms in the queue"
    if request.sequences is not None:  # in Triton's words
        text += ": the timeout of the corresponding sequence has been expired"
    return QueueTimeoutError(text)

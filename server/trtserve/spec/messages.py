"""The messages that cross the core's boundary: a request going in, and what comes back.

They are plain data. None refers to a future, a lock, a loaded model or a device, so they can
travel between processes.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from trtserve.errors import TrtserveError
from trtserve.spec.ensemble import Graph
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Array, InputShapes
from trtserve.spec.views import View

MAX_WAIT_NS = 7 * 86400 * 10**9  # the platform's timers overflow on what a caller can ask for

_next_id = itertools.count().__next__


class Extras(NamedTuple):
    """What an engine has no use for, and Python models and ensembles do. Steps inherit it."""

    request_id: str = ""  # the caller's own
    parameters: str = "{}"  # in JSON
    correlation_id: int | str = 0
    flags: int = 0
    is_streamed: bool = False  # its sender takes any number of responses
    call_id: int = 0  # of the Python model's call that it serves
    ensembles: tuple[str, ...] = ()  # that it is a step of, the outermost first
    owner: str = ""  # which stands for its caller's key, since a sequence belongs to one


NO_EXTRAS = Extras()


@dataclass(slots=True)
class CoreRequest:
    """One run's worth of tensors for a model."""

    model: str
    inputs: Mapping[str, Array]
    version: str | None = None  # None: the highest
    outputs: Collection[str] = ()  # empty: all
    timeout_ns: int = 0  # for its wait, besides the model's own limit. 0: none
    priority: int = 0
    size_bytes: int = 0  # of its inputs
    # The caller has nothing else to do, so a very short run may be made on its own thread.
    is_alone: bool = False
    extras: Extras = NO_EXTRAS
    # It holds some rows of a request that was split, in the model's own shapes.
    is_slice: bool = False
    # An earlier slice has run, so this one meets no timeout and no limit of the queue.
    is_continuation: bool = False
    arrived_ns: int = 0  # on the monotonic clock, if it counts as having come earlier than now
    awaits_receipt: bool = False  # its sender must hear at once of a refusal, and of its share
    id: int = field(default_factory=_next_id)

    def renewed(self, **changes: Any) -> Self:
        """Returns a copy with an id of its own, to be sent as another request."""
        return replace(self, id=_next_id(), is_alone=False, **changes)


class Receipt(NamedTuple):
    """What the core says at once of a request that it has accepted."""

    timeout_ns: int  # after which the caller should have it expired. 0: never
    delay_ns: int  # after which the caller should have it put behind the others. 0: never
    run_share: float  # how much of one run it fills. 1 if it runs alone, or waits for a load.


@dataclass(slots=True)
class Answer:
    """A request's outputs, in the model's own shapes, and how they were computed."""

    outputs: Mapping[str, Array]
    version: str
    revision: int  # equal for answers from the same files and config
    view: View  # which turns the outputs into what clients see
    profile: Profile | None  # only an engine has any
    batch_rows: int
    queue_ns: int
    compute_ns: int
    parameters: Mapping[str, object] | None = None  # a Python model's own
    is_empty: bool = False  # it is no response, and only ends a decoupled model's stream


class Part(NamedTuple):
    """A decoupled model's response that isn't its last. Its receiver must acknowledge it."""

    outcome: Answer | TrtserveError
    size_bytes: int


class Steps(NamedTuple):
    """Says that a request is for an ensemble, whose steps its sender is to send.

    The request stays open until then, as with a `Split`.
    """

    graph: Graph
    version: str
    revision: int
    view: View
    rows: int
    timeout_ns: int  # for all its steps' waits together
    arrived_ns: int


class Split(NamedTuple):
    """Says that no profile holds all of a request's rows, and how to send them in slices.

    The request stays open, and keeps an unload call waiting, until its sender aborts it.
    """

    shapes: InputShapes  # of the whole, as the model takes them
    slice_rows: int
    last_rows: int  # of the last slice. It may overlap the one before, to suit a profile.
    revision: int
    arrived_ns: int  # for the first slice, which takes over its place and its timeout


# A request's id, and what has come of it.
Response = tuple[int, Answer | Part | Split | Steps | TrtserveError]


class Capacity(NamedTuple):
    """How much of a model's work can usefully be queued at once."""

    stream_count: int
    max_queue_size: int
    is_batched: bool | None  # None: it isn't loaded
    batch_rows: int  # of the largest batch that its load has tried

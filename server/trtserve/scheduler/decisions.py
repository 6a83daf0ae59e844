"""What the scheduler hands the executor, which carries it out with no lock held."""

from dataclasses import dataclass

from trtserve.backends.contract import Context
from trtserve.errors import UnavailableError
from trtserve.memory.budget import Block, Reservation, whole_pages
from trtserve.scheduler.model import ScheduledModel, Slot
from trtserve.scheduler.requests import Batch, Request


@dataclass(slots=True)
class Sizes:
    """The memory that one run is given."""

    io_bytes: int
    lease_bytes: int  # of the stream's pool block; 0 unless user-managed
    own_block_bytes: int  # the context's own block; 0 if user-managed
    context_growth_bytes: int  # what making or switching the context allocates
    spare_bytes: int  # for what the library allocates by itself while it runs
    likely_spare_bytes: int  # more of that, to be reserved only if it is free
    live_bytes: int  # what these shapes used last time; 0 if they are new
    passing_lease_bytes: int = 0  # in place of the pool's: a block for this run alone

    @property
    def whole_bytes(self) -> int:
        """All that the run needs on a stream that has no blocks yet."""
        others_bytes = self.context_growth_bytes + self.spare_bytes + self.passing_lease_bytes
        return whole_pages(self.io_bytes) + self.lease_bytes + others_bytes


@dataclass(slots=True, eq=False)
class Free:
    """An order to give a pool's block or a model's context back. Nothing else refers to it."""

    size_bytes: int
    block: Block | None = None
    context: Context | None = None
    model: ScheduledModel | None = None  # whose context it is


@dataclass(slots=True, eq=False)
class Preallocation:
    """An order to grow an idle stream's blocks to these sizes. It gets no job meanwhile."""

    stream: int
    lease_bytes: int
    io_bytes: int
    reservation: Reservation


@dataclass(slots=True)
class Job:
    """An order to run a batch, with its stream, context and memory already reserved."""

    stream: int
    model: ScheduledModel
    batch: Batch
    place: Slot  # taken from its group, which bounds how many run at once
    slot: Slot  # that place, or one kept for this run's CUDA graph
    sizes: Sizes
    reservation: Reservation
    makes_context: bool
    switches_profile: bool
    grows_pool: bool
    free: Free | None = None  # to be done first
    started_ns: int = 0
    expected_ns: int = 0  # which its model has been charged, until it ends
    run_ns: int = 0  # once it has
    is_interrupted: bool = False  # then its context is closed afterwards
    ready_ns: int = 0  # when its context and its blocks were, on the monotonic clock

    @property
    def changes_context(self) -> bool:
        return self.makes_context or self.switches_profile


@dataclass(slots=True)
class Refusal:
    """An order to fail a request that has waited too long, or doesn't fit the memory."""

    request: Request
    model: ScheduledModel
    error: UnavailableError


Decision = Job | Free | Refusal

"""What the dispatcher hands a stream."""

from dataclasses import dataclass

from trtserve.errors import DeviceFullError, OutOfMemoryError, QueueTimeoutError
from trtserve.executor.instance import Model
from trtserve.memory.budget import Reservation
from trtserve.scheduler.contexts import Slot
from trtserve.scheduler.requests import Batch, Request
from trtserve.scheduler.sizing import Sizes


@dataclass(slots=True)
class Job:
    """A batch with all that it needs to run. Nothing of this is held by a batch that waits."""

    stream: int
    model: Model
    batch: Batch
    place: Slot  # taken from its group, which bounds how many run at once
    slot: Slot  # that place, or one kept for this run's CUDA graph
    sizes: Sizes
    reservation: Reservation
    makes_context: bool
    switches_profile: bool
    grows_pool: bool
    started_ns: int = 0
    is_interrupted: bool = False  # then its context is closed afterwards
    ready_ns: int = 0  # when its context and its blocks were, on the monotonic clock

    @property
    def changes_context(self) -> bool:
        return self.makes_context or self.switches_profile


@dataclass(slots=True)
class Refusal:
    """A request whose timeout has passed, or that doesn't fit the budget or the device."""

    request: Request
    error: OutOfMemoryError | QueueTimeoutError | DeviceFullError

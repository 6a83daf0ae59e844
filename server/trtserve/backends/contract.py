"""What the server asks of an inference library. It has the shape of TensorRT's API.

A backend compiles and loads an engine; an engine tells its needs and creates contexts with a
strategy; a context selects a profile, takes a lease, and runs. Backends decide nothing: sizes,
retries and scheduling belong to the callers. Device memory comes only from the reservation or
the blocks that a call is handed.

A thread calls `load`, engines and contexts only inside `Backend.stream()`. An engine may be
used by many threads at once, a context by one at a time.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from trtserve.memory.budget import Allocator, Block, Reservation
from trtserve.profiles import Profile, Strategy
from trtserve.tensors import Array, InputShapes, Signature

DEFAULT_LANE_COUNT = 4


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. Code outside `backends` asks this, never which backend it has."""

    name: str
    version: str
    platform: str  # in model metadata, as Triton names it
    file_suffixes: frozenset[str]
    datatypes: frozenset[str]
    strategies: frozenset[Strategy]


@dataclass(frozen=True)
class DeviceInfo:
    id: str  # "cpu" or "cuda:N"
    name: str
    uuid: str | None
    lane_count: int


@dataclass(frozen=True)
class DeviceGauges:
    """What the device itself reports. Never an input to the ledger."""

    total_bytes: int
    free_bytes: int
    observed_bytes: int | None  # this process's use, where the device can attribute it


@dataclass(frozen=True)
class ModelFile:
    path: Path
    signature: Signature
    external_files: tuple[str, ...]  # weights kept apart, relative to the file's folder
    operators: frozenset[str]  # the ONNX operators in it, where the file tells

    @property
    def paths(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.external_files)]


class RunResult(NamedTuple):
    outputs: dict[str, Array]  # host arrays that alias no block
    needed_bytes: int  # the smallest activation block in which this run works
    live_bytes: int  # the most that it had in use at once; less, by the gaps in the block


class BlockTooSmallError(Exception):
    """The run outgrew its activation block. It left no trace, and may be tried again."""

    def __init__(self, min_bytes: int) -> None:
        super().__init__(min_bytes)
        self.min_bytes = min_bytes  # more than the block had, but maybe not yet enough


class Context(Protocol):
    @property
    def blocks(self) -> Sequence[Block]:
        """What it owns now: its state and, unless user-managed, its activation block."""

    def select_profile(self, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Afterwards it owns an activation block of `block_bytes`; a new one is reserved for."""

    def run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        lease: Block | None,
    ) -> RunResult:
        """Joins each input's contiguous parts along axis 0 in `io`, runs, and waits.

        Only a user-managed context takes a lease. Raises BlockTooSmallError, or
        InvalidRequestError if the model refuses the values.
        """

    def interrupt(self) -> None:
        """From any thread: fails its run early, if the library can. It is not run again."""

    def close(self) -> None: ...


class Engine(Protocol):
    @property
    def context_state_bytes(self) -> int:
        """What each context holds besides its activation block."""

    def activation_bytes(self, profile: int) -> int | None:
        """One run at the profile's largest shapes. None: only running it can tell."""

    def io_bytes(self, shapes: InputShapes) -> int:
        """The I/O block that a run of these shapes needs. Any thread may ask; it never waits."""

    def create_context(
        self, strategy: Strategy, profile: int, block_bytes: int, reservation: Reservation
    ) -> Context:
        """A context on that profile. `block_bytes` is 0 for a user-managed one."""

    def close(self) -> None:
        """Frees the weights. Its contexts must be closed first."""


class Backend(Protocol):
    """One library on one device."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def device(self) -> DeviceInfo: ...

    @property
    def allocator(self) -> Allocator: ...

    def gauges(self) -> DeviceGauges: ...

    def stream(self) -> AbstractContextManager[None]:
        """Binds the calling thread to the device, with a stream of its own."""

    def inspect(self, path: Path) -> ModelFile: ...

    def build_key(self, profiles: Sequence[Profile]) -> str:
        """All that a compiled model depends on, besides its source's content."""

    def compile(self, file: ModelFile, profiles: Sequence[Profile], folder: Path) -> None:
        """Writes into the empty folder all that `load` needs."""

    def load(self, folder: Path, signature: Signature, reservation: Reservation) -> Engine:
        """Loads the weights once, for all the engine's contexts."""

"""What the server asks of an inference library. It has the shape of TensorRT's API.

A backend compiles and loads an engine; an engine tells its needs and creates contexts with a
strategy; a context selects a profile, takes a lease, and runs. Backends decide nothing: sizes,
retries and scheduling belong to the callers. Device memory comes only from the reservation or
the blocks that a call is handed.

A thread calls `load`, engines and contexts only inside `Backend.stream()`. An engine may be
used by many threads at once, a context by one at a time.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, Self

from pydantic import TypeAdapter

from trtserve.backends.hashed_files import HashedFiles, Stamp
from trtserve.backends.support import Support
from trtserve.config.model import ModelConfig
from trtserve.memory.budget import Allocator, Block, Reservation
from trtserve.spec.embedding import Embedding
from trtserve.spec.padding import Padding
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import Array, InputShapes, Signature
from trtserve.spec.views import View

_FILE_NAME = "description.json"

MAX_BLOCK_PADDING_BYTES = 1 << 16  # that a library may add to an activation block
_NO_VIEW = View({}, {}, 0, limits_rows=False, changes_outputs=False)


@dataclass(frozen=True)
class Description:
    """What a cache entry records of its engine, which can so be told without loading it.

    Its fields, and those of the types in it, are a stored format: add to them, never rename.
    """

    signature: Signature
    ranges: tuple[dict[str, tuple[AxisRange, ...]], ...]  # for each profile, by input
    activation_bytes: tuple[int | None, ...]  # for each profile, one run at its largest shapes
    weights_bytes: int | None = None

    @staticmethod
    def read(folder: Path) -> "Description | None":
        """Reads the description in an entry's folder. Returns None if the backend writes none."""
        path = folder / _FILE_NAME
        return TypeAdapter(Description).validate_json(path.read_bytes()) if path.exists() else None

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_bytes(TypeAdapter(Description).dump_json(self, indent=1))


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. Code outside `backends` asks this, never which backend it has."""

    name: str
    version: str
    platform: str  # in model metadata, as Triton names it
    file_suffixes: frozenset[str]
    datatypes: frozenset[str]
    strategies: frozenset[Strategy]
    device_kind: Literal["cpu", "cuda"]
    options: Mapping[str, Support]  # each device setting and engine option, by its name
    compiles_quickly: bool = False  # in seconds, so candidates can be compared by compiling them
    needs_ranges: bool = False  # every dynamic axis must be bounded
    checks_values: bool = True  # an index out of range fails the run
    knows_needs: bool = False  # a context tells what a run needs before it does any work
    switch_holds_both: bool = False  # the new block may be made before the old one is freed
    load_slack_bytes: int = 0  # to reserve besides at a first load, since it may need more
    # Making a context and its first run are slow, and a free stalls every run on the device. So
    # contexts are made and run at load, and what a load allocates is reused.
    has_slow_setup: bool = False


@dataclass(frozen=True)
class DeviceInfo:
    id: str  # "cpu" or "cuda:N"
    name: str
    uuid: str | None
    stream_count: int
    thread_count: int = 1  # the most that work on one run

    @property
    def ordinal(self) -> int | None:
        """The GPU's number, or None for the CPU."""
        return int(number) if (number := self.id.partition(":")[2]) else None


@dataclass(frozen=True)
class DeviceGauges:
    """A device's memory, as the device itself reports it."""

    total_bytes: int
    free_bytes: int
    observed_bytes: int | None  # this process's use, where the device can attribute it
    pinned_host_bytes: int | None = None  # staging buffers, which lie outside the ledger


@dataclass(frozen=True)
class DeviceActivity:
    """How busy the whole device is, whoever uses it. A figure that it doesn't give is None."""

    busy_share: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    energy_j: float | None = None  # since the server opened it


@dataclass(frozen=True)
class ModelFile:
    """What inspecting a model's file has shown."""

    path: Path  # as messages name it. It may hold other bytes by now.
    signature: Signature
    external_files: tuple[str, ...]  # weights kept apart, relative to the file's folder
    operators: Mapping[str, str]  # the ONNX operators in it, each with its first node
    is_prebuilt: bool = False  # its signature is empty here: compiling it gives a Description
    metadata: str | None = None  # as in View
    is_timed_by_shapes: bool = False  # no values can make a run much longer than another
    # The inputs whose values can decide a tensor's size or a loop's count, so that shapes alone
    # don't tell what a run needs. A plan has no graph to show them.
    sizing_inputs: tuple[str, ...] = ()
    probability_outputs: frozenset[str] = frozenset()  # those that a softmax or a sigmoid makes
    sparse_bytes: int = 0  # that its sparse weights take once they are dense
    repeats_strings: bool = False  # it can make many copies of a caller's
    repeated_constant_bytes: int = 0  # the longest string of its own that a caller can have copied
    declared: Signature | None = None  # by the graph itself, whatever a config makes of it
    stamp: Stamp | None = field(default=None, compare=False)  # of the file that all this came from
    hashed: HashedFiles | None = field(default=None, compare=False)  # all of its `paths`
    copy: Path | None = field(default=None, compare=False)  # a build's own, of the hashed bytes
    stored_graph: Path | None = field(default=None, compare=False)  # see `read_graph`

    def __post_init__(self) -> None:
        # The signature is replaced as a config is applied. An input that has become a shape tensor
        # is bounded by the profiles, and one that has gone is a weight.
        if self.sizing_inputs:
            free = {spec.name for spec in self.signature.inputs if not spec.is_shape}
            names = tuple(name for name in self.sizing_inputs if name in free)
            object.__setattr__(self, "sizing_inputs", names)

    @property
    def paths(self) -> list[Path]:
        return self._with_weights(self.path)

    @property
    def read_path(self) -> Path:
        """The path that a build opens. The external weights lie beside it."""
        return self.copy or self.path

    @property
    def digests(self) -> list[bytes]:
        assert self.hashed is not None
        return [self.hashed.digests[path] for path in self.paths]

    @property
    def size_bytes(self) -> int:
        if self.hashed:
            return self.hashed.size_bytes
        return sum(path.stat().st_size for path in self.paths)

    def working_bytes(self, copy_count: int) -> int:
        """Estimates a child that holds its graph so often. External weights are only mapped."""
        return self.size_bytes + (copy_count - 1) * self._graph_bytes

    @property
    def _graph_bytes(self) -> int:
        stamp = self.hashed.stamps[self.path] if self.hashed else None
        return stamp.size_bytes if stamp else self.path.stat().st_size

    def with_digests(self) -> Self:
        """Hashes its files. Raises FileChangedError if they aren't those that were inspected."""
        return replace(self, hashed=HashedFiles.of(self.paths, {self.path: self.stamp}))

    def copied_to(self, folder: Path) -> Self:
        """Copies its files. Raises FileChangedError if they aren't those that were hashed."""
        assert self.hashed is not None
        copy = folder / self.path.name
        for path, target in zip(self.paths, self._with_weights(copy), strict=True):
            self.hashed.copy(path, target)
        return replace(self, copy=copy)

    def _with_weights(self, path: Path) -> list[Path]:
        return [path, *(path.parent / name for name in self.external_files)]


@dataclass(frozen=True)
class Recipe:
    """A model as it is to be compiled and loaded."""

    file: ModelFile
    config: ModelConfig
    profiles: tuple[Profile, ...] = ()
    view: View = _NO_VIEW  # backends never look at it
    max_output_bytes: int | None = None  # of one request, where no profile bounds them
    padding: Padding | None = None  # as declared, and not yet checked
    embedding: Embedding | None = None  # if its text task is `embed`

    @property
    def signature(self) -> Signature:
        return self.file.signature


class MakeRoom(Protocol):
    def __call__(self, least_bytes: int, takes_more: bool, /) -> AbstractContextManager[int | None]:
        """Reserves that much for a build, or more.

        The block gets how much, or None for no limit.
        """


@dataclass(frozen=True)
class BuildSite:
    """Where a build writes, and how it gets its memory."""

    folder: Path  # empty, for all that `load` will need
    shared_folder: Path  # for what builds share, those of other processes too
    make_room: MakeRoom


class Use(Enum):
    """What a context is made for."""

    PLAIN = auto()
    REPLAYING = auto()  # it may record a run that repeats, as a CUDA graph
    TRIAL = auto()  # at load: equal runs must give equal answers
    CHECKING = auto()  # a trial, which also finds the outputs that its first run leaves unwritten


class Need(NamedTuple):
    """The memory that one run takes."""

    block_bytes: int = 0  # the smallest activation block in which the run works
    io_bytes: int = 0
    spare_bytes: int = 0  # what the library allocates by itself while it runs


class RunResult(NamedTuple):
    outputs: dict[str, Array]  # host arrays that alias no block
    need: Need
    live_bytes: int  # the most that it had in use in its block at once
    unwritten: tuple[str, ...] = ()  # outputs. Only a CHECKING context looks.
    varying_bytes: int = 0  # of its I/O bytes, those that other values would change


class ShortOfMemoryError(Exception):
    """A call outgrew its blocks or its reservation. It may be tried again, with more.

    Each figure is a lower bound, or 0. With `missing_bytes`, a context must not be used again.
    """

    def __init__(self, block_bytes: int = 0, io_bytes: int = 0, missing_bytes: int = 0) -> None:
        super().__init__(block_bytes, io_bytes, missing_bytes)
        self.block_bytes = block_bytes
        self.io_bytes = io_bytes
        self.missing_bytes = missing_bytes  # from the reservation


class Context(Protocol):
    """Runs an engine, one batch at a time."""

    @property
    def blocks(self) -> Sequence[Block]:
        """The memory that it owns now: its state and, unless user-managed, its activation block."""

    @property
    def block_bytes(self) -> int:
        """The size of the activation block that it was last asked to have."""

    def select_profile(self, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Switches to that profile, with an activation block of that size.

        The reservation covers a new block. If it raises, the context must not be used again.
        """

    def run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        lease: Block | None,
        reservation: Reservation,
        wanted: Collection[str] = (),
    ) -> RunResult:
        """Runs the model once: joins each input's contiguous parts in `io`, computes, and waits.

        If any outputs are `wanted`, it may leave the others out. Its needs are the same either way.
        Only a user-managed context takes a lease. Raises ShortOfMemoryError, or
        InvalidRequestError if the model refuses the values. After a DeviceError or a
        DeviceFullError it must not be used again. In every case the blocks are free again.
        """

    def query(self, shapes: InputShapes, reservation: Reservation) -> Need | None:
        """Returns what a run of these shapes needs, or None if only running can tell.

        It is for a user-managed context, which it sets up for that run. It raises as `run` does.
        """

    def interrupt(self) -> None:
        """Fails the current run early, if the library can.

        Any thread may call it, and the context is not run again.
        """

    def close(self) -> None: ...


class Engine(Protocol):
    """A loaded model: its weights, which its contexts share.

    Any thread may ask for its sizes, which never waits.
    """

    @property
    def replays(self) -> bool:
        """Whether a context gains by being kept for one set of shapes, on one stream."""

    @property
    def context_state_bytes(self) -> int:
        """The most that a context has been seen to hold besides its activation block."""

    def creation_bytes(self, strategy: Strategy, profile: int) -> int:
        """Returns the bytes to reserve for a new context, besides its activation block."""

    def activation_bytes(self, profile: int) -> int | None:
        """Returns the block for a profile's largest shapes, or None if only a run can tell."""

    def io_bytes(self, shapes: InputShapes) -> int:
        """Returns the least size of the I/O block for a run of these shapes."""

    def create_context(
        self, strategy: Strategy, profile: int, block_bytes: int, reservation: Reservation, use: Use
    ) -> Context:
        """Creates a context on that profile. `block_bytes` is 0 for a user-managed one."""

    def save_kernels(self) -> None:
        """Keeps what it has compiled on the device for its next load. No context may be running."""

    def close(self) -> None:
        """Frees the weights. Its contexts must be closed first."""


class Compiler(Protocol):
    """The part of a backend that reads and builds models, and runs none."""

    @property
    def capabilities(self) -> Capabilities: ...

    def gauges(self) -> DeviceGauges | None:
        """Reads the device's memory. Returns None if it builds without its device."""

    def inspect(self, path: Path, suffix: str = "") -> ModelFile:
        """Reads a model file's signature and operators. `suffix` overrides the file's own."""

    def missing_operators(self, recipe: Recipe) -> Collection[str]:
        """Lists the file's operators that neither the library nor a plugin has.

        It takes a second or so.
        """

    def build_key(self, recipe: Recipe) -> str:
        """Returns all that a compiled model depends on, besides its source's content."""

    def compile(self, recipe: Recipe, site: BuildSite) -> None: ...

    def close(self) -> None:
        """Releases the library. Call it last, on the thread that opened it."""


class Backend(Compiler, Protocol):
    """One inference library on one device, which compiles models and loads them."""

    @property
    def device(self) -> DeviceInfo: ...

    @property
    def allocator(self) -> Allocator: ...

    def gauges(self) -> DeviceGauges: ...

    def activity(self) -> DeviceActivity: ...

    def observed_bytes_of(self, pid: int) -> int | None:
        """Returns another process's use of a GPU, where the device can attribute it."""

    def stream(self) -> AbstractContextManager[None]:
        """Binds the calling thread to the device, with a stream of its own.

        These nest, for one device or several. Calls go to the device of the innermost.
        """

    def load(self, folder: Path, recipe: Recipe, reservation: Reservation) -> Engine:
        """Loads the weights once, for all the engine's contexts."""

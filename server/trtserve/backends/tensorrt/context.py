"""A TensorRT execution context: its memory, its profile, its runs and its CUDA graph."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from trtserve.backends.contract import Need, RunResult, ShortOfMemoryError, Use
from trtserve.backends.tensorrt.allocator import Draw, Held, LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.calls import Calls
from trtserve.backends.tensorrt.cuda import Cuda, Stream
from trtserve.backends.tensorrt.driver import GATE, Graph
from trtserve.backends.tensorrt.plans import shape_of
from trtserve.backends.tensorrt.tail import LateOutputs, Tail, Temporaries
from trtserve.backends.tensorrt.transfer import (
    Layout,
    Place,
    Transfer,
    copy_out,
    host_tensor,
    lay_out,
    still_marked,
)
from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array, InputShapes, Shape, TensorSpec, describe

logger = logging.getLogger(__name__)

_MAX_LAYOUTS = 1024

# TensorRT needs one after any change. The second shows that nothing is allocated any more.
_PLAIN_RUNS_BEFORE_CAPTURE = 2
_MAX_FAILED_CAPTURES = 3  # in a row


@dataclass(eq=False)
class EngineState:
    """What an engine's contexts have in common.

    All streams use it. A lost update to a count here is harmless.
    """

    name: str
    cuda: Cuda
    allocator: LedgerAllocator
    inputs: Mapping[str, TensorSpec]
    outputs: Sequence[TensorSpec]
    on_host: Mapping[str, TensorSpec]  # shape tensors, mostly
    dynamic_inputs: frozenset[str]  # those whose shapes a context must be told
    profile_bytes: Sequence[int]
    static_bytes: int
    captures: bool
    allocates_outputs: bool  # all that are on the device are late, whatever their shapes
    is_stepwise: bool = False  # a run waits after each step, so that a failure names its cause
    can_capture: Callable[[trt.IExecutionContext, int], bool] = lambda context, stream: True
    has_one_stream: bool = True
    failed_captures: int = 0  # in a row
    state_bytes: int = 0  # the most that a context has held besides its block
    layouts: dict[tuple[int, InputShapes], Layout] = field(default_factory=dict)  # by profile too
    _lifecycle_lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def changing_contexts(self) -> Iterator[None]:
        """Guards a block that makes, switches or destroys a context.

        Making one releases the GIL and then calls back for it, while the other two keep it: on a
        lock inside the engine, they would deadlock.
        """
        with GATE.disturbing(), self._lifecycle_lock:
            yield

    def device_inputs(self, shapes: InputShapes) -> list[tuple[TensorSpec, Shape]]:
        specs = ((self.inputs[name], sizes) for name, sizes in shapes if name not in self.on_host)
        return [(spec, spec.shape_of(sizes)) for spec, sizes in specs]

    def remember(self, profile: int, shapes: InputShapes, layout: Layout) -> None:
        if self.on_host:
            return  # the values there may decide shapes, and inferring those writes outputs there
        if len(self.layouts) >= _MAX_LAYOUTS:
            self.layouts.clear()  # in one step, so streams need no lock
        self.layouts[profile, shapes] = layout

    def stop_capturing(self, reason: str) -> None:
        if self.captures:
            self.captures = False
            logger.warning("%s runs without CUDA graphs: %s", self.name, reason)


class Replay:
    """A context's CUDA graph: when it is captured, and when it is dropped.

    It keeps no reference to TensorRT's context, which must go when its owner lets it.
    """

    def __init__(self, shared: EngineState, *, is_wanted: bool) -> None:
        self.graph: Graph | None = None
        self._shared = shared
        self._is_wanted = is_wanted
        self._plain_runs = 0  # since the last change
        self._has_tried = False  # likewise

    @property
    def is_due(self) -> bool:
        is_warm = self._is_wanted and self._plain_runs >= _PLAIN_RUNS_BEFORE_CAPTURE
        return is_warm and not self._has_tried and self.graph is None and self._shared.captures

    def count_plain_run(self, *, has_allocated: bool) -> None:
        # A graph would replay with the addresses of memory that this run took and gave back.
        self._plain_runs = 1 if has_allocated else self._plain_runs + 1

    def capture(
        self, stream_handle: int, can_capture: bool, enqueue: Callable[[], bool], calls: Calls
    ) -> None:
        """Captures an enqueue as a graph, unless another thread would break that just now."""
        with GATE.capturing() as may_capture:
            if may_capture:
                self._capture(stream_handle, can_capture, enqueue, calls)

    def _capture(
        self, stream_handle: int, can_capture: bool, enqueue: Callable[[], bool], calls: Calls
    ) -> None:
        """Tries the capture. A failure leaves no graph, and no trace in `calls`."""
        shared, draw, self._has_tried = self._shared, calls.draw, True
        reservation, draw.reservation = draw.reservation, None  # nothing may be allocated in it
        if can_capture:
            self.graph = Graph.capture(
                stream_handle, lambda: enqueue() and not (calls.reports or draw.missing_bytes)
            )
        shared.failed_captures = 0 if self.graph else shared.failed_captures + 1
        if shared.failed_captures >= _MAX_FAILED_CAPTURES:
            cause = calls.reports[0].text if calls.reports else "it can't be captured"
            shared.stop_capturing(cause)
        calls.reports.clear()
        draw.reservation, draw.missing_bytes = reservation, 0

    def drop(self) -> None:
        """Forgets the graph, as it must after any change of profile, shape or address."""
        if self.graph:
            self.graph.close()
        self.graph, self._plain_runs, self._has_tried = None, 0, False


class TensorRtContext:
    """Runs an engine, one batch at a time.

    Shapes and addresses are set only when they change, and any change drops the graph.
    """

    def __init__(self, shared: EngineState, strategy: Strategy, use: Use) -> None:
        self.block_bytes = 0
        self._shared = shared
        self._strategy = strategy
        self._is_checking = use is Use.CHECKING
        self._held: Held = {}
        self._awaited_block_bytes = 0
        self._host = {name: host_tensor(spec) for name, spec in shared.on_host.items()}
        self._tail = Tail()
        self._late = LateOutputs(self._tail)
        self._temporaries = Temporaries(
            self._tail, shared.allocator, has_one_stream=shared.has_one_stream
        )
        self._late_names: set[str] = set()
        self._profile = 0
        self._shapes: tuple[InputShapes, Layout, Need] | None = None
        # What TensorRT has been told of each tensor since the profile was selected.
        self._input_shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        # By identity, since a block that replaces another may well get its address.
        self._binding: tuple[Stream, Block, Block | None] | None = None
        self._replay = Replay(shared, is_wanted=use is Use.REPLAYING)
        self._is_open = False

    @property
    def blocks(self) -> list[Block]:
        return list(self._held.values())

    def open(
        self, create: Callable[[], trt.IExecutionContext | None], reservation: Reservation
    ) -> None:
        self._await_block()
        with self._shared.changing_contexts(), self._calling(reservation) as calls:
            if (context := create()) is None:
                calls.fail(f"creating a {self._strategy} context")
            self._context, self._is_open = context, True
            del context  # a traceback must not keep it alive
            self._context.temporary_allocator = self._temporaries
            calls.check(True, f"creating a {self._strategy} context")

    def select_profile(self, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Switches to that profile.

        TensorRT sizes the block itself, as the engine has said it would.
        """
        self.block_bytes = block_bytes
        if profile == self._profile:
            return
        self._unbind()
        self._shapes, self._profile = None, profile
        self._input_shapes, self._addresses = {}, {}
        if self._strategy is Strategy.ON_PROFILE_CHANGE:
            self._await_block()
        stream, action = self._shared.cuda.stream, f"selecting profile {profile}"
        with self._calling(reservation) as calls:
            # The binding's error isn't chained to ours, where it could keep the context alive.
            is_selected = False
            try:
                with suppress(RuntimeError), self._shared.changing_contexts():
                    self._context.set_optimization_profile_async(profile, stream.handle)
                    is_selected = True
            finally:
                stream.wait()  # it may queue copies, and the next run may be on another stream
            calls.check(is_selected, action)

    def run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        lease: Block | None,
        reservation: Reservation,
        wanted: Collection[str] = (),
    ) -> RunResult:
        stream = self._shared.cuda.stream
        for name in self._host:
            if name in parts:
                self._set_values(name, parts[name][0])
        with self._calling(reservation) as calls:
            layout, need = self._set_shapes(shapes, calls)
            if need.io_bytes > io.size_bytes or (lease and need.block_bytes > lease.size_bytes):
                raise ShortOfMemoryError(need.block_bytes, need.io_bytes)
            self._bind(layout, (stream, io, lease), calls)
            places = self._execute(layout, parts, stream, io, calls, wanted)
        outputs = {
            spec.name: copy_out(stream.staging, places[spec.name])
            if spec.name in places
            else self._host[spec.name].copy()
            for spec in self._shared.outputs
            if not wanted or spec.name in wanted
        }
        tail = self._tail
        # Temporaries that overflowed will lie in the next run's block, which is larger.
        spare_bytes = 0 if tail.has_overflowed else calls.draw.passing_bytes
        need = Need(need.block_bytes, max(need.io_bytes, tail.needed_bytes), spare_bytes)
        unwritten = still_marked(stream.staging, places.values()) if self._is_checking else ()
        self._is_checking = False
        varies = tail.temporary_bytes or any(-1 in shape for _, shape in layout.late_outputs)
        varying_bytes = need.io_bytes - tail.start if varies else 0
        return RunResult(outputs, need, need.block_bytes, unwritten, varying_bytes)

    def query(self, shapes: InputShapes, reservation: Reservation) -> Need:
        for name, sizes in shapes:
            if name in self._host and self._shared.inputs[name].is_shape:
                self._set_values(name, np.array(sizes))
        with self._calling(reservation) as calls:
            _, need = self._set_shapes(shapes, calls)
        return Need(need.block_bytes, need.io_bytes, calls.draw.passing_bytes)

    def interrupt(self) -> None:
        """Does nothing, since nothing stops a kernel that has started."""

    def close(self) -> None:
        self._unbind()
        if self._is_open:
            self._is_open = False
            with self._shared.changing_contexts():
                del self._context

    def _calling(self, reservation: Reservation) -> Calls:
        draw = Draw(reservation, self._held, Kind.CONTEXT, self._awaited_block_bytes)
        return Calls(self._shared.allocator, draw, self._note_draw)

    def _note_draw(self, draw: Draw) -> None:
        self._awaited_block_bytes = draw.awaited_block_bytes
        if draw.new:
            state_bytes = sum(each.size_bytes for each in self.blocks if each.kind is Kind.CONTEXT)
            self._shared.state_bytes = max(self._shared.state_bytes, state_bytes)

    def _await_block(self) -> None:
        """Tells the allocator which size of allocation will be the activation block.

        When that comes isn't documented: in this call, or as late as the next enqueue.
        """
        if self._strategy is Strategy.STATIC:
            self._awaited_block_bytes = self._shared.static_bytes
        elif self._strategy is Strategy.ON_PROFILE_CHANGE:
            self._awaited_block_bytes = self._shared.profile_bytes[self._profile]

    def _set_values(self, name: str, values: Array) -> None:
        tensor = self._host[name]
        values = values.reshape(tensor.shape)
        if not np.array_equal(tensor, values):  # TensorRT and a graph both remember them
            tensor[...], self._shapes = values, None

    def _set_shapes(self, shapes: InputShapes, calls: Calls) -> tuple[Layout, Need]:
        if self._shapes and self._shapes[0] == shapes:
            return self._shapes[1:]
        self._unbind()
        self._shapes = None
        layout = self._shared.layouts.get((self._profile, shapes))
        if not self._tell_shapes(shapes, are_new=layout is None) or calls.reports:
            self._input_shapes = {}  # there is no telling which it has kept
            calls.fail_on_shapes(f"on {describe(shapes)}")
        if layout is None:
            layout = self._lay_out(shapes, calls)
            self._shared.remember(self._profile, shapes, layout)
        for spec, _ in layout.late_outputs:
            self._make_late(spec.name, calls)
        # Only a user-managed context can be asked. For the others, the profile's size stands in.
        activation_bytes = self._shared.profile_bytes[self._profile]
        if self._strategy is Strategy.USER_MANAGED:
            # The answer can't be remembered: the call also divides the block for these shapes.
            activation_bytes = self._context.update_device_memory_size_for_shapes()
            calls.check(True, "sizing the run")  # 0 is its answer on an error, and a real size
        self._shapes = shapes, layout, Need(activation_bytes, layout.io_bytes)
        return self._shapes[1:]

    def _tell_shapes(self, shapes: InputShapes, *, are_new: bool) -> bool:
        """Sets the input shapes, and returns whether TensorRT takes them.

        Only new ones are checked.
        """
        try:
            for name, shape in shapes:
                if name in self._shared.dynamic_inputs and shape != self._input_shapes.get(name):
                    if not self._context.set_input_shape(name, shape):
                        return False
                    self._input_shapes[name] = shape
            for name, tensor in self._host.items():
                if not self._context.set_tensor_address(name, tensor.ctypes.data):
                    return False
            return not (are_new and self._context.infer_shapes())  # it lists inputs still unset
        except RuntimeError:
            return False

    def _lay_out(self, shapes: InputShapes, calls: Calls) -> Layout:
        outputs = [
            (spec, shape_of(self._context.get_tensor_shape(spec.name)))
            for spec in self._shared.outputs
            if spec.name not in self._host
        ]
        early, late = [], []
        for spec, shape in outputs:
            if -1 in shape or self._shared.allocates_outputs:
                late.append((spec, shape, self._context.get_max_output_size(spec.name)))
            else:
                early.append((spec, shape))
        calls.check(True, "sizing the run")
        return lay_out(self._shared.device_inputs(shapes), early, late)

    def _make_late(self, name: str, calls: Calls) -> None:
        if name not in self._late_names:  # once: the binding keeps a reference each time
            is_set = self._context.set_output_allocator(name, self._late)
            calls.check(is_set, f"taking an allocator for '{name}'")
            self._late_names.add(name)
            self._shared.stop_capturing(f"the shape of '{name}' depends on the data")

    def _bind(
        self, layout: Layout, binding: tuple[Stream, Block, Block | None], calls: Calls
    ) -> None:
        if binding == self._binding:
            return
        self._unbind()
        _, io, lease = binding
        assert io.address is not None
        if lease:  # even the same one: NVIDIA's samples always give it after sizing it
            assert lease.address is not None
            self._context.set_device_memory(lease.address, lease.size_bytes)
        old, self._addresses = self._addresses, {}
        for place in (*layout.inputs, *layout.outputs):
            name, address = place.spec.name, io.address + place.start
            if address != old.get(name) and not self._context.set_tensor_address(name, address):
                calls.fail("taking the run's memory")
            self._addresses[name] = address
        calls.check(True, "taking the run's memory")
        self._binding = binding

    def _unbind(self) -> None:
        self._replay.drop()
        self._binding = None

    def _execute(
        self,
        layout: Layout,
        parts: Mapping[str, Sequence[Array]],
        stream: Stream,
        io: Block,
        calls: Calls,
        wanted: Collection[str],
    ) -> dict[str, Place]:
        """Copies in, enqueues and copies out. Returns the outputs' places in the staging buffer."""
        assert io.address is not None
        marks_end = 0
        if self._is_checking:
            marks_end = io.size_bytes if layout.late_outputs else layout.late_start
        self._tail.begin(io.address, layout.late_start, io.size_bytes)
        if layout.late_outputs:
            self._late.clear()
        with Transfer(stream, io.address, is_stepwise=self._shared.is_stepwise) as transfer:
            transfer.send(layout, parts, marks_end)
            transfer.begin_step("running the model")
            self._enqueue(stream, calls)
            late = []
            for spec, shape in layout.late_outputs:
                if (place := self._late.place(spec, shape)) is None:
                    calls.fail(f"to write the output '{spec.name}'")
                late.append(place)
            transfer.fetch(layout, late, self._tail.outputs_end, wanted)
        return {place.spec.name: place for place in (*layout.outputs, *late)}

    def _enqueue(self, stream: Stream, calls: Calls) -> None:
        if self._replay.is_due:
            self._replay.capture(
                stream.handle,
                self._shared.can_capture(self._context, stream.handle),
                lambda: self._context.execute_async_v3(stream.handle),
                calls,
            )
        if self._replay.graph:
            self._replay.graph.launch(stream.handle)
            return
        is_enqueued = self._context.execute_async_v3(stream.handle)
        tail = self._tail
        if tail.lacks_output:
            least_bytes = max(tail.needed_bytes, tail.block_bytes + 1)
            raise ShortOfMemoryError(io_bytes=least_bytes)
        if not is_enqueued or calls.reports:
            calls.fail_run("to run the model")
        has_allocated = calls.draw.peak_bytes > 0 or tail.temporary_bytes > 0
        self._replay.count_plain_run(has_allocated=has_allocated)

"""What an engine's contexts have in common."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from trtserve.backends.tensorrt.allocator import LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.capture_gate import GATE
from trtserve.backends.tensorrt.cuda import Cuda
from trtserve.backends.tensorrt.layout import Layout
from trtserve.spec.tensors import InputShapes, Shape, TensorSpec

logger = logging.getLogger(__name__)

_MAX_LAYOUTS = 1024


@dataclass(eq=False)
class Shared:
    """All streams use it. A lost update to a count here is harmless."""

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
        """Held to make, switch or destroy one.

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

"""Allocators for what only the data can size, which lies in the tail of a run's I/O block.

Late outputs are cut from its start, and TensorRT's temporaries from its end. So a detector's runs
allocate and free nothing, however many boxes each finds. TensorRT calls both allocators in enqueue.
"""

from trtserve.backends.tensorrt.allocator import LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.plans import shape_of
from trtserve.backends.tensorrt.transfer import Place, padded_bytes, tensor_bytes
from trtserve.spec.tensors import Shape, TensorSpec

_TEMPORARY_ALIGNMENT_BYTES = 512  # where TensorRT asks for none, it expects the driver's


class Tail:
    """How much of the tail a context's current run has taken.

    Offsets count from the start of the block.
    """

    def __init__(self) -> None:
        self.begin(0, 0, 0)

    def begin(self, block_address: int, start: int, block_bytes: int) -> None:
        self.block_address = block_address
        self.start = start
        self.outputs_end = start
        self.block_bytes = block_bytes
        self.temporaries_start = block_bytes  # the lowest that any has had
        self.temporary_bytes = 0  # the most at once, with those that didn't fit
        self.has_overflowed = False  # a temporary didn't fit
        self.lacks_output = False  # an output didn't fit, which fails the run

    @property
    def needed_bytes(self) -> int:
        """The size of a block in which all of the run so far would have fitted."""
        return self.outputs_end + self.temporary_bytes


class LateOutputs(trt.IOutputAllocator):
    def __init__(self, tail: Tail) -> None:
        super().__init__()
        self._tail = tail
        self._starts: dict[str, int] = {}
        self._shapes: dict[str, Shape] = {}

    def clear(self) -> None:
        self._starts, self._shapes = {}, {}

    def place(self, spec: TensorSpec, queried: Shape) -> Place | None:
        """Returns where an output lies, or None if TensorRT didn't write it."""
        shape = self._shapes.get(spec.name, queried)
        if -1 in shape or not (spec.name in self._starts or 0 in shape):
            return None
        start = self._starts.get(spec.name, 0)
        return Place(spec, shape, start, start + tensor_bytes(spec, shape))

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        tail = self._tail
        start = tail.outputs_end + -(tail.block_address + tail.outputs_end) % max(alignment, 1)
        tail.outputs_end = start + padded_bytes(size)
        if tail.outputs_end > tail.temporaries_start:
            tail.lacks_output = True
            return 0
        self._starts[tensor_name] = start
        return tail.block_address + start

    def notify_shape(self, tensor_name: str, shape: trt.Dims) -> None:
        self._shapes[tensor_name] = shape_of(shape)


class Temporaries(trt.IGpuAllocator):
    """Allocates TensorRT's temporaries, as a stack that grows down.

    TensorRT frees all of it before the enqueue returns. One that doesn't fit is really allocated,
    since a refusal would cost the context.
    """

    def __init__(self, tail: Tail, overflow: LedgerAllocator, *, has_one_stream: bool) -> None:
        super().__init__()
        self._tail = tail
        self._overflow = overflow
        # Kernels that use a temporary may still be queued when it is freed. Only on a single
        # stream are they sure to end before those of its next user begin.
        self._reuses = has_one_stream
        self._depths: dict[int, int] = {}  # of those in use, by address: from the block's end

    def allocate(self, size: int, alignment: int, flags: int) -> int:
        if size == 0:
            return 0
        tail = self._tail
        below = max(self._depths.values(), default=0) if self._reuses else tail.temporary_bytes
        address = (end := tail.block_address + tail.block_bytes) - below - size
        address -= address % max(alignment, _TEMPORARY_ALIGNMENT_BYTES)
        depth = end - address
        tail.temporary_bytes = max(tail.temporary_bytes, depth)
        if (start := tail.block_bytes - depth) >= tail.outputs_end:
            tail.temporaries_start = min(tail.temporaries_start, start)
        else:
            tail.has_overflowed = True
            address = self._overflow.allocate(size, alignment, flags)
        if address:
            self._depths[address] = depth
        return address

    def deallocate(self, memory: int) -> bool:
        is_known = self._depths.pop(memory, None) is not None
        is_in_block = 0 <= memory - self._tail.block_address < self._tail.block_bytes
        return is_known if is_in_block else self._overflow.deallocate(memory)

    def reallocate(self, address: int, alignment: int, new_size: int) -> int:
        return 0  # TensorRT takes this for "can't resize", and keeps the old block

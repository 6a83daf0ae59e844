"""Lays a run's tensors out, and copies them to and from the GPU.

Each lies at the same offset in the I/O block and in the staging buffer.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from trtserve.backends.tensorrt.cuda import Stream
from trtserve.spec.tensors import DTYPES, Array, Shape, TensorSpec

_ALIGNMENT_BYTES = 256
# A data-dependent output gets room for its bound, up to this. The bound can be far above the truth.
_MAX_LATE_GUESS_BYTES = 1 << 20

# Its bytes all differ, so no constant of a narrow type looks like it. A shorter output than one
# whole mark might match by chance.
_MARK = np.frombuffer(bytes.fromhex("a73cd95e81f26bc4"), np.uint8)
# NumPy lets go of the GIL for a copy of over 500 elements, and getting it back from a busy thread
# takes far longer than a small copy does. So a tensor up to this size is copied as plain bytes.
_MAX_BYTES_UNDER_GIL = 128 << 10


def padded_bytes(size_bytes: int) -> int:
    """Rounds a size up to the alignment, and never to 0: an empty tensor needs an address too."""
    return max(-(-size_bytes // _ALIGNMENT_BYTES), 1) * _ALIGNMENT_BYTES


def tensor_bytes(spec: TensorSpec, shape: Shape) -> int:
    return math.prod(shape) * DTYPES[spec.datatype].itemsize


def host_tensor(spec: TensorSpec) -> Array:
    """Makes the array for a tensor that TensorRT reads or writes on the host.

    Its shape is fixed.
    """
    size_bytes = tensor_bytes(spec, tuple(spec.wire_shape))
    memory = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + size_bytes].view(DTYPES[spec.datatype]).reshape(spec.wire_shape)


class Place(NamedTuple):
    spec: TensorSpec
    shape: Shape
    start: int
    end: int


def side_by_side(tensors: list[tuple[TensorSpec, Shape]], start: int) -> tuple[list[Place], int]:
    """Places tensors one after another. Returns their places, and the offset after the last."""
    places = []
    for spec, shape in tensors:
        size_bytes = tensor_bytes(spec, shape)
        places.append(Place(spec, shape, start, start + size_bytes))
        start += padded_bytes(size_bytes)
    return places, start


class Layout(NamedTuple):
    """Where a run's tensors lie.

    First come the inputs, then the outputs, so that each takes one copy; then the late outputs.
    """

    inputs: list[Place]
    outputs: list[Place]
    late_outputs: list[tuple[TensorSpec, Shape]]  # placed while it runs. -1: the data decides.
    outputs_start: int
    late_start: int
    io_bytes: int


def lay_out(
    inputs: list[tuple[TensorSpec, Shape]],
    early: list[tuple[TensorSpec, Shape]],
    late: list[tuple[TensorSpec, Shape, int]],
) -> Layout:
    """Places a run's tensors. Each late output comes with TensorRT's bound on its bytes."""
    input_places, outputs_start = side_by_side(inputs, 0)
    output_places, late_start = side_by_side(early, outputs_start)
    late_bytes = sum(
        padded_bytes(min(bound_bytes, _MAX_LATE_GUESS_BYTES) if -1 in shape else bound_bytes)
        for _, shape, bound_bytes in late
    )
    if late:
        late_bytes += _ALIGNMENT_BYTES  # TensorRT may ask for a coarser alignment than ours
    return Layout(
        input_places,
        output_places,
        [(spec, shape) for spec, shape, _ in late],
        outputs_start,
        late_start,
        late_start + late_bytes,
    )


class Transfer:
    """One run's copies on its stream.

    Leaving it waits, even after a failure: the blocks go to another run next.
    """

    def __init__(self, stream: Stream, block_address: int, *, is_stepwise: bool) -> None:
        self._stream = stream
        self._block_address = block_address
        self._is_stepwise = is_stepwise
        self._action = "copying the inputs to the GPU" if is_stepwise else "waiting for a run"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stream.wait(self._action)

    def begin_step(self, action: str) -> None:
        """Starts the next step.

        If stepwise, it waits for the last, whose name a failure then carries.
        """
        if self._is_stepwise:
            self._stream.wait(self._action)
            self._action = action

    def send(self, layout: Layout, parts: Mapping[str, Sequence[Array]], marks_end: int) -> None:
        """Uploads the inputs, and up to `marks_end` a pattern that shows unwritten outputs."""
        self._stream.grow_staging(max(layout.io_bytes, marks_end))
        staging = self._stream.staging
        for place in layout.inputs:
            gather(staging, place, parts[place.spec.name])
        if marks_end > layout.outputs_start:
            staging[layout.outputs_start : marks_end] = _marks(layout.outputs_start, marks_end)
        self._stream.upload(self._block_address, 0, max(layout.outputs_start, marks_end))

    def fetch(
        self, layout: Layout, late: Sequence[Place], late_end: int, wanted: Collection[str]
    ) -> None:
        """Downloads the wanted outputs, or else all, to the same places in the staging buffer."""
        self.begin_step("copying the outputs from the GPU")
        self._stream.grow_staging(late_end)
        if wanted:
            for is_wanted, group in groupby(layout.outputs, lambda x: x.spec.name in wanted):
                if is_wanted:  # neighbours share a copy
                    places = list(group)
                    self._stream.download(self._block_address, places[0].start, places[-1].end)
        else:
            self._stream.download(self._block_address, layout.outputs_start, layout.late_start)
        for place in late:
            if not wanted or place.spec.name in wanted:
                self._stream.download(self._block_address, place.start, place.end)


def gather(staging: Array, place: Place, parts: Sequence[Array]) -> None:
    start = place.start
    if place.end - start <= _MAX_BYTES_UNDER_GIL:
        staging.data[start : place.end] = b"".join(map(np.ndarray.tobytes, parts))
        return
    for part in parts:
        staging[start : start + part.nbytes] = part.reshape(-1).view(np.uint8)
        start += part.nbytes


def copy_out(staging: Array, place: Place) -> Array:
    spec, shape, start, end = place
    if end - start <= _MAX_BYTES_UNDER_GIL:
        return np.ndarray(shape, DTYPES[spec.datatype], bytearray(staging.data[start:end]))
    return staging[start:end].copy().view(DTYPES[spec.datatype]).reshape(shape)


def still_marked(staging: Array, places: Iterable[Place]) -> tuple[str, ...]:
    return tuple(
        place.spec.name
        for place in places
        if place.end - place.start >= _MARK.size
        and np.array_equal(staging[place.start : place.end], _marks(place.start, place.end))
    )


def _marks(start: int, end: int) -> Array:
    repeats = -(-(end - start) // _MARK.size)
    return np.tile(np.roll(_MARK, -start), repeats)[: end - start]

"""Where a run's tensors lie: at the same offsets in the I/O block and in the staging buffer."""

import math
from typing import NamedTuple

import numpy as np

from trtserve.spec.tensors import DTYPES, Array, Shape, TensorSpec

_ALIGNMENT_BYTES = 256
# A data-dependent output gets room for its bound, up to this. The bound can be far above the truth.
_MAX_LATE_GUESS_BYTES = 1 << 20


def padded_bytes(size_bytes: int) -> int:
    """Never 0: even an empty tensor needs an address of its own."""
    return max(-(-size_bytes // _ALIGNMENT_BYTES), 1) * _ALIGNMENT_BYTES


def tensor_bytes(spec: TensorSpec, shape: Shape) -> int:
    return math.prod(shape) * DTYPES[spec.datatype].itemsize


def host_tensor(spec: TensorSpec) -> Array:
    """For one that TensorRT reads or writes on the host. Its shape is fixed."""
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
    """Their places, and the offset after the last."""
    places = []
    for spec, shape in tensors:
        size_bytes = tensor_bytes(spec, shape)
        places.append(Place(spec, shape, start, start + size_bytes))
        start += padded_bytes(size_bytes)
    return places, start


class Layout(NamedTuple):
    """The inputs, then the outputs, so that each takes one copy; then the late outputs."""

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
    """Each late output comes with TensorRT's bound on its bytes."""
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

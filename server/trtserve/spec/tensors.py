"""Datatypes, shapes and model signatures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Tensors = dict[str, Array]  # by name
# The name and shape of each input of one run, in the signature's order. A shape tensor's own
# shape never varies, and its values decide what other shapes do, so they stand in its place.
InputShapes = tuple[tuple[str, Shape], ...]

# Beyond any device, and short of where a size in bytes would overflow.
MAX_ELEMENTS = 1 << 56
MAX_RANK = 32

# By their names in the protocol. A BYTES array holds `bytes` objects.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_DATATYPES = frozenset({"FP16", "BF16", "FP32", "FP64"})


class Sample(NamedTuple):
    """A request that the user gives as typical."""

    inputs: dict[str, Array]
    profile: int  # that would run it

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


def describe(shapes: InputShapes) -> str:
    return ", ".join(f"'{name}' {list(shape)}" for name, shape in shapes) or "no input"


@dataclass(frozen=True)
class Axis:
    size: int | None  # None: dynamic
    name: str | None = None


def axes_of(shape: Shape) -> tuple[Axis, ...]:
    """Returns the axes of a shape in which -1 is any size."""
    return tuple(Axis(None if size == -1 else size) for size in shape)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    axes: tuple[Axis, ...] | None  # None: any rank
    optional: bool = False
    is_shape: bool = False  # an input whose values are a shape. Profiles bound those values.

    def sizes_of(self, array: Array) -> Shape:
        """Returns this input's entry in InputShapes: its shape, or a shape tensor's values."""
        return tuple(array.ravel().tolist()) if self.is_shape else array.shape

    def shape_of(self, sizes: Shape) -> Shape:
        """Returns its own shape, from what stands for it in InputShapes."""
        return tuple(self.wire_shape) if self.is_shape else sizes

    @property
    def wire_shape(self) -> list[int]:
        """The shape in model metadata, which can't say "any rank" and gives [-1] for it."""
        if self.axes is None:
            return [-1]
        return [-1 if axis.size is None else axis.size for axis in self.axes]

    def admits(self, shape: Shape) -> bool:
        return self.axes is None or (
            len(shape) == len(self.axes)
            and all(axis.size in (None, size) for axis, size in zip(self.axes, shape, strict=True))
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def required_inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.inputs if not spec.optional)

    def shapes_of(self, inputs: Mapping[str, Array]) -> InputShapes:
        given = (spec for spec in self.inputs if spec.name in inputs)
        return tuple((spec.name, spec.sizes_of(inputs[spec.name])) for spec in given)


def missing_batch_axis(signature: Signature) -> str | None:
    """Says why the signature alone rules batching out, if it does."""
    if not signature.required_inputs:
        return "the model has no required input"
    for spec in signature.required_inputs:
        if spec.is_shape:
            return f"input '{spec.name}' holds a shape"
        if not spec.axes or spec.axes[0].size is not None:
            shape = "any shape" if spec.axes is None else f"the shape {spec.wire_shape}"
            return f"input '{spec.name}' takes {shape}, with no dynamic axis 0 to batch on"
    return None

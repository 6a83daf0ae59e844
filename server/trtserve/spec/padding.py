"""Makes a request longer along one named axis, and cuts its answer back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from trtserve.spec.tensors import Array, InputShapes, Shape

Axes = Mapping[str, tuple[int, ...]]  # by tensor: the indexes of its axes that have the length


@dataclass(frozen=True)
class Padding:
    axis: str
    input_axes: Axes  # of the required inputs that have it
    values: Mapping[str, Array]  # for each of those, a scalar of its datatype
    # The trials at load find the rest.
    output_axes: Axes = field(default_factory=dict)
    max_length: int | None = None  # the furthest that one was padded. None: its config vouches
    masks: tuple[str, ...] = ()  # the inputs that say which positions count
    counts: tuple[str, ...] = ()  # the inputs that say how many do

    def hides_padding(self, inputs: Mapping[str, Array], shapes: InputShapes) -> bool:
        """Whether this request's masks and counts would keep the model from seeing the padding.

        They don't if a mask hides a whole row, where a softmax then spreads over every position,
        or if a count reaches past the end.
        """
        for name, shape in shapes:
            if name in self.masks:
                is_present = inputs[name].reshape(shape).astype(bool) ^ bool(self.values[name])
                if not is_present.any(self.input_axes[name][-1]).all():
                    return False
            elif name in self.counts and inputs[name].max() > self.length_of(shapes):
                return False
        return True

    def length_of(self, shapes: InputShapes) -> int:
        """Returns a request's length along the axis.

        It is 0 if the inputs disagree, since the model then gives the axes separate meanings.
        """
        axes = self.input_axes
        lengths = {shape[index] for name, shape in shapes for index in axes.get(name, ())}
        return lengths.pop() if len(lengths) == 1 else 0

    def at_length(self, shapes: InputShapes, length: int) -> InputShapes:
        return tuple((name, self._shape_at(name, shape, length)) for name, shape in shapes)

    def pad(self, name: str, array: Array, shape: Shape, length: int) -> Array:
        """Pads an input of that length to that shape, apart from axis 0, which stays its own."""
        if name not in self.input_axes:
            return array
        array = array.reshape(self._shape_at(name, (-1, *shape[1:]), length))
        padded = np.full((len(array), *shape[1:]), self.values[name])
        padded[_start(self.input_axes[name], length)] = array
        return padded

    def can_trim(self, outputs: Mapping[str, Array], padded_length: int) -> bool:
        return all(
            outputs[name].shape[index : index + 1] == (padded_length,)
            for name, axes in self.output_axes.items()
            if name in outputs
            for index in axes
        )

    def trim(self, outputs: Mapping[str, Array], length: int) -> dict[str, Array]:
        axes = self.output_axes
        return {
            name: np.ascontiguousarray(array[_start(axes[name], length)]) if name in axes else array
            for name, array in outputs.items()
        }

    def _shape_at(self, name: str, shape: Shape, length: int) -> Shape:
        axes = self.input_axes.get(name, ())
        return tuple(length if index in axes else size for index, size in enumerate(shape))


def _start(axes: tuple[int, ...], length: int) -> tuple[slice, ...]:
    return tuple(slice(length if index in axes else None) for index in range(axes[-1] + 1))

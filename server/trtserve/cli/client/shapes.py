"""Shapes for made-up inputs: ones that a profile takes, and that agree with those given."""

import math
from collections.abc import Iterator, Mapping

from trtserve.spec.profiles import AxisRange, Profile
from trtserve.spec.tensors import Axis, Shape, Signature, TensorSpec, missing_batch_axis

# For open-ended axes: the first that keeps a row small. Strided networks need a multiple of 32.
_OPEN_SIZES = (32, 8, 2)
_MAX_ROW_ELEMENTS = 1 << 20


def complete(
    signature: Signature, profiles: tuple[Profile, ...], given: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Adds each required input, in the first profile that takes them all.

    If none does, the server will say why. A shape tensor's values stand for its shape.
    """
    choices = [_in_profile(signature, profile, given) for profile in profiles]
    pairs = zip(profiles, choices, strict=True)
    return next((x for profile, x in pairs if profile.admits(tuple(x.items()))), choices[0])


def _in_profile(
    signature: Signature, profile: Profile, given: Mapping[str, Shape]
) -> dict[str, Shape]:
    for open_size in _OPEN_SIZES:
        chooser = _Chooser(signature, profile, given, open_size)
        made = [chooser.add(x) for x in signature.required_inputs if x.name not in given]
        if all(math.prod(shape[1:]) <= _MAX_ROW_ELEMENTS for shape in made):
            break
    return chooser.shapes


class _Chooser:
    def __init__(
        self, signature: Signature, profile: Profile, given: Mapping[str, Shape], open_size: int
    ) -> None:
        self.shapes = dict(given)
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._profile, self._given, self._open_size = profile, given, open_size
        self._has_rows = missing_batch_axis(signature) is None

    def add(self, spec: TensorSpec) -> Shape:
        ranges = self._profile.ranges[spec.name]
        if spec.is_shape:
            shape = tuple(bounds.opt if bounds else 1 for bounds in ranges or ())
        else:
            ranges = (None,) if ranges is None else ranges
            axes = (Axis(None),) * len(ranges) if spec.axes is None else spec.axes
            shape = tuple(
                self._size(spec, index, axis, bounds) if axis.size is None else axis.size
                for index, (axis, bounds) in enumerate(zip(axes, ranges, strict=True))
            )
        self.shapes[spec.name] = shape
        return shape

    def _size(self, spec: TensorSpec, index: int, axis: Axis, bounds: AxisRange | None) -> int:
        for size, other_bounds in self._counterparts(spec, index, axis):
            if bounds in (None, other_bounds) or (bounds and bounds.min <= size <= bounds.max):
                return size
        if bounds is None:
            return self._open_size if index else 1
        if self._has_rows and not index:
            return min(max(bounds.min, 1), bounds.max)
        return bounds.opt

    def _counterparts(
        self, spec: TensorSpec, index: int, axis: Axis
    ) -> Iterator[tuple[int, AxisRange | None]]:
        """Dynamic axes of the same name; then those in the same place in an input given."""
        found, own_names = [], {each.name for each in spec.axes or () if each.name}
        for name, shape in self.shapes.items():
            other, ranges = self._specs[name], self._profile.ranges[name]
            if other.is_shape or other.axes is None or ranges is None:
                continue
            for place, (other_axis, size) in enumerate(zip(other.axes, shape, strict=True)):
                is_namesake = axis.name is not None and axis.name == other_axis.name
                is_beside = (
                    name in self._given
                    and place == index
                    and other.wire_shape[:index] == spec.wire_shape[:index]
                    and other_axis.name not in own_names
                )
                if other_axis.size is None and (is_namesake or is_beside):
                    found.append(((not is_namesake, place != index), size, ranges[place]))
        return ((size, bounds) for _, size, bounds in sorted(found, key=lambda each: each[0]))

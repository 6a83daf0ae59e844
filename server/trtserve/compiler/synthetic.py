"""Makes synthetic inputs, for the runs at load time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.random import default_rng

from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import (
    DATATYPES,
    DTYPES,
    FLOAT_DATATYPES,
    Array,
    Sample,
    Shape,
    TensorSpec,
)

# Sizes for open-ended axes: the first that keeps a row small. None is a size that batches of the
# check have, so an output that only happens to have the batch's length isn't taken for batched.
_OPEN_SIZES = (24, 8)
# For a model that refuses those, as one does that halves a picture five times and doubles it back.
_ROUND_OPEN_SIZES = (32, 64)
MAX_ROW_ELEMENTS = 1 << 20
_LOUD_FACTOR = 1000
_CASE_COUNT = 3
_LONG_TEXT = b"Some words, a/b c-d e_f g|h; one.two:three\tand\nmore"


def shapes_at(
    specs: Sequence[TensorSpec],
    profile: Profile,
    point: Literal["opt", "max"],
    open_sizes: Sequence[int] = _OPEN_SIZES,
) -> dict[str, Shape]:
    """Returns the inputs' shapes at a profile's `opt` or `max`.

    One size serves all open-ended axes, so that those which must be equal are.
    """
    for open_size in open_sizes:
        shapes = {
            spec.name: tuple(
                getattr(bounds, point) if bounds else open_size
                for bounds in profile.ranges[spec.name] or ()
            )
            for spec in specs
        }
        if all(math.prod(shape[1:]) <= MAX_ROW_ELEMENTS for shape in shapes.values()):
            break
    return shapes


def shape_choices(specs: Sequence[TensorSpec], profile: Profile) -> list[dict[str, Shape]]:
    """Returns a profile's `opt` shapes, and then others to try if it has open-ended axes."""
    choices = [shapes_at(specs, profile, "opt")]
    for size in _ROUND_OPEN_SIZES:
        shapes = shapes_at(specs, profile, "opt", [size])
        is_small = all(math.prod(shape[1:]) <= MAX_ROW_ELEMENTS for shape in shapes.values())
        if is_small and shapes not in choices:
            choices.append(shapes)
    return choices


def constant(datatype: str, shape: Shape, value: int) -> Array:
    """Returns an array of one value.

    It is a view of one element, since a profile too large for the budget must not fill the host
    first.
    """
    element = str(value).encode() if datatype == "BYTES" else value
    return np.broadcast_to(np.array(element, DTYPES[datatype]), shape)


def filled(spec: TensorSpec, sizes: Shape, value: int) -> Array:
    """Returns an input of these sizes. A shape tensor holds them, and any other holds the value."""
    if spec.is_shape:
        return np.array(sizes, DTYPES[spec.datatype]).reshape(spec.wire_shape)
    return constant(spec.datatype, sizes, value)


def stretched(spec: TensorSpec, array: Array, sizes: Shape) -> Array:
    """Returns the array, repeated or cut along each axis to these sizes."""
    if spec.is_shape or array.ndim != len(sizes) or not array.size:
        return filled(spec, sizes, 1)
    for axis, size in enumerate(sizes):
        array = array.take(range(size), axis, mode="wrap")
    return array


def makers(
    specs: Sequence[TensorSpec], sample: Sample | None
) -> list[Callable[[Mapping[str, Shape]], dict[str, Array]]]:
    """Returns ways to fill inputs of any size, to try in turn: ones, the sample, zeros."""

    def of_value(value: int, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        return {spec.name: filled(spec, shapes[spec.name], value) for spec in specs}

    def of_sample(shapes: Mapping[str, Shape]) -> dict[str, Array]:
        assert sample is not None
        return {x.name: stretched(x, sample.inputs[x.name], shapes[x.name]) for x in specs}

    return [partial(of_value, 1), *([of_sample] if sample else []), partial(of_value, 0)]


def cases(specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> list[list[dict[str, Array]]]:
    """Returns sets of requests in the smallest `opt` shapes, from the most varied to the safest."""
    shapes = min(
        (shapes_at(specs, profile, "opt") for profile in profiles),
        key=lambda each: sum(map(math.prod, each.values())),
    )
    ranges = {spec.name: value_ranges(spec.datatype, are_checked=True) for spec in specs}
    choices = []
    for step in range(max(map(len, ranges.values()), default=1)):
        requests: list[dict[str, Array]] = [{} for _ in range(_CASE_COUNT)]
        for spec in specs:
            # Floats give way last, since a refusal is mostly an integer's fault.
            own, sizes = ranges[spec.name], shapes[spec.name]
            bounds = own[max(step - max(map(len, ranges.values())) + len(own), 0)]
            arrays = (
                [filled(spec, sizes, 0)] * _CASE_COUNT
                if spec.is_shape
                else distinct(spec, sizes, bounds, _CASE_COUNT)
            )
            for request, array in zip(requests, arrays, strict=True):
                request[spec.name] = np.array(array)
        choices.append(requests)
    return choices


def extremes(array: Array) -> list[Array]:
    """Returns unusual forms of an array: zero or huge floats, padding, empty or long text."""
    datatype = DATATYPES[array.dtype]
    if datatype in FLOAT_DATATYPES:
        return [(array * factor).astype(array.dtype) for factor in (0, _LOUD_FACTOR)]
    if datatype == "BYTES":
        return [np.full(array.shape, text, object) for text in (b"", _LONG_TEXT)]
    padded = array.copy()
    padded[..., array.shape[-1] // 2 :] = 0
    return [padded]


def louder(request: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the request with its floats far larger."""
    return {
        name: extremes(array)[-1] if DATATYPES[array.dtype] in FLOAT_DATATYPES else array
        for name, array in request.items()
    }


def remixed(requests: Sequence[Mapping[str, Array]], seed: int) -> dict[str, Array]:
    """Returns a new request, with each value taken from the same place in one of these."""
    random, mixed = default_rng(seed), {}
    for name, array in requests[0].items():
        choices = np.stack([each[name] for each in requests])
        picks = random.integers(len(requests), size=(1, *array.shape))
        mixed[name] = np.take_along_axis(choices, picks, 0)[0]
    return mixed


def value_ranges(datatype: str, *, are_checked: bool) -> tuple[tuple[int, int], ...]:
    """Returns ranges of values to try, from the widest to the safest.

    An integer may be an index, a token type or a mask. Where a bad index isn't refused, it would
    give nonsense, so only the safest are tried.
    """
    if datatype in FLOAT_DATATYPES:
        return (-1, 1), (0, 1), (1, 1)
    if datatype == "BOOL" or not are_checked:
        return (0, 1), (1, 1)
    return (1, 100), (1, 9), (1, 3), (0, 1), (1, 1)


def distinct(spec: TensorSpec, shape: Shape, bounds: tuple[int, int], count: int) -> list[Array]:
    """Returns arrays that differ as far as the bounds allow, and are the same at every load."""
    datatype, (low, high) = spec.datatype, bounds
    if low == high:
        return [constant(datatype, shape, low)] * count
    arrays: list[Array]
    random = default_rng(list(spec.name.encode()))  # or two inputs would be equal
    if datatype in FLOAT_DATATYPES:
        # Each has twice the range of the last, which shows up a scale taken over the batch.
        scales = (2.0**-index for index in reversed(range(count)))
        arrays = [random.uniform(low, high, shape) * scale for scale in scales]
    else:
        span = high - low + 1
        starts = random.integers(span, size=shape)
        arrays = [low + (starts + index) % span for index in range(count)]
    if datatype == "BYTES":
        arrays = [array.astype(bytes) for array in arrays]
    return [array.astype(DTYPES[datatype]) for array in arrays]

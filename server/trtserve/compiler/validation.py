"""Checks a request against a model's signature, and chooses the profile for a run."""

import functools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.errors import InvalidRequestError, OutsideProfilesError
from trtserve.protocol.json_data import show
from trtserve.spec.costs import RunCost, Timing, estimate
from trtserve.spec.padding import Padding
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import (
    DATATYPES,
    Array,
    InputShapes,
    Shape,
    Signature,
    TensorSpec,
    axes_of,
    describe,
    missing_batch_axis,
)
from trtserve.spec.views import TensorView, View

# Traffic repeats its shapes, so each verdict is worked out once.
_MAX_CACHED_SHAPES = 4096
_MAX_LISTED_NAMES = 20
# An empty tensor costs its sender nothing, but kernels loop and allocate by its other axes. These
# bound the sizes that the caller chooses: those before its first empty axis, and all of them.
_MAX_EMPTY_ROWS = 1 << 14
_MAX_EMPTY_SPAN = 1 << 21
_MAX_PIECES = 1 << 16  # of a split request. Each is a run, however few its rows.


class Fit(NamedTuple):
    """How a valid request will run: its shapes, and what it may be batched with."""

    shapes: InputShapes  # as it would run alone, which may be padded
    rows: int  # 1 where there is no batch axis
    key: Hashable  # requests with equal keys have equal shapes, apart from their rows
    max_rows: int  # in a run of those; 0: this request always runs alone
    length: int = 0  # along the padded axis, as sent. 0: it is never padded
    run_length: int = 0  # and in `shapes`
    family: Hashable = None  # if it may share a run with other lengths, those have this too
    cost: RunCost | None = None
    piece_rows: int = 0  # if no profile holds all its rows. `shapes` are then as sent.


class Leeway(NamedTuple):
    """What the trials at load have shown may be done with a model's requests."""

    padding: Padding | None = None
    splits: bool = False
    timings: Sequence[Sequence[Timing]] = ()
    fills_batches: bool = False  # even past the size that pays
    tried_rows: int | None = None  # of the largest batch that was checked


_NO_LEEWAY = Leeway()


class Fitter:
    """Validates requests, and selects their profile, padding and batch size.

    Any thread may call it.
    """

    def __init__(
        self,
        signature: Signature,
        profiles: Sequence[Profile],
        profile_bytes: Sequence[int],
        open_max_rows: int,
        view: View | None = None,
        leeway: Leeway = _NO_LEEWAY,
    ) -> None:
        """Prepares to validate one model's requests.

        With a view, it is given tensors as clients send them. A Fit has the model's shapes.
        """
        self._signature = signature
        self._inputs = {spec.name: spec for spec in signature.inputs}
        self._sent = view.all_inputs if view else {x.name: TensorView(x) for x in signature.inputs}
        self._shape_inputs = [each.spec for each in self._sent.values() if each.spec.is_shape]
        self._outputs = view.outputs if view else {}
        self._text_output = view.text_output if view else None
        self._limit_rows = view.max_batch_size if view and view.limits_rows else None
        self._has_batch_axis = missing_batch_axis(signature) is None and self._limit_rows != 0
        self._profiles = profiles
        self._profile_bytes = profile_bytes
        self._open_max_rows = open_max_rows
        self._leeway = leeway
        self._fit = functools.lru_cache(_MAX_CACHED_SHAPES)(self._work_out_fit)
        self.choose_profile = functools.lru_cache(_MAX_CACHED_SHAPES)(self._nearest_profile)

    @classmethod
    def of(cls, recipe: Recipe, view: View | None = None) -> Self:
        """Returns one for runs at load, which are never padded, split or merged."""
        return cls(recipe.signature, recipe.profiles, [0] * len(recipe.profiles), 1, view)

    def fit(self, inputs: Mapping[str, Array]) -> Fit:
        """Validates a request's inputs, and says how it will run. Raises InvalidRequestError."""
        if not self._shape_inputs:
            described = []
            for name, given in inputs.items():  # a comprehension would cost every request a call
                described.append((name, given.dtype, given.shape))
            return self._fit(*described)
        tensors = {name: (name, array.dtype, array.shape) for name, array in inputs.items()}
        for spec in self._shape_inputs:
            if (array := inputs.get(spec.name)) is not None:
                _check_tensor(spec, DATATYPES[array.dtype], array.shape)
                tensors[spec.name] = spec.name, array.dtype, spec.sizes_of(array)
        return self._fit(*tensors.values())

    def piece(self, whole: Fit, left_rows: int) -> Fit:
        """Returns a split request's next chunk: those rows, or as near as a profile takes."""
        shapes, names = whole.shapes, [name for name, _ in whole.shapes]
        if self._leeway.padding and whole.length:
            shapes = self._leeway.padding.at_length(shapes, whole.run_length)
        least = min(left_rows, whole.piece_rows)
        starts = (each.row_range(names, self._open_max_rows).start for each in self._profiles)
        rows = min(
            rows
            for rows in (least, *starts)
            if rows >= least and self.choose_profile(with_rows(shapes, rows)) is not None
        )
        shapes = with_rows(shapes, rows)
        return Fit(shapes, rows, shapes, 0, whole.length, whole.run_length)

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._outputs and name != self._text_output:
                raise _unexpected("output", name, list(self._outputs))

    def _nearest_profile(self, shapes: InputShapes) -> int | None:
        """Selects the profile that admits the shapes: the nearest by `opt`, then the smallest."""
        return min(
            (index for index, profile in enumerate(self._profiles) if profile.admits(shapes)),
            key=lambda index: (self._profiles[index].distance(shapes), self._profile_bytes[index]),
            default=None,
        )

    def _work_out_fit(self, *tensors: tuple[str, np.dtype[Any], Shape]) -> Fit:
        given = {name: self._for_model(name, DATATYPES[dtype], x) for name, dtype, x in tensors}
        for spec in (each.spec for each in self._sent.values()):
            if spec.name not in given and not spec.optional:
                raise InvalidRequestError(
                    f"input '{spec.name}' is missing, expected {spec.datatype} {spec.wire_shape}"
                )
        _check_empty([(self._sent[name].spec, shape) for name, _, shape in tensors])
        shapes = tuple((name, given[name]) for name in self._inputs if name in given)
        if self._limit_rows:
            _check_rows(
                [each for each in shapes if self._sent[each[0]].is_listed], self._limit_rows
            )
        return self._fit_to_profiles(shapes)

    def _fit_to_profiles(self, own: InputShapes) -> Fit:
        # The checks at load say nothing of optional inputs, so a request with one runs as it is.
        only_required = len(own) == len(self._signature.required_inputs)
        padding = self._leeway.padding if only_required else None
        if padding and any(0 in shape for _, shape in own):
            padding = None
        length, rows = padding.length_of(own) if padding else 0, None
        if self._has_batch_axis and only_required and len({x[0] for _, x in own}) == 1:
            rows = own[0][1][0]
        for shapes, run_length in self._lengthened(own, length):
            max_rows = self._max_rows(shapes) if rows else 0
            if self.choose_profile(shapes) is not None:
                fit = Fit(shapes, 1 if rows is None else rows, shapes, 0, length, run_length)
                return self._for_sharing(fit, max_rows) if max_rows else fit
            if self._leeway.splits and rows and 0 < max_rows < rows:
                if rows > max_rows * _MAX_PIECES:
                    raise InvalidRequestError(
                        f"its {rows} rows would take over {_MAX_PIECES} runs of {max_rows}. Send "
                        f"at most {max_rows * _MAX_PIECES} at once"
                    )
                return Fit(own, rows, own, 0, length, run_length, piece_rows=max_rows)
        raise self._outside_profiles(own)

    def _lengthened(self, shapes: InputShapes, length: int) -> Iterator[tuple[InputShapes, int]]:
        """Yields the shapes as they are, and then padded to where each longer profile starts."""
        yield shapes, length
        if length and (padding := self._leeway.padding):
            for least in sorted({length_range(padding, each)[0] for each in self._profiles}):
                if least > length:
                    yield padding.at_length(shapes, least), least

    def _for_sharing(self, fit: Fit, max_rows: int) -> Fit:
        leeway, profile = self._leeway, self.choose_profile(with_rows(fit.shapes, max_rows))
        assert profile is not None
        cost, family = estimate(leeway.timings, profile, fit.shapes), None
        if cost and not leeway.fills_batches:
            max_rows = min(max_rows, cost.paying_rows)
        if cost and fit.length and leeway.padding:
            family = with_rows(leeway.padding.at_length(fit.shapes, 0), 0)
        key = str([shape[1:] for _, shape in fit.shapes])  # unlike a tuple, it keeps its hash
        return fit._replace(key=key, max_rows=max_rows, family=family, cost=cost)

    def _for_model(self, name: str, datatype: str, sizes: Shape) -> Shape:
        if (tensor := self._sent.get(name)) is None:
            raise _unexpected("input", name, list(self._sent))
        if not tensor.spec.is_shape:  # which has been checked
            _check_tensor(tensor.spec, datatype, sizes)
            _check_tensor(self._inputs[name], datatype, sizes := tensor.shape_for_model(sizes))
        return sizes

    def _max_rows(self, shapes: InputShapes) -> int:
        names = [name for name, _ in shapes]
        most = [each.row_range(names, self._open_max_rows).stop - 1 for each in self._profiles]
        most = [
            min(rows, self._limit_rows or rows, self._leeway.tried_rows or rows) for rows in most
        ]
        pairs = zip(self._profiles, most, strict=True)
        return max(
            (rows for each, rows in pairs if each.admits(with_rows(shapes, rows))), default=0
        )

    def _outside_profiles(self, shapes: InputShapes) -> OutsideProfilesError:
        expected = "; ".join(
            f"profile '{profile.name}' takes "
            + ", ".join(f"'{name}' {profile.describe(name)}" for name, _ in shapes)
            for profile in self._profiles
        )
        error = OutsideProfilesError(
            f"no optimization profile takes {describe(shapes)}: {expected}"
        )
        error.shapes = shapes
        return error


class DeclaredFitter(Fitter):
    """Validates the requests of a model that has no profiles, by its config alone."""

    def __init__(self, view: View, ragged: Collection[str] = ()) -> None:
        """`ragged` are the inputs whose shapes may differ within a batch."""
        inputs = (
            replace(x.spec, axes=axes_of(x.model_shape)) if x.model_shape is not None else x.spec
            for x in view.all_inputs.values()
        )
        super().__init__(Signature(tuple(inputs), ()), (), (), 0, view)
        self._ragged = ragged

    def _fit_to_profiles(self, own: InputShapes) -> Fit:
        if not (self._limit_rows and own):
            return Fit(own, 1, "alone", 0)
        key = str([(name, None if name in self._ragged else shape[1:]) for name, shape in own])
        return Fit(own, own[0][1][0], key, self._limit_rows)


def with_rows(shapes: InputShapes, rows: int) -> InputShapes:
    return tuple([(name, (rows, *shape[1:])) for name, shape in shapes])


def length_range(padding: Padding, profile: Profile) -> tuple[int, int | None]:
    """Returns the least and the most length that a profile takes. None: it is open-ended."""
    axes = padding.input_axes.items()
    ranges = [each[index] for x, own in axes if (each := profile.ranges[x]) for index in own]
    bounds = list(filter(None, ranges))
    return max([1, *(x.min for x in bounds)]), min((x.max for x in bounds), default=None)


def _check_tensor(spec: TensorSpec, datatype: str, shape: Shape) -> None:
    if datatype != spec.datatype:
        may_be_image = datatype == "BYTES" and len(spec.wire_shape) >= 3
        raise InvalidRequestError(
            f"unexpected datatype for input '{spec.name}': got {datatype}, expected {spec.datatype}"
            + ". To send it image files, an engine's config must list it under `images`"
            * may_be_image
        )
    if not spec.admits(shape):
        raise InvalidRequestError(
            f"unexpected shape for input '{spec.name}': got {list(shape)}, "
            f"expected {spec.wire_shape}"
        )


def _check_empty(tensors: Sequence[tuple[TensorSpec, Shape]]) -> None:
    """Refuses an empty tensor whose open axes are far larger than any data that came with it."""
    tensors = [each for each in tensors if not each[0].is_shape]
    sent_count = max((math.prod(shape) for _, shape in tensors), default=0)
    for spec, shape in tensors:
        if 0 not in shape:
            continue
        declared = [-1] * len(shape) if spec.axes is None else spec.wire_shape
        chosen = [size if x == -1 and size else 1 for size, x in zip(shape, declared, strict=True)]
        for sizes, most in ((chosen[: shape.index(0)], _MAX_EMPTY_ROWS), (chosen, _MAX_EMPTY_SPAN)):
            if math.prod(sizes) > max(most, sent_count):
                raise InvalidRequestError(
                    f"unexpected shape for input '{spec.name}': got {list(shape)}, which holds no "
                    f"values but spans {math.prod(sizes)}, expected at most {most}"
                )


def _check_rows(shapes: Sequence[tuple[str, Shape]], limit_rows: int) -> None:
    rows = {shape[0] for _, shape in shapes if shape}
    if len(rows) > 1:
        raise InvalidRequestError(
            f"batch size does not match other inputs: got {describe(tuple(shapes))}"
        )
    if max(rows, default=0) > limit_rows:
        raise InvalidRequestError(
            f"inference request batch-size must be <= {limit_rows}, and is {max(rows)}"
        )


def _unexpected(role: str, name: str, known: list[str]) -> InvalidRequestError:
    listed = ", ".join(f"'{each}'" for each in known[:_MAX_LISTED_NAMES]) or "none"
    more = ", ..." if len(known) > _MAX_LISTED_NAMES else ""
    return InvalidRequestError(f"unexpected inference {role} {show(name)}, expected {listed}{more}")

"""Checks a request against a model's signature, and chooses the profile for a run."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtserve.errors import InvalidRequestError
from trtserve.profiles import Profile
from trtserve.protocol.json_data import show
from trtserve.runtime.batching_check import missing_batch_axis
from trtserve.tensors import DATATYPES, Array, InputShapes, Shape, Signature, TensorSpec, describe
from trtserve.views import TensorView, View

# Traffic repeats its shapes, so each verdict is worked out once.
_MAX_CACHED_SHAPES = 4096
_MAX_LISTED_NAMES = 20


class Fit(NamedTuple):
    shapes: InputShapes
    rows: int  # 1 where there is no batch axis
    key: Hashable  # requests with equal keys may share a run
    max_rows: int  # in such a run; 0: this request always runs alone


class Fitter:
    """Any thread may call it."""

    def __init__(
        self,
        signature: Signature,
        profiles: Sequence[Profile],
        profile_bytes: Sequence[int],
        open_max_rows: int,
        view: View | None = None,
    ) -> None:
        """With a view, it is given tensors as clients send them. A Fit has the model's shapes."""
        self._signature = signature
        self._inputs = {spec.name: spec for spec in signature.inputs}
        self._sent = view.inputs if view else {x.name: TensorView(x) for x in signature.inputs}
        self._shape_inputs = [each.spec for each in self._sent.values() if each.spec.is_shape]
        self._outputs = view.outputs if view else {}
        self._limit_rows = view.max_batch_size if view and view.limits_rows else None
        self._has_batch_axis = missing_batch_axis(signature) is None and self._limit_rows != 0
        self._profiles = profiles
        self._profile_bytes = profile_bytes
        self._open_max_rows = open_max_rows
        self._fit = functools.lru_cache(_MAX_CACHED_SHAPES)(self._work_out_fit)
        self.choose_profile = functools.lru_cache(_MAX_CACHED_SHAPES)(self._nearest_profile)

    def fit(self, inputs: Mapping[str, Array]) -> Fit:
        if not self._shape_inputs:
            return self._fit(*[(name, array.dtype, array.shape) for name, array in inputs.items()])
        tensors = {name: (name, array.dtype, array.shape) for name, array in inputs.items()}
        for spec in self._shape_inputs:
            if (array := inputs.get(spec.name)) is not None:
                _check_tensor(spec, DATATYPES[array.dtype], array.shape)
                tensors[spec.name] = spec.name, array.dtype, spec.sizes_of(array)
        return self._fit(*tensors.values())

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._outputs:
                raise _unexpected("output", name, list(self._outputs))

    def _nearest_profile(self, shapes: InputShapes) -> int | None:
        """Of those that admit the shapes, the nearest to its `opt`, then the smallest."""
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
        shapes = tuple((name, given[name]) for name in self._inputs if name in given)
        if self._limit_rows:
            _check_rows(
                [each for each in shapes if self._sent[each[0]].is_listed], self._limit_rows
            )
        if self.choose_profile(shapes) is None:
            raise self._outside_profiles(shapes)

        # The load-time check says nothing of optional inputs, so a request with one runs alone.
        only_required = len(shapes) == len(self._signature.required_inputs)
        if self._has_batch_axis and only_required:
            rows = shapes[0][1][0]
            if all(shape[0] == rows for _, shape in shapes):
                key = ("rows", *(shape[1:] for _, shape in shapes))
                max_rows = self._max_rows(shapes) if rows else 0
                return Fit(shapes, rows, key if max_rows else shapes, max_rows)
        return Fit(shapes, 1, shapes, 0)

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
        most = [min(rows, self._limit_rows or rows) for rows in most]
        pairs = zip(self._profiles, most, strict=True)
        return max(
            (rows for each, rows in pairs if each.admits(with_rows(shapes, rows))), default=0
        )

    def _outside_profiles(self, shapes: InputShapes) -> InvalidRequestError:
        expected = "; ".join(
            f"profile '{profile.name}' takes "
            + ", ".join(f"'{name}' {profile.describe(name)}" for name, _ in shapes)
            for profile in self._profiles
        )
        return InvalidRequestError(f"no optimization profile takes {describe(shapes)}: {expected}")


def with_rows(shapes: InputShapes, rows: int) -> InputShapes:
    return tuple([(name, (rows, *shape[1:])) for name, shape in shapes])


def _check_tensor(spec: TensorSpec, datatype: str, shape: Shape) -> None:
    if datatype != spec.datatype:
        raise InvalidRequestError(
            f"unexpected datatype for input '{spec.name}': got {datatype}, expected {spec.datatype}"
        )
    if not spec.admits(shape):
        raise InvalidRequestError(
            f"unexpected shape for input '{spec.name}': got {list(shape)}, "
            f"expected {spec.wire_shape}"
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

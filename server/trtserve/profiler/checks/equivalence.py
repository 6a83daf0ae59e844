"""What the batching and padding checks share: varied inputs, and when answers are the same."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from trtserve.compiler import synthetic
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.spec.tensors import DATATYPES, FLOAT_DATATYPES, Array, Shape, Tensors, TensorSpec

Run = Callable[[int, Mapping[str, Array]], Tensors]  # on that profile

REQUEST_COUNT = 3
# Of each value, plus of its output's typical value: one huge value must not excuse the rest.
_TOLERANCES = {"FP64": 1e-9, "FP32": 1e-3, "FP16": 2e-2, "BF16": 5e-2}


class ChangesAnswersError(Exception):
    @classmethod
    def of_output(cls, name: str, when: str) -> Self:
        return cls(f"a request's output '{name}' changes {when}")


class InconclusiveError(Exception):
    pass


class Outcome(NamedTuple):
    """The result of all of a model's trials together."""

    has_passed: bool  # one at least, and none has failed
    has_failed: bool
    reason: str  # why not, unless it has passed


def judge(checks: Iterable[Callable[[], None]]) -> Outcome:
    """Runs checks until one fails. A failure of the device or the library is raised, not judged."""
    has_passed, doubt = False, ""
    for check in checks:
        try:
            with np.errstate(all="ignore"):
                check()
            has_passed = True
        except ChangesAnswersError as error:
            return Outcome(False, True, str(error))
        except (InconclusiveError, OutOfMemoryError) as error:
            doubt = str(error)
    return Outcome(has_passed, False, doubt)


def varied_requests(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    run: Callable[[Tensors], Tensors],
    checks_values: bool,
) -> list[Tensors]:
    """Returns requests with the most varied values that the model takes, found input by input."""
    requests = [
        {spec.name: synthetic.constant(spec.datatype, shapes[spec.name], 1) for spec in specs}
    ] * REQUEST_COUNT
    try:
        baseline = _nonfinite_count(run(requests[0]))
    except InvalidRequestError as error:
        raise InconclusiveError(f"on made-up input, {error}") from None
    for spec in specs:
        for bounds in synthetic.value_ranges(spec.datatype, are_checked=checks_values):
            arrays = synthetic.distinct(spec, shapes[spec.name], bounds, REQUEST_COUNT)
            varied = [old | {spec.name: new} for old, new in zip(requests, arrays, strict=True)]
            if all(takes(run, request, baseline) for request in varied):
                requests = varied
                break
    return requests


def takes(run: Callable[[Tensors], Tensors], request: Tensors, max_nonfinite: float) -> bool:
    try:
        return _nonfinite_count(run(request)) <= max_nonfinite
    except InvalidRequestError:
        return False


def difference(expected: Tensors, got: Tensors, least_tolerance: float | None) -> str | None:
    """Returns the name of the first tensor that differs. With no tolerance, they must be equal."""
    for name in expected | got:
        one, other = expected.get(name), got.get(name)
        if one is None or other is None or one.shape != other.shape:
            return name
        if is_float(one):
            tolerance = 0 if least_tolerance is None else max(tolerance_of(one), least_tolerance)
            one, other = one.astype(np.float64), other.astype(np.float64)
            typical = typical_size(one) if tolerance else 0
            if not np.allclose(other, one, tolerance, tolerance * typical, equal_nan=True):
                return name
        elif not np.array_equal(one, other):
            return name
    return None


def tolerance_of(array: Array) -> float:
    return _TOLERANCES[DATATYPES[array.dtype]]


def typical_size(array: Array) -> float:
    """Returns the median magnitude, without zeros and infinities."""
    values = array.astype(np.float64, copy=False)
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    middle = [(sizes.size - 1) // 2, sizes.size // 2]  # np.median would import numpy.ma
    return float(np.partition(sizes, middle)[middle].mean()) if sizes.size else 0


def is_float(array: Array) -> bool:
    return DATATYPES[array.dtype] in FLOAT_DATATYPES


def _nonfinite_count(outputs: Tensors) -> int:
    return sum(int((~np.isfinite(array)).sum()) for array in outputs.values() if is_float(array))

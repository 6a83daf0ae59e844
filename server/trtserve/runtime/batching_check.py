"""The load-time check that batching leaves a model's answers as they are.

A request's answer must be the same alone and in a batch, within a tolerance, since kernels differ
by batch size. In batches of one size it must be exactly the same, whoever its batch-mates are.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.profiles import Profile
from trtserve.runtime import made_up
from trtserve.tensors import DATATYPES, FLOAT_DATATYPES, Array, Sample, Shape, Signature, TensorSpec

Tensors = dict[str, Array]
Run = Callable[[int, Mapping[str, Array]], Tensors]  # on that profile

# Trials can miss these behind a coarse output, such as a class, so they are looked for by name.
_BATCH_WIDE_OPERATORS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_SAMPLE_COUNT = 3
_LARGE_BATCH_INPUT_BYTES = 1 << 20  # bounds the time that the largest trial takes
# Of each value, plus of its output's typical value: one huge value must not excuse the rest.
_TOLERANCES = {"FP64": 1e-9, "FP32": 1e-3, "FP16": 2e-2, "BF16": 5e-2}


@dataclass(frozen=True)
class Batching:
    enabled: bool
    reason: str


class _ChangesAnswersError(Exception):
    pass


class _InconclusiveError(Exception):
    pass


def check_batching(
    model: Recipe,
    samples: Sequence[Sample],
    open_max_rows: int,
    run: Run,
    *,
    least_tolerance: float,
    checks_values: bool,
) -> Batching:
    """`true` vouches for a model that the check can't judge. It doesn't overrule a failure.

    `least_tolerance` is for a model that computes in a lower precision than its outputs have.
    """
    if (setting := model.config.batching.enabled) is False:
        return Batching(False, "batching.enabled is false")
    if (most_rows := model.config.max_batch_size) in (0, 1):
        return Batching(False, f"max_batch_size is {most_rows}")
    if isinstance(most_rows, int):
        open_max_rows = min(open_max_rows, most_rows)
    signature, profiles = model.signature, model.profiles
    if reason := missing_batch_axis(signature):
        return Batching(False, reason)
    if operators := sorted(model.file.operators.keys() & _BATCH_WIDE_OPERATORS):
        return Batching(False, f"{operators[0]} takes its scale from the whole batch")
    specs = signature.required_inputs
    rows = [profile.row_range([spec.name for spec in specs], open_max_rows) for profile in profiles]
    roomy = [index for index, each in enumerate(rows) if 2 * each.start in each]
    if not roomy:
        return Batching(False, "no profile has room for two requests")

    def trial_on(index: int) -> _Trial:
        return _Trial(rows[index], lambda inputs: run(index, inputs), least_tolerance)

    def on_made_up() -> None:
        index = min(roomy, key=lambda each: _row_elements(specs, profiles[each]))
        shapes = {
            name: (rows[index].start, *shape[1:])
            for name, shape in made_up.shapes_at(specs, profiles[index], "opt").items()
        }
        trial = trial_on(index)
        trial.check(trial.make_up(specs, shapes, checks_values), "made-up")

    # Both: real rows may be all that a model takes, and made-up ones are further apart.
    checks: list[Callable[[], None]] = [on_made_up]
    if real := _real_requests(model, samples, {index: rows[index] for index in roomy}):
        checks.append(lambda: trial_on(real[0]).check(real[1], "sample"))
    doubts = []
    for check in checks:
        try:
            with np.errstate(all="ignore"):
                check()
        except _ChangesAnswersError as error:
            return Batching(False, str(error))
        except (_InconclusiveError, OutOfMemoryError) as error:
            doubts.append(str(error))
    if len(doubts) < len(checks):
        return Batching(True, "answers are the same alone and in a batch")
    if setting is True:
        return Batching(True, f"batching.enabled is true, though it wasn't checked: {doubts[-1]}")
    return Batching(False, doubts[-1])


def _real_requests(
    model: Recipe, samples: Sequence[Sample], rows: Mapping[int, range]
) -> tuple[int, list[Tensors]] | None:
    """The first distinct ones of one shape that are cut from the samples, with their profile."""
    names = [spec.name for spec in model.signature.required_inputs]
    found: dict[object, list[Tensors]] = {}
    for sample in sorted(samples, key=lambda each: each.size_bytes):
        lengths = {len(sample.inputs[name]) for name in names}
        if sample.profile not in rows or len(lengths) > 1:
            continue
        step = rows[sample.profile].start
        for start in range(0, min(lengths) - step + 1, step):
            request = {name: sample.inputs[name][start : start + step] for name in names}
            alike = found.setdefault((sample.profile, model.signature.shapes_of(request)), [])
            if all(_difference(request, other, None) for other in alike):
                alike.append(request)
            if len(alike) == _SAMPLE_COUNT:
                return sample.profile, alike
    return None


def missing_batch_axis(signature: Signature) -> str | None:
    """Why the signature alone rules batching out, if it does."""
    if not signature.required_inputs:
        return "the model has no required input"
    for spec in signature.required_inputs:
        if spec.is_shape:
            return f"input '{spec.name}' holds a shape"
        if not spec.axes or spec.axes[0].size is not None:
            shape = "any shape" if spec.axes is None else f"the shape {spec.wire_shape}"
            return f"input '{spec.name}' takes {shape}, with no dynamic axis 0 to batch on"
    return None


def _row_elements(specs: Sequence[TensorSpec], profile: Profile) -> int:
    return sum(math.prod(shape[1:]) for shape in made_up.shapes_at(specs, profile, "opt").values())


class _Trial:
    def __init__(
        self, rows: range, run: Callable[[Tensors], Tensors], least_tolerance: float
    ) -> None:
        self._request_rows = rows.start
        self._max_requests = rows[-1] // rows.start
        self._run = run
        self._least_tolerance = least_tolerance
        self._origin = ""

    def check(self, samples: list[Tensors], origin: str) -> None:
        self._origin = origin
        alone = [self._answers([sample])[0] for sample in samples]
        self._require_same(alone[0], self._answers([samples[0]])[0], "between two equal runs")
        if all(_difference(alone[0], other, None) is None for other in alone[1:]):
            raise _InconclusiveError(f"its outputs are the same for all {origin} inputs")

        size = min(_SAMPLE_COUNT, self._max_requests)
        sample_bytes = sum(array.nbytes for array in samples[0].values()) or 1
        large = min(self._max_requests, max(size, _LARGE_BATCH_INPUT_BYTES // sample_bytes))
        # In both orders, which shows up a model that sorts or accumulates along axis 0.
        for order in ([0, 1, 2][:size], [2, 1, 0][:size], [each % 3 for each in range(large)]):
            together = self._answers([samples[each] for each in order])
            for each, answer in zip(order, together, strict=True):
                self._require_same(alone[each], answer, "in a batch", self._least_tolerance)

        # Each sits before and after the other, and is compared with the same place among copies.
        patterns = [(0, 1, 0)] if size == 3 else [(0, 1), (1, 0)]
        plain = self._answers([samples[0]] * size)
        for mate in (*samples[1:], *self._extremes(samples[2])):
            pair, copies = (samples[0], mate), (plain, self._answers([mate] * size))
            for pattern in patterns:
                mixed = self._answers([pair[each] for each in pattern])
                for place, each in enumerate(pattern):
                    self._require_same(copies[each][place], mixed[place], "with its batch-mates")

    def make_up(
        self, specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], checks_values: bool
    ) -> list[Tensors]:
        """Requests of the most varied values that the model takes, found input by input."""
        samples = [
            {spec.name: made_up.constant(spec.datatype, shapes[spec.name], 1) for spec in specs}
        ] * _SAMPLE_COUNT
        try:
            baseline = _nonfinite_count(self._run(samples[0]))
        except InvalidRequestError as error:
            raise _InconclusiveError(f"on made-up input, {error}") from None
        for spec in specs:
            for bounds in made_up.value_ranges(spec.datatype, are_checked=checks_values):
                arrays = made_up.distinct(spec, shapes[spec.name], bounds, _SAMPLE_COUNT)
                varied = [old | {spec.name: new} for old, new in zip(samples, arrays, strict=True)]
                if all(self._takes(sample, baseline) for sample in varied):
                    samples = varied
                    break
        return samples

    def _extremes(self, sample: Tensors) -> list[Tensors]:
        """Batch-mates far from the samples, as far as the model takes them."""
        mates = [
            sample | {name: extreme}
            for name, array in sample.items()
            for extreme in made_up.extremes(array)
        ]
        return [mate for mate in mates if self._takes(mate, math.inf)]

    def _takes(self, sample: Tensors, max_nonfinite: float) -> bool:
        try:
            return _nonfinite_count(self._run(sample)) <= max_nonfinite
        except InvalidRequestError:
            return False

    def _answers(self, requests: list[Tensors]) -> list[Tensors]:
        """Runs them as one batch, and splits its outputs as a lane would."""
        rows = self._request_rows * len(requests)
        batch = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        try:
            outputs = self._run(batch)
        except InvalidRequestError as error:
            raise _ChangesAnswersError(f"on {self._origin} input of {rows} rows, {error}") from None
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise _ChangesAnswersError(
                    f"output '{name}' has the shape {list(array.shape)} for {rows} input rows, "
                    "so it can't be split among callers"
                )
        return [
            {name: array[start : start + self._request_rows] for name, array in outputs.items()}
            for start in range(0, rows, self._request_rows)
        ]

    @staticmethod
    def _require_same(
        expected: Tensors, got: Tensors, when: str, least_tolerance: float | None = None
    ) -> None:
        if (name := _difference(expected, got, least_tolerance)) is not None:
            raise _ChangesAnswersError(f"a request's output '{name}' changes {when}")


def _is_float(array: Array) -> bool:
    return DATATYPES[array.dtype] in FLOAT_DATATYPES


def _nonfinite_count(outputs: Tensors) -> int:
    return sum(int((~np.isfinite(array)).sum()) for array in outputs.values() if _is_float(array))


def _difference(expected: Tensors, got: Tensors, least_tolerance: float | None) -> str | None:
    """The name of the first tensor that differs. With no tolerance, they must be equal."""
    for name in expected | got:
        one, other = expected.get(name), got.get(name)
        if one is None or other is None or one.shape != other.shape:
            return name
        if _is_float(one):
            own = _TOLERANCES[DATATYPES[one.dtype]]
            tolerance = 0 if least_tolerance is None else max(own, least_tolerance)
            one, other = one.astype(np.float64), other.astype(np.float64)
            sizes = np.abs(one[np.isfinite(one) & (one != 0)])
            middle = [(sizes.size - 1) // 2, sizes.size // 2]  # np.median would import numpy.ma
            typical = float(np.partition(sizes, middle)[middle].mean()) if sizes.size else 0
            if not np.allclose(other, one, tolerance, tolerance * typical, equal_nan=True):
                return name
        elif not np.array_equal(one, other):
            return name
    return None

"""Checks at load that batching leaves a model's answers as they are.

A request's answer must be the same alone and in a batch, within a tolerance or the engine's noise,
since kernels differ by batch size. In batches of one size it must be exactly the same, whoever its
batch-mates are. And the model's graph, if it has one, must not mix rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.compiler import synthetic
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.profiler.checks import equivalence
from trtserve.profiler.checks.equivalence import (
    REQUEST_COUNT,
    ChangesAnswersError,
    InconclusiveError,
    Run,
)
from trtserve.profiler.checks.noise import Noise, Pair
from trtserve.profiler.checks.row_mixing import read_row_mixing
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Array, Sample, Tensors, TensorSpec, missing_batch_axis

# Trials can miss these behind a coarse output, such as a class, so they are looked for by name.
_BATCH_WIDE_OPERATORS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
# These bound the largest trial: its time on the CPU, and on a GPU the host memory that it takes.
_LARGE_BATCH_CPU_INPUT_BYTES = 1 << 20
_LARGE_BATCH_GPU_IO_BYTES = 128 << 20
_LARGE_BATCH_LEAST_REQUESTS = 8


@dataclass(frozen=True)
class Batching:
    """Whether a model's requests may share a run, and why."""

    enabled: bool
    reason: str
    max_rows: int | None = None  # of the largest batch that was tried


def check_batching(
    model: Recipe,
    samples: Sequence[Sample],
    open_max_rows: int,
    run: Run,
    *,
    least_tolerance: float,
    checks_values: bool,
    has_tensor_cores: bool,
) -> Batching:
    """Decides whether requests may share a run, and be split.

    Where the trials can't judge, `enabled: by_graph` leaves it to the graph, and `true` vouches for
    the model. Neither overrules a failure.
    `least_tolerance` is for a model that computes in a lower precision than its outputs have.
    `has_tensor_cores` allows for noise.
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

    noise = Noise(least_tolerance, has_tensor_cores=has_tensor_cores)
    tried_rows: list[int] = []

    def check(index: int, requests: list[Tensors], origin: str, *, is_thorough: bool) -> None:
        trial = _Trial(rows[index], partial(run, index), noise, requests, origin)
        tried_rows.append(trial.check() if is_thorough else trial.check_largest())
        trial.require_distinct_answers()

    def on_synthetic(index: int) -> None:
        requests = _synthetic_requests(
            specs, profiles[index], rows[index].start, partial(run, index), checks_values
        )
        try:
            check(index, requests, "made-up", is_thorough=index == cheapest)
        except InconclusiveError:
            # A model that answers only above some threshold may find something in these.
            loud = [synthetic.louder(each) for each in requests]
            is_new = equivalence.difference(requests[0], loud[0], None)
            if not (is_new and all(equivalence.takes(partial(run, index), x, 0) for x in loud)):
                raise
            check(index, loud, "made-up", is_thorough=index == cheapest)

    cheapest = min(roomy, key=lambda each: _row_elements(specs, profiles[each]))
    widest = min(roomy, key=lambda each: (-rows[each][-1], _row_elements(specs, profiles[each])))
    indexes = [cheapest, widest] if rows[widest][-1] > rows[cheapest][-1] else [cheapest]
    # Both kinds are tried: a model may take only real rows, and synthetic ones differ more.
    checks: list[Callable[[], None]] = [partial(on_synthetic, x) for x in indexes]
    if real := _real_requests(model, samples, {index: rows[index] for index in roomy}):
        checks.append(partial(check, *real, "sample", is_thorough=True))
    outcome = equivalence.judge(checks)
    if outcome.has_failed or not (outcome.has_passed or setting != "auto"):
        return Batching(False, outcome.reason)

    graph = read_row_mixing(model, profiles[widest], rows[widest])
    if graph.mixing:
        return Batching(False, f"its graph mixes rows: {graph.mixing}")
    limit = max(tried_rows, default=rows[widest][-1])
    if outcome.has_passed:
        return Batching(True, f"answers are the same alone and in a batch{noise.remark}", limit)
    if graph.is_proven:
        reason = "its config asks for it and its graph keeps rows apart, though it wasn't checked"
        return Batching(True, f"{reason} on values: {outcome.reason}", limit)
    if setting is True:
        reason = f"its config asks for it, though it wasn't checked: {outcome.reason}"
        return Batching(True, reason, limit)
    remedy = "Give it `samples`, or vouch for it with `batching: {enabled: true}` in a config.yaml"
    return Batching(
        False, f"neither a trial nor a graph could judge it: {outcome.reason}. {remedy}"
    )


def _synthetic_requests(
    specs: Sequence[TensorSpec],
    profile: Profile,
    rows: int,
    run: Callable[[Tensors], Tensors],
    checks_values: bool,
) -> list[Tensors]:
    refusals = []
    for choice in synthetic.shape_choices(specs, profile):
        shapes = {name: (rows, *shape[1:]) for name, shape in choice.items()}
        try:
            return equivalence.varied_requests(specs, shapes, run, checks_values)
        except InconclusiveError as error:
            refusals.append(error)
    raise refusals[0]


def _real_requests(
    model: Recipe, samples: Sequence[Sample], rows: Mapping[int, range]
) -> tuple[int, list[Tensors]] | None:
    """Cuts the first distinct requests of one shape from the samples.

    Returns them with their profile.
    """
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
            if all(equivalence.difference(request, other, None) for other in alike):
                alike.append(request)
            if len(alike) == REQUEST_COUNT:
                return sample.profile, alike
    return None


def _row_elements(specs: Sequence[TensorSpec], profile: Profile) -> int:
    return sum(
        math.prod(shape[1:]) for shape in synthetic.shapes_at(specs, profile, "opt").values()
    )


class _Trial:
    """Three requests of one shape, in batches on one profile."""

    def __init__(
        self,
        rows: range,
        run: Callable[[Tensors], Tensors],
        noise: Noise,
        requests: list[Tensors],
        origin: str,
    ) -> None:
        self.request_rows = rows.start
        self.max_rows = rows[-1]
        self.noise = noise
        self.requests = requests
        self._run = run
        self._origin = origin
        self._alone: list[Tensors] = []

    def check(self) -> int:
        """Tries batches in several orders and mixes, and returns the rows of the largest."""
        self._run_alone()
        first, size = self.requests[0], min(REQUEST_COUNT, self.max_rows // self.request_rows)
        rows = size * self.request_rows
        # In both orders, which shows up a model that sorts or accumulates along axis 0.
        for order in ([0, 1, 2][:size], [2, 1, 0][:size]):
            self._compare_with_alone(order, rows)
        most_rows = self._check_largest()

        # Each sits before and after the other, and is compared with the same place among copies.
        patterns = [(0, 1, 0)] if size == 3 else [(0, 1), (1, 0)]
        plain = self.run([first], rows)
        for mate in (*self.requests[1:], *self._extremes(self.requests[2])):
            pair, copies = (first, mate), (plain, self.run([mate], rows))
            for pattern in patterns:
                batch = [pair[each] for each in pattern]
                mixed = self.run(batch, rows)
                for place, each in enumerate(pattern):
                    outputs, own = (copies[each], mixed), self.rows_at(place, rows)
                    self._require_unmixed(pair[each], batch, own, outputs, "with its batch-mates")
        return most_rows

    def check_largest(self) -> int:
        """Tries only the largest batch, and returns its rows."""
        self._run_alone()
        return self._check_largest()

    def require_distinct_answers(self) -> None:
        """Raises InconclusiveError if all answers are the same, which would pass every trial."""
        self.noise.require_distinct(self._alone, self._origin)

    def run(self, requests: Sequence[Tensors], rows: int) -> Tensors:
        """Runs the requests as one batch, repeated or cut to that many rows."""
        joined = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        picks = np.arange(rows) % (self.request_rows * len(requests))
        try:
            outputs = self._run(_rows_of(joined, picks))
        except InvalidRequestError as error:
            raise ChangesAnswersError(f"on {self._origin} input of {rows} rows, {error}") from None
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise ChangesAnswersError(
                    f"output '{name}' has the shape {list(array.shape)} for {rows} input rows, "
                    "so it can't be split among callers"
                )
        return outputs

    def rows_at(self, place: int, rows: int) -> Array:
        """Returns the row numbers of one request in a batch. The last may have been cut short."""
        return np.arange(place * self.request_rows, min((place + 1) * self.request_rows, rows))

    def _run_alone(self) -> None:
        self._alone = [self.run([each], self.request_rows) for each in self.requests]
        self.noise.set_scale(self._alone)
        first = partial(self.run, self.requests[:1], self.request_rows)
        self.noise.require_repeatable(self._alone[0], first)

    def _check_largest(self) -> int:
        input_bytes, output_bytes = map(_size_bytes, (self.requests[0], self._alone[0]))
        if self.noise.has_tensor_cores:
            count = _LARGE_BATCH_GPU_IO_BYTES // (input_bytes + output_bytes)
        else:
            count = _LARGE_BATCH_CPU_INPUT_BYTES // input_bytes
        count = max(count, _LARGE_BATCH_LEAST_REQUESTS)
        rows = min(self.max_rows, count * self.request_rows)
        while True:
            try:
                self._compare_with_alone([0, 1, 2], rows)
                return rows
            except OutOfMemoryError:
                if rows <= 2 * self.request_rows:
                    raise
                rows = max(rows // 2, 2 * self.request_rows)

    def _compare_with_alone(self, order: list[int], rows: int) -> None:
        batch = [self.requests[each] for each in order]
        mixed, numbers = self.run(batch, rows), np.arange(rows)
        for turn, each in enumerate(order):
            own = numbers[numbers // self.request_rows % len(order) == turn]
            alone, got = self._alone[each], _rows_of(mixed, own)
            if self.noise.is_within_tolerance(_rows_of(alone, own % self.request_rows), got):
                continue
            # Among copies of itself it has the same kernels, and no other's values to take in.
            request = self.requests[each]
            copies = self.run([request], rows)
            self._require_unmixed(request, batch, own, (copies, mixed), "in a batch")
            for place in self._places_that_differ(copies, rows):
                among = _AmongCopies(self, request, rows, place, alone, copies)
                self.noise.require_close(among, "in a batch")

    def _require_unmixed(
        self, request: Tensors, batch: list[Tensors], own: Array, outputs: Pair, when: str
    ) -> None:
        """Compares a request's `own` rows in the `outputs` of its copies and of the batch."""
        rows = len(next(iter(outputs[0].values())))

        def cut(copies: Tensors, mixed: Tensors) -> Pair:
            return _rows_of(copies, own), _rows_of(mixed, own)

        self.noise.require_equal(
            cut(*outputs), lambda: cut(self.run([request], rows), self.run(batch, rows)), when
        )

    def _places_that_differ(self, copies: Tensors, rows: int) -> list[int]:
        """Lists the first place among copies, and each whose answer isn't the one before it."""
        step = self.request_rows
        changed = {0}
        for array in copies.values():
            is_new = (array[step:] != array[:-step]).any(axis=tuple(range(1, array.ndim)))
            changed.update((np.arange(step, rows)[is_new] // step).tolist())
        return sorted(changed)

    def _extremes(self, sample: Tensors) -> list[Tensors]:
        """Returns batch-mates far from the samples, as far as the model takes them."""
        mates = [
            sample | {name: extreme}
            for name, array in sample.items()
            for extreme in synthetic.extremes(array)
        ]
        return [mate for mate in mates if equivalence.takes(self._run, mate, math.inf)]


@dataclass(frozen=True)
class _AmongCopies:
    """A `Reshaping`: a request alone, and at one place in a batch of its copies."""

    trial: _Trial
    request: Tensors
    rows: int
    place: int
    alone: Tensors
    copies: Tensors

    def answers(self) -> Pair:
        own = self.trial.rows_at(self.place, self.rows)
        return _rows_of(self.alone, own - own[0]), _rows_of(self.copies, own)

    def is_sealed(self) -> bool:
        return True  # the trial fails if other batch-mates give another answer

    def steps(self) -> Iterator[Pair]:
        """Yields its answers in batches of neighbouring sizes.

        It is always at the first place, or an effect of the place would count as its own noise.
        """
        trial, own = self.trial, self.trial.rows_at(self.place, self.rows)
        return trial.noise.steps(
            lambda rows: _rows_of(trial.run([self.request], rows), own - own[0]),
            trial.request_rows,
            self.rows,
        )

    def remixed(self, seed: int) -> Self:
        request = synthetic.remixed(self.trial.requests, seed)
        alone, copies = (self.trial.run([request], x) for x in (self.trial.request_rows, self.rows))
        return replace(self, request=request, alone=alone, copies=copies)


def _size_bytes(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values()) or 1


def _rows_of(tensors: Tensors, rows: Array) -> Tensors:
    return {name: array[rows] for name, array in tensors.items()}

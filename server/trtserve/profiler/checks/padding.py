"""Checks at load that padding leaves a model's answers as they are.

It also finds which axes of the outputs have the length, since exporters often misname them.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
from numpy.random import default_rng

from trtserve.backends.contract import Recipe
from trtserve.compiler import synthetic
from trtserve.compiler.validation import Fitter, length_range, with_rows
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.profiler.checks import equivalence
from trtserve.profiler.checks.equivalence import ChangesAnswersError, InconclusiveError, Run
from trtserve.profiler.checks.noise import Noise, Pair
from trtserve.spec.padding import Padding
from trtserve.spec.tensors import FLOAT_DATATYPES, Array, InputShapes, Sample, Tensors

_SHORT_LENGTH = 9  # odd, since strides and windows show their edges there
_LENGTH_NAME = re.compile(r"(?<![a-z])(seq)?len(gth)?s?(?![a-z])", re.IGNORECASE)
# Where no profile ends, a request is padded to this many times its length, and this far at least.
_OPEN_FACTOR = 4
_LEAST_OPEN_LENGTH = 256
_COARSE_REQUEST_COUNT = 16  # more, for a model with an output such as a class
# Noise is measured this far past a request's end, where one more position adds little to a leak.
_NOISE_GAP = 6


@dataclass(frozen=True)
class PaddingVerdict:
    enabled: bool
    reason: str
    # These are `Padding`'s.
    output_axes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    max_length: int | None = None
    masks: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()

    def apply(self, declared: Padding) -> Padding | None:
        """Returns the padding that requests may be given, or None if the check failed."""
        if not self.enabled:
            return None
        return replace(
            declared,
            output_axes=self.output_axes,
            max_length=self.max_length,
            masks=self.masks,
            counts=self.counts,
        )


def check_padding(
    model: Recipe,
    samples: Sequence[Sample],
    run: Run,
    *,
    least_tolerance: float,
    checks_values: bool,
    has_tensor_cores: bool,
) -> PaddingVerdict | None:
    """Decides whether requests may be padded.

    Returns None if the model declares no padding. The arguments are those of `check_batching`.
    """
    if model.padding is None:
        return None
    noise = Noise(least_tolerance, has_tensor_cores=has_tensor_cores)
    trial = _Trial(model, model.padding, run, noise)
    checks: list[Callable[[], None]] = [partial(trial.check_synthetic, checks_values)]
    if samples:
        checks.append(partial(trial.check_samples, samples))
    outcome = equivalence.judge(checks)
    if outcome.has_passed:
        reason = f"answers are the same with and without it{noise.remark}"
    elif model.config.batching.enabled is True and not outcome.has_failed:
        reason = f"its config asks for batching, though this wasn't checked: {outcome.reason}"
    else:
        return PaddingVerdict(False, outcome.reason)
    if name := trial.unknown_output():
        reason = f"no trial showed where to cut output '{name}', so name its axes under `axes`"
        return PaddingVerdict(False, reason)
    axes, max_length = dict(trial.padding.output_axes), trial.max_length
    masks, counts = tuple(sorted(trial.masks)), tuple(trial.counts)
    return PaddingVerdict(
        True, reason, axes, max_length if outcome.has_passed else None, masks, counts
    )


class _Trial:
    def __init__(self, model: Recipe, padding: Padding, run: Run, noise: Noise) -> None:
        self.padding = padding
        self.noise = noise
        self.max_length = 0  # to which a request has been padded
        specs = {spec.name: spec for spec in model.signature.required_inputs}
        self.masks = {x for x in padding.input_axes if _is_mask(x) and specs[x].datatype != "BYTES"}
        self.counts = [
            name
            for name, spec in specs.items()
            if "INT" in spec.datatype
            and not (spec.is_shape or name in padding.input_axes)
            and _LENGTH_NAME.search(name)
        ]
        self._model = model
        self._run_on = run
        self._choose = Fitter.of(model).choose_profile
        self._has_found_axes = False

    def unknown_output(self) -> str | None:
        """Names an output that may have the length, though no trial or name says where."""
        for spec in () if self._has_found_axes else self._model.signature.outputs:
            is_named = spec.name in self.padding.output_axes or spec.name in self._model.config.axes
            if not is_named and (spec.axes is None or -1 in spec.wire_shape[1:]):
                return spec.name
        return None

    def check_synthetic(self, checks_values: bool) -> None:
        specs, shapes = self._model.signature.required_inputs, dict(self._short_shapes())
        held = {x.name: synthetic.filled(x, shapes[x.name], 0) for x in specs if x.is_shape}
        requests = equivalence.varied_requests(
            [x for x in specs if not x.is_shape],
            shapes,
            lambda request: self.run(request | held),
            checks_values,
        )
        requests = [self._without_padding(each) | held for each in requests]
        # A maximum or a minimum over the axis sees the padding only beside values of one sign.
        for sign in (1, -1):
            signed = {
                name: (sign * np.abs(array)).astype(array.dtype)
                for name, array in requests[0].items()
                if self._may_have_either_sign(name, array)
            }
            if signed and equivalence.takes(self.run, requests[0] | signed, math.inf):
                requests.append(requests[0] | signed)
        self._check(requests, "made-up", list(self._shortest(requests[0])))
        self._check_coarse_outputs(requests)
        self._find_masks(requests[0])

    def _may_have_either_sign(self, name: str, array: Array) -> bool:
        if name in self.masks or equivalence.is_float(array):
            return name not in self.masks
        return array.dtype.kind == "i" and name in self.padding.input_axes and array.max() > 1

    def _check_coarse_outputs(self, requests: list[Tensors]) -> None:
        """Tries more requests if the model gives a class or the like, which hides most changes."""
        outputs = self._model.signature.outputs
        if all(spec.datatype in FLOAT_DATATYPES for spec in outputs):
            return
        length = self._longer(self._shapes(requests[0]))[:2][-1]
        for seed in range(_COARSE_REQUEST_COUNT):
            request = synthetic.remixed(requests, seed)
            with suppress(InvalidRequestError):
                self._compare(request, self.run(request), length)

    def _find_masks(self, request: Tensors) -> None:
        """Finds masks by other names: inputs that hide padding only if they show something."""
        length = self._longer(self._shapes(request))[0]
        for name in self.padding.input_axes.keys() - self.masks:
            if _is_binary(request[name]):
                hidden = request | {name: np.full_like(request[name], self.padding.values[name])}
                try:
                    self._compare(hidden, self.run(hidden), length)
                except (ChangesAnswersError, InvalidRequestError):
                    self.masks.add(name)

    def check_samples(self, samples: Sequence[Sample]) -> None:
        names = [spec.name for spec in self._model.signature.required_inputs]
        by_size = sorted(samples, key=lambda each: each.size_bytes)
        requests = ({name: each.inputs[name] for name in names} for each in by_size)
        paddable = (each for each in requests if self._longer(self._shapes(each)))
        self._check(list(islice(paddable, equivalence.REQUEST_COUNT)), "sample")

    def _check(self, requests: list[Tensors], origin: str, short: Sequence[Tensors] = ()) -> None:
        """Pads each request a little, and the first also as far as the profiles go."""
        if not requests:
            raise InconclusiveError(f"no profile takes a longer form of any {origin} input")
        try:
            answers = list(map(self.run, [*requests, *short]))
        except InvalidRequestError as error:
            raise InconclusiveError(f"on {origin} input, {error}") from None
        self.noise.set_scale(answers)
        compared_count = 0
        for request, answer in zip([*requests, *short], answers, strict=True):
            for length in self._longer(self._shapes(request))[:2]:
                try:
                    self._compare(request, answer, length)
                    compared_count += 1
                except InvalidRequestError as error:
                    # Past the first, it may be beyond the model's own longest length.
                    if not compared_count:
                        kind = InconclusiveError if origin == "sample" else ChangesAnswersError
                        raise kind(f"a request fails when it is padded: {error}") from None
        self._pad_furthest(requests[0], answers[0])
        if len(requests) > 1:
            self.noise.require_distinct(answers[: len(requests)], origin)

    def _pad_furthest(self, request: Tensors, answer: Tensors) -> None:
        """Pads a request as far as the profiles go, or by halves to what still runs."""
        shapes, length = self._shapes(request), self.longest(request)
        while length > max(self.max_length, self.length_of(request)):
            if self._choose(self.padding.at_length(shapes, length)) is not None:
                with suppress(InvalidRequestError, OutOfMemoryError):
                    self._compare(request, answer, length)
            length //= 2

    def _compare(self, request: Tensors, answer: Tensors, length: int) -> None:
        own_length = self.length_of(request)
        when = f"when it is padded from {own_length} to {length}"
        outputs = self.run(self.padded(request, length))
        if not self._has_found_axes:
            self._find_axes(answer, outputs, (own_length, length))
        if not self.padding.can_trim(outputs, length):
            raise ChangesAnswersError(f"its outputs don't follow the length {when}")
        trimmed = self.padding.trim(outputs, own_length)
        self.noise.require_close(_Padded(self, request, length, answer, trimmed), when)
        self.max_length = max(self.max_length, length)

    def padded(self, request: Tensors, length: int) -> Tensors:
        shapes, own_length = self._shapes(request), self.length_of(request)
        return {
            name: self.padding.pad(name, request[name], shape, own_length)
            for name, shape in self.padding.at_length(shapes, length)
        }

    def length_of(self, request: Tensors) -> int:
        return self.padding.length_of(self._shapes(request))

    def longest(self, request: Tensors) -> int:
        return self._longer(self._shapes(request))[-1]

    def answer_if_taken(self, request: Tensors, length: int) -> Tensors | None:
        """Returns a request's answer, cut to that length, or None if it can't be run."""
        if self._choose(self._shapes(request)) is not None:
            with suppress(InvalidRequestError):
                return self.padding.trim(self.run(request), length)
        return None

    def _find_axes(self, short: Tensors, long: Tensors, lengths: tuple[int, int]) -> None:
        found = {}
        for name in short.keys() & long.keys():
            pairs = zip(short[name].shape, long[name].shape, strict=False)
            if axes := tuple(index for index, pair in enumerate(pairs) if pair == lengths):
                found[name] = axes
        self.padding, self._has_found_axes = replace(self.padding, output_axes=found), True

    def _short_shapes(self) -> InputShapes:
        """Returns the shapes of a short request that some profile takes at a greater length too."""
        for shapes in sorted(self._starts(), key=self.padding.length_of):
            if self._choose(shapes) is not None and self._longer(shapes):
                return shapes
        raise InconclusiveError("its profiles take only one length, so there is none to compare")

    def _starts(self) -> Iterator[InputShapes]:
        specs = self._model.signature.required_inputs
        for profile in self._model.profiles:
            shapes = tuple(synthetic.shapes_at(specs, profile, "opt").items())
            rows = profile.row_range([spec.name for spec in specs], 1).start
            if all(shape for _, shape in shapes):
                fewer = with_rows(shapes, rows)
                shapes = fewer if profile.admits(fewer) else shapes
            least, most = length_range(self.padding, profile)
            length = min(_SHORT_LENGTH, most - 1) if most else _SHORT_LENGTH
            yield self.padding.at_length(shapes, max(length, least))

    def _shortest(self, request: Tensors) -> Iterator[Tensors]:
        """Yields shorter cuts of a request, in which a window at its start sees the padding."""
        own_length = self.padding.length_of(self._shapes(request))
        # Not 1, where a synthetic index of 1 is out of range, and TensorRT wouldn't say so.
        least = max(min(length_range(self.padding, x)[0] for x in self._model.profiles), 2)
        cutter = replace(self.padding, output_axes=self.padding.input_axes)
        for length in range(least, min(least + 2, own_length)):
            short = self._without_padding(cutter.trim(request, length))
            is_admitted = self._choose(self._shapes(short)) is not None
            if is_admitted and equivalence.takes(self.run, short, math.inf):
                yield short

    def _longer(self, shapes: InputShapes) -> list[int]:
        """Returns lengths to pad these shapes to: the nearest, about double, and the longest."""
        if not (length := self.padding.length_of(shapes)):
            return []
        lengths = {length + 1, 2 * length + 1}
        for profile in self._model.profiles:
            least, most = length_range(self.padding, profile)
            lengths |= {least, most or max(least, _OPEN_FACTOR * length, _LEAST_OPEN_LENGTH)}
        taken = [
            each
            for each in sorted(lengths)
            if each > length and self._choose(self.padding.at_length(shapes, each)) is not None
        ]
        return taken if len(taken) <= 3 else [*taken[:2], taken[-1]]

    def _without_padding(self, request: Tensors) -> Tensors:
        """Sets a request's masks and counts to cover all of it, so that they hide padding."""
        real, length = dict(request), self.padding.length_of(self._shapes(request))
        for name in self.counts:
            array = request[name]
            real[name] = np.full_like(array, min(length, np.iinfo(array.dtype).max))
        for name, axes in self.padding.input_axes.items():
            array, present = request[name], int(self.padding.values[name] == 0)
            if name in self.masks:
                real[name] = np.full_like(array, present)
            elif _is_binary(array):  # it may be one under another name
                real[name] = array.copy()
                real[name].swapaxes(0, axes[-1])[0] = present
        return real

    def _shapes(self, request: Tensors) -> InputShapes:
        return self._model.signature.shapes_of(request)

    def run(self, request: Tensors) -> Tensors:
        profile = self._choose(self._shapes(request))
        assert profile is not None
        return self._run_on(profile, request)


@dataclass(frozen=True)
class _Padded:
    """A `Reshaping`: a request as it is, and padded to a length."""

    trial: _Trial
    request: Tensors
    length: int
    answer: Tensors
    padded_answer: Tensors  # cut back

    def answers(self) -> Pair:
        return self.answer, self.padded_answer

    def is_sealed(self) -> bool:
        """Tells whether its answer is exactly the same with its own values as the padding."""
        padded = self.trial.padded(self.request, self.length)
        filled = padded | self._picked(np.arange(self.length) % self._own_length)
        if equivalence.difference(padded, filled, None) is None:
            return False
        try:
            name = self.trial.noise.inequality(
                (self.padded_answer, self._run(filled)),
                lambda: (self._run(padded), self._run(filled)),
            )
        except InvalidRequestError:
            return False
        return name is None

    def steps(self) -> Iterator[Pair]:
        trial, own_length = self.trial, self._own_length
        yield from trial.noise.steps(
            lambda length: trial.answer_if_taken(trial.padded(self.request, length), own_length),
            own_length + _NOISE_GAP,
            trial.longest(self.request),
        )
        # Profiles of one length each leave only the number of rows to vary.
        padded = trial.padded(self.request, self.length)
        mate = trial.padded(self.request | self._picked(self._resampled(0)), self.length)
        if not all(array.ndim for array in padded.values()):
            return
        copies, mixed = (self._beside(padded, each) for each in (padded, mate))
        if copies and mixed and equivalence.difference(copies, mixed, None) is None:
            yield self.padded_answer, copies

    def remixed(self, seed: int) -> Self:
        request = self.request | self._picked(self._resampled(seed))
        answer, padded = self.trial.run(request), self.trial.padded(request, self.length)
        return replace(self, request=request, answer=answer, padded_answer=self._run(padded))

    @property
    def _own_length(self) -> int:
        return self.trial.length_of(self.request)

    def _resampled(self, seed: int) -> Array:
        return default_rng(seed).integers(self._own_length, size=self._own_length)

    def _picked(self, positions: Array) -> Tensors:
        """Returns the inputs that have the length, apart from masks, at these positions."""
        picked = {}
        for name, axes in self.trial.padding.input_axes.items():
            if not _is_mask(name):
                picked[name] = self.request[name]
                for axis in axes:
                    picked[name] = picked[name].take(positions, axis)
        return picked

    def _beside(self, first: Tensors, second: Tensors) -> Tensors | None:
        """Runs two requests as one batch, and returns the answer of the first."""
        batch = {name: np.concatenate([first[name], second[name]]) for name in first}
        outputs = self.trial.answer_if_taken(batch, self._own_length)
        if not outputs or not all(array.ndim for array in outputs.values()):
            return None
        return {name: array[: len(array) // 2] for name, array in outputs.items()}

    def _run(self, padded: Tensors) -> Tensors:
        return self.trial.padding.trim(self.trial.run(padded), self._own_length)


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_binary(array: Array) -> bool:
    return not array.dtype.hasobject and bool(np.isin(array, (0, 1)).all())

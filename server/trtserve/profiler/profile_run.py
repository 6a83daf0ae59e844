"""A model's runs at load: they warm it up, measure its memory, check its answers and time it."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from trtserve.backends.contract import Capabilities, Recipe
from trtserve.compiler import synthetic
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.precision.accuracy import measure_deviation
from trtserve.compiler.precision.materializers import MATERIALIZERS
from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.samples import profile_chooser, read_samples, warmup_faults, warmup_inputs
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.ledger import Kind
from trtserve.profiler.checks.batching import check_batching
from trtserve.profiler.checks.padding import check_padding
from trtserve.profiler.coverage import Coverage, likely_neediest_first, optional_inputs_to_run
from trtserve.profiler.engine import LoadedEngine
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import RunNeeds
from trtserve.profiler.timing import time_profiles
from trtserve.profiler.trials import Subject, TrialRunner
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Sample, Shape, missing_batch_axis

logger = logging.getLogger(__name__)

# For all of a model's samples, where values decide sizes. Some are run however long they take.
_SAMPLES_TIME_S = 20.0
_LEAST_SAMPLE_COUNT = 8  # for each profile
# With these, one request's need differs from run to run: by a tenth or so in a speech synthesiser.
# So the neediest sample is run again, and a margin is added to the most that was seen.
_RANDOM_OPERATORS = {"Bernoulli", "Multinomial", "Sampling"}
_RANDOM_OPERATORS |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM_REPEATS = 7
_RANDOM_MARGIN = 0.25


class WarmUp(NamedTuple):
    warnings: tuple[str, ...]
    coverage: tuple[Coverage, ...]  # by profile


def measure(
    loaded: LoadedEngine,
    compiled: CompiledModel,
    capabilities: Capabilities,
    server: ServerConfig,
    trials: TrialRunner,
) -> Measured:
    """Runs all of a first load's trials, and returns what they found.

    Raises FileChangedError if their samples or cases have been rewritten.
    """
    with compiled.trial_files.reading():
        recipe, weights_bytes = loaded.recipe, loaded.account.by_kind[Kind.WEIGHTS]
        samples, choose = read_samples(recipe), profile_chooser(recipe)
        warnings, coverage = warm_up(recipe, loaded.needs, samples, trials, measures=True)
        deviation = None
        if compiled.check:
            deviation = measure_deviation(compiled.check.cases, lambda x: trials.run(choose(x), x))
        materializer = MATERIALIZERS.get(compiled.precision)
        tolerance, checks_values = (
            materializer.batch_tolerance if materializer else 0,
            capabilities.checks_values,
        )
        is_gpu = capabilities.device_kind == "cuda"
        batching = check_batching(
            recipe,
            samples,
            server.device.batch_size,
            trials.run,
            least_tolerance=tolerance,
            checks_values=checks_values,
            has_tensor_cores=is_gpu,
        )
        padding = check_padding(
            recipe,
            samples,
            trials.run,
            least_tolerance=tolerance,
            checks_values=checks_values,
            has_tensor_cores=is_gpu,
        )
        if padding and not padding.enabled and recipe.config.batching.pad:
            warnings += (f"batching.pad has no effect: {padding.reason}",)
        state_bytes, sizes = loaded.engine.context_state_bytes, loaded.needs.sizes
        measured = Measured(
            weights_bytes,
            state_bytes,
            sizes,
            batching,
            warnings,
            deviation,
            padding,
            None,
            coverage,
        )
        return with_timings(measured, recipe, samples, server, trials)


def with_timings(
    measured: Measured,
    recipe: Recipe,
    samples: Sequence[Sample],
    server: ServerConfig,
    trials: TrialRunner,
) -> Measured:
    if not measured.batching.enabled:
        return replace(measured, timings=())
    most_rows = open_max_rows(recipe.config, server)
    return replace(measured, timings=time_profiles(recipe, samples, most_rows, trials))


def is_sized_by_values(recipe: Recipe, needs: RunNeeds, profile: int) -> bool:
    """Says whether shapes alone don't settle a run's need. Of a plan, only a run can show that."""
    file = recipe.file
    return bool(file.sizing_inputs) or (file.is_prebuilt and needs.has_varied(profile))


def warm_up(
    recipe: Recipe,
    needs: RunNeeds,
    samples: Sequence[Sample],
    trials: TrialRunner,
    *,
    measures: bool = False,
) -> WarmUp:
    """Runs each profile on its largest sample and, if bounded, its largest shapes.

    If it `measures`, it also runs whatever else may need more than those.
    """
    warnings, coverage, specs = [], [], recipe.signature.required_inputs
    if trials.has_slow_setup:  # all sizes first, so that the trials' blocks are allocated once
        warnings += _query_all(recipe, trials)
    for index, profile in enumerate(recipe.profiles):
        is_bounded = profile.is_bounded(spec.name for spec in specs)
        shapes, found = synthetic.shapes_at(specs, profile, "max"), Coverage()
        if recipe.config.options.fake_next_exec and is_bounded and trials.query(index, shapes):
            coverage.append(found)
            continue
        own = [sample for sample in samples if sample.profile == index]
        # First, so that the check of the first run sees real input.
        if largest := max(own, key=lambda sample: sample.size_bytes, default=None):
            try:
                trials.run(index, largest.inputs)
            except InvalidRequestError as error:
                warnings.append(f"profile '{profile.name}' fails on its largest sample: {error}")
        neediest: list[Sample] = []
        if measures and own and is_sized_by_values(recipe, needs, index):
            found, neediest = _run_samples(recipe, needs, trials, index, own)
        sample = largest or next(iter(samples), None)
        try:
            if is_bounded:
                _run_largest(recipe, trials, index, sample, neediest)
                if measures:
                    found = replace(found, optional_inputs=_run_optional(recipe, trials, index))
                needs.mark_at_max(index)
                if neediest and _is_random(recipe):
                    needs.add_margin(index, _RANDOM_MARGIN)
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' at its largest shapes") from None
        except InvalidRequestError as error:
            found, is_known = replace(found, failure=str(error)), needs.sizes[index].at_max_bytes
            outcome = "isn't warmed up" if is_known else "learns its memory from traffic"
            warnings.append(
                f"profile '{profile.name}' fails on made-up input at its largest shapes, so it "
                f"{outcome}: {error}"
            )
        coverage.append(found)
    return WarmUp(tuple(warnings), tuple(coverage))


def _is_random(recipe: Recipe) -> bool:
    return not _RANDOM_OPERATORS.isdisjoint(recipe.file.operators)


def _run_samples(
    recipe: Recipe, needs: RunNeeds, trials: TrialRunner, index: int, samples: Sequence[Sample]
) -> tuple[Coverage, list[Sample]]:
    """Runs a profile's samples, as far as there is time, and its `warmup` requests.

    Also returns the sample that has needed most, and the one that has needed most for its size.
    """
    signature, profile = recipe.signature, recipe.profiles[index]
    names = recipe.file.sizing_inputs or [spec.name for spec in signature.inputs]
    deadline_s = time.monotonic() + _SAMPLES_TIME_S / len(recipe.profiles)
    ran: list[tuple[Sample, int]] = []
    for count, sample in enumerate(likely_neediest_first(samples, names)):
        if time.monotonic() > deadline_s and (count >= _LEAST_SAMPLE_COUNT or trials.was_cut_short):
            break
        try:
            trials.run(index, sample.inputs)
        except InvalidRequestError:
            continue
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' on one of its samples") from None
        ran.append((sample, needs.last_bytes(index, signature.shapes_of(sample.inputs))))
    for request in recipe.config.warmup:
        with suppress(InvalidRequestError):  # which the load reports later
            if (made := warmup_inputs(recipe, request))[0] == index:
                trials.run(*made)
    if not ran:
        return Coverage(sample_count=len(samples)), []
    most = synthetic.shapes_at(signature.required_inputs, profile, "max")
    start = 0 if missing_batch_axis(signature) else 1
    given = (dict(signature.shapes_of(sample.inputs)) for sample, _ in ran)
    has_largest = any(all(x[name][start:] == most[name][start:] for name in most) for x in given)
    heaviest, _ = max(ran, key=lambda each: each[1])
    densest, _ = max(ran, key=lambda each: each[1] / max(each[0].size_bytes, 1))
    for _ in range(_RANDOM_REPEATS * _is_random(recipe)):
        with suppress(InvalidRequestError):
            if time.monotonic() < deadline_s:
                trials.run(index, heaviest.inputs)
    found = Coverage(None, (), len(samples), len(ran), has_largest)
    return found, [heaviest] if heaviest is densest else [heaviest, densest]


def _run_largest(
    recipe: Recipe,
    trials: TrialRunner,
    index: int,
    sample: Sample | None,
    neediest: Sequence[Sample],
) -> None:
    """Runs a profile's largest shapes: on the `neediest` samples' values, and on made-up ones.

    Every later load runs the made-up ones too, so the sizes must cover them.
    """
    specs, has_run = recipe.signature.required_inputs, False
    shapes = synthetic.shapes_at(specs, recipe.profiles[index], "max")
    for each in neediest:
        inputs = {
            x.name: synthetic.stretched(x, each.inputs[x.name], shapes[x.name]) for x in specs
        }
        with suppress(InvalidRequestError):
            trials.run(index, each.inputs | inputs)
            has_run = True
    try:
        run_synthetic(recipe, trials, index, shapes, sample)
    except InvalidRequestError:
        if not has_run:
            raise


def _run_optional(recipe: Recipe, trials: TrialRunner, index: int) -> tuple[str, ...]:
    """Runs the largest shapes with the optional inputs too. Returns their names if that works."""
    profile = recipe.profiles[index]
    optional = optional_inputs_to_run(recipe, profile)
    specs = [*recipe.signature.required_inputs, *optional]
    for make in synthetic.makers(specs, None) if optional else ():
        with suppress(InvalidRequestError):
            trials.run(index, make(synthetic.shapes_at(specs, profile, "max")))
            return tuple(spec.name for spec in optional)
    return ()


def _query_all(recipe: Recipe, trials: TrialRunner) -> list[str]:
    """Asks what each profile needs.

    Returns a warning if a pooled one needs as large a block for its smallest shapes.
    """
    specs, rigid = recipe.signature.required_inputs, []
    for index, profile in enumerate(recipe.profiles):
        most = synthetic.shapes_at(specs, profile, "max")
        least = {x.name: tuple(y.min for y in profile.ranges[x.name] or () if y) for x in specs}
        largest = trials.query(index, most)
        if largest and profile.strategy is Strategy.USER_MANAGED and recipe.file.is_prebuilt:
            smallest = trials.query(index, least)
            is_rigid = smallest and smallest.block_bytes >= largest.block_bytes > 0
            rigid += [f"'{profile.name}'"] if is_rigid and least != most else []
    if not rigid:
        return []
    return [
        f"every run on profile {', '.join(rigid)} leases the block of its largest shapes. To "
        "lease less, build the plan with `trtexec --preview=+runtimeActivationResize`"
    ]


def run_synthetic(
    recipe: Recipe,
    trials: TrialRunner,
    profile: int,
    shapes: Mapping[str, Shape],
    sample: Sample | None,
    subject: Subject | None = None,
) -> None:
    *makers, last = synthetic.makers(recipe.signature.required_inputs, sample)
    for make in makers:
        with suppress(InvalidRequestError):
            trials.run(profile, make(shapes), subject)
            return
    trials.run(profile, last(shapes), subject)


def run_warmup(name: str, recipe: Recipe, trials: TrialRunner) -> None:
    """Runs the requests that the config lists under `warmup`, which must succeed.

    Sizes that were written for a GPU may take a CPU too long, which is no fault.
    """
    for index, request in enumerate(recipe.config.warmup):
        with warmup_faults(index, request):
            profile, inputs = warmup_inputs(recipe, request)
            try:
                for _ in range(request.count):
                    trials.run(profile, inputs)
            except InvalidRequestError as error:
                if not trials.was_cut_short:
                    raise
                logger.warning("model '%s': its warm-up is cut short: %s", name, error)
                return

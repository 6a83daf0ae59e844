"""A model's runs at load: they warm it up, measure its memory, check its answers and time it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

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
from trtserve.profiler.engine import LoadedEngine
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import RunNeeds
from trtserve.profiler.timing import time_profiles
from trtserve.profiler.trials import Subject, TrialRunner
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Sample, Shape

logger = logging.getLogger(__name__)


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
        warnings, deviation = warm_up(recipe, loaded.needs, samples, trials), None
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
            weights_bytes, state_bytes, sizes, batching, warnings, deviation, padding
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


def warm_up(
    recipe: Recipe, needs: RunNeeds, samples: Sequence[Sample], trials: TrialRunner
) -> tuple[str, ...]:
    """Runs each profile on its largest sample and, if bounded, its largest shapes.

    Returns warnings.
    """
    warnings, specs = [], recipe.signature.required_inputs
    if trials.has_slow_setup:  # all sizes first, so that the trials' blocks are allocated once
        warnings += _query_all(recipe, trials)
    for index, profile in enumerate(recipe.profiles):
        is_bounded = profile.is_bounded(spec.name for spec in specs)
        shapes = synthetic.shapes_at(specs, profile, "max")
        if recipe.config.options.fake_next_exec and is_bounded and trials.query(index, shapes):
            continue
        own = [sample for sample in samples if sample.profile == index]
        # First, so that the check of the first run sees real input.
        if largest := max(own, key=lambda sample: sample.size_bytes, default=None):
            try:
                trials.run(index, largest.inputs)
            except InvalidRequestError as error:
                warnings.append(f"profile '{profile.name}' fails on its largest sample: {error}")
        if not is_bounded:
            continue
        try:
            run_synthetic(recipe, trials, index, shapes, largest or next(iter(samples), None))
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' at its largest shapes") from None
        except InvalidRequestError as error:
            is_known = needs.sizes[index].at_max_bytes
            outcome = "isn't warmed up" if is_known else "learns its memory from traffic"
            warnings.append(
                f"profile '{profile.name}' fails on made-up input at its largest shapes, so it "
                f"{outcome}: {error}"
            )
        else:
            needs.mark_at_max(index)
    return tuple(warnings)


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

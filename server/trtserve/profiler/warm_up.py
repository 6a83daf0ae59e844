"""Runs each profile at load, which also shows what it needs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from trtserve.backends.contract import Recipe
from trtserve.compiler import synthetic
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.profiler.needs import RunNeeds
from trtserve.profiler.trials import Subject, TrialRunner
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Sample, Shape


def warm_up(
    recipe: Recipe, needs: RunNeeds, samples: Sequence[Sample], trials: TrialRunner
) -> tuple[str, ...]:
    """On its largest sample, and if it is bounded, at its largest shapes. Returns warnings."""
    warnings, specs = [], recipe.signature.required_inputs
    if trials.has_slow_setup:  # all sizes first, so that the trials' blocks are allocated once
        warnings += _foresee_all(recipe, trials)
    for index, profile in enumerate(recipe.profiles):
        is_bounded = profile.is_bounded(spec.name for spec in specs)
        shapes = synthetic.shapes_at(specs, profile, "max")
        if recipe.config.options.fake_next_exec and is_bounded and trials.foresee(index, shapes):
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
            run_made_up(recipe, trials, index, shapes, largest or next(iter(samples), None))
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


def _foresee_all(recipe: Recipe, trials: TrialRunner) -> list[str]:
    """Returns a warning if a pooled profile needs as large a block for its smallest shapes."""
    specs, rigid = recipe.signature.required_inputs, []
    for index, profile in enumerate(recipe.profiles):
        most = synthetic.shapes_at(specs, profile, "max")
        least = {x.name: tuple(y.min for y in profile.ranges[x.name] or () if y) for x in specs}
        largest = trials.foresee(index, most)
        if largest and profile.strategy is Strategy.USER_MANAGED and recipe.file.is_prebuilt:
            smallest = trials.foresee(index, least)
            is_rigid = smallest and smallest.block_bytes >= largest.block_bytes > 0
            rigid += [f"'{profile.name}'"] if is_rigid and least != most else []
    if not rigid:
        return []
    return [
        f"every run on profile {', '.join(rigid)} leases the block of its largest shapes. To "
        "lease less, build the plan with `trtexec --preview=+runtimeActivationResize`"
    ]


def run_made_up(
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

"""Runs each profile at load, which also shows what it needs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from trtserve.backends.contract import Recipe
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.runtime import made_up
from trtserve.runtime.needs import RunNeeds
from trtserve.runtime.trials import TrialRunner
from trtserve.tensors import Sample, Shape


def warm_up(
    recipe: Recipe, needs: RunNeeds, samples: Sequence[Sample], trials: TrialRunner
) -> tuple[str, ...]:
    """On its largest sample, and if it is bounded, at its largest shapes. Returns warnings."""
    warnings, specs = [], recipe.signature.required_inputs
    for index, profile in enumerate(recipe.profiles):
        is_bounded = profile.is_bounded(spec.name for spec in specs)
        shapes = made_up.shapes_at(specs, profile, "max")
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


def run_made_up(
    recipe: Recipe,
    trials: TrialRunner,
    profile: int,
    shapes: Mapping[str, Shape],
    sample: Sample | None,
) -> None:
    *makers, last = made_up.makers(recipe.signature.required_inputs, sample)
    for make in makers:
        with suppress(InvalidRequestError):
            trials.run(profile, make(shapes))
            return
    trials.run(profile, last(shapes))

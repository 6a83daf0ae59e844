"""Bounds every dynamic axis, for a backend that needs it, or suggests the ranges to write."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trtserve.backends.contract import Recipe
from trtserve.config.model import ProfileConfig
from trtserve.errors import NeedsRangesError, UnsupportedModelError
from trtserve.spec.profiles import AxisRange, Profile
from trtserve.spec.tensors import Axis, TensorSpec, missing_batch_axis

_EXAMPLE_SIZES = AxisRange(1, 64, 256)
_EXAMPLE_VALUES = AxisRange(1, 8, 32)
# The names that exporters make up, which say nothing of an axis: tf2onnx's, Paddle's, PyTorch's
# two exporters', and any that is a formula.
_MADE_UP_NAME = re.compile(
    r"unk__\d+|.*DynamicDimension.*|.*_(dim|dynamic_axes)_\d+|[su]\d+|.*\W.*"
)
_BATCH_WORDS = frozenset({"batch", "batches", "batchsize", "nbatch", "bs", "bsz"})
# What an axis counts within one sample. Not "samples", which is scikit-learn's word for a batch.
_INNER_WORD = re.compile(
    r"(n|num)?(seq|seqlen|sequence|len|length|time|timestep|step|frame|token|phoneme|char|word"
    r"|point|voxel|pillar|node|edge|vertex|vertices|atom|keypoint|kpt|boxe?"
    r"|height|width|depth|channel)s?"
)


def with_ranks(recipe: Recipe) -> Recipe:
    """Gives each input that has no shape in its file the rank that the config has for it."""
    inputs = []
    for spec in recipe.signature.inputs:
        if spec.axes is None:
            given = [each.ranges[spec.name] for each in recipe.profiles]
            ranks = {None if each is None else len(each) for each in given}
            if len(ranks) > 1 or (rank := ranks.pop()) is None:
                raise UnsupportedModelError(
                    f"{recipe.file.path}: input '{spec.name}' has no shape, and TensorRT needs at "
                    "least its rank. Name its axes under `axes`, or export the model with a shape"
                )
            spec = replace(spec, axes=(Axis(None),) * rank)
        inputs.append(spec)
    signature = replace(recipe.signature, inputs=tuple(inputs))
    return replace(recipe, file=replace(recipe.file, signature=signature))


def bound_profiles(recipe: Recipe, batch_size: int) -> tuple[Profile, ...]:
    """Bounds each profile, or raises NeedsRangesError.

    Only the batch axis has a default. Any other guess would waste memory or refuse requests.
    """
    bounded = tuple(_with_rows(recipe, profile, batch_size) for profile in recipe.profiles)
    for given, profile in zip(recipe.profiles, bounded, strict=True):
        if not profile.is_bounded(profile.ranges):
            names = {
                f"'{axis.name}'" if axis.name else f"axis {place} of '{spec.name}'": None
                for spec in recipe.signature.inputs
                for place, axis in _open_axes(spec, given)
            }
            note = ""
            if _lacks_rows(recipe, given) and (reason := _why_no_batch(recipe)):
                note = f". Axis 0 isn't taken for a batch, since {reason}"
            raise NeedsRangesError(
                f"TensorRT builds for ranges of shapes, and profile '{given.name}' gives none for "
                f"{', '.join(names)}{note}"
            )
    return bounded


def suggest_profiles(
    recipe: Recipe, batch_size: int, shape_tensors: Mapping[str, int], probed: Profile | None
) -> list[dict[str, Any]]:
    """Returns all of the config's `profiles`, with the `probed` ranges wherever one is missing.

    With none, the numbers are only examples.
    """
    entries, given_entries = [], recipe.config.profiles or [ProfileConfig()]
    for given, profile in zip(given_entries, recipe.profiles, strict=True):
        entry: dict[str, Any] = {"name": profile.name}
        entry |= given.model_dump(mode="json", exclude_defaults=True)
        with_rows = _with_rows(recipe, profile, batch_size)
        for spec in recipe.signature.inputs:
            own = (profile if probed else with_rows).ranges[spec.name] or ()
            found = (probed and probed.ranges.get(spec.name)) or [None] * len(own)
            ranges = [a or b or _EXAMPLE_SIZES for a, b in zip(own, found, strict=True)]
            axes = list(_open_axes(spec, profile))
            if not all(axis.name for _, axis in axes):
                entry.setdefault("shapes", {})[spec.name] = _points(ranges)
                continue
            for place, axis in axes:
                entry.setdefault("dims", {})[axis.name] = list(ranges[place])
        for name, count in shape_tensors.items():
            entry.setdefault("values", {})[name] = _points([_EXAMPLE_VALUES] * count)
        entries.append(entry)
    return entries


def row_axes(recipe: Recipe) -> list[str]:
    """Lists the inputs whose axis 0 counts rows: all, or those that name it a batch."""
    inputs = recipe.signature.required_inputs
    if not (missing_batch_axis(recipe.signature) or _why_no_batch(recipe)):
        return [spec.name for spec in inputs]
    return [
        x.name for x in inputs if x.axes and not x.is_shape and _says_batch(x.axes[0].name or "")
    ]


def _with_rows(recipe: Recipe, profile: Profile, batch_size: int) -> Profile:
    """Gives axis 0 the default range, if it is a batch and the profile says nothing of it."""
    if not _lacks_rows(recipe, profile) or _why_no_batch(recipe):
        return profile
    rows = AxisRange(1, batch_size, batch_size)
    ranges = {name: (rows, *(axes or ())[1:]) for name, axes in profile.ranges.items()}
    return replace(profile, ranges=ranges)


def _lacks_rows(recipe: Recipe, profile: Profile) -> bool:
    """Tells whether all inputs have a dynamic axis 0, and the profile bounds it in none."""
    if missing_batch_axis(recipe.signature):
        return False
    return not any(axes and axes[0] for axes in profile.ranges.values())


def _why_no_batch(recipe: Recipe) -> str | None:
    """Returns what shows that the inputs' dynamic axis 0 isn't a batch, if anything does.

    The config's word that it is one, or the model's, settles it.
    """
    config, inputs = recipe.config, recipe.signature.inputs
    outputs = [spec for spec in recipe.signature.outputs if spec.name in recipe.view.outputs]
    if config.max_batch_size or config.text:
        return None
    names = list(dict.fromkeys(filter(None, (_telling_name(x.axes[0]) for x in inputs if x.axes))))
    if names and all(map(_says_batch, names)):
        return None
    if len(names) > 1:
        return f"it is '{names[0]}' in one input and '{names[1]}' in another"
    name = names[0] if names else None
    if outputs and not any(_has_rows(spec, name) for spec in outputs):
        shape = ", ".join(str(x.size or x.name or -1) for x in outputs[0].axes or ())
        return f"no output has it: '{outputs[0].name}' has the shape [{shape}]"
    if config.max_batch_size == 0:
        return "the model's max_batch_size is 0"
    if name and _says_inner(name):
        return f"it is named '{name}'"
    for spec in inputs:
        for place, other in enumerate(map(_telling_name, spec.axes or ())):
            if place and other and (other == name or _says_batch(other)):
                return f"axis {place} of '{spec.name}' is named '{other}'"
    return None


def _has_rows(output: TensorSpec, name: str | None) -> bool:
    """Tells whether an output's axis 0 may be the inputs', of that name.

    Exporters often rename it.
    """
    if output.axes is None:
        return True
    if not output.axes or output.axes[0].size is not None:
        return False
    first, *others = map(_telling_name, output.axes)
    if first == name:
        return True
    return not (first and _says_inner(first)) and not (name and name in others)


def _says_inner(name: str) -> bool:
    return not _says_batch(name) and any(map(_INNER_WORD.fullmatch, _words(name)))


def _telling_name(axis: Axis) -> str | None:
    is_telling = axis.name and (_says_batch(axis.name) or not _MADE_UP_NAME.fullmatch(axis.name))
    return axis.name if is_telling else None


def _says_batch(name: str) -> bool:
    return not _BATCH_WORDS.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _open_axes(spec: TensorSpec, profile: Profile) -> Iterator[tuple[int, Axis]]:
    for place, bounds in enumerate(profile.ranges[spec.name] or ()):
        if bounds is None:
            yield place, (spec.axes or ())[place]


def _points(ranges: list[AxisRange]) -> dict[str, list[int]]:
    return {point: [getattr(each, point) for each in ranges] for point in AxisRange._fields}

"""For a backend that needs a range for every dynamic axis: the default one, or what to write."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trtserve.config.model import ModelConfig, ProfileConfig
from trtserve.errors import NeedsRangesError
from trtserve.profiles import AxisRange, Profile
from trtserve.runtime.batching_check import missing_batch_axis
from trtserve.tensors import Axis, Signature, TensorSpec

_EXAMPLE_SIZES = AxisRange(1, 64, 256)
_EXAMPLE_VALUES = AxisRange(1, 8, 32)


def bound_profiles(
    signature: Signature, profiles: tuple[Profile, ...], batch_size: int
) -> tuple[Profile, ...]:
    """Only the batch axis has a default. Any other guess would waste memory or refuse requests."""
    bounded = tuple(_with_rows(signature, profile, batch_size) for profile in profiles)
    for given, profile in zip(profiles, bounded, strict=True):
        if not profile.is_bounded(profile.ranges):
            names = {
                f"'{axis.name}'" if axis.name else f"axis {place} of '{spec.name}'": None
                for spec in signature.inputs
                for place, axis in _open_axes(spec, given)
            }
            raise NeedsRangesError(
                f"TensorRT builds for ranges of shapes, and profile '{given.name}' gives none for "
                f"{', '.join(names)}"
            )
    return bounded


def suggest_profiles(
    signature: Signature,
    config: ModelConfig,
    profiles: tuple[Profile, ...],
    batch_size: int,
    shape_tensors: Mapping[str, int],
) -> list[dict[str, Any]]:
    """All of the config's `profiles`, with example numbers wherever a range is missing."""
    entries = []
    for given, profile in zip(config.profiles or [ProfileConfig()], profiles, strict=True):
        entry: dict[str, Any] = {"name": profile.name}
        entry |= given.model_dump(mode="json", exclude_defaults=True)
        with_rows = _with_rows(signature, profile, batch_size)
        for spec in signature.inputs:
            ranges = [each or _EXAMPLE_SIZES for each in with_rows.ranges[spec.name] or ()]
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


def _with_rows(signature: Signature, profile: Profile, batch_size: int) -> Profile:
    """If all inputs share a dynamic axis 0, and the profile says nothing of it."""
    if missing_batch_axis(signature):
        return profile
    ranges = {name: axes or () for name, axes in profile.ranges.items()}
    if any(axes[0] for axes in ranges.values()):
        return profile
    rows = AxisRange(1, batch_size, batch_size)
    return replace(profile, ranges={name: (rows, *axes[1:]) for name, axes in ranges.items()})


def _open_axes(spec: TensorSpec, profile: Profile) -> Iterator[tuple[int, Axis]]:
    for place, bounds in enumerate(profile.ranges[spec.name] or ()):
        if bounds is None:
            yield place, (spec.axes or ())[place]


def _points(ranges: list[AxisRange]) -> dict[str, list[int]]:
    return {point: [getattr(each, point) for each in ranges] for point in AxisRange._fields}

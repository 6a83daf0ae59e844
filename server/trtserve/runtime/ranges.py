"""Lays a model's config over its signature: axis names, and each profile's ranges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig, ProfileConfig, ShapeRange, ValueRange
from trtserve.errors import ConfigError
from trtserve.profiles import AxisRange, Profile, Strategy
from trtserve.tensors import DTYPES, MAX_ELEMENTS, Axis, Signature, TensorSpec

DEFAULT_PROFILE_NAME = "default"


def name_axes(signature: Signature, config: ModelConfig) -> Signature:
    """It also marks the inputs that the profiles say hold a shape."""
    tensors = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    for name in config.axes:
        if name not in tensors:
            raise ConfigError(
                f"axes.{name}: the model has no such tensor. {suggest(name, tensors)}"
            )

    bounded_by_value = {name for entry in config.profiles for name in entry.values}

    def named(spec: TensorSpec) -> TensorSpec:
        if spec.name in bounded_by_value:
            spec = replace(spec, is_shape=True)
        if (names := config.axes.get(spec.name)) is None:
            return spec
        axes = _axes_of_rank(spec, len(names), f"axes.{spec.name}")
        pairs = zip(axes, names, strict=True)
        return replace(spec, axes=tuple(Axis(axis.size, name or axis.name) for axis, name in pairs))

    return Signature(tuple(map(named, signature.inputs)), tuple(map(named, signature.outputs)))


def resolve_profiles(
    signature: Signature, config: ModelConfig, default_strategy: Strategy
) -> tuple[Profile, ...]:
    """A dynamic axis that a profile gives no range is open-ended in it."""
    names = config.profile_names or [DEFAULT_PROFILE_NAME]
    profiles = []
    for index, entry in enumerate(config.profiles or [ProfileConfig()]):
        key = f"profiles[{index}]"
        if entry.index not in (None, index):
            raise ConfigError(
                f"{key}.index: only a prebuilt plan has profiles to pick from. Leave it out: an "
                "ONNX model gets its profiles in the order in which they are listed"
            )
        _check_names(signature, entry, key)
        ranges = {spec.name: _ranges(spec, entry, key) for spec in signature.inputs}
        for spec in signature.inputs:
            sizes = (max(each.max, 1) for each in ranges[spec.name] or () if each)
            if not spec.is_shape and math.prod(sizes) > MAX_ELEMENTS:
                raise ConfigError(
                    f"{key}: input '{spec.name}' would be larger than any tensor. Lower max"
                )
        strategy = entry.strategy or config.strategy or default_strategy
        profiles.append(Profile(names[index], strategy, ranges))
    return tuple(profiles)


def adopt_profiles(
    plan_ranges: Sequence[Mapping[str, tuple[AxisRange, ...]]],
    config: ModelConfig,
    default_strategy: Strategy,
) -> tuple[Profile, ...]:
    """All of a prebuilt plan's profiles. The config may give each a name and a strategy."""
    entries = dict(zip(config.profile_indexes, config.profiles, strict=True))
    for place, (index, entry) in enumerate(entries.items()):
        if index >= len(plan_ranges):
            raise ConfigError(
                f"profiles[{place}]: the plan has no profile {index}. It has {len(plan_ranges)}, "
                "numbered from 0"
            )
        if entry.dims or entry.shapes or entry.values:
            raise ConfigError(
                f"profiles[{place}]: a prebuilt plan brings its own ranges. Give only `index`, "
                "`name` and `strategy`, or serve the ONNX file to build other ranges"
            )
    profiles: dict[str, Profile] = {}
    for index, ranges in enumerate(plan_ranges):
        entry = entries.get(index, ProfileConfig())
        if (name := entry.name or str(index)) in profiles:
            raise ConfigError(f"profiles: two are named '{name}'. Rename one")
        profiles[name] = Profile(
            name, entry.strategy or config.strategy or default_strategy, ranges
        )
    return tuple(profiles.values())


def _check_names(signature: Signature, entry: ProfileConfig, key: str) -> None:
    inputs = [spec.name for spec in signature.inputs]
    axes = sorted({axis.name for spec in signature.inputs for axis in spec.axes or () if axis.name})
    for name in entry.dims:
        if name not in axes:
            remedy = suggest(name, axes) if axes else "Name the axes under `axes`, or use `shapes`"
            raise ConfigError(f"{key}.dims.{name}: no input has an axis of that name. {remedy}")
    for section, names in (("shapes", entry.shapes), ("values", entry.values)):
        for name in names:
            if name not in inputs:
                raise ConfigError(
                    f"{key}.{section}.{name}: the model has no such input. {suggest(name, inputs)}"
                )


def _ranges(
    spec: TensorSpec, entry: ProfileConfig, key: str
) -> tuple[AxisRange | None, ...] | None:
    if spec.is_shape:
        return _value_ranges(spec, entry.values.get(spec.name), f"{key}.values.{spec.name}")
    if shape := entry.shapes.get(spec.name):
        return _ranges_from_shape(spec, shape, f"{key}.shapes.{spec.name}")
    if spec.axes is None:
        return None
    return tuple(
        _fitted(spec, axis, entry.dims.get(axis.name or ""), f"{key}.dims.{axis.name}")
        for axis in spec.axes
    )


def _value_ranges(spec: TensorSpec, given: ValueRange | None, key: str) -> tuple[AxisRange, ...]:
    if given is None:
        raise ConfigError(f"{key}: is missing. If one profile bounds an input's values, all must")
    if spec.datatype not in ("INT32", "INT64") or -1 in spec.wire_shape:
        raise ConfigError(
            f"{key}: only an INT32 or INT64 input of a fixed shape can hold a shape, and this one "
            f"is {spec.datatype} {spec.wire_shape}"
        )
    if len(given.min) != (count := math.prod(spec.wire_shape)):
        raise ConfigError(f"{key}: got {len(given.min)} values, expected {count}")
    limits = np.iinfo(DTYPES[spec.datatype])
    if not all(limits.min <= value <= limits.max for value in (*given.min, *given.max)):
        raise ConfigError(f"{key}: its values don't all fit {spec.datatype}")
    return tuple(map(AxisRange, given.min, given.opt, given.max))


def _ranges_from_shape(
    spec: TensorSpec, shape: ShapeRange, key: str
) -> tuple[AxisRange | None, ...]:
    axes = _axes_of_rank(spec, len(shape.min), key)
    given = zip(shape.min, shape.opt, shape.max, strict=True)
    return tuple(_fitted(spec, axis, sizes, key) for axis, sizes in zip(axes, given, strict=True))


def _fitted(
    spec: TensorSpec, axis: Axis, given: tuple[int, int, int] | None, key: str
) -> AxisRange | None:
    if axis.size is None:
        return AxisRange(*given) if given else None
    fixed = AxisRange(axis.size, axis.size, axis.size)
    if given not in (None, fixed):
        raise ConfigError(
            f"{key}: input '{spec.name}' has the shape {spec.wire_shape}, so that axis is always "
            f"{axis.size}. Write {axis.size}, or export the model with a dynamic axis"
        )
    return fixed


def _axes_of_rank(spec: TensorSpec, rank: int, key: str) -> tuple[Axis, ...]:
    if spec.axes is None:
        return (Axis(None),) * rank
    if len(spec.axes) != rank:
        raise ConfigError(
            f"{key}: got {rank} axes, expected {len(spec.axes)}: its shape is {spec.wire_shape}"
        )
    return spec.axes

"""Lays a model's config over its signature: axis names, and each profile's ranges."""

import math
from dataclasses import replace

from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig, ProfileConfig, ShapeRange
from trtserve.errors import ConfigError
from trtserve.profiles import AxisRange, Profile, Strategy
from trtserve.tensors import MAX_ELEMENTS, Axis, Signature, TensorSpec

DEFAULT_PROFILE_NAME = "default"


def name_axes(signature: Signature, config: ModelConfig) -> Signature:
    tensors = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    for name in config.axes:
        if name not in tensors:
            raise ConfigError(
                f"axes.{name}: the model has no such tensor. {suggest(name, tensors)}"
            )

    def named(spec: TensorSpec) -> TensorSpec:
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
        _check_names(signature, entry, key)
        ranges = {spec.name: _ranges(spec, entry, key) for spec in signature.inputs}
        for name, axes in ranges.items():
            if math.prod(max(each.max, 1) for each in axes or () if each) > MAX_ELEMENTS:
                raise ConfigError(
                    f"{key}: input '{name}' would be larger than any tensor. Lower max"
                )
        strategy = entry.strategy or config.strategy or default_strategy
        profiles.append(Profile(names[index], strategy, ranges))
    return tuple(profiles)


def _check_names(signature: Signature, entry: ProfileConfig, key: str) -> None:
    inputs = [spec.name for spec in signature.inputs]
    axes = sorted({axis.name for spec in signature.inputs for axis in spec.axes or () if axis.name})
    for name in entry.dims:
        if name not in axes:
            remedy = suggest(name, axes) if axes else "Name the axes under `axes`, or use `shapes`"
            raise ConfigError(f"{key}.dims.{name}: no input has an axis of that name. {remedy}")
    for name in entry.shapes:
        if name not in inputs:
            raise ConfigError(
                f"{key}.shapes.{name}: the model has no such input. {suggest(name, inputs)}"
            )


def _ranges(
    spec: TensorSpec, entry: ProfileConfig, key: str
) -> tuple[AxisRange | None, ...] | None:
    if shape := entry.shapes.get(spec.name):
        return _ranges_from_shape(spec, shape, f"{key}.shapes.{spec.name}")
    if spec.axes is None:
        return None
    return tuple(
        _fitted(spec, axis, entry.dims.get(axis.name or ""), f"{key}.dims.{axis.name}")
        for axis in spec.axes
    )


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

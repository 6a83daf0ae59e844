"""Lays a model's config over its signature: axis names, and each profile's ranges.

Faults are added to a list, so that all are reported at once. With any, a result is of no use.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from trtserve.config.document import KeyPath
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig, ProfileConfig, ShapeRange, ValueRange
from trtserve.errors import ConfigError, Fault
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import DTYPES, MAX_ELEMENTS, Axis, Signature, TensorSpec

DEFAULT_PROFILE_NAME = "default"


@contextmanager
def noting(faults: list[Fault]) -> Iterator[None]:
    """Adds the faults that are raised inside to the list, and goes on."""
    try:
        yield
    except ConfigError as error:
        if not error.faults:
            raise
        faults += [each for each in error.faults if each not in faults]


def name_axes(signature: Signature, config: ModelConfig, faults: list[Fault]) -> Signature:
    """Gives axes the config's names, and marks the inputs that the profiles say hold a shape."""
    tensors = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    faults += [
        (("axes", name), f"the model has no such tensor. {suggest(name, tensors)}")
        for name in config.axes
        if name not in tensors
    ]
    bounded_by_value = {name for entry in config.profiles for name in entry.values}

    def named(spec: TensorSpec) -> TensorSpec:
        if spec.name in bounded_by_value:
            spec = replace(spec, is_shape=True)
        if (names := config.axes.get(spec.name)) is not None:
            with noting(faults):
                pairs = zip(
                    _axes_of_rank(spec, len(names), ("axes", spec.name)), names, strict=True
                )
                axes = tuple(Axis(axis.size, name or axis.name) for axis, name in pairs)
                spec = replace(spec, axes=axes)
        return spec

    return Signature(tuple(map(named, signature.inputs)), tuple(map(named, signature.outputs)))


def resolve_profiles(
    signature: Signature, config: ModelConfig, default_strategy: Strategy, faults: list[Fault]
) -> tuple[Profile, ...]:
    """Returns the config's profiles.

    A dynamic axis that a profile gives no range is open-ended in it.
    """
    names = config.profile_names or [DEFAULT_PROFILE_NAME]
    profiles = []
    for index, entry in enumerate(config.profiles or [ProfileConfig()]):
        key = ("profiles", index)
        faults += _misnamed(signature, entry, index)
        ranges = {}
        for spec in signature.inputs:
            with noting(faults):
                ranges[spec.name] = _ranges(spec, entry, key)
                sizes = (max(each.max, 1) for each in ranges[spec.name] or () if each)
                if not spec.is_shape and math.prod(sizes) > MAX_ELEMENTS:
                    text = f"input '{spec.name}' would be larger than any tensor. Lower max"
                    faults.append((key, text))
        strategy = entry.strategy or config.strategy or default_strategy
        profiles.append(Profile(names[index], strategy, ranges))
    return tuple(profiles)


def gpu_profiles(signature: Signature, config: ModelConfig) -> tuple[ProfileConfig, ...]:
    """Reads `gpu_profiles` as ONNX Runtime's TensorRT provider reads its own. Raises its faults.

    That provider also takes ranges for inner tensors, where it splits a graph. So a name that is
    no input's is a fault only while a dynamic input has no range.
    """
    specs = {spec.name: spec for spec in signature.inputs}
    dynamic = {name for name, spec in specs.items() if -1 in spec.wire_shape}
    # A fused input is no longer the one that the ranges were written for.
    fused = config.options.fuse_preprocess
    entries: list[ProfileConfig] = []
    for index, given in enumerate(config.gpu_profiles):
        shapes, values = {}, {}
        for name, bounds in given.items():
            key = ("gpu_profiles", index, name)
            if (spec := specs.get(name)) is None:
                if dynamic - given.keys():
                    text = f"the model has no such input. {suggest(name, list(specs))}"
                    raise ConfigError.at((key, text))
            elif name in dynamic and name not in fused:
                shapes[name] = _shape_range(spec, bounds, key)
            elif any(_holds_values(spec, each.get(name)) for each in config.gpu_profiles):
                _value_ranges(spec, bounds, key)
                values[name] = bounds
        entries.append(ProfileConfig(shapes=shapes, values=values))
    return tuple(entries)


def _shape_range(spec: TensorSpec, given: ValueRange, key: KeyPath) -> ShapeRange:
    """Converts one input's range.

    A fixed axis keeps the model's size, whatever is written for it.
    """
    axes = _axes_of_rank(spec, len(given.min), key)
    least, usual, most = (
        tuple(size if x.size is None else x.size for x, size in zip(axes, sizes, strict=True))
        for sizes in (given.min, given.opt, given.max)
    )
    if min(least) < 0:
        raise ConfigError.at((key, f"got the shape {list(given.min)}, with a negative size"))
    return ShapeRange(min=least, opt=usual, max=most)


def _holds_values(spec: TensorSpec, given: ValueRange | None) -> bool:
    """Tells whether a range is of the values of a possible shape tensor, not of its shape."""
    shape = tuple(spec.wire_shape)
    if given is None or spec.datatype not in ("INT32", "INT64") or len(shape) > 1:
        return False
    return len(given.min) == math.prod(shape) and {given.min, given.max} != {shape or (1,)}


def adopt_profiles(
    plan_ranges: Sequence[Mapping[str, tuple[AxisRange, ...]]],
    config: ModelConfig,
    default_strategy: Strategy,
    faults: list[Fault],
) -> tuple[Profile, ...]:
    """Returns all of a prebuilt plan's profiles. The config may give each a name and a strategy."""
    if config.learns_profiles:
        text = "a prebuilt plan brings its own ranges. Leave `auto` out, or serve the ONNX file"
        faults.append((("profiles",), text))
    entries = dict(zip(config.profile_indexes, config.profiles, strict=True))
    for place, (index, entry) in enumerate(entries.items()):
        if index >= len(plan_ranges):
            text = f"the plan has no profile {index}. It has {len(plan_ranges)}, numbered from 0"
            faults.append((("profiles", place), text))
        if entry.dims or entry.shapes or entry.values:
            text = (
                "a prebuilt plan brings its own ranges. Give only `index`, `name` and `strategy`, "
                "or serve the ONNX file to build other ranges"
            )
            faults.append((("profiles", place), text))
    profiles: dict[str, Profile] = {}
    for index, ranges in enumerate(plan_ranges):
        entry = entries.get(index, ProfileConfig())
        if (name := entry.name or str(index)) in profiles:
            faults.append((("profiles",), f"two are named '{name}'. Rename one"))
        profiles[name] = Profile(
            name, entry.strategy or config.strategy or default_strategy, ranges
        )
    return tuple(profiles.values())


def prefer_profiles(
    profiles: Sequence[Profile], config: ModelConfig, faults: list[Fault], *, is_plan: bool
) -> tuple[Profile, ...]:
    """Marks the profiles that aren't preferred as fallbacks.

    Only a plan must have all that are named, since an ONNX model may stand in for it.
    """
    preferred = config.preferred_profiles
    if is_plan and (last := max(preferred, default=0)) >= len(profiles):
        text = f"the plan has no profile {last}. It has {len(profiles)}, numbered from 0"
        faults.append((("preferred_profiles",), text))
    return tuple(
        replace(each, is_fallback=True) if preferred and index not in preferred else each
        for index, each in enumerate(profiles)
    )


def fix_shapes(signature: Signature, profiles: Sequence[Profile]) -> tuple[Signature, Profile]:
    """Fixes every input at the shape that is the one profile's `opt`, for `const_shape`."""
    key = ("options", "const_shape")
    if len(profiles) > 1:
        raise ConfigError.at((key, f"needs one profile, and there are {len(profiles)}. Keep one"))
    (profile,) = profiles
    if loose := [
        spec.name for spec in signature.required_inputs if not profile.is_bounded([spec.name])
    ]:
        text = (
            f"input '{loose[0]}' takes {profile.describe(loose[0])}. Give each axis its size in a "
            "profile, under `dims` by its name or under `shapes`"
        )
        raise ConfigError.at((key, text))
    inputs, ranges = [], dict(profile.ranges)
    for spec in signature.inputs:
        if profile.is_bounded([spec.name]):
            sizes = [each.opt for each in ranges[spec.name] or () if each]
            ranges[spec.name] = tuple(AxisRange(size, size, size) for size in sizes)
            spec = spec if spec.is_shape else replace(spec, axes=tuple(map(Axis, sizes)))
        inputs.append(spec)
    return Signature(tuple(inputs), signature.outputs), replace(profile, ranges=ranges)


def _misnamed(signature: Signature, entry: ProfileConfig, index: int) -> Iterator[Fault]:
    if entry.index not in (None, index):
        yield (
            ("profiles", index, "index"),
            "only a prebuilt plan has profiles to pick from. Leave it out: an ONNX model gets its "
            "profiles in the order in which they are listed",
        )
    inputs = [spec.name for spec in signature.inputs]
    axes = sorted({axis.name for spec in signature.inputs for axis in spec.axes or () if axis.name})
    for name in entry.dims:
        if name not in axes:
            remedy = suggest(name, axes) if axes else "Name the axes under `axes`, or use `shapes`"
            yield ("profiles", index, "dims", name), f"no input has an axis of that name. {remedy}"
    for section, names in (("shapes", entry.shapes), ("values", entry.values)):
        for name in names:
            if name not in inputs:
                text = f"the model has no such input. {suggest(name, inputs)}"
                yield ("profiles", index, section, name), text


def _ranges(
    spec: TensorSpec, entry: ProfileConfig, key: KeyPath
) -> tuple[AxisRange | None, ...] | None:
    if spec.is_shape:
        return _value_ranges(spec, entry.values.get(spec.name), (*key, "values", spec.name))
    if shape := entry.shapes.get(spec.name):
        key = (*key, "shapes", spec.name)
        axes = _axes_of_rank(spec, len(shape.min), key)
        given = zip(shape.min, shape.opt, shape.max, strict=True)
        return tuple(_fitted(spec, axis, each, key) for axis, each in zip(axes, given, strict=True))
    if spec.axes is None:
        return None
    return tuple(
        _fitted(spec, axis, entry.dims.get(axis.name or ""), (*key, "dims", axis.name or ""))
        for axis in spec.axes
    )


def _value_ranges(
    spec: TensorSpec, given: ValueRange | None, key: KeyPath
) -> tuple[AxisRange, ...]:
    if given is None:
        raise ConfigError.at((key, "is missing. If one profile bounds an input's values, all must"))
    if spec.datatype not in ("INT32", "INT64") or -1 in spec.wire_shape:
        text = (
            "only an INT32 or INT64 input of a fixed shape can hold a shape, and this one is "
            f"{spec.datatype} {spec.wire_shape}"
        )
        raise ConfigError.at((key, text))
    if len(given.min) != (count := math.prod(spec.wire_shape)):
        raise ConfigError.at((key, f"got {len(given.min)} values, expected {count}"))
    limits = np.iinfo(DTYPES[spec.datatype])
    if not all(limits.min <= value <= limits.max for value in (*given.min, *given.max)):
        raise ConfigError.at((key, f"its values don't all fit {spec.datatype}"))
    return tuple(map(AxisRange, given.min, given.opt, given.max))


def _fitted(
    spec: TensorSpec, axis: Axis, given: tuple[int, int, int] | None, key: KeyPath
) -> AxisRange | None:
    if axis.size is None:
        return AxisRange(*given) if given else None
    fixed = AxisRange(axis.size, axis.size, axis.size)
    if given not in (None, fixed):
        text = (
            f"input '{spec.name}' has the shape {spec.wire_shape}, so that axis is always "
            f"{axis.size}. Write {axis.size}, or export the model with a dynamic axis"
        )
        raise ConfigError.at((key, text))
    return fixed


def _axes_of_rank(spec: TensorSpec, rank: int, key: KeyPath) -> tuple[Axis, ...]:
    if spec.axes is None:
        return (Axis(None),) * rank
    if len(spec.axes) != rank:
        text = f"got {rank} axes, expected {len(spec.axes)}: its shape is {spec.wire_shape}"
        raise ConfigError.at((key, text))
    return spec.axes

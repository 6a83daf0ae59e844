"""For a backend that needs a range for every dynamic axis: the default one, or what to write."""

import json
import re
from dataclasses import replace

from trtserve.errors import NeedsRangesError
from trtserve.profiles import AxisRange, Profile
from trtserve.runtime.batching_check import missing_batch_axis
from trtserve.tensors import Signature, TensorSpec

_EXAMPLE = AxisRange(1, 64, 256)


def bound_profiles(
    signature: Signature, profiles: tuple[Profile, ...], batch_size: int
) -> tuple[Profile, ...]:
    """Only the batch axis has a default. Any other guess would waste memory or refuse requests."""
    rows = AxisRange(1, batch_size, batch_size)
    bounded = tuple(_with_rows(signature, profile, rows) for profile in profiles)
    for given, profile in zip(profiles, bounded, strict=True):
        if not profile.is_bounded(profile.ranges):
            raise _error(signature, given, profile)
    return bounded


def _with_rows(signature: Signature, profile: Profile, rows: AxisRange) -> Profile:
    """If all inputs share a dynamic axis 0, and the profile says nothing of it."""
    if missing_batch_axis(signature):
        return profile
    ranges = {name: axes or () for name, axes in profile.ranges.items()}
    if any(axes[0] for axes in ranges.values()):
        return profile
    return replace(profile, ranges={name: (rows, *axes[1:]) for name, axes in ranges.items()})


def _error(signature: Signature, given: Profile, bounded: Profile) -> NeedsRangesError:
    names: dict[str, None] = {}
    dims: dict[str, AxisRange] = {}
    shapes: list[str] = []
    for spec in signature.inputs:
        ranges = [each or _EXAMPLE for each in bounded.ranges[spec.name] or ()]
        places = [place for place, each in enumerate(given.ranges[spec.name] or ()) if not each]
        open_axes = {place: (spec.axes or ())[place].name for place in places}
        for place, name in open_axes.items():
            names[f"'{name}'" if name else f"axis {place} of '{spec.name}'"] = None
        if all(open_axes.values()):
            dims |= {str(name): ranges[place] for place, name in open_axes.items()}
        else:
            shapes.append(_shape_line(spec, ranges))
    sections = {"dims": [f"{_key(name)}: {list(each)}" for name, each in dims.items()]}
    lines = [f"  - name: {_key(given.name)}"]
    for title, entries in (sections | {"shapes": shapes}).items():
        if entries:
            lines += [f"    {title}:", *(f"      {entry}" for entry in entries)]
    return NeedsRangesError(
        f"TensorRT builds for ranges of shapes, and profile '{given.name}' gives none for "
        f"{', '.join(names)}. Use --device cpu, or put this in a config.yaml in the model's "
        "folder, with your own [min, opt, max]:\n\nprofiles:\n" + "\n".join(lines)
    )


def _shape_line(spec: TensorSpec, ranges: list[AxisRange]) -> str:
    least, usual, most = (list(sizes) for sizes in zip(*ranges, strict=True))
    return f"{_key(spec.name)}: {{min: {least}, opt: {usual}, max: {most}}}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*", name) else json.dumps(name)

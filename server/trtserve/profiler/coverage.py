"""Chooses the inputs that a profile's sizes are measured on, and records which of them ran."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import DTYPES, Sample, TensorSpec

# An optional input of a fixed size above this is a weight that the exporter has listed as an input.
# Room for a second copy of each would keep out models that no caller ever gives one.
_MAX_FIXED_OPTIONAL_BYTES = 1 << 12


@dataclass(frozen=True)
class Coverage:
    """What a profile's measured sizes rest on."""

    failure: str | None = None  # the model's message, if it can't run the largest shapes
    optional_inputs: tuple[str, ...] = ()  # that were run too, at their largest
    # The rest is only for a model whose sizes depend on values.
    sample_count: int = 0  # that this profile would run
    measured_count: int = 0  # of those, how many have been run to their end
    has_largest_sample: bool = False  # one of those has its largest shapes, the rows aside


def optional_inputs_to_run(recipe: Recipe, profile: Profile) -> list[TensorSpec]:
    """Lists the optional inputs that count among a profile's largest shapes."""

    def is_weight(spec: TensorSpec) -> bool:
        size_bytes = math.prod(spec.wire_shape) * DTYPES[spec.datatype].itemsize
        return -1 not in spec.wire_shape and size_bytes > _MAX_FIXED_OPTIONAL_BYTES

    return [
        spec
        for spec in recipe.signature.inputs
        if spec.optional and profile.is_bounded([spec.name])
        if not is_weight(spec) and spec.name not in recipe.file.sizing_inputs
    ]


def likely_neediest_first(samples: Sequence[Sample], names: Sequence[str]) -> list[Sample]:
    """Orders samples for a measuring that may run out of time.

    The largest comes first, then those with extreme values in the inputs of these names, which
    decide sizes, and then the rest by size.
    """
    by_size = sorted(samples, key=lambda each: -each.size_bytes)

    def extremes() -> Iterator[int]:
        for name in names:
            arrays = ((index, each.inputs.get(name)) for index, each in enumerate(by_size))
            given = {i: x for i, x in arrays if x is not None and x.size and not x.dtype.hasobject}
            for measure in (np.max, np.mean) if given else ():
                with np.errstate(all="ignore"):
                    found = {index: float(measure(array)) for index, array in given.items()}
                yield from (pick(found, key=found.__getitem__) for pick in (max, min))

    order = dict.fromkeys([0, *extremes(), *range(len(by_size))] if samples else ())
    return [by_size[index] for index in order]

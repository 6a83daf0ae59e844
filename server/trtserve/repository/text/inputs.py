"""The tensors that a text model takes, and the shapes that its profiles allow them."""

import sys
from dataclasses import dataclass
from typing import NamedTuple, Self

from trtserve.backends.contract import Recipe
from trtserve.errors import ConfigError
from trtserve.spec.tensors import TensorSpec

_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_ANY_SIZE = range(1, sys.maxsize)


class Sizes(NamedTuple):
    """What one profile takes."""

    rows: range
    lengths: range


@dataclass(frozen=True)
class TextInputs:
    datatypes: dict[str, str]  # by name
    sizes: tuple[Sizes, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        view, own = recipe.view, {spec.name: spec for spec in recipe.signature.inputs}
        specs = [each.spec for each in view.inputs.values() if not each.spec.optional]
        for spec in specs:
            _check(spec)
            _check(own[spec.name])
        if not any(spec.name == "input_ids" for spec in specs):
            raise ConfigError("the model has no input 'input_ids', so it can't take text")

        common = [Sizes(*map(_fixed_or_any, spec.wire_shape)) for spec in specs if spec.axes]
        if view.limits_rows and view.max_batch_size:
            common.append(Sizes(range(1, view.max_batch_size + 1), _ANY_SIZE))
        sizes = []
        for profile in recipe.profiles:
            limits = [Sizes(_ANY_SIZE, _ANY_SIZE), *common]
            for ranges in filter(None, (profile.ranges[spec.name] for spec in specs)):
                limits.append(Sizes(*(range(x.min, x.max + 1) if x else _ANY_SIZE for x in ranges)))
            sizes.append(Sizes(*map(_overlap, zip(*limits, strict=True))))
        if not any(map(all, sizes)):
            raise ConfigError("no profile takes one shape for all the inputs, as text needs")
        return cls({spec.name: spec.datatype for spec in specs}, tuple(filter(all, sizes)))

    @property
    def max_length(self) -> int:
        return max(each.lengths[-1] for each in self.sizes)

    def run_length(self, length: int) -> int:
        """Returns the length at which a text runs: its own, or the next that a profile takes."""
        return min(max(x.lengths.start, length) for x in self.sizes if x.lengths.stop > length)

    def first_padded_length(self, lengths: range) -> int | None:
        """Returns the least of these that no profile takes as it is."""
        candidates = {lengths.start, *(each.lengths.stop for each in self.sizes)}
        return min((x for x in candidates if x in lengths and self.run_length(x) > x), default=None)

    def run_rows(self, run_length: int, wanted: int) -> int:
        """Returns the fewest rows that hold so many, or else the most that a profile takes."""
        choices = [each.rows for each in self.sizes if run_length in each.lengths]
        enough = (max(rows.start, wanted) for rows in choices if rows.stop > wanted)
        return min(enough, default=max(rows[-1] for rows in choices))


def _check(spec: TensorSpec) -> None:
    if spec.name not in _NAMES:
        raise ConfigError(
            f"the model has an input '{spec.name}', and text fills only {', '.join(_NAMES)}"
        )
    is_mask = spec.name == "attention_mask" and spec.datatype != "BYTES"
    if not (is_mask or spec.datatype in ("INT32", "INT64")):
        raise ConfigError(f"input '{spec.name}' is {spec.datatype}, expected INT32 or INT64")
    if spec.axes is not None and len(spec.axes) != 2:
        raise ConfigError(
            f"input '{spec.name}' has the shape {spec.wire_shape}, expected [batch, length]"
        )


def _fixed_or_any(size: int) -> range:
    return _ANY_SIZE if size < 0 else range(size, size + 1)


def _overlap(ranges: tuple[range, ...]) -> range:
    return range(max(each.start for each in ranges), min(each.stop for each in ranges))

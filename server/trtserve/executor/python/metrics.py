"""The metrics that Python models define. One of the same name and labels is shared by them all.

The runtime's loop changes them, and any thread reads.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from trtserve.errors import InvalidRequestError

Labels = tuple[tuple[str, str], ...]

_MAX_SERIES = 20_000  # in all, with their families and buckets: a label may hold a caller's text
_MAX_CHARACTERS = 1024
_OWN_NAMES = re.compile(
    r"trtserve_|process_(cpu|virtual|resident|start|open|max)_|nv_(inference|gpu|cpu|energy|model)_"
)
_SUFFIXES = {"counter": ("",), "gauge": ("",), "histogram": ("", "_bucket", "_count", "_sum")}


@dataclass(eq=False)
class Family:
    name: str
    kind: str
    description: str
    series: dict[Labels, "Series"] = field(default_factory=dict)
    holder_count: int = 0


@dataclass(eq=False)
class Series:
    family: Family
    labels: Labels
    bounds: tuple[float, ...]
    counts: list[int]  # for each bound and then above the last; not cumulative
    value: float = 0  # a histogram's sum
    holder_count: int = 0

    def change(self, action: str, value: float) -> None:
        self.value = value if action == "set" else self.value + value
        if action == "observe":
            self.counts[bisect_left(self.bounds, value)] += 1


class CustomMetrics:
    """Keeps each family and series for as long as a process holds it."""

    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self._size = 0

    def hold_family(self, name: str, description: str, kind: str) -> Family:
        if (family := self.families.get(name)) is None:
            _require_name("a metric", name, r"[a-zA-Z_:][a-zA-Z0-9_:]*")
            taken = {x.name + end for x in self.families.values() for end in _SUFFIXES[x.kind]}
            if _OWN_NAMES.match(name) or any(name + end in taken for end in _SUFFIXES[kind]):
                raise InvalidRequestError(f"the metric name {name!r} is taken. Choose another")
            self._grow(1)
            family = self.families[name] = Family(name, kind, _text(description[:_MAX_CHARACTERS]))
        elif family.kind != kind:
            raise InvalidRequestError(
                f"Metric family name {name!r} already exists with a different kind: {family.kind}"
            )
        family.holder_count += 1
        return family

    def hold_series(self, name: str, given: Mapping[str, str], bounds: Sequence[float]) -> Series:
        family = self.families[name]
        labels = tuple(sorted((key, _text(value)) for key, value in given.items()))
        if (series := family.series.get(labels)) is None:
            for key, value in labels:
                reserved = "(?!le$)" * (family.kind == "histogram")
                _require_name("a label", key, f"{reserved}(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
                if len(value) > _MAX_CHARACTERS:
                    raise InvalidRequestError(f"label {key!r} is over {_MAX_CHARACTERS} characters")
            if not all(map(math.isfinite, bounds)) or any(a >= b for a, b in pairwise(bounds)):
                raise InvalidRequestError(f"buckets is {list(bounds)}, expected them to increase")
            self._grow(1 + len(bounds))
            series = Series(family, labels, tuple(bounds), [0] * (len(bounds) + 1))
            family.series[labels] = series
            family.holder_count += 1
        series.holder_count += 1
        return series

    def release(self, held: Family | Series) -> None:
        held.holder_count -= 1
        if held.holder_count:
            return
        if isinstance(held, Family):
            del self.families[held.name]
            self._size -= 1
        else:
            del held.family.series[held.labels]
            self._size -= len(held.counts)
            self.release(held.family)

    def _grow(self, count: int) -> None:
        if self._size + count > _MAX_SERIES:
            raise InvalidRequestError(f"the models have {_MAX_SERIES} series, which is the most")
        self._size += count


def _require_name(role: str, name: str, pattern: str) -> None:
    if len(name) > _MAX_CHARACTERS or not re.fullmatch(pattern, name):
        raise InvalidRequestError(f"{name[:120]!r} can't be the name of {role} in Prometheus")


def _text(value: str) -> str:
    return value.encode(errors="backslashreplace").decode()

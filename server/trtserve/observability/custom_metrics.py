"""Writes the metrics that Python models define, by hand and so under their exact names."""

import math
from collections.abc import Iterator
from itertools import accumulate

from trtserve.executor.python.metrics import CustomMetrics, Series
from trtserve.observability.triton_metrics import format_labels
from trtserve.observability.turns import Turns


def custom_text(metrics: CustomMetrics, turns: Turns) -> bytes:
    lines = []
    for family in list(metrics.families.values()):
        description = family.description.replace("\\", r"\\").replace("\n", r"\n")
        lines.append(f"# HELP {family.name} {description}\n# TYPE {family.name} {family.kind}\n")
        for series in turns.over(list(family.series.values())):
            lines += _samples(series)
    return "".join(lines).encode()


def _samples(series: Series) -> Iterator[str]:
    name, labels = series.family.name, format_labels(dict(series.labels))
    if series.family.kind != "histogram":
        yield f"{name}{labels} {_number(series.value)}\n"
        return
    counts, lead = list(accumulate(series.counts[:])), f"{labels[:-1]}," if labels else "{"
    for bound, count in zip((*series.bounds, math.inf), counts, strict=True):
        yield f'{name}_bucket{lead}le="{_number(bound)}"}} {count}\n'
    yield f"{name}_count{labels} {counts[-1]}\n{name}_sum{labels} {_number(series.value)}\n"


def _number(value: float) -> str:
    text = repr(value).removesuffix(".0")
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text, text)

"""Writes Prometheus's text format, to the byte as prometheus-client would.

A thousand models have over 100,000 series. That library makes an object for each, and then sorts
and escapes its labels. Here a set of labels is written once, and so is each distinct number.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import accumulate

from prometheus_client.utils import floatToGoString

from trtserve.executor.stats import Histogram
from trtserve.observability.turns import Turns

# Pairs of labels, as `labeller` writes them, and a value. One that is None is left out.
Series = Iterable[tuple[str, float | None]]

_LABELS = "\0"  # their place in a histogram's lines


@lru_cache(maxsize=4096)  # a model's name comes up dozens of times in a scrape
def escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def labeller(*names: str) -> Callable[..., str]:
    """Returns a function that takes those labels' values, and writes what goes between braces."""
    write = ",".join(f'{name}="{{{names.index(name)}}}"' for name in sorted(names)).format
    return lambda *values: write(*map(escape, values))


class Exposition:
    """The text of one scrape, family by family."""

    def __init__(self, prefix: str, turns: Turns) -> None:
        self._prefix, self._turns = prefix, turns
        self._number: Callable[[float], str] = cache(floatToGoString)
        self.parts: list[bytes] = []

    def gauge(self, name: str, text: str, series: Series) -> None:
        self._plain(self._prefix + name, "gauge", text, series)

    def counter(self, name: str, text: str, series: Series) -> None:
        self._plain(f"{self._prefix}{name}_total", "counter", text, series)

    def histogram(
        self, name: str, text: str, series: Iterable[tuple[str, Histogram]], per_unit: float
    ) -> None:
        """All have the same bounds, and labels whose names sort after `le`."""
        name, number, template, lines = self._prefix + name, self._number, "", []
        for labels, histogram in self._turns.over(series):
            template = template or _histogram_template(name, histogram.bounds, per_unit)
            counts = list(map(number, accumulate(histogram.counts[:])))
            filled = template % (*counts, counts[-1], number(histogram.total / per_unit))
            lines.append(filled.replace(_LABELS, labels).encode())
        self.parts += _head(name, "histogram", text), b"".join(lines)

    def _plain(self, name: str, kind: str, text: str, series: Series) -> None:
        number = self._number
        lines = [
            f"{name}{{{labels}}} {number(value)}\n"
            for labels, value in self._turns.over(series)
            if value is not None
        ]
        self.parts += _head(name, kind, text), "".join(lines).encode()


def _head(name: str, kind: str, text: str) -> bytes:
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n".encode()


def _histogram_template(name: str, bounds: Sequence[int], per_unit: float) -> str:
    limits = [*(str(bound / per_unit) for bound in bounds), "+Inf"]
    buckets = "".join(f'{name}_bucket{{le="{each}",{_LABELS}}} %s\n' for each in limits)
    return f"{buckets}{name}_count{{{_LABELS}}} %s\n{name}_sum{{{_LABELS}}} %s\n"

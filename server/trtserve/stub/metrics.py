"""A model's own metrics. Their values live in the server, where its processes share them."""

from __future__ import annotations

import itertools
import math
from enum import Enum
from typing import TYPE_CHECKING

from trtserve.stub.calls import ask
from trtserve.stub.errors import TritonModelException, as_text, require_type
from trtserve.stub.link import link

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_handles = itertools.count(1)


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series, which is exported until its last object has gone."""

    def __init__(self, handle: int, kind: MetricKind) -> None:
        self._handle, self._kind = handle, kind

    def increment(self, value: float) -> None:
        self._require("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter can't be incremented by {value}")
        self._send("increment", value)

    def set(self, value: float) -> None:
        self._require("set", MetricKind.GAUGE)
        self._send("set", value)

    def observe(self, value: float) -> None:
        self._require("observe", MetricKind.HISTOGRAM)
        self._send("observe", value)

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(ask("metric_value", self._handle))

    def _send(self, action: str, value: float) -> None:
        link.require_open()
        link.send_soon("metric", action, self._handle, float(value))

    def _require(self, method: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.value} does not support {method}")

    def __del__(self) -> None:
        link.send_soon("metric", "drop", self._handle, 0)


def _label(value: object) -> str:
    return as_text("a label", value) if isinstance(value, bytes) else str(value)


class MetricFamily:
    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    _handle = 0

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        name, description = as_text("name", name), as_text("description", description)
        require_type("kind", kind, MetricKind)
        self._handle, self._name, self._kind = next(_handles), name, kind
        ask("add_family", self._handle, name, description, kind.value)

    def Metric(  # noqa: N802
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        if not (labels is None or isinstance(labels, dict)):
            raise TritonModelException(f"labels is {type(labels).__name__}, expected a dict")
        if (buckets is None) == (self._kind is MetricKind.HISTOGRAM):
            raise TritonModelException("a histogram needs buckets, and no other metric takes them")
        try:
            bounds = [float(each) for each in buckets or () if each != math.inf]
        except (TypeError, ValueError):
            raise TritonModelException("buckets must be a list of numbers") from None
        handle, texts = next(_handles), {str(k): _label(v) for k, v in (labels or {}).items()}
        ask("add_metric", handle, self._name, texts, bounds)
        return Metric(handle, self._kind)

    def __del__(self) -> None:
        link.send_soon("metric", "drop", self._handle, 0)

"""The scrape's text is written by hand, in turns with the threads that serve requests."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from trtserve.executor.stats import Histogram
from trtserve.observability import turns
from trtserve.observability.exposition import Exposition, labeller

NAMES = "version", "model"
AWKWARD = ["plain", 'a "b" \\n \n', "{0} %s", "é猫", ""]


def test_the_text_is_what_prometheus_client_writes():
    page, labels = Exposition("own_", turns.Turns()), labeller(*NAMES)
    numbers = [0, -5, 999_999, 1_000_000, 123_456_789_012, 2**70, 0.25, 1e-7]
    values = {(str(index), name): x for index, x in enumerate(numbers) for name in AWKWARD}
    series = [(labels(*key), value) for key, value in values.items()]
    page.gauge("level", "Text.", [*series, (labels("1", "unknown"), None)])
    page.counter("events", "Text.", series)
    page.gauge("empty", "Text.", [])
    histograms = {("1", name): Histogram() for name in AWKWARD}
    for index, each in enumerate(histograms.values()):
        for power in range(3 * index + 1):
            each.observe(7 * 10**power)
        each.counts[2] += 600_000 * index
    page.histogram("seconds", "Text.", [(labels(*k), x) for k, x in histograms.items()], 1e9)

    families = level, events, _, seconds = (
        GaugeMetricFamily("own_level", "Text.", labels=NAMES),
        CounterMetricFamily("own_events", "Text.", labels=NAMES),
        GaugeMetricFamily("own_empty", "Text.", labels=NAMES),
        HistogramMetricFamily("own_seconds", "Text.", labels=NAMES),
    )
    for key, value in values.items():
        level.add_metric(key, value)
        events.add_metric(key, value)
    for key, each in histograms.items():
        bounds = [*(str(bound / 1e9) for bound in each.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(each.counts), strict=True))
        seconds.add_metric(key, buckets, each.total / 1e9)
    assert b"".join(page.parts) == generate_latest(SimpleNamespace(collect=lambda: families))


@pytest.mark.parametrize(("others_us", "turn_us"), [(50, 300), (2000, 2000), (100_000, 3000)])
def test_a_turn_is_short_unless_the_other_threads_take_long(monkeypatch, others_us, turn_us):
    clock, pauses = SimpleNamespace(now_us=0), []

    def sleep(_):
        pauses.append(clock.now_us)
        clock.now_us += others_us

    fake = SimpleNamespace(perf_counter=lambda: clock.now_us / 1e6, sleep=sleep)
    monkeypatch.setattr(turns, "time", fake)
    own = turns.Turns()
    for _ in range(1000):  # loops that are each shorter than a turn
        for _ in own.over(range(2)):
            clock.now_us += 10
    assert pauses[-1] - pauses[-2] - others_us == pytest.approx(turn_us, abs=11)

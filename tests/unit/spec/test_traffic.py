"""The histogram of shapes: exact for few, bounded for many, and never without its extremes."""

import pickle
import random

import numpy as np

from trtserve.spec.traffic import ShapeCount, ShapeHistogram


def inputs(**shapes):
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


def test_shapes_are_counted_whatever_the_order_of_their_inputs():
    histogram = ShapeHistogram()
    histogram.record(inputs(a=(1, 9), b=(1,)), True)
    for _ in range(2):
        histogram.record(inputs(a=(1, 4), b=(1,)), False)
    histogram.record(inputs(b=(1,), a=(1, 4)), True)
    assert histogram.counts() == [
        ShapeCount({"a": (1, 4), "b": (1,)}, 3, 1),
        ShapeCount({"a": (1, 9), "b": (1,)}, 1, 1),
    ]


def test_any_number_of_shapes_is_counted_and_covered_in_bounded_memory():
    histogram, draw, sent = ShapeHistogram(), random.Random(0).randrange, []
    for index in range(30_000):
        shape = (1, 64, 64) if index % 3 == 0 else (draw(1, 9), draw(1, 5000), draw(1, 5000))
        histogram.record(inputs(x=shape), False)
        sent.append(shape)
    counts = histogram.counts()
    assert len(counts) <= 1024
    assert len(pickle.dumps(counts)) < 200_000
    assert counts[0] == ShapeCount({"x": (1, 64, 64)}, 10_000)
    assert sum(each.count for each in counts) == len(sent)
    lows, highs = (
        np.array([(getattr(x, end) or x.inputs)["x"] for x in counts])
        for end in ("least", "inputs")
    )
    assert all(((lows <= shape) & (shape <= highs)).all(axis=1).any() for shape in sent[::7])
    assert highs.max(axis=0).tolist() == np.max(sent, axis=0).tolist()


def test_a_flood_of_bad_requests_neither_grows_it_nor_passes_for_answered_shapes():
    histogram = ShapeHistogram()
    for length in range(1, 101):
        histogram.record(inputs(x=(1, length)), False)
    for index in range(20_000):
        histogram.record(inputs(**{f"name {index}": (index,), "x": (1, 101 + index)}), True)
    histogram.record(inputs(**{"n" * 1_000_000: (1,)}), True)
    histogram.record(inputs(**{"\ud800": (1,)}), True)
    counts = histogram.counts()
    answered = [each for each in counts if each.was_answered]
    assert len(pickle.dumps(counts)) < 200_000
    assert sum(each.count for each in answered) == 100
    assert max(each.inputs["x"] for each in answered) == (1, 100)


def test_recent_counts_start_again_and_the_totals_do_not():
    histogram = ShapeHistogram()
    for length in (4, 4, 8):
        histogram.record(inputs(x=(length,)), False)
    histogram.forget_recent()
    histogram.record(inputs(x=(8,)), False)
    assert histogram.counts(recent=True) == [ShapeCount({"x": (8,)}, 1)]
    assert (histogram.recent_count, [each.count for each in histogram.counts()]) == (1, [2, 2])

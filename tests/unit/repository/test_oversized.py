"""A request that can never fit evicts once at most, and is then refused at the door."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.lookups import MIB, write_lookups
from trtserve.errors import OutOfMemoryError
from trtserve.repository import oversized

# Each of its 400 products is as large as its input, and all are needed for the sum.
WIDE = """g (float[N] x) => (float y) <int64[2] shape = {400, 1}> {
    wide = Expand(x, shape) a = Sin(wide) b = Cos(wide) c = Mul(a, b) d = Sum(a, b, c, wide)
    y = ReduceSum<keepdims=0>(d)}"""
FILL = """g (int64[1] x) => (float y) {
    ones = ConstantOfShape<value=float[1] {1}>(x) a = Sin(ones) b = Cos(ones) c = Mul(a, b)
    d = Sum(a, b, c, ones) y = ReduceSum<keepdims=0>(d)}"""
CASES = {
    "shapes": (WIDE, np.ones(MIB // 160, "f"), np.ones(4, "f")),
    "values": (FILL, np.int64([5 * MIB // 2]), np.int64([4])),  # both of one shape
}


@pytest.fixture
def device():
    return "cpu"


def evictions(host):
    return sum(each.stats["1"].evictions for each in host.repository.servables.values())


def ask_all(host, count):
    for index in range(count):
        assert host.infer(str(index), x=np.int64([7])).outputs["y"] == index


@pytest.mark.parametrize("decided_by", CASES)
def test_sent_three_times_it_evicts_only_the_first_time(host, decided_by, caplog):
    graph, large, small = CASES[decided_by]
    write_lookups(host.folder, 6)
    host.add("m", graph)
    host.start(load="on-demand", memory_budget=28 * MIB)
    counts = []
    for _ in range(3):
        ask_all(host, 6)
        before = evictions(host)
        with pytest.raises(OutOfMemoryError, match="this request needs at least"):
            host.infer("m", x=large)
        counts.append(evictions(host) - before)
    assert counts[0] > 0
    assert counts[1:] == [0, 0]
    assert caplog.text.count("a request can never fit") == 1
    assert host.device.scheduler.memory_refusals == 3
    assert host.infer("m", x=small).outputs["y"] > 0

    host.repository.manager.admission.evict(host.repository.find("m"), "evicted")
    with pytest.raises(OutOfMemoryError):
        host.infer("m", x=large)
    assert host.model("m") is None


def test_values_too_many_to_hash_at_the_door_still_evict_only_once(host, monkeypatch):
    digest, threads = oversized._digest, set()
    monkeypatch.setattr(oversized, "_MAX_ELEMENTS_AT_DOOR", 0)
    monkeypatch.setattr(
        oversized, "_digest", lambda x: threads.add(threading.current_thread()) or digest(x)
    )
    graph, large, small = CASES["values"]
    write_lookups(host.folder, 6)
    host.add("m", graph)
    host.start(load="on-demand", memory_budget=28 * MIB)
    counts = []
    for _ in range(3):
        ask_all(host, 6)
        before = evictions(host)
        with pytest.raises(OutOfMemoryError):
            host.infer("m", x=large)
        counts.append(evictions(host) - before)
    assert counts[0] > 0
    assert counts[1:] == [0, 0]
    assert host.infer("m", x=small).outputs["y"] > 0
    assert threads
    assert threading.current_thread() not in threads  # which runs the event loop


def test_strings_are_told_apart_by_where_they_are_cut():
    lists = [[b"ab", b"c"], [b"a", b"bc"], [b"ab", b"c"]]
    first, other, same = (
        oversized._digest(SimpleNamespace(inputs={"x": np.array([each * 5000], object)}))
        for each in lists
    )
    assert first == same != other


def test_it_is_served_once_a_pinned_model_has_been_unloaded(host):
    write_lookups(host.folder, 1, _0={"pinned": True})
    host.add("m", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    ask_all(host.start(load="on-demand", memory_budget=8 * MIB), 1)
    x = np.ones(3 * MIB // 4, "f")
    for _ in range(2):
        with pytest.raises(OutOfMemoryError):
            host.infer("m", x=x)
    host.repository.unload("0").result()
    assert (host.infer("m", x=x).outputs["y"] == -1).all()

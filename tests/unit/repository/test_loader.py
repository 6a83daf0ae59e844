"""Loads that meet trouble: a model that doesn't fit, or that never ends on synthetic input."""

import pytest

from trtserve.errors import OutOfMemoryError
from trtserve.profiler import trials

MIB = 1 << 20
NEGATE = f"g (float[N, {MIB // 4}] x) => (float[N, {MIB // 4}] y) {{y = Neg(x)}}"
UP_TO_FOUR = {"profiles": [{"dims": {"N": [1, 1, 4]}}]}


@pytest.fixture
def device():
    return "cpu"


def test_a_model_that_never_ends_on_synthetic_input_still_loads(host, monkeypatch):
    monkeypatch.setattr(trials, "TIME_LIMIT_S", 0.05)
    squares_until_small = """g (float[N] x) => (float[N] y) <bool go = {1}, float small = {0.01}> {
        y = Loop("", go, x)<body = b (int64 i, bool c, float[N] a) => (bool more, float[N] square) {
            square = Mul(a, a)
            most = ReduceMax<keepdims=0>(square) more = Greater(most, small)}>}"""
    host.add("m", squares_until_small)
    batching = host.start().model("m").batching
    assert not batching.enabled
    assert "didn't end within" in batching.reason


@pytest.mark.parametrize(
    ("config", "purpose"),
    [
        ({"profiles": [{"dims": {"N": [1, 1, 10**6]}}]}, "profile '0' at its largest shapes"),
        (UP_TO_FOUR | {"strategy": "static", "contexts": 3}, "holding 12.0 MiB of contexts"),
    ],
)
def test_a_load_that_does_not_fit_leaves_nothing_held(host, config, purpose):
    host.add("m", NEGATE, **config)
    with pytest.raises(OutOfMemoryError, match=purpose):
        host.start(memory_budget=10 * MIB)
    assert host.device.budget.free_bytes == 10 * MIB

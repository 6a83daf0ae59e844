"""A refusal for memory has figures that differ, and only advice that applies."""

import re

import numpy as np
import pytest

from tests.support.python_models import DOUBLE, write_python
from tests.support.two_layers import SMALL_AND_LARGE, two_layers
from trtserve.cli.build import _refusal as build_refusal
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Budget, Saving
from trtserve.memory.pool import pool_refusal
from trtserve.units import format_apart

MIB = 1 << 20
NEGATE = "g (float[N] x) => (float[N] y) {y = Neg(x)}"
ADVICE = ("user_managed", "`contexts`", "fewer models", "a request that", "profiles' max")
BOUNDED_AND_OPEN = [{"dims": {"N": [1, 1, MIB // 4]}}, {"strategy": "user_managed"}]


@pytest.fixture
def device():
    return "cpu"


def advice_of(work):
    with pytest.raises(OutOfMemoryError, match=r"too little\. .*Raise --memory-budget") as caught:
        work()
    return [each for each in ADVICE if each in str(caught.value)]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((2 * MIB, MIB), ("2.0 MiB", "1.0 MiB")),
        ((4091904, 4087808), ("3.902 MiB", "3.898 MiB")),
        ((MIB, MIB - 1), ("1.000 MiB", "1023.999 KiB")),
        ((4 << 30, (4 << 30) - 4096), ("4294967296 B", "4294963200 B")),
        ((MIB, MIB), ("1.0 MiB", "1.0 MiB")),
    ],
)
def test_sizes_that_differ_look_different(sizes, expected):
    assert format_apart(*sizes) == expected


def test_every_refusal_says_what_is_lacking():
    needed_bytes, free_bytes = 4091904, 4087808
    for error in (
        Budget(64 * MIB, None).refusal("this request", needed_bytes, free_bytes),
        pool_refusal("this request", needed_bytes, free_bytes),
        build_refusal(needed_bytes, free_bytes, 1),
        build_refusal(needed_bytes, free_bytes // 4, 4),
    ):
        assert re.search(r"3\.902 MiB.* 3\.898 MiB.* 4\.0 KiB too little", str(error))


@pytest.mark.parametrize(
    ("free_bytes", "ending"), [(97, ", or b"), (95, ", or a and b"), (90, "--memory-budget")]
)
def test_advice_must_be_able_to_make_up_what_is_lacking(free_bytes, ending):
    savings = [Saving("a", 2), Saving("b", 4), Saving("c", 0)]
    assert str(Budget(100, None).refusal("it", 100, free_bytes, savings)).endswith(ending)


@pytest.mark.parametrize(
    ("config", "has_neighbour", "expected"),
    [
        ({}, False, []),
        ({"contexts": 8}, False, []),
        ({}, True, ["fewer models"]),
        ({"strategy": "static", "contexts": 1}, False, ["user_managed"]),
        ({"strategy": "static", "contexts": 3}, False, ["user_managed", "`contexts`"]),
    ],
)
def test_a_request_is_advised_by_what_holds_the_memory(host, config, has_neighbour, expected):
    host.add("m", NEGATE, profiles=BOUNDED_AND_OPEN, **config)
    if has_neighbour:
        write_python(host.folder, "other", DOUBLE, memory="2MiB")
    (plan,) = host.plans()
    host.start(memory_budget=plan.least_bytes + 4 * MIB)
    x = np.ones(host.device.room_bytes() // 8 + 4096, np.float32)  # as much again comes out
    assert advice_of(lambda: host.infer("m", x=x)) == [*expected, "a request that"]
    with pytest.raises(OutOfMemoryError, match="stopped there, so it may need far more"):
        host.infer("m", x=x)


def test_a_load_is_advised_by_what_holds_the_memory(host):
    def advice_for_a_byte_less():
        (plan,) = host.plans()
        return advice_of(lambda: host.start(memory_budget=plan.least_bytes - 1))

    host.add("b", two_layers(), profiles=SMALL_AND_LARGE, strategy="static")
    assert advice_for_a_byte_less() == [*ADVICE[:2], "profiles' max"]
    host.add("b", two_layers(), profiles=SMALL_AND_LARGE)
    assert advice_for_a_byte_less() == ["profiles' max"]
    host.add("a", two_layers(), profiles=SMALL_AND_LARGE)
    assert advice_for_a_byte_less() == ["fewer models", "profiles' max"]
    host.add("a", two_layers(), profiles=SMALL_AND_LARGE, strategy="static")
    assert advice_for_a_byte_less() == [*ADVICE[:3], "profiles' max"]


def test_nothing_but_the_budget_helps_a_lone_model_that_declares_too_much(host):
    write_python(host.folder, "m", DOUBLE, memory="2MiB")
    assert advice_of(lambda: host.start(memory_budget="1MiB")) == []

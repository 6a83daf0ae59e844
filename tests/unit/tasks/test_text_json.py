"""Large bodies of the text routes, which are parsed in steps."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.protocol.steps import STEP_BYTES, finish
from trtserve.tasks.text.parsing import MAX_CHARACTERS, parse_in_steps

FILLER = b" " * (5 * STEP_BYTES)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-9, 9) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def parsed(body):
    return finish(parse_in_steps(body))


def test_any_value_is_read_as_json_reads_it():
    @seeded(40)
    @given(VALUES, st.booleans(), st.sampled_from([None, 1]))
    def check(value, is_ascii, indent):
        body = json.dumps(value, ensure_ascii=is_ascii, indent=indent).encode()
        assert parsed(b"\xef\xbb\xbf" + body + FILLER) == value

    check()


@pytest.mark.parametrize(
    ("unit", "is_ascii"), [('😀é\\"', True), ("😀猫é\n", False), ("\ud800\ud800x\udc00", True)]
)
def test_a_step_may_end_anywhere_in_a_string(unit, is_ascii):
    for shift in range(20):
        text = "x" * shift + unit * 30_000
        assert parsed(json.dumps(text, ensure_ascii=is_ascii).encode()) == text


@pytest.mark.parametrize(
    "value",
    [list(range(300_000)), [list(range(200))] * 2048, ["word " * 100] * 2048, "word " * 200_000],
    ids=["ids", "lists", "texts", "text"],
)
def test_no_step_covers_much(value):
    body = json.dumps(value).encode()
    assert sum(1 for _ in parse_in_steps(body)) >= len(body) // (2 * STEP_BYTES)
    assert parsed(body) == value


def test_only_the_start_of_an_enormous_string_is_kept():
    text, after = parsed(json.dumps(["a" * 4 * MAX_CHARACTERS, 1]).encode())
    assert MAX_CHARACTERS < len(text) <= MAX_CHARACTERS + STEP_BYTES
    assert after == 1


@pytest.mark.parametrize(
    "body",
    [
        *(
            b"",
            b"[1,]",
            b"[1 2]",
            b"[01,2]",
            b"[1",
            b"[,1]",
            b"[] 1",
            b"nul",
            b'{"a":1,}',
            b"{1:2}",
        ),
        *(b'{"a" 1}', b'"a', b'"\\x"', b'"\\u12"', b'"\xff"', b'"\n"', b"[" * 99 + b"]" * 99),
    ],
)
def test_what_is_not_json_is_refused(body):
    with pytest.raises(InvalidRequestError, match="JSON"):
        parsed(FILLER + body)


@pytest.mark.parametrize(("unit", "count"), [(b"1,", 3_000_000), (b"[],", 40_000)])
def test_too_many_values_are_refused(unit, count):
    with pytest.raises(TooLargeError, match="Send less at once"):
        parsed(FILLER + b"[" + unit * count + b"1]")

"""Lists of numbers read with simdjson: the oracle runs each body with it and without it."""

import json
import math

import numpy as np
import pytest

from tests.support import codec_oracle as oracle
from tests.support.codec_steps import body_with, run
from trtserve.protocol import json_numbers
from trtserve.protocol.request import decode_in_steps
from trtserve.protocol.steps import STEP_BYTES, STEP_NUMBERS
from trtserve.spec.tensors import DTYPES

pytestmark = pytest.mark.skipif(not json_numbers.HAS_SIMDJSON, reason="pysimdjson isn't installed")

NUMERIC = [name for name in DTYPES if name not in ("BOOL", "BYTES")]
# For FP16, BF16 and FP32: halfway between two values, to the smallest, and to infinity.
TIES = [1 + 2**-11, 1 + 2**-8, 1 + 2**-24, 2**-25, 2**-134, 2**-150]
TIES += [65520.0, 2.0**128 - 2.0**119, 2.0**128 - 2.0**103]
LITERALS = [
    *(repr(math.nextafter(tie, toward)) for tie in TIES for toward in (0, tie, math.inf)),
    *(
        str(sign * 2**bits + offset)
        for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for offset in (-1, 0, 1)
    ),
    str(2**60 + 2**36 + 1),  # rounds one way to FP32 directly, and the other through FP64
    *("-0", "-0.0", "-0e0", "1.0", "1E2", "5e-324", "-1e-999", "1e309", "9" * 400),
    *("0e" + "9" * 30, "1e" + "9" * 30, "1e-" + "9" * 30, "1e" + "0" * 30, "0." + "0" * 400 + "1"),
    *("01", "-", "+1", "1.", ".5", "1e", "0x1", "NaN", "-Infinity", "true", "null", '"1"'),
]


@pytest.mark.parametrize("datatype", NUMERIC)
def test_values_at_the_edges_are_read_rightly_or_refused(datatype):
    for literal in LITERALS:
        oracle.check_http(body_with(f"[1,{literal}]", datatype), None, STEP_BYTES)


@pytest.mark.parametrize("form", [b"[1%b,2]", b"[1,%b2]", b"[1%b2]", b"[1.5,2.5%b]"])
def test_any_byte_among_numbers_is_read_rightly_or_refused(form):
    for code in range(256):
        body = body_with("@", "FP32").replace(b"@", form % bytes([code]))
        oracle.check_http(body, None, STEP_BYTES)


@pytest.mark.parametrize(
    "data",
    [
        *("[[1,2,3],[4]]", "[1,[2],3,4]", "[[1,2],3,4]", "[[1,2],[3,4],[]]", "[1,2,3,4,[]]"),
        *("[[[1],[2]],[3,4]]", "[[1,[2]],[3,[4]]]", "[[[1,2]],[[3],[4]]]", "[[[[1,2,3]]],4]"),
    ],
)
def test_a_ragged_list_with_the_right_count_is_refused(data):
    for step in (*range(1, 20), STEP_BYTES):
        assert oracle.check_http(body_with(data, count=4), None, step) is None


@pytest.mark.parametrize("datatype", NUMERIC)
def test_plain_numbers_are_not_declined(datatype):
    numbers = json_numbers.read(b"[[1, 2, 3],\n[4, 5, 6]]", datatype)
    assert numbers.flat.dtype == DTYPES["FP64" if datatype == "FP32" else datatype]
    assert (numbers.flat.tolist(), numbers.lengths) == ([1, 2, 3, 4, 5, 6], [[2], [3, 3]])


def test_only_numbers_that_simdjson_is_slow_on_are_declined_for_their_length():
    assert json_numbers.read(b"[-0.00012345678901234567,1.2345678901234567e-300]", "FP64")
    for literal in (b"1.2345678901234567891e300", b"0.00012345678901234567891E-300"):
        assert json_numbers.read(b"[%b]" % literal, "FP64") is None


@pytest.mark.parametrize("shape", [(-1,), (1, 3, 224, 224)])
def test_an_image_takes_few_steps_and_one_nan_costs_only_its_piece(shape):
    image = np.random.default_rng(0).standard_normal(3 * 224 * 224, np.float32)
    image[100_000] = np.nan
    body = body_with(json.dumps(image.reshape(shape).tolist()), "FP32", image.size)
    request, step_count = run(decode_in_steps(body, None))
    assert request.inputs["x"].tobytes() == image.tobytes()
    assert image.size // STEP_NUMBERS <= step_count <= len(body) // STEP_BYTES // 2

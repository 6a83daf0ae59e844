"""The JSON, binary and gRPC codecs on drawn requests, sound and damaged, whole and in steps."""

import gzip
import json
import math
import struct
import zlib
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tests.support import codec_oracle as oracle
from tests.support.properties import seeded
from trtserve.errors import InvalidRequestError
from trtserve.protocol import grpc_messages
from trtserve.protocol.request import InferRequest
from trtserve.protocol.response import encode_in_steps, encode_response
from trtserve.protocol.steps import finish
from trtserve.spec.tensors import DTYPES, Axis, TensorSpec
from trtserve.spec.views import TensorView, View

# Hypothesis is slow to draw, so it draws a seed, and the cases are made from that.
RANDOMS = st.randoms(use_true_random=True)
CASES_EACH = 10
STEPS = [1, 2, 3, 5, 8, 13, 40, 1 << 16]
WORDS = ['"data":[', '"data', *'"\\[]{},: \n\0aé猫😀\ufeff', '\\"', "\\u", "null", "NaN", "a" * 30]
NOISE = [
    *(bytes([each]) for each in b'"\\[]{},: \f-.e019\0\x80\xff'),
    *(b"[]", b"],[", b"{}", b'""', b'"data":[', b"null", b"true", b"NaN", b"1e999", b"\\ud83d"),
]
ODD_VALUES = [None, True, -1, 0, 1, 1.5, 256, 7e4, 1e39, 2**63, 2**64, "1", "\ud800", [], [1], {}]


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple
    values: list

    @property
    def elements(self):
        return [oracle.from_json(self.datatype, each) for each in self.values]

    @property
    def content(self):
        return oracle.to_binary(self.datatype, self.elements)

    @property
    def header(self):
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.shape)}

    def array(self):
        if self.datatype == "BYTES":
            return np.array(self.elements, object).reshape(self.shape)
        return np.frombuffer(self.content, DTYPES[self.datatype]).reshape(self.shape)


def text(random):
    return "".join(random.choices(WORDS, k=random.choice([0, 1, 2, 9])))


def value(random, datatype):
    if datatype in ("BYTES", "BOOL"):
        return text(random) if datatype == "BYTES" else random.random() < 0.5
    if "INT" in datatype:
        limits = np.iinfo(DTYPES[datatype])
        return random.choice([limits.min, limits.max, 0, random.randint(limits.min, limits.max)])
    if datatype == "BF16":
        (number,) = struct.unpack("<f", b"\0\0" + random.randbytes(2))
    else:
        code = oracle.CODES[datatype]
        (number,) = struct.unpack(f"<{code}", random.randbytes(struct.calcsize(code)))
    if math.isnan(number) or random.random() < 0.15:
        return random.choice([math.nan, math.inf, -math.inf, -0.0, 7])
    return number


def tensors(random, datatype=None):
    """The first has that datatype."""
    drawn = []
    for index in range(random.choice([1, 1, 2, 3])):
        kind = datatype if datatype and not index else random.choice([*DTYPES, *["BYTES"] * 4])
        shape = tuple(random.choices([0, 1, 2, 3], [1, 3, 5, 4], k=random.randrange(4)))
        values = [value(random, kind) for _ in range(math.prod(shape))]
        drawn.append(Tensor(f"{text(random)}{index}", kind, shape, values))
    return drawn


def written(random, part, spaces):
    """JSON with its keys in any order, and any of those spaces wherever they are allowed."""
    if isinstance(part, dict):
        pairs = random.sample(list(part.items()), len(part))
        inner = (f"{written(random, k, spaces)}:{written(random, x, spaces)}" for k, x in pairs)
        core = "{" + (",".join(inner) or random.choice(spaces)) + "}"
    elif isinstance(part, list):
        inner = (written(random, each, spaces) for each in part)
        core = "[" + (",".join(inner) or random.choice(spaces)) + "]"
    else:
        core = json.dumps(part, ensure_ascii=random.random() < 0.5)
    return random.choice(spaces) + core + random.choice(spaces)


def http_document(random, inputs):
    entries, binary = [], b""
    for each in inputs:
        if (form := random.choice(["flat", "nested", "nested", "binary"])) == "binary":
            entries.append(each.header | {"parameters": {"binary_data_size": len(each.content)}})
            binary += each.content
        else:
            nested = np.array(each.values, object).reshape(each.shape).tolist()
            entries.append(each.header | {"data": each.values[:] if form == "flat" else nested})
    unread = random.choice([[], [1, "]", [[None], 2]], [1, {"data": [2]}], text(random)])
    optional = {
        "id": text(random),
        "outputs": [{"name": "y", "parameters": {"binary_data": True, "classification": 2}}],
        "parameters": {"timeout": 5, "explain": True, "data": unread, 'a"data': [text(random)]},
    }
    return {"inputs": entries} | dict(
        random.sample([*optional.items()], random.randrange(4))
    ), binary


def http_body(random, document, binary):
    """With the value of its header."""
    if random.random() < 0.25:
        head = json.dumps(document, indent=2)
    else:
        head = written(random, document, random.choice([[""], ["", "", " ", "\r\n\t", " " * 9]]))
    head = head.encode(random.choice(["utf-8", "utf-8", "utf-8-sig"]), "surrogatepass")
    return head + binary, b"%d" % len(head) if binary or random.random() < 0.2 else None


def grpc_message(random, inputs):
    message = service_pb2.ModelInferRequest(id=text(random))
    is_raw = random.random() < 0.5 or any(x.datatype not in oracle.GRPC_FIELDS for x in inputs)
    for each in inputs:
        tensor = message.inputs.add(**each.header)
        if is_raw:
            message.raw_input_contents.append(each.content)
        else:
            values = each.elements if each.datatype == "BYTES" else each.values
            getattr(tensor.contents, oracle.GRPC_FIELDS[each.datatype]).extend(values)
    message.parameters["priority"].uint64_param = 3
    message.outputs.add(name="y").parameters["classification"].int64_param = 2
    return message


def damaged(random, content):
    start = random.randrange(len(content) + 1)
    end = start + random.choice([0, 1, 1, 2, 7])
    new = random.choice([b"", random.choice(NOISE), random.randbytes(1), content[start:end] * 2])
    return content[:start] + new + content[end:]


def places(part):
    """Every value in a document, as its parent and its key there."""
    for key in part if isinstance(part, dict) else range(len(part)):
        yield part, key
        if isinstance(part[key], dict | list):
            yield from places(part[key])


def assert_holds(meaning, inputs):
    assert list(meaning.inputs.items()) == [
        (each.name, (DTYPES[each.datatype].name, each.shape, each.elements)) for each in inputs
    ]


def outputs_of(random, expected):
    """Some are views with gaps, as the outputs of a padded batch are."""
    arrays = {each.name: each.array() for each in expected}
    return {
        name: np.stack([array, array], -1)[..., 0] if random.random() < 0.3 else array
        for name, array in arrays.items()
    }


@pytest.mark.parametrize("datatype", DTYPES)
@seeded(4)
@given(RANDOMS)
def test_a_sound_request_gives_its_tensors(datatype, random):
    for _ in range(CASES_EACH):
        inputs, step = tensors(random, datatype), random.choice(STEPS)
        body = http_body(random, *http_document(random, inputs))
        assert_holds(oracle.check_http(*body, step), inputs)
        assert_holds(oracle.check_grpc(grpc_message(random, inputs), step), inputs)


@pytest.mark.parametrize("datatype", DTYPES)
@seeded(3)
@given(RANDOMS)
def test_a_response_holds_its_tensors(datatype, random):
    for _ in range(CASES_EACH):
        expected = tensors(random, datatype)
        wanted = {each.name: random.random() < 0.4 for each in expected}
        request = InferRequest({}, wanted, text(random))
        result = ("m", "1", request, outputs_of(random, expected), {"batch_rows": 2})
        with oracle.steps_of(random.choice(STEPS)):
            parts, json_bytes = finish(encode_in_steps(*result, 1 << 20))
            sent = finish(grpc_messages.encode_in_steps(*result))
            message = service_pb2.ModelInferResponse.FromString(b"".join(sent))
        body, length = encode_response(*result)
        assert (b"".join(parts), json_bytes) == (body, length)

        document, binary = json.loads(body[:length]), body[length or len(body) :]
        assert (length is None) == (not binary)
        assert (document.get("id", ""), document["parameters"]) == (request.id, result[-1])
        assert binary == b"".join(each.content for each in expected if wanted[each.name])
        for entry, each in zip(document["outputs"], expected, strict=True):
            if wanted[each.name]:
                assert entry.pop("parameters") == {"binary_data_size": len(each.content)}
            else:
                assert each._replace(values=entry.pop("data")).elements == each.elements
            assert entry == each.header
        assert (message.id, message.parameters["batch_rows"].int64_param) == (request.id, 2)
        assert list(message.raw_output_contents) == [each.content for each in expected]
        assert [(x.name, x.datatype, tuple(x.shape)) for x in message.outputs] == [
            each[:3] for each in expected
        ]


@seeded(30)
@given(RANDOMS)
def test_a_response_in_steps_is_refused_just_past_its_limit(random):
    expected = tensors(random)
    result = ("m", "1", InferRequest({}, {}, all_binary=True), outputs_of(random, expected), None)
    size_bytes = sum(len(each.content) for each in expected)
    with oracle.steps_of(random.choice(STEPS)):
        finish(encode_in_steps(*result, size_bytes))
        with pytest.raises(InvalidRequestError, match="exceeds the maximum"):
            finish(encode_in_steps(*result, size_bytes - 1))


@seeded(50)
@given(RANDOMS)
def test_damaged_bytes_are_refused_or_read_rightly(random):
    body, length = http_body(random, *http_document(random, tensors(random)))
    for _ in range(2 * CASES_EACH):
        changed = damaged(random, body)
        moved = length and b"%d" % (int(length) + len(changed) - len(body))
        header = random.choice([length, length, moved, moved, damaged(random, length or b"")])
        oracle.check_http(changed, header, random.choice(STEPS))


@seeded(50)
@given(RANDOMS)
def test_a_changed_value_is_refused_or_read_rightly(random):
    for _ in range(CASES_EACH):
        document, binary = http_document(random, tensors(random))
        parent, key = random.choice(list(places(document)))
        if random.random() < 0.2:
            del parent[key]
        else:
            parent[key] = random.choice([*ODD_VALUES, [parent[key]], [parent[key]] * 2, *DTYPES])
        oracle.check_http(*http_body(random, document, binary), random.choice(STEPS))


@seeded(30)
@given(RANDOMS)
def test_a_ragged_list_is_refused_wherever_it_is_cut(random):
    for _ in range(CASES_EACH):
        shape = random.choices([2, 3], k=random.randint(2, 4))
        data = np.zeros(shape, int).tolist()
        rows = [parent[key] for parent, key in places(data) if isinstance(parent[key], list)]
        giver, taker = random.sample([row for row in rows if row[0] == 0], 2)
        taker.append(giver.pop())  # so the count is still right
        document = {"inputs": [Tensor("x", "INT8", shape, []).header | {"data": data}]}
        assert oracle.check_http(*http_body(random, document, b""), random.choice(STEPS)) is None


@seeded(30)
@given(RANDOMS)
def test_a_damaged_grpc_message_is_refused_or_read_rightly(random):
    message = grpc_message(random, tensors(random))
    content = message.SerializeToString(deterministic=True)
    message.inputs[0].datatype = random.choice(list(DTYPES))
    oracle.check_grpc(message, random.choice(STEPS))
    for _ in range(3 * CASES_EACH):
        changed = bytearray(content)
        changed[random.randrange(len(content))] = random.choice([0, 1, 2, random.randrange(256)])
        oracle.check_grpc_bytes(bytes(changed), random.choice(STEPS))


@seeded(30)
@given(RANDOMS)
def test_a_raw_body_is_refused_or_read_rightly(random):
    for each in tensors(random):
        axes = tuple(Axis(random.choice([size, size, None])) for size in each.shape)
        view = View({"x": TensorView(TensorSpec("x", each.datatype, axes))}, {}, 0, False, False)
        oracle.check_raw(each.content, view)
        oracle.check_raw(damaged(random, each.content), view)


@seeded(20)
@given(RANDOMS)
def test_a_packed_body_unpacks_as_zlib_has_it(random):
    first, second = (text(random).encode() * random.choice([1, 9]) for _ in range(2))
    for encoding, packed in (
        (b"gzip", gzip.compress(first, mtime=0) + gzip.compress(second, mtime=0)),
        (b"deflate", zlib.compress(first + second)),
    ):
        assert oracle.check_unpacking(packed, encoding, random.choice(STEPS)) == first + second
        for _ in range(CASES_EACH):
            oracle.check_unpacking(damaged(random, packed), encoding, random.choice(STEPS))

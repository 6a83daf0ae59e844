"""The codecs on inputs that are hard to take in steps. Work is counted in steps, never timed."""

import json

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support import codec_oracle as oracle
from tests.support.codec_steps import body_with, run
from tests.support.harness import tensor
from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.protocol import compression, grpc_messages, grpc_wire, json_text
from trtserve.protocol.request import InferRequest, decode_in_steps
from trtserve.protocol.response import encode_in_steps
from trtserve.protocol.steps import STEP_BYTES, finish

MIB = 1 << 20
X = tensor("x", "INT8", [2], [1, 2])
# By name: strings, as a count of tensors, of elements in each, and of bytes in each of those.
STRINGS = {
    "one long": (1, 1, 8 * MIB),
    "many": (1, 256, 1 << 15),
    "many tensors": (256, 1, 1 << 15),
}


@pytest.mark.parametrize(
    ("body", "is_sound"),
    [
        (body_with("[1,2]", rest=',"parameters":{"data":[1,"a",{"data":[[],2]}]}'), True),
        (body_with("[1,2]", rest=',"parameters":{"data":[1,,oops]}'), False),
        (body_with('[1 1],"data":[1,2]'), False),
        (body_with('[3],"data":[1,2]'), True),
        (body_with('[3],"d\\u0061ta":[1,2]'), True),
        (body_with("[1,2]", rest=',"id":"\\"data\\":[","a\\"data":[3]'), True),
        (body_with("[1,2]", rest=f',"a":NaN,"parameters":{{"timeout":{10**400}}}'), False),
        (body_with("[NaN]", "FP32", 1, f',"parameters":{{"priority":{2**64}}}'), False),
        *((body_with(x), False) for x in ("[1,2,]", "[,1,2]", "[1,,2]", "[[1,],[2]]", "[[1][2]]")),
        (body_with("[[,],[]]", count=0), False),
        (body_with("[[ ],\n[]]", count=0), True),
        (body_with("[" * 64 + "1,2" + "]" * 64), True),
        (body_with("[" * 65 + "1,2" + "]" * 65), False),
        (body_with('["%s"]' % ("\\ud83d\\ude00😀\\\\" * 9), "BYTES", 1), True),
        (body_with('["%s\\ud83d"]' % ("a" * 99), "BYTES", 1), False),
        (body_with('["%s",1]' % ("1" * 99)), False),
    ],
    ids=lambda value: str(value)[50:100],
)
def test_every_size_of_step_gives_the_same(body, is_sound):
    for step in range(1, 30):
        assert (oracle.check_http(body, None, step) is not None) == is_sound


def test_a_list_cannot_be_used_twice_by_the_name_that_a_message_shows():
    with pytest.raises(InvalidRequestError) as raised:
        finish(decode_in_steps(b'{"inputs":[{"data":[1,2]}]}', None))
    name = str(raised.value).split("'")[3]
    assert json_text._MARK in name
    body = json.dumps({"inputs": [X, X | {"name": "y", "data": name}]}).encode()
    with pytest.raises(InvalidRequestError, match="input 'y'"):
        finish(decode_in_steps(body, None))


@pytest.mark.parametrize(
    ("body", "error", "fragment"),
    [
        (body_with("[1,2]", rest=f',"id":"{"a" * MIB}"'), TooLargeError, "1048576 bytes"),
        (body_with("[1,2]", rest=f',"a":{[[]] * (1 << 14)}'), TooLargeError, "32768 values"),
        (body_with(f'[{{"b64":"{"a" * MIB}"}}]'), TooLargeError, "holds objects"),
        (body_with(f"[{'1,' * MIB}{{}}]"), InvalidRequestError, "holds an object"),
        (body_with(f"[1,{' ' * MIB}2]"), InvalidRequestError, "no comma"),
        (body_with("[" * MIB), InvalidRequestError, "nested more than 64"),
        (body_with(f'[1,"{"a" * MIB}"]'), InvalidRequestError, r"value 1 is 'a+\.\.\.'"),
        (body_with("[1,2]", rest=',"data":[]' * 4096), InvalidRequestError, "more than 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_make_a_long_step_is_refused(body, error, fragment):
    with pytest.raises(error, match=fragment):
        finish(decode_in_steps(body, None))


def test_as_many_tensors_as_are_allowed_fit_the_outline():
    inputs = [tensor(f"{index:0>99}", "INT8", [1] * 8, [1]) for index in range(1024)]
    outputs = [{"name": x["name"], "parameters": {"binary_data": True}} for x in inputs]
    body = json.dumps({"inputs": inputs, "outputs": outputs}, indent=4).encode()
    request = finish(decode_in_steps(body, None))
    assert len(request.inputs) == len(request.outputs) == 1024


@pytest.mark.parametrize("kind", STRINGS)
@pytest.mark.parametrize("form", ["json", "binary", "grpc"])
def test_strings_take_steps_by_their_bytes(kind, form):
    tensor_count, count, size_bytes = STRINGS[kind]
    elements = [b"a" * size_bytes] * count
    entries = [{"name": str(x), "datatype": "BYTES", "shape": [count]} for x in range(tensor_count)]
    content = oracle.to_binary("BYTES", elements)
    if form == "grpc":
        raw = [content] * tensor_count
        message = service_pb2.ModelInferRequest(inputs=entries, raw_input_contents=raw)
        steps = grpc_messages.decode_in_steps(message, message.ByteSize())
    elif form == "binary":
        more = {"parameters": {"binary_data_size": len(content)}}
        head = json.dumps({"inputs": [each | more for each in entries]}).encode()
        steps = decode_in_steps(head + content * tensor_count, b"%d" % len(head))
    else:
        more = {"data": [each.decode() for each in elements]}
        steps = decode_in_steps(json.dumps({"inputs": [x | more for x in entries]}).encode(), None)
    request, step_count = run(steps)
    assert [each.tolist() for each in request.inputs.values()] == [elements] * tensor_count
    assert step_count >= (8 * MIB // STEP_BYTES if form == "json" else 8)


def test_many_short_tensors_and_parameters_in_grpc_take_steps():
    message = service_pb2.ModelInferRequest()
    for index in range(50):
        contents = {"int_contents": [1] * 2000}
        given = message.inputs.add(
            name=str(index), datatype="INT8", shape=[2000], contents=contents
        )
        for each in (given, message.outputs.add(name=str(index))):
            each.parameters["unread"].bool_param = True
    assert run(grpc_messages.decode_in_steps(message, message.ByteSize()))[1] >= 150


@pytest.mark.parametrize("kind", ["one long", "many"])
def test_strings_are_written_in_short_parts_and_no_further_than_the_limit(kind):
    _, count, size_bytes = STRINGS[kind]
    array = np.array([b"\1" * size_bytes] * count, object)  # each byte takes six in JSON
    steps, step_count = encode_in_steps("m", "1", InferRequest({}, {}), {"y": array}, None, MIB), []
    with pytest.raises(InvalidRequestError, match="exceeds the maximum"):
        step_count.extend(steps)
    assert MIB // (6 * STEP_BYTES) <= len(step_count) <= 2 + MIB // (6 * STEP_BYTES)


@pytest.mark.parametrize("content", [b"\xff", "猫".encode()[:2]])
def test_a_long_output_that_is_not_text_is_refused(content):
    outputs = {"y": np.array([b"a" * 2 * STEP_BYTES + content], object)}
    with pytest.raises(InvalidRequestError, match=r"output 'y'.*binary_data"):
        finish(encode_in_steps("m", "1", InferRequest({}, {}), outputs, None, MIB))


def test_a_long_weight_in_accept_encoding_is_read_without_backtracking():
    """With it, this would take hours."""
    assert compression.response_encoding(b"gzip;q=" + b"1" * MIB + b"x, deflate") == b"deflate"


def test_grpc_contents_that_swell_when_parsed_are_refused_unparsed():
    def content(**contents):
        inputs = [{"name": "x", "contents": contents}]
        return service_pb2.ModelInferRequest(inputs=inputs).SerializeToString()

    for plain in ({"fp64_contents": [0.5] * 600_000}, {"bytes_contents": [bytes(1 << 20)] * 5}):
        received = grpc_wire.parse_request(content(**plain))
        assert received.message == service_pb2.ModelInferRequest.FromString(content(**plain))
    with pytest.raises(TooLargeError, match="raw_input_contents"):
        grpc_wire.parse_request(content(int64_contents=[-1] * 500_000))


def test_what_a_grpc_message_keeps_alive_counts_in_its_size():
    message = service_pb2.ModelInferRequest(id="a" * (1 << 20), raw_input_contents=[bytes(8)])
    message.inputs.add(name="x", datatype="INT64", shape=[1])
    received = grpc_wire.parse_request(message.SerializeToString())
    assert finish(grpc_messages.decode_in_steps(*received[:-1])).size_bytes == message.ByteSize()

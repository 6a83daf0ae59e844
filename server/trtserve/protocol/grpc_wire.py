"""Reads and writes the top level of gRPC's inference messages, as bytes.

The protobuf library would copy each raw tensor twice on its way in and three times on its way out,
holding the GIL. So those fields are stepped over or added here, and it gets the rest.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from trtserve.errors import TooLargeError, TrtserveError
from trtserve.protocol.protobuf_wire import FIXED_BYTES, LENGTH_FIRST, VARINT, varint
from trtserve.protocol.request import MAX_TENSORS
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import STEP_BYTES, Steps, finish
from trtserve.spec.tensors import MAX_RANK

# Field numbers, in grpc_service.proto.
RAW_OUTPUT_CONTENTS = 6
_RAW_INPUT_CONTENTS = 7
_INFER_RESPONSE = 2
_INPUTS = _CONTENTS = 5
_PLAIN_CONTENTS = (6, 7, 8)
_FLOATS = {"FP32": (6, 4), "FP64": (7, 8)}  # each with the size of a value

_MAX_FIELDS = 8 * MAX_TENSORS  # parsed, each takes many times the 2 bytes that it can be sent in
_MAX_INPUT_FIELDS = 64
_MAX_COSTLY_BYTES = 4 << 20  # parsed in one go, and an integer's 1 byte becomes 8 or more
_FINAL_FLAGS = {
    is_final: service_pb2.ModelInferResponse(
        parameters={"triton_final_response": {"bool_param": is_final}}
    ).SerializeToString()
    for is_final in (False, True)
}


class _Field(NamedTuple):
    tag: int
    whole: memoryview
    body: memoryview

    def holds(self, number: int) -> bool:
        """Tells whether this is that field, with bytes or a message."""
        return self.tag == number << 3 | LENGTH_FIRST


class Received(NamedTuple):
    message: Any
    size_bytes: int
    raw: list[memoryview] | None = None  # in place of the message's own raw_input_contents
    floats: dict[int, memoryview] | None = None  # by input: in place of its typed contents
    refusal: TrtserveError | None = None  # with one, the message is only its first fields


def parse_request(content: bytes) -> Received:
    """Parses a ModelInferRequest in one go. Raises DecodeError, or TooLargeError."""
    if len(content) <= STEP_BYTES:
        return Received(service_pb2.ModelInferRequest.FromString(content), len(content))
    return finish(parse_in_steps(content))


def parse_in_steps(content: bytes | bytearray) -> Steps[Received]:
    """Parses a request, without copying a large one's raw tensors."""
    if len(content) <= STEP_BYTES:
        return parse_request(bytes(content))
    fields = list(islice(_fields(memoryview(content)), _MAX_FIELDS + 1))
    if len(fields) > _MAX_FIELDS:
        raise DecodeError(f"it has more than {_MAX_FIELDS} fields")
    raw = [each.body for each in fields if each.holds(_RAW_INPUT_CONTENTS)]
    other_bytes = len(content) - sum(map(len, raw))
    if other_bytes > _MAX_COSTLY_BYTES and other_bytes - _plain_bytes(fields) > _MAX_COSTLY_BYTES:
        raise TooLargeError(
            f"the message, less its raw and floating-point contents, exceeds the maximum allowed, "
            f"{_MAX_COSTLY_BYTES} bytes. Send tensors in raw_input_contents"
        )
    message, floats = service_pb2.ModelInferRequest(), {}
    for each in fields:
        is_long = len(each.whole) > STEP_BYTES
        if is_long and not raw and each.holds(_INPUTS) and (found := _without_floats(each)):
            floats[len(message.inputs)] = found[1]
            message.inputs.append(found[0])
        elif not each.holds(_RAW_INPUT_CONTENTS):
            message.MergeFromString(each.whole)
        if is_long:
            yield
    return Received(message, len(content), raw, floats)


def _without_floats(entry: _Field) -> tuple[Any, memoryview] | None:
    """Parses an input apart from its packed floats, which are raw contents in all but name."""
    fields = list(islice(_fields(entry.body), _MAX_INPUT_FIELDS + 1))
    contents = [each for each in fields if each.holds(_CONTENTS)]
    values = list(islice(_fields(contents[0].body), 2)) if len(contents) == 1 else []
    if len(values) != 1 or len(fields) > _MAX_INPUT_FIELDS:
        return None
    tensor = service_pb2.ModelInferRequest.InferInputTensor.FromString(
        b"".join(each.whole for each in fields if not each.holds(_CONTENTS))
    )
    number, value_bytes = _FLOATS.get(tensor.datatype, (0, 0))
    if tensor.parameters or not values[0].holds(number) or len(tensor.shape) > MAX_RANK:
        return None
    is_whole = len(values[0].body) == math.prod(tensor.shape) * value_bytes
    return (tensor, values[0].body) if is_whole else None


def parse_refused(head: bytes | bytearray, refusal: TrtserveError) -> Received:
    return Received(parse_head(head), 0, refusal=refusal)


def parse_head(head: bytes | bytearray) -> Any:
    """Parses what names a request's model, id and sequence, as far as that has come.

    Protobuf's libraries write those fields first.
    """
    message = service_pb2.ModelInferRequest()
    with suppress(DecodeError):
        for each in islice(_fields(memoryview(head)[:STEP_BYTES]), 2 * MAX_TENSORS):
            if each.tag >> 3 < _INPUTS:
                message.MergeFromString(each.whole)
    return message


def _plain_bytes(fields: list[_Field]) -> int:
    """Counts the bytes of typed contents that are parsed by copying: packed floats, and strings."""
    inner = (x for each in fields if each.holds(_INPUTS) for x in _fields(each.body))
    contents = (each.body for each in islice(inner, _MAX_FIELDS) if each.holds(_CONTENTS))
    values = islice(chain.from_iterable(map(_fields, contents)), _MAX_FIELDS)
    return sum(len(each.body) for each in values if any(map(each.holds, _PLAIN_CONTENTS)))


def _fields(view: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(view):
        tag, body = _read_varint(view, start)
        if tag & 7 == VARINT:
            end = _read_varint(view, body)[1]
        elif tag & 7 == LENGTH_FIRST:
            size_bytes, body = _read_varint(view, body)
            end = body + size_bytes
        else:
            end = body + FIXED_BYTES.get(tag & 7, len(view))
        if end > len(view):
            raise DecodeError("it is cut short")
        yield _Field(tag, view[start:end], view[body:end])
        start = end


def field(number: int, parts: Parts) -> Parts:
    """Encodes a field that holds bytes, or a message."""
    return [_field_head(number, sum(map(len, parts))), *parts]


@lru_cache(256)
def _field_head(number: int, size_bytes: int) -> bytes:
    return varint(number << 3 | LENGTH_FIRST) + varint(size_bytes)


def stream_answer(response: Parts, is_final: bool = True) -> Parts:
    """Wraps a ModelInferResponse for a stream. Messages that are joined are merged."""
    return field(_INFER_RESPONSE, [*response, _FINAL_FLAGS[is_final]])


def stream_failure(request_id: str, text: str, is_final: bool = True) -> Parts:
    message = service_pb2.ModelStreamInferResponse(error_message=text)
    response = service_pb2.ModelInferResponse(id=request_id)
    return [message.SerializeToString(), *stream_answer([response.SerializeToString()], is_final)]


def _read_varint(view: memoryview, start: int) -> tuple[int, int]:
    """Returns the varint at `start`, and where it ends."""
    value = 0
    for index, byte in enumerate(view[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("it is cut short")

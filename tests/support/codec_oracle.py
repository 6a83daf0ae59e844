"""What a request means, by the standard library alone, and checks of the decoders against that.

The property tests and the fuzz target share it. Nothing here is fast, or meant for large bodies.
"""

import json
import math
import struct
import sys
import zlib
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tritonclient.grpc import service_pb2

from trtserve.errors import InvalidRequestError
from trtserve.protocol import compression, grpc_messages, grpc_wire, json_numbers, request
from trtserve.protocol.steps import finish

CODES = {"BOOL": "?", "FP16": "e", "BF16": "H", "FP32": "f", "FP64": "d", "BYTES": None}
for _bits, _code in {8: "b", 16: "h", 32: "i", 64: "q"}.items():
    CODES |= {f"INT{_bits}": _code, f"UINT{_bits}": _code.upper()}
GRPC_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{x: f"{x.lower()}_contents" for x in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_NUMPY_NAMES = {"BF16": "bfloat16", "BYTES": "object"}
_STEP_SIZES = [
    (module, name)
    for key, module in list(sys.modules.items())
    if key.startswith("trtserve.protocol.")
    for name in vars(module)
    if name.lstrip("_").startswith("STEP_")
]


class Meaning(NamedTuple):
    inputs: dict  # by name: NumPy's name of its type, its shape, and each element's bytes
    outputs: dict  # by name: whether in binary, and how many classes
    id: str
    parameters: tuple


class NoMeaningError(Exception):
    pass


def need(condition):
    if not condition:
        raise NoMeaningError


@contextmanager
def steps_of(size):
    """Small steps, so that a small input is cut in many places."""
    before = [getattr(*each) for each in _STEP_SIZES]
    for each in _STEP_SIZES:
        setattr(*each, size)
    try:
        yield
    finally:
        for each, value in zip(_STEP_SIZES, before, strict=True):
            setattr(*each, value)


def elements_of(array):
    if array.dtype == object:
        return array.ravel().tolist()
    return _chunks(array.tobytes(), array.itemsize)


def to_binary(datatype, elements):
    if datatype == "BYTES":
        return b"".join(len(each).to_bytes(4, "little") + each for each in elements)
    return b"".join(elements)


def from_binary(datatype, content):
    if datatype != "BYTES":
        need(len(content) % (size := struct.calcsize(CODES[datatype])) == 0)
        need(datatype != "BOOL" or set(content) <= {0, 1})
        return _chunks(content, size)
    elements = []
    while content:
        need(len(content) >= (end := 4 + int.from_bytes(content[:4], "little")))
        elements.append(content[4:end])
        content = content[end:]
    return elements


def from_json(datatype, value):
    """One element's bytes."""
    try:
        if datatype == "BYTES":
            need(type(value) is str)
            return value.encode()
        kinds = {"BO": [bool], "FP": [int, float], "BF": [int, float]}.get(datatype[:2], [int])
        need(type(value) in kinds)
        if datatype != "BF16":
            return struct.pack(f"<{CODES[datatype]}", value)
        bits = int.from_bytes(struct.pack("<f", value), "little")
    except (struct.error, OverflowError, UnicodeEncodeError):
        raise NoMeaningError from None
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and of two the even one
    need(rounded & 0x7FFF != 0x7F80 or math.isinf(value))
    return rounded.to_bytes(2, "little")


def check_http(body, header_length, step):
    """Both decoders must give the body's meaning, or refuse it if it has none. Returns that.

    Whether simdjson is installed must make no difference, even to a message.
    """
    expected, may_refuse = None, False
    try:
        document, binary = _split(body, header_length)
        may_refuse = _is_outlandish(document)
        expected = _meaning(document, lambda entry: _http_elements(entry, binary))
        need(not binary)
    except NoMeaningError:
        expected = None
    whole = _outcome(lambda: request.decode_request(body, header_length))
    with steps_of(step):
        stepped, message = _in_steps(body, header_length)
        with mock.patch.object(json_numbers, "HAS_SIMDJSON", False):
            assert _in_steps(body, header_length) == (stepped, message)
    for got in (whole, stepped):
        assert got == expected or (got is None and may_refuse), (whole, stepped, expected)
    return expected


def check_grpc_bytes(content, step):
    """Ours may refuse only more than protobuf's own parser does: fields that no version has."""
    try:
        with steps_of(step):
            received = grpc_wire.parse_request(content)
    except DecodeError:
        received = None
    try:
        message = service_pb2.ModelInferRequest.FromString(content)
    except DecodeError:
        assert received is None
        return
    assert received or len(UnknownFieldSet(message))
    if received:
        received.message.raw_input_contents.extend(map(bytes, received.raw or ()))
        for index, content in (received.floats or {}).items():
            tensor = received.message.inputs[index]
            values = content.cast({"FP32": "f", "FP64": "d"}[tensor.datatype]).tolist()
            getattr(tensor.contents, f"{tensor.datatype.lower()}_contents").extend(values)
        as_text = [str(each) for each in (received.message, message)]  # NaN equals nothing
        assert as_text[0] == as_text[1]
        check_grpc(message, step)


def check_grpc(message, step):
    raw = list(message.raw_input_contents)

    def elements(entry):
        given = {field.name: list(values) for field, values in entry["contents"].ListFields()}
        datatype = entry["datatype"]
        if message.raw_input_contents:
            need(not given)
            return from_binary(datatype, raw.pop(0))
        need(datatype in GRPC_FIELDS and set(given) <= {GRPC_FIELDS[datatype]})
        values = given.get(GRPC_FIELDS[datatype], [])
        return values if datatype == "BYTES" else [from_json(datatype, x) for x in values]

    def with_parameters(part, **fields):
        chosen = {key: each.ListFields() for key, each in part.parameters.items()}
        return fields | {"parameters": {key: x[0][1] if x else None for key, x in chosen.items()}}

    inputs = [
        with_parameters(x, name=x.name, datatype=x.datatype, shape=[*x.shape], contents=x.contents)
        for x in message.inputs
    ]
    outputs = [with_parameters(each, name=each.name) for each in message.outputs]
    try:
        need(len(raw) in (0, len(inputs)))
        document = with_parameters(message, id=message.id, inputs=inputs, outputs=outputs)
        expected = _meaning(document, elements)
    except NoMeaningError:
        expected = None
    with steps_of(step):
        received = grpc_wire.parse_request(message.SerializeToString())
        got = _outcome(lambda: finish(grpc_messages.decode_in_steps(*received[:-1])))
    assert got == expected, (got, expected)
    return expected


def check_raw(body, view):
    """For a view of one input that has no batch axis."""
    (spec,) = (each.spec for each in view.inputs.values())
    try:
        elements = [body] if spec.datatype == "BYTES" else from_binary(spec.datatype, body)
        fixed = math.prod(size for size in spec.wire_shape if size >= 0)
        need(fixed and spec.wire_shape.count(-1) < 2)
        shape = [len(elements) // fixed if size < 0 else size for size in spec.wire_shape]
        entry = {"name": spec.name, "datatype": spec.datatype, "shape": shape}
        document = {"inputs": [entry], "parameters": {"binary_data_output": True}}
        expected = _meaning(document, lambda _: elements)
    except NoMeaningError:
        expected = None
    got = _outcome(lambda: request.decode_raw(bytearray(body), view))
    assert got == expected, (got, expected)
    return expected


def check_unpacking(packed, encoding, step):
    """Returns the body, or None if it is refused."""
    expected, rest = b"", packed
    try:
        while True:
            stream = zlib.decompressobj({b"gzip": 31, b"deflate": 15}[encoding])
            expected += stream.decompress(rest)
            need(stream.eof)
            if not (rest := stream.unused_data):
                break
            need(encoding == b"gzip")
    except (zlib.error, NoMeaningError):
        expected = None
    try:
        with steps_of(step):
            parts = list(compression.decompress(packed, encoding))
    except InvalidRequestError:
        assert expected is None
        return None
    assert b"".join(parts) == expected
    assert max(map(len, parts)) <= step
    return expected


def _outcome(decode):
    try:
        got = decode()
    except InvalidRequestError as error:
        _check_refusal(error)
        return None
    return Meaning(
        {name: (x.dtype.name, x.shape, elements_of(x)) for name, x in got.inputs.items()},
        {name: (x, (got.classes or {}).get(name, 0)) for name, x in got.outputs.items()},
        got.id,
        (got.all_binary, got.explain, got.timeout_us, got.priority),
    )


def _in_steps(body, header_length):
    """Its outcome, and the message if it is refused."""
    try:
        got = finish(request.decode_in_steps(bytearray(body), header_length))
    except InvalidRequestError as error:
        _check_refusal(error)
        return None, str(error)
    return _outcome(lambda: got), None


def _check_refusal(error):
    assert str(error).encode()  # as it will be when it is sent
    assert 400 <= error.http_status < 500


def _split(body, header_length):
    def finite(literal):
        need(math.isfinite(float(literal)))
        return float(literal)

    need(header_length is None or (header_length.isdigit() and len(header_length) <= 20))
    need((end := int(header_length or len(body))) <= len(body))
    try:
        return json.loads(body[:end], parse_float=finite), bytearray(body[end:])
    except (ValueError, RecursionError):
        raise NoMeaningError from None


def _is_outlandish(value, depth=0):
    """Deep nesting, or half a surrogate pair. Where nothing reads them, either answer will do."""
    if isinstance(value, str):
        return any("\ud800" <= each <= "\udfff" for each in value)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 64 or any(_is_outlandish(each, depth + 1) for each in inner)


def _http_elements(entry, binary):
    """It takes what it reads off the front of `binary`."""
    parameters, data = _get(entry, "parameters", {}), entry.get("data")
    if parameters.get("binary_data_size") is None:
        return [from_json(entry["datatype"], each) for each in _leaves(data, 0)[1]]
    need(data is None and (size := _get(parameters, "binary_data_size", 0)) <= len(binary))
    content, binary[:size] = bytes(binary[:size]), b""
    return from_binary(entry["datatype"], content)


def _leaves(data, depth):
    """Its shape and its values."""
    if not isinstance(data, list):
        return (), [data]
    need(depth < 64)
    rows = [_leaves(each, depth + 1) for each in data]
    need(len(shapes := {shape for shape, _ in rows}) <= 1)
    return (len(data), *next(iter(shapes), ())), [each for _, values in rows for each in values]


def _meaning(document, read_elements):
    need(type(document) is dict and document.get("inputs") is not None)
    inputs = {}
    for name, entry in _by_name(_get(document, "inputs", [])).items():
        datatype, shape = _get(entry, "datatype", ""), entry.get("shape")
        need(datatype in CODES and type(shape) is list and len(shape) <= 32)
        need(all(type(size) is int and size >= 0 for size in shape))
        need(math.prod(filter(None, shape)) <= 2**56)
        need(len(elements := read_elements(entry)) == math.prod(shape))
        kind = _NUMPY_NAMES.get(datatype, datatype.lower().replace("fp", "float"))
        inputs[name] = (kind, tuple(shape), elements)
    outputs = {}
    for name, entry in _by_name(_get(document, "outputs", [])).items():
        given = _get(entry, "parameters", {})
        outputs[name] = (_get(given, "binary_data", False), _get(given, "classification", 0))
    given = _get(document, "parameters", {})
    defaults = {"binary_data_output": False, "explain": False, "timeout": 0, "priority": 0}
    need(not _is_outlandish(request_id := _get(document, "id", "")))
    return Meaning(inputs, outputs, request_id, tuple(_get(given, *x) for x in defaults.items()))


def _by_name(entries):
    need(all(type(each) is dict and type(each.get("name")) is str for each in entries))
    need(not any("shared_memory_region" in _get(each, "parameters", {}) for each in entries))
    need(len(named := {each["name"]: each for each in entries}) == len(entries) <= 1024)
    return named


def _get(parent, key, default):
    if (value := parent.get(key)) is None:
        return default
    need(type(value) is type(default) and (type(value) is not int or 0 <= value < 2**64))
    return value


def _chunks(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]

"""Decodes an inference request. It knows no model: the scheduler checks the signature."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from trtserve.errors import InvalidRequestError, TrtserveError, UnsupportedRequestError
from trtserve.protocol import binary_data, json_data
from trtserve.protocol.json_data import show
from trtserve.tensors import DTYPES, MAX_ELEMENTS, MAX_RANK, Array, Shape
from trtserve.views import View

HEADER_LENGTH = "Inference-Header-Content-Length"

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "a whole number, zero or more",
}


@dataclass(slots=True)
class InferRequest:
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # whether each is wanted in binary; empty: all outputs
    id: str = ""
    all_binary: bool = False  # for the outputs, when none is listed
    explain: bool = False
    timeout_us: int = 0  # 0: none
    priority: int = 0  # 1 is the most urgent; 0: the model's default
    classes: dict[str, int] | None = None  # by output: how many of its largest values are wanted

    def add_output(self, entry: Any) -> None:
        name = _tensor_name(entry, "output", self.outputs)
        try:
            parameters = tensor_parameters(entry)
            self.outputs[name] = _field(parameters, "binary_data", bool, False)
            if count := _field(parameters, "classification", int, 0):
                self.classes = self.classes or {}
                self.classes[name] = count
        except TrtserveError as error:
            raise error.within(f"output {show(name)}") from None

    def set_parameters(self, parameters: dict[str, Any]) -> None:
        """Others are for a model's own code, which no model here has."""
        self.all_binary = _field(parameters, "binary_data_output", bool, False)
        self.explain = _field(parameters, "explain", bool, False)
        self.timeout_us = _field(parameters, "timeout", int, 0)
        self.priority = _field(parameters, "priority", int, 0)


def decode_request(body: bytes, header_length: bytes | None) -> InferRequest:
    """`header_length` is the value of the header of that name: where JSON ends in the body."""
    if header_length is None:
        document, binary = _parse_json(body), None
    else:
        json_bytes = _json_length(header_length, len(body))
        document, binary = _parse_json(body[:json_bytes]), memoryview(body)[json_bytes:]
    if type(document) is not dict:
        raise InvalidRequestError(f"the body is {show(document)}, expected a JSON object")

    request = InferRequest(_decode_inputs(_field(document, "inputs", list), binary), {})
    if len(document) > 1:
        request.id = _field(document, "id", str, "")
        for entry in _field(document, "outputs", list, ()):
            request.add_output(entry)
        if parameters := _field(document, "parameters", dict, {}):
            request.set_parameters(parameters)
    return request


def decode_raw(body: bytes, view: View) -> InferRequest:
    """A body with no JSON: one row of a model's only input, whose length decides its shape."""
    lead = f"{HEADER_LENGTH} is 0, and a raw request"
    specs = [each.spec for each in view.inputs.values() if not each.spec.optional]
    if len(specs) != 1:
        raise InvalidRequestError(f"{lead} must only have 1 input, but the model has {len(specs)}")
    (spec,) = specs
    shape = [1, *spec.wire_shape[1:]] if view.max_batch_size else spec.wire_shape
    lead += f" can't fill input '{spec.name}', {spec.datatype} {shape}"
    if shape.count(-1) > 1:
        raise InvalidRequestError(f"{lead}, which has more than one variable-sized dimension")
    fixed_count = abs(math.prod(shape))
    if spec.datatype == "BYTES":
        if fixed_count != 1:
            raise InvalidRequestError(f"{lead}: its body is one element")
        array = np.array([body], dtype=object)
    else:
        step_bytes = fixed_count * DTYPES[spec.datatype].itemsize
        if not step_bytes or (len(body) % step_bytes if -1 in shape else len(body) != step_bytes):
            raise InvalidRequestError(f"{lead}, with {len(body)} bytes: input byte size mismatch")
        array = binary_data.decode(
            memoryview(body), spec.datatype, len(body) // step_bytes * fixed_count
        )
    return InferRequest({spec.name: array.reshape(shape)}, {}, all_binary=True)


def _json_length(header: bytes, body_bytes: int) -> int:
    if not header.isdigit() or len(header) > 20 or int(header) > body_bytes:
        raise InvalidRequestError(
            f"{HEADER_LENGTH} is {show(header.decode('latin-1'))}, expected a number up to the "
            f"body's length of {body_bytes} bytes"
        )
    return int(header)


def _parse_json(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The standard library is slower, but reads Triton's bare NaN and Infinity, and a BOM.
    try:
        document = json.loads(text, parse_float=_finite_float)
        if isinstance(document, dict):
            str(document.get("id")).encode()  # it is echoed, and half a surrogate pair can't be
    except RecursionError:
        raise InvalidRequestError("the JSON is nested too deep") from None
    except ValueError as error:
        hint = ""
        if b'"binary_data_size"' in text:
            hint = f". {HEADER_LENGTH} must be the length of the JSON alone, not {len(text)} bytes"
        raise InvalidRequestError(f"the body is not valid JSON: {error}{hint}") from None
    return document


def _finite_float(literal: str) -> float:
    if math.isinf(value := float(literal)):
        raise ValueError(f"the number {show(literal)} is too large for any datatype")
    return value


def _field(parent: dict[str, Any], key: str, expected: type, default: object = None) -> Any:
    """Required unless it has a default. `null` counts as absent."""
    value: Any = parent.get(key)
    if type(value) is expected and (expected is not int or value >= 0):  # type: ignore[operator]
        return value
    if value is None and default is not None:
        return default
    got = "missing" if value is None else show(value)
    raise InvalidRequestError(f"'{key}' is {got}, expected {_TYPE_NAMES[expected]}")


def _tensor_name(entry: object, role: str, earlier: dict[str, Any]) -> str:
    if type(entry) is not dict or type(name := entry.get("name")) is not str:
        raise InvalidRequestError(f"an {role} is {show(entry)}, expected an object with a 'name'")
    require_new(name, role, earlier)
    return name


def require_new(name: str, role: str, earlier: dict[str, Any]) -> None:
    if name in earlier:
        raise InvalidRequestError(f"{role} {show(name)} already exists in request")


def tensor_parameters(entry: dict[str, Any]) -> dict[str, Any]:
    if "parameters" not in entry:
        return {}
    parameters: dict[str, Any] = _field(entry, "parameters", dict, {})
    if "shared_memory_region" in parameters:
        raise UnsupportedRequestError.of("shared memory")
    return parameters


def _decode_inputs(entries: list[Any], binary: memoryview | None) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    offset = 0
    for entry in entries:
        name = _tensor_name(entry, "input", inputs)
        try:
            inputs[name], offset = _decode_input(entry, binary, offset)
        except TrtserveError as error:
            raise error.within(f"input {show(name)}") from None
    if binary is not None and offset != len(binary):
        raise InvalidRequestError(
            f"{len(binary)} bytes follow the JSON, but the inputs' binary_data_size add up to "
            f"{offset}"
        )
    return inputs


def _decode_input(
    entry: dict[str, Any], binary: memoryview | None, offset: int
) -> tuple[Array, int]:
    datatype = checked_datatype(_field(entry, "datatype", str))
    shape = checked_shape(_field(entry, "shape", list))
    data, parameters = entry.get("data"), tensor_parameters(entry)

    if parameters.get("binary_data_size") is None:
        if data is None:
            raise InvalidRequestError("has neither 'data' nor the parameter binary_data_size")
        return json_data.decode(data, datatype, math.prod(shape)).reshape(shape), offset

    size_bytes = _field(parameters, "binary_data_size", int)
    if data is not None:
        raise InvalidRequestError(
            f"has both 'data' and a binary_data_size of {size_bytes}, expected only one"
        )
    if binary is None and size_bytes:
        raise InvalidRequestError(
            f"binary_data_size is {size_bytes}, but with no {HEADER_LENGTH} header the whole body "
            "is JSON, and 0 bytes follow it"
        )
    content = binary[offset : offset + size_bytes] if binary else memoryview(b"")
    if len(content) != size_bytes:
        raise InvalidRequestError(
            f"binary_data_size is {size_bytes}, but only {len(content)} bytes are left in the body"
        )
    array = binary_data.decode(content, datatype, math.prod(shape))
    return array.reshape(shape), offset + size_bytes


def checked_datatype(name: str) -> str:
    if name not in DTYPES:
        raise InvalidRequestError(f"datatype is {show(name)}, expected one of {', '.join(DTYPES)}")
    return name


def checked_shape(sizes: Sequence[Any]) -> Shape:
    if len(sizes) > MAX_RANK:
        raise InvalidRequestError(f"shape has {len(sizes)} axes, expected at most {MAX_RANK}")
    span = 1  # an empty tensor has no data to contradict its other axes, so bound them here
    for size in sizes:
        if type(size) is not int or size < 0:
            raise InvalidRequestError(
                f"shape is {show(list(sizes))}, expected whole numbers, zero or more"
            )
        span *= size or 1
    if span > MAX_ELEMENTS:
        raise InvalidRequestError(f"shape is {show(list(sizes))}, which is larger than any tensor")
    return tuple(sizes)

"""Decodes an inference request. It knows no model: the core checks it against the signature."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtserve.errors import InvalidRequestError, TooLargeError, TrtserveError
from trtserve.protocol import binary_data, json_data, json_text
from trtserve.protocol.image_files import media_type
from trtserve.protocol.json_data import show
from trtserve.protocol.json_text import DataList, Text
from trtserve.protocol.shared_tensors import Place, SharedInput, SharedTensors
from trtserve.protocol.steps import Steps
from trtserve.spec.messages import NO_EXTRAS, Extras
from trtserve.spec.sequences import END, START, SequenceId
from trtserve.spec.tensors import DTYPES, MAX_ELEMENTS, MAX_RANK, Array, Shape
from trtserve.spec.views import View

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_TENSORS = 1024
MAX_STRINGS = 1 << 20  # each takes many times the 4 bytes that it can be sent in
_STRING_OBJECT_BYTES = 48  # what Python takes for one, beside its content
_MAX_CACHED_FORMS = 1024

REGION = "shared_memory_region"
_UNREAD = np.empty(0, np.uint8)  # keeps the name and place of an input in shared memory

EMPTY_FINAL = "triton_enable_empty_final_response"
# By parameter: the field of an InferRequest that it sets, and its type.
_FOR_THE_SERVER: dict[str, tuple[str, type]] = {
    "binary_data_output": ("all_binary", bool),
    "explain": ("explain", bool),
    "timeout": ("timeout_us", int),
    "priority": ("priority", int),
}
_FLAGS = {"sequence_start": START, "sequence_end": END}
_NOT_THE_MODELS = frozenset({*_FOR_THE_SERVER, *_FLAGS, "sequence_id", EMPTY_FINAL})

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "a whole number, zero or more",
}


def is_reserved(parameter: str) -> bool:
    return parameter in _NOT_THE_MODELS or parameter == "headers" or parameter.startswith("triton_")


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
    size_bytes: int = 0  # of its inputs. With strings, the body stands for their content.
    string_count: int = 0
    extras: Extras = NO_EXTRAS  # without its id
    shared: SharedTensors | None = None  # `size_bytes` counts those inputs once they are read

    def add_strings(self, count: int) -> None:
        self.string_count += count
        self.size_bytes += count * _STRING_OBJECT_BYTES
        if self.string_count > MAX_STRINGS:
            raise InvalidRequestError(f"the request has over {MAX_STRINGS} BYTES elements in all")

    def add_shared_input(
        self, name: str, datatype: str, shape: Shape, parameters: dict[str, Any]
    ) -> None:
        self.shared = self.shared or SharedTensors()
        self.shared.inputs[name] = SharedInput(_place(parameters), datatype, shape)
        self.inputs[name] = _UNREAD

    def add_output(self, entry: Any) -> None:
        name = _tensor_name(entry, "output", self.outputs)
        try:
            parameters = _tensor_parameters(entry)
            self.outputs[name] = _field(parameters, "binary_data", bool, False)
            if count := _field(parameters, "classification", int, 0):
                self.classes = self.classes or {}
                self.classes[name] = count
            if REGION in parameters:
                if count or self.outputs[name]:
                    other = "classification" if count else "binary_data"
                    raise InvalidRequestError(f"can't set both '{REGION}' and '{other}'")
                self.shared = self.shared or SharedTensors()
                self.shared.outputs[name] = _place(parameters)
        except TrtserveError as error:
            raise error.within(f"output {show(name)}") from None

    def set_parameters(self, parameters: dict[str, Any]) -> None:
        """Takes the request's parameters. Those that the protocol doesn't know are the model's."""
        sequence_id: SequenceId = 0
        own, flags = {}, 0
        for key, value in parameters.items():
            if key == "sequence_id":
                sequence_id = value if type(value) is int or type(value) is str else 0
            elif key in _FLAGS:
                flags |= _FLAGS[key] * _field(parameters, key, bool, False)
            elif key in _FOR_THE_SERVER:
                attribute, kind = _FOR_THE_SERVER[key]
                setattr(self, attribute, _field(parameters, key, kind, kind()))
            elif key != EMPTY_FINAL:
                own[key] = value
        if own:
            text = json.dumps(own, separators=(",", ":"))
            self.size_bytes += len(text)
            self.extras = Extras("", text, sequence_id, flags)
        elif sequence_id or flags:
            self.extras = Extras("", NO_EXTRAS.parameters, sequence_id, flags)


@dataclass(slots=True)
class _Later:
    """For a large body: what has been put off until the rest of it is known to be sound."""

    lists: dict[str, DataList]  # that no input has taken
    fills: list[tuple[str, Steps[None]]]  # with the input's name


def decode_request(body: Text, header_length: bytes | None) -> InferRequest:
    """Decodes a body at once. `header_length` is the header that says where its JSON ends."""
    if header_length is None:
        return _decode_document(body, None, len(body), None)
    json_bytes = _json_length(header_length, len(body))
    return _decode_document(body[:json_bytes], memoryview(body)[json_bytes:], len(body), None)


def decode_in_steps(
    body: Text, header_length: bytes | None, hold: Callable[[int], None] | None = None
) -> Steps[InferRequest]:
    """Decodes a body of any size, in little more memory than the arrays take.

    `hold` is told that size before they are filled, and may refuse it.
    """
    json_bytes = len(body) if header_length is None else _json_length(header_length, len(body))
    _refuse_image(body)
    try:
        text, lists = yield from json_text.outline(body, json_bytes)
    except TooLargeError as error:
        raise TooLargeError(f"{error}{_framing_hint(body, json_bytes)}") from None
    later = _Later(lists, [])
    binary = None if header_length is None else memoryview(body)[json_bytes:]
    request = _decode_document(text, binary, len(body), later)
    if hold:
        hold(request.size_bytes)
    for name, fill in later.fills:
        try:
            yield from fill
        except TrtserveError as error:
            raise error.within(f"input {show(name)}") from None
        yield
    for unread in lists.values():  # they must be valid JSON all the same
        for piece in unread.pieces():
            yield from piece
            yield
    return request


def _decode_document(
    text: Text, binary: memoryview | None, body_bytes: int, later: _Later | None
) -> InferRequest:
    try:
        document = json_text.parse(text)
    except InvalidRequestError as error:
        _refuse_image(text)
        raise InvalidRequestError(f"{error}{_framing_hint(text, len(text))}") from None
    if type(document) is not dict:
        raise InvalidRequestError(f"the body is {show(document)}, expected a JSON object")

    request = InferRequest({}, {})
    entries: Any = document.get("inputs")
    if type(entries) is not list or len(entries) > MAX_TENSORS:
        require_few(_field(document, "inputs", list), "inputs")
    _add_inputs(request, entries, binary, later)
    if request.string_count:
        request.size_bytes += body_bytes
    if len(document) > 1:
        request.id = _field(document, "id", str, "")
        for entry in require_few(_field(document, "outputs", list, ()), "outputs"):
            request.add_output(entry)
        if parameters := _field(document, "parameters", dict, {}):
            request.set_parameters(parameters)
    return request


def _refuse_image(body: Text) -> None:
    if kind := media_type(body):
        raise InvalidRequestError(
            "the body is an image, expected JSON. An engine takes one if its config lists the "
            f"input under `images`, and the request has the header Content-Type: {kind}"
        )
    if body.startswith(b"--"):
        raise InvalidRequestError(
            "the body is a form, expected JSON. Send an image as the whole body, as with "
            "`curl --data-binary @FILE -H 'Content-Type: image/jpeg'`"
        )


def _framing_hint(text: Text, json_bytes: int) -> str:
    if text.find(b'"binary_data_size"', 0, json_text.MAX_OUTLINE_BYTES) < 0:
        return ""
    return f". {HEADER_LENGTH} must be the length of the JSON alone, not {json_bytes} bytes"


def require_few(tensors: Sequence[Any], role: str) -> Sequence[Any]:
    if len(tensors) > MAX_TENSORS:
        raise InvalidRequestError(
            f"there are {len(tensors)} {role}, expected at most {MAX_TENSORS}"
        )
    return tensors


def decode_raw(body: Text, view: View) -> InferRequest:
    """Decodes a body with no JSON: one row of a model's only input, shaped by its length."""
    # Clients match Triton's phrases in these messages.
    lead = f"{HEADER_LENGTH} is 0"
    specs = [each.spec for each in view.inputs.values() if not each.spec.optional]
    if len(specs) != 1:
        raise InvalidRequestError(
            f"{lead}. Raw request must only have 1 input (found 1) to be deduced but got "
            f"{len(specs)} inputs in the model"
        )
    (spec,) = specs
    shape = [1, *spec.wire_shape[1:]] if view.max_batch_size else spec.wire_shape
    lead += f", and a raw request can't fill input '{spec.name}', {spec.datatype} {shape}"
    if shape.count(-1) > 1:
        raise InvalidRequestError(
            f"{lead}. The shape of the raw input '{spec.name}' can not be deduced because there "
            "are more than one variable-sized dimension"
        )
    fixed_count = abs(math.prod(shape))
    if spec.datatype == "BYTES":
        if fixed_count != 1:
            raise InvalidRequestError(
                f"{lead}: its body is one element. For BYTE datatype raw input '{spec.name}', the "
                "model must have input shape [1]"
            )
        array = np.array([bytes(body)], dtype=object)
    else:
        step_bytes = fixed_count * DTYPES[spec.datatype].itemsize
        if not step_bytes or (len(body) % step_bytes if -1 in shape else len(body) != step_bytes):
            raise InvalidRequestError(f"{lead}, with {len(body)} bytes: input byte size mismatch")
        array = binary_data.decode(
            memoryview(body), spec.datatype, len(body) // step_bytes * fixed_count
        )
    return InferRequest(
        {spec.name: array.reshape(shape)}, {}, all_binary=True, size_bytes=len(body)
    )


def _json_length(header: bytes, body_bytes: int) -> int:
    if not header.isdigit() or len(header) > 20 or int(header) > body_bytes:
        raise InvalidRequestError(
            f"{HEADER_LENGTH} is {show(header.decode('latin-1'))}, expected a number up to the "
            f"body's length of {body_bytes} bytes"
        )
    return int(header)


def _field(parent: dict[str, Any], key: str, expected: type, default: object = None) -> Any:
    """Returns a key's value, of that type.

    It is required unless it has a default, and `null` counts as absent.
    """
    value: Any = parent.get(key)
    if type(value) is expected and (expected is not int or 0 <= value < 1 << 64):  # type: ignore[operator]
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


def _tensor_parameters(entry: dict[str, Any]) -> dict[str, Any]:
    if "parameters" not in entry:
        return {}
    parameters: dict[str, Any] = _field(entry, "parameters", dict, {})
    return parameters


def _place(parameters: dict[str, Any]) -> Place:
    return Place(
        _field(parameters, REGION, str),
        _field(parameters, "shared_memory_offset", int, 0),
        _field(parameters, "shared_memory_byte_size", int),
    )


def _add_inputs(
    request: InferRequest, entries: Sequence[Any], binary: memoryview | None, later: _Later | None
) -> None:
    offset = 0
    for entry in entries:
        name: Any = entry.get("name") if type(entry) is dict else None
        if type(name) is not str or name in request.inputs:
            _tensor_name(entry, "input", request.inputs)  # which says what is wrong
        try:
            datatype, shape, count = _form(entry)
            data, content = entry.get("data"), None
            if datatype == "BYTES":
                request.add_strings(count)
            if data is None or "parameters" in entry:
                if REGION in (parameters := _tensor_parameters(entry)):
                    _require_no_content(data, parameters)
                    request.add_shared_input(name, datatype, shape, parameters)
                    continue
                content = _binary_content(data, parameters, binary, offset)
            if content is not None:
                offset += len(content)
                flat = _from_binary(name, content, datatype, count, later)
            elif later:
                flat = _from_list(name, data, datatype, count, later)
            else:
                flat = json_data.decode(data, datatype, count)
        except TrtserveError as error:
            raise error.within(f"input {show(name)}") from None
        # One that is too short fails when it is filled.
        request.inputs[name] = flat.reshape(shape) if len(flat) == count else flat
        request.size_bytes += flat.nbytes
    if binary is not None and offset != len(binary):
        raise InvalidRequestError(
            f"{len(binary)} bytes follow the JSON, but the inputs' binary_data_size add up to "
            f"{offset}"
        )


def _form(entry: dict[str, Any]) -> tuple[str, Shape, int]:
    """Returns an input's datatype, shape and count of values."""
    datatype, sizes = entry.get("datatype"), entry.get("shape")
    if type(datatype) is str and type(sizes) is list:
        try:
            return _checked_form(datatype, *sizes)
        except TypeError:  # a size can't be hashed
            pass
    datatype = checked_datatype(_field(entry, "datatype", str))
    return _checked_form(datatype, *checked_shape(_field(entry, "shape", list)))


@functools.lru_cache(_MAX_CACHED_FORMS, typed=True)  # or `true` and 1.0 would pass for 1
def _checked_form(datatype: str, *sizes: Any) -> tuple[str, Shape, int]:
    return checked_datatype(datatype), checked_shape(sizes), math.prod(sizes)


def _require_no_content(data: object, parameters: dict[str, Any]) -> None:
    if data is not None or parameters.get("binary_data_size") is not None:
        other = "binary_data_size" if data is None else "data"
        raise InvalidRequestError(f"has both '{other}' and a {REGION}, expected only one")


def _binary_content(
    data: object, parameters: dict[str, Any], binary: memoryview | None, offset: int
) -> memoryview | None:
    """Returns an input's part of the binary data, or None if it has `data`."""
    if parameters.get("binary_data_size") is None:
        if data is None:
            raise InvalidRequestError("has neither 'data' nor the parameter binary_data_size")
        return None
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
    return content


def _from_binary(
    name: str, content: memoryview, datatype: str, count: int, later: _Later | None
) -> Array:
    if later is None or datatype != "BYTES":
        return binary_data.decode(content, datatype, count)
    flat = np.empty(min(count, len(content)), dtype=object)
    later.fills.append((name, binary_data.fill_strings(flat, count, content)))
    return flat


def _from_list(name: str, data: object, datatype: str, count: int, later: _Later) -> Array:
    if (found := later.lists.pop(data, None) if isinstance(data, str) else None) is None:
        return json_data.decode(data, datatype, count)
    flat = np.empty(count if count <= found.size_bytes // 2 else 0, DTYPES[datatype])
    later.fills.append((name, json_data.fill(flat, count, found.pieces(datatype), datatype)))
    return flat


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
        raise InvalidRequestError(
            f"shape is {show(list(sizes))}, which is larger than any tensor: it causes total "
            f"element count to exceed maximum size of {MAX_ELEMENTS}"
        )
    return tuple(sizes)

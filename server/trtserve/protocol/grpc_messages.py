"""gRPC's inference messages, to and from arrays. Only a server with gRPC imports it."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.protocol import binary_data, grpc_wire
from trtserve.protocol.json_data import show
from trtserve.protocol.request import (
    MAX_TENSORS,
    REGION,
    InferRequest,
    checked_datatype,
    checked_shape,
    require_few,
    require_new,
)
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import STEP_BYTES, STEP_NUMBERS, STEP_STRINGS, Steps
from trtserve.spec.tensors import DATATYPES, DTYPES, Array, Shape

_MAX_CACHED, _MAX_ENTRY_BYTES = 256, 512

# By datatype, the field of `contents` that holds it, and that field's own type.
_CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}


def decode_in_steps(
    message: Any,
    message_bytes: int,
    raw: Sequence[bytes | memoryview] | None = None,
    floats: Mapping[int, memoryview] | None = None,
) -> Steps[InferRequest]:
    """Decodes a ModelInferRequest. Its arguments are the first fields of a `Received`."""
    request, raw = InferRequest({}, {}, message.id), raw or message.raw_input_contents
    is_large = message_bytes > STEP_BYTES  # then many short tensors could add up to a long step
    if is_large or not _take_usual_inputs(request, message.inputs, raw):
        yield from _decode_inputs(request, message, message_bytes, raw, floats or {})
    for tensor in require_few(message.outputs, "outputs"):
        request.add_output({"name": tensor.name, "parameters": plain(tensor.parameters)})
        if tensor.parameters and is_large:
            yield
    if message.parameters:
        request.set_parameters(plain(message.parameters))
    return request


def _take_usual_inputs(request: InferRequest, tensors: Any, raw: Sequence[Any]) -> bool:
    """Decodes inputs that are all raw numbers, in far fewer steps. False for any others."""
    if not len(tensors) == len(raw) <= MAX_TENSORS:
        return False
    inputs, size_bytes = {}, 0
    for index in range(len(raw)):
        entry, content = tensors[index].SerializeToString(), raw[index]
        layout = _layout_of(entry) if len(entry) <= _MAX_ENTRY_BYTES else None
        if layout is None or layout[3] != len(content) or layout[0] in inputs:
            return False
        inputs[layout[0]] = np.ndarray(layout[1], layout[2], content)
        size_bytes += layout[3]
    request.inputs, request.size_bytes = inputs, size_bytes
    return True


@lru_cache(_MAX_CACHED)
def _layout_of(entry: bytes) -> tuple[str, Shape, np.dtype[Any], int] | None:
    """Returns an input's name, shape, type and size, if any bytes of that size are valid for it."""
    tensor = service_pb2.ModelInferRequest.InferInputTensor.FromString(entry)
    if tensor.parameters or tensor.HasField("contents") or tensor.datatype in ("BOOL", "BYTES"):
        return None
    try:
        dtype, shape = DTYPES[checked_datatype(tensor.datatype)], checked_shape(tensor.shape)
    except InvalidRequestError:
        return None
    return tensor.name, shape, dtype, math.prod(shape) * dtype.itemsize


def _decode_inputs(
    request: InferRequest,
    message: Any,
    message_bytes: int,
    raw: Sequence[bytes | memoryview],
    floats: Mapping[int, memoryview],
) -> Steps[None]:
    require_few(message.inputs, "inputs")
    is_large = message_bytes > STEP_BYTES
    sent_count = len(message.inputs)
    for tensor in message.inputs:  # first, since one in shared memory has no raw contents
        if tensor.parameters:
            if REGION in plain(tensor.parameters):
                sent_count -= 1
            if is_large:
                yield
    for tensor in message.inputs if raw else ():
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidRequestError(  # in Triton's words
                "contents field must not be specified when using raw_input_contents for "
                f"{show(tensor.name)} for model {show(message.model_name)}"
            )
    if raw and len(raw) != sent_count:
        raise InvalidRequestError(
            f"raw_input_contents has {len(raw)} entries, expected one for each of "
            f"{sent_count} inputs"
        )
    contents, has_shared = iter(raw), sent_count < len(message.inputs)
    for index, tensor in enumerate(message.inputs):
        if index and is_large:
            yield
        require_new(tensor.name, "input", request.inputs)
        try:
            if has_shared and REGION in tensor.parameters:
                _add_shared_input(request, tensor)
                continue
            array = yield from _decode_input(request, tensor, next(contents, floats.get(index)))
        except TrtserveError as error:
            raise error.within(f"input {show(tensor.name)}") from None
        request.inputs[tensor.name] = array
        request.size_bytes += array.nbytes
    if request.string_count:
        request.size_bytes += message_bytes
    elif (
        is_large
        and (other_bytes := message_bytes - sum(map(len, (*raw, *floats.values())))) > STEP_BYTES
    ):
        request.size_bytes += other_bytes  # its tensors may keep the whole message


def encode_in_steps(
    model: str,
    version: str,
    request: InferRequest,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object] | None,
) -> Steps[Parts]:
    """Serializes a ModelInferResponse.

    Its tensors are raw: tritonclient can't read typed contents.
    """
    raw: Parts = []
    layouts = []
    for name, array in outputs.items():
        layouts.append((name, datatype := DATATYPES[array.dtype], array.shape))
        parts: Parts = []  # one in shared memory has an empty entry, since clients count them
        if not (request.shared and name in request.shared.outputs):
            parts = yield from binary_data.encode_in_steps(array, datatype)
        raw += grpc_wire.field(grpc_wire.RAW_OUTPUT_CONTENTS, parts)
    head = _response_head(model, version, *layouts)
    if not (request.id or parameters):
        return [head, *raw]
    message = service_pb2.ModelInferResponse(id=request.id)  # messages that are joined are merged
    for key, value in (parameters or {}).items():
        if isinstance(value, bool):
            message.parameters[key].bool_param = value
        elif isinstance(value, int) and value >= 1 << 63:
            message.parameters[key].uint64_param = value
        elif isinstance(value, int):
            message.parameters[key].int64_param = value
        elif isinstance(value, float):
            message.parameters[key].double_param = value
        else:
            message.parameters[key].string_param = str(value)
    return [head, message.SerializeToString(), *raw]


@lru_cache(_MAX_CACHED)
def _response_head(model: str, version: str, *layouts: tuple[str, str, Shape]) -> bytes:
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version)
    for name, datatype, shape in layouts:
        message.outputs.add(name=name, datatype=datatype, shape=shape)
    head: bytes = message.SerializeToString()
    return head


def plain(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a map of one-of messages to plain values, as JSON would have them."""
    require_few(list(islice(parameters, MAX_TENSORS + 1)), "or more parameters")
    kinds = ((key, each, each.WhichOneof("parameter_choice")) for key, each in parameters.items())
    return {key: getattr(each, kind) if kind else None for key, each, kind in kinds}


def _add_shared_input(request: InferRequest, tensor: Any) -> None:
    datatype, shape = checked_datatype(tensor.datatype), checked_shape(tensor.shape)
    if tensor.contents.ListFields():
        raise InvalidRequestError(f"has both contents and a {REGION}, expected only one")
    if datatype == "BYTES":
        request.add_strings(math.prod(shape))
    request.add_shared_input(tensor.name, datatype, shape, plain(tensor.parameters))


def _decode_input(
    request: InferRequest, tensor: Any, raw: bytes | memoryview | None
) -> Steps[Array]:
    datatype, shape = checked_datatype(tensor.datatype), checked_shape(tensor.shape)
    count = math.prod(shape)
    if datatype == "BYTES":
        request.add_strings(count)
    if raw is None:
        flat = yield from _from_contents(tensor.contents, datatype, count)
    elif datatype == "BYTES":
        flat = np.empty(count, dtype=object)
        yield from binary_data.fill_strings(flat, count, memoryview(raw))
    else:
        flat = binary_data.decode(memoryview(raw), datatype, count)
    return flat.reshape(shape)


def _from_contents(contents: Any, datatype: str, count: int) -> Steps[Array]:
    if datatype not in _CONTENTS:
        raise InvalidRequestError(f"{datatype} has no typed contents. Use raw_input_contents")
    field, wide = _CONTENTS[datatype]
    if others := [each.name for each, _ in contents.ListFields() if each.name != field]:
        raise InvalidRequestError(f"has {others[0]}, expected {field} for {datatype}")
    if len(values := getattr(contents, field)) != count:
        raise InvalidRequestError(
            f"input byte size mismatch: {field} has {len(values)} values, expected {count}"
        )
    flat = np.empty(count, DTYPES[datatype])
    if datatype == "BYTES":
        size_bytes = 0
        for index, element in enumerate(values):
            flat[index], size_bytes = element, size_bytes + len(element)
            if size_bytes > STEP_BYTES or (index + 1) % STEP_STRINGS == 0:
                size_bytes = 0
                yield
        return flat
    for start in range(0, count, STEP_NUMBERS):
        if start:
            yield
        part: Array = np.array(values[start : start + STEP_NUMBERS], wide)
        narrow = flat[start : start + STEP_NUMBERS]
        narrow[:] = part
        if part.dtype != flat.dtype and (wrong := np.flatnonzero(narrow != part)).size:
            raise InvalidRequestError(
                f"value {start + wrong[0]} is {part[wrong[0]]}, outside {datatype}"
            )
    return flat

"""The bodies of Triton's `generate` extension: flat JSON, with a key for each tensor."""

import math
from collections.abc import Mapping
from typing import Any

import orjson

from trtserve.errors import InvalidRequestError, TooLargeError, TrtserveError
from trtserve.protocol import json_data, json_text
from trtserve.protocol.json_data import show
from trtserve.protocol.request import InferRequest
from trtserve.protocol.steps import Steps
from trtserve.spec.tensors import DATATYPES, Array, Shape, TensorSpec
from trtserve.spec.views import View

# The body is parsed in one go, on the event loop.
_MAX_VALUES = 1 << 19


def decode_generate(body: json_text.Text, view: View) -> InferRequest:
    """Decodes a request. A key that names no input is a parameter, here or under `parameters`."""
    if len(body) > _MAX_VALUES and sum(map(body.count, b",[{")) > _MAX_VALUES:
        raise TooLargeError(
            f"the body has over {_MAX_VALUES} commas and brackets. Send large tensors to /infer"
        )
    if not isinstance(fields := json_text.parse(body), dict):
        raise InvalidRequestError(f"the body is {show(fields)}, expected a JSON object")
    if "parameters" not in view.inputs:
        if not isinstance(nested := fields.pop("parameters", None) or {}, dict):
            raise InvalidRequestError(f"'parameters' is {show(nested)}, expected an object")
        if twice := fields.keys() & nested.keys():
            raise InvalidRequestError(f"{show(min(twice))} is given under 'parameters' too")
        fields |= nested
    request, parameters = InferRequest({}, {}, size_bytes=len(body)), {}
    for key, value in fields.items():
        if key in view.inputs:
            request.inputs[key] = array = _tensor(view.inputs[key].spec, value)
            request.size_bytes += array.nbytes
        elif key == "id" and isinstance(value, str):
            request.id = parameters[key] = value
        elif isinstance(value, dict | list):
            raise InvalidRequestError(
                f"parameter {show(key)} has invalid type: it is no input of the model, and "
                "expected to be a string, a number, or true or false"
            )
        elif value is not None:
            parameters[key] = value
    request.set_parameters(parameters)
    return request


def encode_generate(
    model: str,
    version: str,
    request: InferRequest,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object] | None,
) -> Steps[bytes]:
    """Encodes a response. An output is a flat list, or a value if it has only one."""
    fields: dict[str, object] = {"id": request.id} if request.id else {}
    fields |= {"model_name": model, "model_version": version}
    fields = fields | {key: x for key, x in (parameters or {}).items() if key not in fields}
    for name, array in outputs.items():
        pieces = []
        try:
            for piece in json_data.encode_pieces(array, DATATYPES[array.dtype]):
                pieces.append(piece)
                if len(pieces) > 1:
                    yield
        except TrtserveError as error:
            raise error.within(f"output '{name}'") from None
        fields[name] = orjson.Fragment(
            b"".join(pieces if array.size == 1 else [b"[", *pieces, b"]"])
        )
    return orjson.dumps(fields)


def _tensor(spec: TensorSpec, value: Any) -> Array:
    values = value if isinstance(value, list) else [value]
    try:
        if any(isinstance(each, list) for each in values):
            raise InvalidRequestError("is a list of lists, expected a value or a flat list")
        shape = _shape(spec, len(values))
        return json_data.decode(values, spec.datatype, len(values)).reshape(shape)
    except TrtserveError as error:
        raise error.within(f"input '{spec.name}'") from None


def _shape(spec: TensorSpec, count: int) -> Shape:
    """Shapes values by Triton's rule: the last open axis takes what the fixed ones leave."""
    shape = spec.wire_shape
    rest, surplus = divmod(count, abs(math.prod(shape)) or 1)
    if surplus or (-1 not in shape and math.prod(shape) != count):
        raise InvalidRequestError(f"has {count} values, which can't fill the shape {shape}")
    last = max((index for index, size in enumerate(shape) if size == -1), default=None)
    return tuple(rest if index == last else abs(size) for index, size in enumerate(shape))

"""Encodes an inference response."""

from collections.abc import Mapping
from typing import Any

import orjson

from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.protocol import binary_data, json_data
from trtserve.protocol.request import InferRequest
from trtserve.protocol.steps import Steps
from trtserve.spec.tensors import DATATYPES, Array

Parts = list[bytes | memoryview]

_GAP = b"\0"  # which no JSON text holds


def encode_response(
    model: str,
    version: str,
    request: InferRequest,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object] | None,
) -> tuple[bytes, int | None]:
    """Encodes a response at once.

    Returns it and, if binary tensors follow the JSON, the JSON's length.
    """
    entries: list[dict[str, Any]] = []
    binary: Parts = []
    for name, array in outputs.items():
        datatype = DATATYPES[array.dtype]
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if request.shared and name in request.shared.outputs:
            pass  # it has been written there
        elif request.outputs.get(name, request.all_binary):
            binary.append(binary_data.encode(array, datatype))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            try:
                entry["data"] = json_data.encode(array, datatype)
            except TrtserveError as error:
                raise error.within(f"output '{name}'") from None
        entries.append(entry)

    text = _text(model, version, request, entries, parameters)
    if b"null" in text:  # cheaper than looking through every array beforehand
        for entry in entries:
            if "data" in entry:
                entry["data"] = json_data.with_nonfinite_tokens(entry["data"])
        text = _text(model, version, request, entries, parameters)
    if not binary or not any(map(len, binary)):
        return text, None
    return b"".join([text, *binary]), len(text)


def encode_in_steps(
    model: str,
    version: str,
    request: InferRequest,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object] | None,
    max_bytes: int,
) -> Steps[tuple[Parts, int | None]]:
    """Encodes a response of any size, in steps. The body is in parts, and numbers aren't copied."""
    entries: list[dict[str, Any]] = []
    lists: list[Parts] = []
    binary: Parts = []
    left_bytes = max_bytes
    for name, array in outputs.items():
        datatype = DATATYPES[array.dtype]
        entries.append({"name": name, "datatype": datatype, "shape": array.shape})
        if request.shared and name in request.shared.outputs:
            continue
        if request.outputs.get(name, request.all_binary):
            binary += (parts := (yield from binary_data.encode_in_steps(array, datatype)))
            entries[-1]["parameters"] = {"binary_data_size": sum(map(len, parts))}
        else:
            lists.append(parts := (yield from _list_in_steps(name, array, left_bytes)))
            entries[-1]["data"] = orjson.Fragment(b"[" + _GAP + b"]")
        if (left_bytes := left_bytes - sum(map(len, parts))) < 0:
            raise InvalidRequestError.of_outputs(max_bytes)

    first, *rest = _text(model, version, request, entries, parameters).split(_GAP)
    text: Parts = [first]
    for parts, after in zip(lists, rest, strict=True):
        text += [*parts, after]
    return text + binary, sum(map(len, text)) if any(map(len, binary)) else None


def _list_in_steps(name: str, array: Array, max_bytes: int) -> Steps[Parts]:
    """Encodes an output's `data` list, and stops early once it has passed the limit."""
    parts: Parts = []
    try:
        for piece in json_data.encode_pieces(array, DATATYPES[array.dtype]):
            parts.append(piece)
            if (max_bytes := max_bytes - len(piece)) < 0:
                break
            yield
    except TrtserveError as error:
        raise error.within(f"output '{name}'") from None
    return parts


def _text(
    model: str,
    version: str,
    request: InferRequest,
    entries: list[dict[str, Any]],
    parameters: Mapping[str, object] | None,
) -> bytes:
    document: dict[str, Any] = {"model_name": model, "model_version": version}
    if request.id:
        document["id"] = request.id
    if parameters:
        document["parameters"] = parameters
    document["outputs"] = entries
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)

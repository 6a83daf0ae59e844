"""Encodes an inference response."""

from collections.abc import Mapping
from typing import Any

import orjson

from trtserve.errors import TrtserveError
from trtserve.protocol import binary_data, json_data
from trtserve.protocol.request import InferRequest
from trtserve.tensors import DATATYPES, Array


def encode_response(
    model: str,
    version: str,
    request: InferRequest,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object] | None,
) -> tuple[bytes, int | None]:
    """Returns the body and, if binary tensors follow the JSON, the JSON's length."""
    entries: list[dict[str, Any]] = []
    binary: list[bytes | memoryview] = []
    for name in request.outputs or outputs:
        if (array := outputs.get(name)) is None:
            continue  # an optional output that this run left empty
        datatype = DATATYPES[array.dtype]
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if request.outputs.get(name, request.all_binary):
            binary.append(binary_data.encode(array, datatype))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            try:
                entry["data"] = json_data.encode(array, datatype)
            except TrtserveError as error:
                raise error.within(f"output '{name}'") from None
        entries.append(entry)

    document: dict[str, Any] = {"model_name": model, "model_version": version}
    if request.id:
        document["id"] = request.id
    if parameters:
        document["parameters"] = parameters
    document["outputs"] = entries

    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # cheaper than looking through every array beforehand
        for entry in entries:
            if "data" in entry:
                entry["data"] = json_data.with_nonfinite_tokens(entry["data"])
        text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if not binary or not any(map(len, binary)):
        return text, None
    return b"".join([text, *binary]), len(text)

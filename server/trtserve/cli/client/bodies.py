"""The caller's side of the wire format: it encodes requests, and decodes responses."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import orjson

from trtserve.cli.endpoint import Answer, Json
from trtserve.errors import ConfigError, InvalidRequestError, TrtserveError
from trtserve.protocol import binary_data, json_data, json_text
from trtserve.protocol.request import HEADER_LENGTH
from trtserve.spec.tensors import DATATYPES, Array


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str]


def encode_request(
    inputs: Mapping[str, Array], *, is_binary: bool, timeout_ns: int | None, explain: bool = False
) -> Body:
    entries: list[Json] = []
    binary: list[bytes | memoryview] = []
    for name, array in inputs.items():
        datatype = DATATYPES[array.dtype]
        entries.append({"name": name, "datatype": datatype, "shape": array.shape})
        if is_binary:
            binary.append(binary_data.encode(array, datatype))
            entries[-1]["parameters"] = {"binary_data_size": len(binary[-1])}
            continue
        try:
            entries[-1]["data"] = json_data.with_nonfinite_tokens(json_data.encode(array, datatype))
        except InvalidRequestError:
            raise ConfigError(
                f"input '{name}' holds bytes that aren't UTF-8, which JSON can't carry. Use "
                "--encoding binary"
            ) from None
    wanted = {
        "binary_data_output": is_binary,
        "timeout": (timeout_ns or 0) // 1000,
        "explain": explain,
    }
    document: Json = {"inputs": entries}
    if parameters := {key: value for key, value in wanted.items() if value}:
        document["parameters"] = parameters
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if not is_binary:
        return Body(text, {"Content-Type": "application/json"})
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return Body(b"".join([text, *binary]), headers)


def decode_response(answer: Answer) -> Json:
    """As the server would have written it in JSON: each output has a flat list of `data`."""
    try:
        offset = int(answer.headers.get(HEADER_LENGTH) or len(answer.body))
        response: Json = json_text.parse(answer.body[:offset], "it")
        for output in response["outputs"]:
            _, datatype, shape = (output[key] for key in ("name", "datatype", "shape"))
            size_bytes = (output.get("parameters") or {}).pop("binary_data_size", None)
            if size_bytes is None:
                output["data"] = np.array(output["data"], object).ravel().tolist()
                continue
            content = memoryview(answer.body)[offset : offset + size_bytes]
            offset += size_bytes
            output["data"] = _values(binary_data.decode(content, datatype, math.prod(shape)))
            if not output["parameters"]:
                del output["parameters"]
    except (KeyError, TypeError, ValueError, AttributeError, InvalidRequestError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TrtserveError(f"the answer is not an inference response: {cause}") from None
    return response


def _values(flat: Array) -> list[object]:
    if (datatype := DATATYPES[flat.dtype]) == "BYTES":
        return [each.decode(errors="backslashreplace") for each in flat]
    # Through text, for the shortest digits of each float: tolist() would give those of an FP64.
    encoded = json_data.with_nonfinite_tokens(json_data.encode(flat.copy(), datatype))
    return list(json_text.parse(orjson.dumps(encoded, option=orjson.OPT_SERIALIZE_NUMPY)))

"""Requests and answers as bytes: `json`, `binary` (Triton's extension), or `raw` with no header."""

import json

import numpy as np

from benchmarks.common.throughput import JSON_HEADERS

DATATYPES = {"float32": "FP32", "int64": "INT64"}
HEADER_LENGTH = "inference-header-content-length"
TOLERANCE = 1e-4


def encode(arrays, encoding):
    """Returns the headers and the body."""
    tensors = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        | (
            {"data": array.ravel().tolist()}
            if encoding == "json"
            else {"parameters": {"binary_data_size": array.nbytes}}
        )
        for name, array in arrays.items()
    ]
    if encoding == "json":
        return JSON_HEADERS, _compact({"inputs": tensors})
    headers = {"Content-Type": "application/octet-stream"}
    data = b"".join(array.tobytes() for array in arrays.values())
    if encoding == "raw":
        return headers, data
    head = _compact({"inputs": tensors, "parameters": {"binary_data_output": True}})
    return headers | {HEADER_LENGTH: str(len(head))}, head + data


def is_right(headers, body, encoding, expected):
    if encoding == "json":
        values = np.ravel(json.loads(body)["outputs"][0]["data"])
    else:
        start = int(headers[HEADER_LENGTH]) if encoding == "binary" else 0
        values = np.frombuffer(body[start:], np.float32)
    return values.size == expected.size and np.allclose(values, expected.ravel(), 0, TOLERANCE)


def _compact(document):
    return json.dumps(document, separators=(",", ":")).encode()

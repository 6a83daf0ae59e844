"""Remembers the JSON of binary requests. Most clients send the same one before every tensor."""

from dataclasses import fields as fields_of
from typing import Any, NamedTuple

import numpy as np

from trtserve.protocol.json_text import Text
from trtserve.protocol.request import InferRequest
from trtserve.spec.tensors import Shape

_MAX_HEADS = 256
_MAX_HEAD_BYTES = 2048


class _Layout(NamedTuple):
    body_bytes: int
    tensors: list[tuple[str, Shape, np.dtype[Any], int]]  # each with its offset in the body
    fields: tuple[Any, ...]  # the request's, after its inputs


class KnownHeads:
    """Decodes binary requests whose JSON it has seen before, for one thread.

    `header_length` is as for `decode_request`.
    """

    def __init__(self) -> None:
        self._layouts: dict[tuple[bytes, bytes], _Layout] = {}

    def decode(self, body: Text, header_length: bytes) -> InferRequest | None:
        """Decodes a body, or returns None unless this JSON and size have been seen before."""
        layout = self._layouts.get(_key(body, header_length))
        if layout is None or layout.body_bytes != len(body):
            return None
        inputs = {}
        for name, shape, dtype, offset in layout.tensors:
            inputs[name] = np.ndarray(shape, dtype, body, offset)
        return InferRequest(inputs, *layout.fields)

    def remember(self, body: Text, header_length: bytes | None, request: InferRequest) -> None:
        """Remembers a request's JSON, if its inputs are binary and any bytes are valid there."""
        if header_length is None or request.id or request.shared:
            return
        key, offset, tensors = _key(body, header_length), int(header_length), []
        if not key[1] or offset + request.size_bytes != len(body):
            return
        for name, array in request.inputs.items():
            if array.dtype.kind in "bO":
                return
            tensors.append((name, array.shape, array.dtype, offset))
            offset += array.nbytes
        if len(self._layouts) >= _MAX_HEADS:
            del self._layouts[next(iter(self._layouts))]
        fields = tuple(getattr(request, each.name) for each in fields_of(request)[1:])
        self._layouts[key] = _Layout(len(body), tensors, fields)


def _key(body: Text, header_length: bytes) -> tuple[bytes, bytes]:
    """Returns the header and the JSON, which is left empty unless it is short."""
    is_short = len(header_length) <= 4 and header_length.isdigit()
    size_bytes = int(header_length) if is_short else 0
    return header_length, bytes(body[:size_bytes]) if size_bytes <= _MAX_HEAD_BYTES else b""

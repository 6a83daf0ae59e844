"""Arrays to and from ONNX Runtime's values. The caller releases every value."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from itertools import chain, pairwise

import numpy as np

from trtserve.backends.onnx_file import ELEMENT_TYPES
from trtserve.backends.onnxruntime.c_api import Api, pointer_from
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.errors import InvalidRequestError
from trtserve.tensors import DTYPES, Array, Shape, TensorSpec

# ctypes.memmove, but keeping the GIL.
_copy = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)(
    ctypes.cast(ctypes.memmove, c_void_p).value or 0
)
_LONG_COPY_BYTES = 1 << 20  # from here on, holding the GIL would hold up the event loop


def tensor_at(env: Environment, address: int, size_bytes: int, datatype: str, shape: Shape) -> int:
    """A tensor over memory that the caller keeps."""
    return pointer_from(
        env.api.create_tensor_with_data,
        env.memory_info,
        address,
        size_bytes,
        (c_int64 * len(shape))(*shape),
        len(shape),
        ELEMENT_TYPES[datatype],
    )


def write(mapping: mmap.mmap, address: int, part: Array) -> int:
    """At its position, as `mapping.write` does. `address` is the mapping's."""
    if (size_bytes := part.nbytes) < _LONG_COPY_BYTES:
        return mapping.write(part)  # type: ignore[arg-type]
    start = mapping.tell()
    mapping.seek(start + size_bytes)  # which checks the bound
    ctypes.memmove(address + start, part.ctypes.data, size_bytes)
    return size_bytes


def string_tensor(env: Environment, shape: Shape, parts: Sequence[Array]) -> int:
    api, dims = env.api, (c_int64 * len(shape))(*shape)
    value = pointer_from(
        api.create_tensor, env.default_allocator, dims, len(shape), ELEMENT_TYPES["BYTES"]
    )
    # Filled by length, since the calls that take C strings would stop at a zero byte.
    for index, element in enumerate(chain.from_iterable(part.flat for part in parts)):
        address = pointer_from(api.resize_string_element, value, index, len(element))
        _copy(address, element, len(element))
    return value


def copy_out(
    api: Api, value: int | None, spec: TensorSpec, max_bytes: int | None, request_count: int
) -> Array | None:
    """None for an optional output that the run left empty."""
    if spec.optional:
        present = c_int()
        api.has_value(value, byref(present))
        if not present.value:
            return None
    shape, dtype = _shape(api, value), DTYPES[spec.datatype]
    if max_bytes and math.prod(shape) * dtype.itemsize > max_bytes * request_count:
        raise InvalidRequestError.of_outputs(max_bytes)
    try:
        array = np.empty(shape, dtype)
    except ValueError as error:
        raise InvalidRequestError(
            f"output '{spec.name}' has a shape that can't be sent: {error}"
        ) from None
    if array.size and spec.datatype == "BYTES":
        array.reshape(-1)[:] = _strings(api, value, array.size)
    elif array.size:
        copy = _copy if array.nbytes < _LONG_COPY_BYTES else ctypes.memmove
        copy(array.ctypes.data, pointer_from(api.get_tensor_data, value), array.nbytes)
    return array


def _shape(api: Api, value: int | None) -> Shape:
    info = pointer_from(api.get_type_and_shape, value)
    rank = c_size_t()
    api.get_dimensions_count(info, byref(rank))
    dims = (c_int64 * rank.value)()
    api.get_dimensions(info, dims, rank)
    api.release_type_and_shape(info)
    return tuple(dims)


def _strings(api: Api, value: int | None, count: int) -> list[bytes]:
    total = c_size_t()
    api.get_string_data_length(value, byref(total))
    buffer, offsets = ctypes.create_string_buffer(total.value), (c_size_t * count)()
    api.get_string_content(value, buffer, total, offsets, count)
    content = buffer.raw
    return [content[start:end] for start, end in pairwise([*offsets, total.value])]

"""Arrays to and from ONNX Runtime's values. The caller releases every value."""

import ctypes
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from ctypes import Array as CArray
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from trtserve.backends.onnx.file import ELEMENT_TYPES
from trtserve.backends.onnxruntime.c_api import Api, pointer_from
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.errors import InvalidRequestError
from trtserve.spec.tensors import DTYPES, Array, InputShapes, Shape, TensorSpec

# ctypes.memmove, but keeping the GIL.
_copy = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)(
    ctypes.cast(ctypes.memmove, c_void_p).value or 0
)
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_LONG_COPY_BYTES = 1 << 20  # from here on, holding the GIL would hold up the event loop

_ALIGNMENT_BYTES = 64
_MALLOC_ALIGNMENT_BYTES = 16  # of the arrays that ONNX Runtime's own Python API lends it

_MAX_REMEMBERED_SHAPES = 4096


class Form(NamedTuple):
    """A tensor's shape and type, as the C API takes them."""

    dims: "ctypes.Array[c_int64]"
    rank: int
    element_type: int
    size_bytes: int  # 0 for strings, which ONNX Runtime keeps on the heap
    is_text: bool


def form_of(datatype: str, shape: Shape) -> Form:
    is_text, dims = datatype == "BYTES", (c_int64 * len(shape))(*shape)
    size_bytes = 0 if is_text else math.prod(shape) * DTYPES[datatype].itemsize
    return Form(dims, len(shape), ELEMENT_TYPES[datatype], size_bytes, is_text)


def tensor_at(env: Environment, address: int, form: Form) -> int | None:
    """Creates a tensor over memory that the caller keeps."""
    (dims, rank, element_type, size_bytes, _), value = form, c_void_p()
    env.api.create_tensor_with_data(
        env.memory_info, address, size_bytes, dims, rank, element_type, byref(value)
    )
    return value.value


def write(mapping: mmap.mmap, address: int, parts: Sequence[Array], size_bytes: int) -> None:
    """Copies arrays into a mapping, at its position. `address` is where the mapping starts."""
    for part in parts:
        if size_bytes < _LONG_COPY_BYTES or part.nbytes < _LONG_COPY_BYTES:
            mapping.write(part)  # type: ignore[arg-type]
        else:
            start = mapping.tell()
            mapping.seek(start + part.nbytes)  # which checks the bound
            ctypes.memmove(address + start, part.ctypes.data, part.nbytes)


def string_tensor(env: Environment, form: Form, parts: Sequence[Array]) -> int:
    api = env.api
    value = pointer_from(
        api.create_tensor, env.default_allocator, form.dims, form.rank, form.element_type
    )
    # Filled by length, since the calls that take C strings would stop at a zero byte.
    for index, element in enumerate(chain.from_iterable(part.flat for part in parts)):
        address = pointer_from(api.resize_string_element, value, index, len(element))
        _copy(address, element, len(element))
    return value


def copy_out(
    api: Api, value: int | None, spec: TensorSpec, max_bytes: int | None, request_count: int
) -> Array | None:
    """Copies an output into a new array. Returns None for an optional one that was left empty."""
    if spec.optional:
        present = c_int()
        api.has_value(value, byref(present))
        if not present.value:
            return None
    shape, dtype = _shape(api, value), DTYPES[spec.datatype]
    size_bytes = math.prod(shape) * dtype.itemsize
    if max_bytes and size_bytes > max_bytes * request_count:
        raise InvalidRequestError.of_outputs(max_bytes)
    try:
        array = np.empty(shape, dtype)
    except ValueError as error:
        raise InvalidRequestError(
            f"output '{spec.name}' has a shape that can't be sent: {error}"
        ) from None
    if size_bytes and spec.datatype == "BYTES":
        array.reshape(-1)[:] = _strings(api, value, array.size)
    elif size_bytes:
        api.get_tensor_data(value, byref(source := c_void_p()))
        copy = _copy if size_bytes < _LONG_COPY_BYTES else ctypes.memmove
        # `array.ctypes` is several times slower, but the only way to a type that NumPy lacks.
        target = array.ctypes.data if spec.datatype == "BF16" else byref(_first_byte(array))
        copy(target, source, size_bytes)
    return array


def _shape(api: Api, value: int | None) -> Shape:
    info, rank = c_void_p(), c_size_t()
    api.get_type_and_shape(value, byref(info))
    api.get_dimensions_count(info, byref(rank))
    dims = (c_int64 * rank.value)()
    api.get_dimensions(info, dims, rank)
    api.release_type_and_shape(info.value)
    return tuple(dims[:])


def _strings(api: Api, value: int | None, count: int) -> list[bytes]:
    total = c_size_t()
    api.get_string_data_length(value, byref(total))
    buffer, offsets = ctypes.create_string_buffer(total.value), (c_size_t * count)()
    api.get_string_content(value, buffer, total, offsets, count)
    content = buffer.raw
    return [content[start:end] for start, end in pairwise([*offsets, total.value])]


class Layout(NamedTuple):
    names: "CArray[c_char_p]"
    places: list[tuple[str, int, Form]]  # each input's name and offset
    io_bytes: int
    has_text: bool


def lay_out(specs: Mapping[str, TensorSpec], shapes: InputShapes) -> Layout:
    places, offset = [], 0
    for name, sizes in shapes:
        form = form_of(specs[name].datatype, specs[name].shape_of(sizes))
        places.append((name, offset, form))
        offset += -(-form.size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    has_text = any(form.is_text for _, _, form in places)
    return Layout(c_strings([name for name, _ in shapes]), places, offset, has_text)


def c_strings(names: list[str]) -> "CArray[c_char_p]":
    return (c_char_p * len(names))(*map(str.encode, names))


def _lendable(layout: Layout, parts: Mapping[str, Sequence[Array]]) -> dict[str, int]:
    """Returns the addresses of the inputs that needn't be copied. A run never writes to one."""
    addresses = {}
    for name, _, form in layout.places:
        first = parts[name][0]
        is_whole = first.nbytes == form.size_bytes >= _LONG_COPY_BYTES and first.flags.c_contiguous
        if is_whole and not first.ctypes.data % _MALLOC_ALIGNMENT_BYTES:
            addresses[name] = first.ctypes.data
    return addresses


class Inputs:
    """A context's input values, which point into the I/O block.

    They are kept for its next run, which mostly has the same shapes.
    """

    def __init__(self, env: Environment) -> None:
        self.values: CArray[c_void_p] = (c_void_p * 0)()
        self.is_lent = False  # some point into a request's own arrays
        self._env = env
        self._layout: Layout | None = None
        self._address = 0

    def gather(
        self, layout: Layout, parts: Mapping[str, Sequence[Array]], block: mmap.mmap, address: int
    ) -> None:
        """Copies a run's inputs into the block, and points the values at them.

        One large array that is a whole input is used where it lies. Values also hold their own
        copy of text. After a run with either, call `release`.
        """
        lent = _lendable(layout, parts) if layout.io_bytes >= _LONG_COPY_BYTES else {}
        if lent or layout is not self._layout or address != self._address:
            self.release()
            self.values, self.is_lent = (c_void_p * len(layout.places))(), bool(lent)
            for index, (name, offset, form) in enumerate(layout.places):
                self.values[index] = (
                    string_tensor(self._env, form, parts[name])
                    if form.is_text
                    else tensor_at(self._env, lent.get(name, address + offset), form)
                )
            self._layout, self._address = layout, address
        for name, offset, form in layout.places:
            if not (form.is_text or name in lent):
                block.seek(offset)
                write(block, address, parts[name], form.size_bytes)

    def release(self) -> None:
        held, self.values, self._layout = self.values, (c_void_p * 0)(), None
        self.is_lent = False
        for value in held:
            self._env.api.release_value(value)


class OutputArrays:
    """Makes arrays for a run to write its outputs into, sized by an earlier run of those shapes.

    All streams use it. A lost update only costs a plain run.
    """

    def __init__(self, outputs: Sequence[TensorSpec], *, is_on: bool) -> None:
        self._specs = [spec for spec in outputs if spec.datatype != "BYTES" and not spec.optional]
        self._shapes: dict[InputShapes, list[Shape]] = {}
        self.is_on = is_on

    def make(self, shapes: InputShapes) -> dict[str, Array]:
        if not self.is_on or (known := self._shapes.get(shapes)) is None:
            return {}
        pairs = zip(self._specs, known, strict=True)
        return {spec.name: np.empty(shape, DTYPES[spec.datatype]) for spec, shape in pairs}

    def remember(self, shapes: InputShapes, outputs: Mapping[str, Array]) -> None:
        if len(self._shapes) >= _MAX_REMEMBERED_SHAPES:
            self._shapes.clear()
        self._shapes[shapes] = [outputs[spec.name].shape for spec in self._specs]

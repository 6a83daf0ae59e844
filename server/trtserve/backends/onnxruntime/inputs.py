"""A run's inputs as ONNX Runtime's values, which point into the I/O block."""

import mmap
from collections.abc import Mapping, Sequence
from ctypes import Array as CArray
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

from trtserve.backends.onnxruntime import values
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.spec.tensors import Array, InputShapes, TensorSpec

_ALIGNMENT_BYTES = 64


class Layout(NamedTuple):
    names: "CArray[c_char_p]"
    places: list[tuple[str, int, values.Form]]  # each input's name and offset
    io_bytes: int
    has_text: bool


def lay_out(specs: Mapping[str, TensorSpec], shapes: InputShapes) -> Layout:
    places, offset = [], 0
    for name, sizes in shapes:
        form = values.form_of(specs[name].datatype, specs[name].shape_of(sizes))
        places.append((name, offset, form))
        offset += -(-form.size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    has_text = any(form.is_text for _, _, form in places)
    return Layout(c_strings([name for name, _ in shapes]), places, offset, has_text)


def c_strings(names: list[str]) -> "CArray[c_char_p]":
    return (c_char_p * len(names))(*map(str.encode, names))


class Inputs:
    """One context's. They are kept for its next run, which mostly has the same ones."""

    def __init__(self, env: Environment) -> None:
        self.values: CArray[c_void_p] = (c_void_p * 0)()
        self._env = env
        self._layout: Layout | None = None
        self._address = 0

    def gather(
        self, layout: Layout, parts: Mapping[str, Sequence[Array]], block: mmap.mmap, address: int
    ) -> None:
        """With text, which the values hold themselves, release them after the run."""
        if layout is not self._layout or address != self._address:
            self.release()
            self.values = (c_void_p * len(layout.places))()
            for index, (name, offset, form) in enumerate(layout.places):
                self.values[index] = (
                    values.string_tensor(self._env, form, parts[name])
                    if form.is_text
                    else values.tensor_at(self._env, address + offset, form)
                )
            self._layout, self._address = layout, address
        for name, offset, form in layout.places:
            if not form.is_text:
                block.seek(offset)
                values.write(block, address, parts[name], form.size_bytes)

    def release(self) -> None:
        held, self.values, self._layout = self.values, (c_void_p * 0)(), None
        for value in held:
            self._env.api.release_value(value)

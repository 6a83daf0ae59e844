"""Arrays for a run to write its outputs into, sized by an earlier run of the same input shapes."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtserve.spec.tensors import DTYPES, Array, InputShapes, Shape, TensorSpec

_MAX_REMEMBERED_SHAPES = 4096


class OutputArrays:
    """All streams use it. A lost update only costs a plain run."""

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

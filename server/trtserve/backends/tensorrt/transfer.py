"""The steps of a run on its stream: one copy in, the work, one copy out, and the waiting."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Self

import numpy as np

from trtserve.backends.tensorrt.cuda import Stream
from trtserve.backends.tensorrt.layout import Layout, Place
from trtserve.spec.tensors import DTYPES, Array

# Its bytes all differ, so no constant of a narrow type looks like it. A shorter output than one
# whole mark might match by chance.
_MARK = np.frombuffer(bytes.fromhex("a73cd95e81f26bc4"), np.uint8)
# NumPy lets go of the GIL for a copy of over 500 elements, and getting it back from a busy thread
# takes far longer than a small copy does. So a tensor up to this size is copied as plain bytes.
_MAX_BYTES_UNDER_GIL = 128 << 10


class Transfer:
    """For one run. Leaving it waits, even after a failure: the blocks go to another run next."""

    def __init__(self, stream: Stream, block_address: int, *, is_stepwise: bool) -> None:
        self._stream = stream
        self._block_address = block_address
        self._is_stepwise = is_stepwise
        self._action = "copying the inputs to the GPU" if is_stepwise else "waiting for a run"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stream.wait(self._action)

    def begin_step(self, action: str) -> None:
        """If stepwise, it waits for the step before, whose name a failure then carries."""
        if self._is_stepwise:
            self._stream.wait(self._action)
            self._action = action

    def send(self, layout: Layout, parts: Mapping[str, Sequence[Array]], marks_end: int) -> None:
        """The inputs, and then marks where the outputs will be, as far as that offset."""
        self._stream.grow_staging(max(layout.io_bytes, marks_end))
        staging = self._stream.staging
        for place in layout.inputs:
            gather(staging, place, parts[place.spec.name])
        if marks_end > layout.outputs_start:
            staging[layout.outputs_start : marks_end] = _marks(layout.outputs_start, marks_end)
        self._stream.upload(self._block_address, 0, max(layout.outputs_start, marks_end))

    def fetch(
        self, layout: Layout, late: Sequence[Place], late_end: int, wanted: Collection[str]
    ) -> None:
        """Those outputs, or else all, come to the same places in the staging buffer."""
        self.begin_step("copying the outputs from the GPU")
        self._stream.grow_staging(late_end)
        if wanted:
            for is_wanted, group in groupby(layout.outputs, lambda x: x.spec.name in wanted):
                if is_wanted:  # neighbours share a copy
                    places = list(group)
                    self._stream.download(self._block_address, places[0].start, places[-1].end)
        else:
            self._stream.download(self._block_address, layout.outputs_start, layout.late_start)
        for place in late:
            if not wanted or place.spec.name in wanted:
                self._stream.download(self._block_address, place.start, place.end)


def gather(staging: Array, place: Place, parts: Sequence[Array]) -> None:
    start = place.start
    if place.end - start <= _MAX_BYTES_UNDER_GIL:
        staging.data[start : place.end] = b"".join(map(np.ndarray.tobytes, parts))
        return
    for part in parts:
        staging[start : start + part.nbytes] = part.reshape(-1).view(np.uint8)
        start += part.nbytes


def copy_out(staging: Array, place: Place) -> Array:
    spec, shape, start, end = place
    if end - start <= _MAX_BYTES_UNDER_GIL:
        return np.ndarray(shape, DTYPES[spec.datatype], bytearray(staging.data[start:end]))
    return staging[start:end].copy().view(DTYPES[spec.datatype]).reshape(shape)


def still_marked(staging: Array, places: Iterable[Place]) -> tuple[str, ...]:
    return tuple(
        place.spec.name
        for place in places
        if place.end - place.start >= _MARK.size
        and np.array_equal(staging[place.start : place.end], _marks(place.start, place.end))
    )


def _marks(start: int, end: int) -> Array:
    repeats = -(-(end - start) // _MARK.size)
    return np.tile(np.roll(_MARK, -start), repeats)[: end - start]

"""A request's JPEG and PNG files: the tensors that they will be, and the threads that make them."""

import asyncio
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.host_limits import HostLimits
from trtserve.protocol.request import InferRequest
from trtserve.tasks.image_structure import essentials
from trtserve.tensors import DTYPES, Array
from trtserve.views import ImageInput, View

MAX_IMAGES = 4096  # in a request. Each adds six parameters to the response.
_MAX_THREADS = 4

Parameters = dict[str, int | float]
# A refusal is returned: the first in order is reported, and no traceback keeps pixels.
_Job = Callable[[], Parameters | InvalidRequestError]


def has_files(request: InferRequest, image_inputs: Collection[str]) -> bool:
    inputs = request.inputs
    return any(name in inputs and inputs[name].dtype.hasobject for name in image_inputs)


def request_of_file(content: bytearray, view: View) -> InferRequest:
    """For a body that is one image."""
    required = [name for name, each in view.inputs.items() if not each.spec.optional]
    names = list(dict.fromkeys([*view.images, *required]))
    if len(names) != 1 or not view.images:
        raise InvalidRequestError(
            "an image can be the whole body only where it is the one input, and the model takes "
            f"{', '.join(map(repr, names))}. Send it as BYTES, beside the others"
        )
    files = np.empty(1, object)
    files[0] = content  # uncopied
    return InferRequest({names[0]: files}, {}, size_bytes=len(content))


class Files:
    """Those of one request. Only the event loop calls it."""

    def __init__(self, inputs: Mapping[str, Array], view: View, max_bytes: int) -> None:
        """It checks all that it can without looking into a file, and allocates nothing."""
        self._targets = view.images
        self._files = {
            name: _checked(name, inputs[name], target)
            for name, target in view.images.items()
            if name in inputs and inputs[name].dtype.hasobject
        }
        # They have the tensors' shapes and types, and no memory.
        self.outlines = {
            name: _outline(len(files), view.images[name]) for name, files in self._files.items()
        }
        self.tensor_bytes = sum(each.nbytes for each in self.outlines.values())
        self._count = count = sum(map(len, self._files.values()))
        if self.tensor_bytes > max_bytes:
            raise TooLargeError(
                f"its {count} image{'s' * (count > 1)} would make {self.tensor_bytes} bytes of "
                f"tensors, which exceeds the maximum allowed, {max_bytes}. Send fewer at once, or "
                "raise --max-request-size"
            )
        if count > MAX_IMAGES:
            raise InvalidRequestError(f"there are {count} images, expected at most {MAX_IMAGES}")

    async def decode(
        self, watch: Callable[[asyncio.Future[Any]], None], require_room: Callable[[], None]
    ) -> tuple[dict[str, Array], Parameters]:
        """A few at a time, so that other requests get their turns and a refusal ends the work.

        `watch` gets each future that is awaited. A thread calls `require_room` before each file.
        """
        if self._count > 1:  # a lone file is checked as it is decoded
            await _run([self._check], watch)
        tensors = {name: np.empty(x.shape, x.dtype) for name, x in self.outlines.items()}
        jobs, parameters = self._jobs(tensors, require_room), {}
        while turn := list(islice(jobs, _threads()[1])):
            parameters.update(await _run(turn, watch))
        return tensors, parameters

    def _check(self) -> Parameters | InvalidRequestError:
        """On a thread. What a file's structure shows is known before any is decoded."""
        for name, files in self._files.items():
            for index, element in enumerate(files):
                try:
                    essentials(element, self._targets[name].max_pixels)
                except InvalidRequestError as error:
                    return _refusal(name, index, error)
        return {}

    def _jobs(
        self, tensors: Mapping[str, Array], require_room: Callable[[], None]
    ) -> Iterator[_Job]:
        for name, files in self._files.items():
            target = self._targets[name]
            for index, row in enumerate(tensors[name].reshape(-1, *target.row_shape)):
                yield functools.partial(
                    _decode, name, index, files[index], row, target, require_room
                )


async def _run(jobs: list[_Job], watch: Callable[[asyncio.Future[Any]], None]) -> Parameters:
    loop, parameters = asyncio.get_running_loop(), {}
    turn = [loop.run_in_executor(_threads()[0], job) for job in jobs]
    watch(results := asyncio.gather(*turn))
    try:
        found = await results
    finally:
        for each in turn:
            each.cancel()
    for result in found:
        if isinstance(result, InvalidRequestError):
            raise result.again()
        parameters.update(result)
    return parameters


def _checked(name: str, files: Array, target: ImageInput) -> Array:
    if files.shape[1:] not in ((), (1,)) or not files.size:
        raise InvalidRequestError(
            f"unexpected shape for input '{name}': got {list(files.shape)}, expected [N] or [N, 1] "
            "for N images, one or more"
        )
    if target.fixed_rows not in (0, files.size):
        raise InvalidRequestError(
            f"input '{name}' takes exactly {target.fixed_rows} "
            f"image{'s' * (target.fixed_rows > 1)} at once, and got {files.size}"
        )
    return files.reshape(-1)


def _outline(count: int, target: ImageInput) -> Array:
    shape = (count, *target.row_shape) if target.has_rows else target.row_shape
    return np.broadcast_to(np.zeros((), DTYPES[target.datatype]), shape)


def _decode(
    name: str,
    index: int,
    element: bytes,
    row: Array,
    target: ImageInput,
    require_room: Callable[[], None],
) -> Parameters | InvalidRequestError:
    from trtserve.tasks.image_decoding import decode_into

    require_room()
    try:
        return decode_into(row, element, target).parameters(f"{name}.{index}")
    except InvalidRequestError as error:
        return _refusal(name, index, error)


def _refusal(name: str, index: int, error: InvalidRequestError) -> InvalidRequestError:
    return InvalidRequestError(f"input '{name}': image {index} {error}")


@functools.cache
def _threads() -> tuple[ThreadPoolExecutor, int]:
    """Their number bounds the decoded pixels that the process holds."""
    count = min(HostLimits().cores(), _MAX_THREADS)
    return ThreadPoolExecutor(count, "images"), count

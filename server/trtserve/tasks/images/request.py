"""A request's pictures: the tensors that they will be, and the threads that make them."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.host_limits import HostLimits
from trtserve.protocol.request import InferRequest
from trtserve.spec.tensors import DTYPES, Array, Shape
from trtserve.spec.views import ImageInput, View
from trtserve.tasks.images.memory import DecodingMemory
from trtserve.tasks.images.placement import Placement, scaled_size
from trtserve.tasks.images.structure import essentials

T = TypeVar("T")

MAX_IMAGES = 4096  # in a request. Each adds six parameters to the response.
_MAX_THREADS = 4

Parameters = dict[str, int | float]
Watch = Callable[[asyncio.Future[Any]], object]  # gets each future that is awaited
# A refusal is returned: the first in order is reported, and no traceback keeps pixels.
_Job = Callable[[], T | InvalidRequestError]


def has_files(request: InferRequest) -> bool:
    """Says whether it may have some, which only the model's view can tell for sure."""
    return any(each.dtype.hasobject for each in request.inputs.values())


def request_of_file(content: bytearray, view: View) -> InferRequest:
    """Returns the request that a body which is one picture stands for."""
    masks = [each.mask.name for each in view.images.values() if each.mask]
    required = [name for name, each in view.inputs.items() if not each.spec.optional]
    names = [name for name in dict.fromkeys([*view.images, *required]) if name not in masks]
    if len(names) != 1 or not view.images:
        raise InvalidRequestError(
            "an image can be the whole body only where it is the one input, and the model takes "
            f"{', '.join(map(repr, names))}. Send it as BYTES, beside the others"
        )
    files = np.empty(1, object)
    files[0] = content  # uncopied
    return InferRequest({names[0]: files}, {}, size_bytes=len(content))


class Files:
    """The pictures of one request. Only the event loop calls it."""

    def __init__(self, inputs: Mapping[str, Array], view: View) -> None:
        self._files = {
            name: _checked(name, inputs[name], target)
            for name, target in view.images.items()
            if name in inputs and inputs[name].dtype.hasobject
        }
        self._targets = {name: view.images[name] for name in self._files}
        self._sent_names = set(inputs)
        self._count = sum(map(len, self._files.values()))

    def __bool__(self) -> bool:
        return bool(self._files)

    async def outline(self, max_bytes: int, watch: Watch) -> dict[str, Array]:
        """Returns arrays with the tensors' shapes and types, and no memory.

        It reads the files' headers only for an input whose size follows its pictures.
        """
        for name, target in self._targets.items():
            if target.framing.size is None:
                self._require_few()
                job = functools.partial(_sized, name, self._files[name], target)
                (self._targets[name],) = await _run([job], watch)
        shapes, count = self._shapes(), self._count
        outlines = {
            name: np.broadcast_to(np.zeros((), DTYPES[datatype]), shape)
            for name, (datatype, shape) in shapes.items()
        }
        if (size_bytes := sum(each.nbytes for each in outlines.values())) > max_bytes:
            raise TooLargeError(
                f"its {count} image{'s' * (count > 1)} would make {size_bytes} bytes of "
                f"tensors, which exceeds the maximum allowed, {max_bytes}. Send fewer at once, or "
                "raise --max-request-size"
            )
        self._require_few()
        return outlines

    async def decode(
        self, memory: DecodingMemory, watch: Watch, require_room: Callable[[], None]
    ) -> tuple[dict[str, Array], Parameters]:
        """Decodes a few at a time, so that other requests get turns and a refusal ends the work.

        It comes after `outline`. A thread calls `require_room` before each file.
        """
        if self._count > 1:  # a lone file is checked as it is decoded
            await _run([self._check], watch)
        tensors = {name: np.empty(x, DTYPES[kind]) for name, (kind, x) in self._shapes().items()}
        jobs, parameters = self._jobs(tensors, memory, require_room), {}
        while turn := list(islice(jobs, _threads()[1])):
            for each in await _run(turn, watch):
                parameters.update(each)
        return tensors, parameters

    def _require_few(self) -> None:
        if self._count > MAX_IMAGES:
            raise InvalidRequestError(
                f"there are {self._count} images, expected at most {MAX_IMAGES}"
            )

    def _shapes(self) -> dict[str, tuple[str, Shape]]:
        """Returns the datatype and shape of each tensor that is to be made."""
        shapes = {}
        for name, target in self._targets.items():
            rows = (len(self._files[name]),) if target.has_rows else ()
            shapes[name] = target.datatype, (*rows, *target.row_shape)
            if (mask := target.mask) and mask.name not in self._sent_names:
                pairs = zip(mask.wire_shape[-2:], (target.height, target.width), strict=True)
                sides = (own if fixed == -1 else fixed for fixed, own in pairs)
                shapes[mask.name] = mask.datatype, (*rows, *sides)
        return shapes

    def _check(self) -> InvalidRequestError | None:
        """Finds what the files' structure shows, before any is decoded. It runs on a thread."""
        for name, files in self._files.items():
            for index, element in enumerate(files):
                try:
                    essentials(element, self._targets[name].max_pixels)
                except InvalidRequestError as error:
                    return _refusal(name, index, error)
        return None

    def _jobs(
        self, tensors: Mapping[str, Array], memory: DecodingMemory, require_room: Callable[[], None]
    ) -> Iterator[_Job[Parameters]]:
        def decode(name: str, index: int, row: Array) -> Parameters | InvalidRequestError:
            from trtserve.tasks.images.decoding import decode_into

            require_room()
            target = self._targets[name]
            try:
                placed = decode_into(row, self._files[name][index], target, memory)
            except InvalidRequestError as error:
                return _refusal(name, index, error)
            if target.mask and (masks := tensors.get(target.mask.name)) is not None:
                _mark(masks[index] if target.has_rows else masks, placed, target)
            return placed.parameters(f"{name}.{index}")

        for name, target in self._targets.items():
            for index, row in enumerate(tensors[name].reshape(-1, *target.row_shape)):
                yield functools.partial(decode, name, index, row)


async def _run(jobs: list[_Job[T]], watch: Watch) -> list[T]:
    loop, results = asyncio.get_running_loop(), []
    turn = [loop.run_in_executor(_threads()[0], job) for job in jobs]
    watch(gathered := asyncio.gather(*turn))
    try:
        found = await gathered
    finally:
        for each in turn:
            each.cancel()
    for result in found:
        if isinstance(result, InvalidRequestError):
            raise result.again()
        results.append(result)
    return results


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


def _sized(name: str, files: Array, target: ImageInput) -> ImageInput | InvalidRequestError:
    """Gives an input the size of its largest pictures, from their headers. It runs on a thread."""
    from trtserve.tasks.images.decoding import upright_size

    sizes = set()
    for index, element in enumerate(files):
        try:
            sizes.add(scaled_size(*upright_size(element, target.max_pixels), target.framing))
        except InvalidRequestError as error:
            return _refusal(name, index, error)
    if len(sizes) > 1 and not target.framing.pads:
        return InvalidRequestError(
            f"input '{name}': its images are resized to different sizes, and this model takes no "
            "padding. Send each in a request of its own"
        )
    width, height = map(max, zip(*sizes, strict=True))
    return target.sized(height, width)


def _mark(mask: Array, placed: Placement, target: ImageInput) -> None:
    """Sets a mask to 1 where the picture is. One of another size is sampled, as DETR does."""
    down = np.arange(mask.shape[0]) * target.height // mask.shape[0] - placed.top
    across = np.arange(mask.shape[1]) * target.width // mask.shape[1] - placed.left
    mask[:] = np.outer(
        (down >= 0) & (down < placed.scaled_height), (across >= 0) & (across < placed.scaled_width)
    )


def _refusal(name: str, index: int, error: InvalidRequestError) -> InvalidRequestError:
    return InvalidRequestError(f"input '{name}': image {index} {error}")


@functools.cache
def _threads() -> tuple[ThreadPoolExecutor, int]:
    count = min(HostLimits().cores(), _MAX_THREADS)
    return ThreadPoolExecutor(count, "images"), count

"""Takes a request for tensors through the server, over HTTP and gRPC alike. On the event loop."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Protocol, TypeVar

from trtserve.api.chunks import owner_of, report_loss
from trtserve.api.forwarding import add_headers
from trtserve.api.intake import Call
from trtserve.api.shared_copies import read_inputs, write_outputs
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    QueueTimeoutError,
    TrtserveError,
    UnavailableError,
)
from trtserve.memory.host import HostReservation
from trtserve.protocol.classification import classify
from trtserve.protocol.request import InferRequest
from trtserve.protocol.shared_tensors import SharedTensors
from trtserve.protocol.steps import STEP_BYTES, STEP_STRINGS, Steps
from trtserve.spec.messages import MAX_WAIT_NS, Answer, CoreRequest, Extras
from trtserve.spec.sequences import SequenceId
from trtserve.spec.tensors import Array
from trtserve.spec.views import View
from trtserve.tasks.images.request import Files, Parameters, has_files, request_of_file

T_co = TypeVar("T_co", covariant=True)

_CLASSIFIED_ON_THE_LOOP = 1 << 12  # values
_TEXT_FACTOR = 5  # about the most that a value grows by in JSON, or in gRPC's copies of a message
_CLASS_BYTES = 160  # of Python objects, while a class is made into text


# The arguments of a transport's encoder: the model's name and version, the request, the outputs
# that it wants in their order, and the response's parameters.
Result = tuple[str, str, InferRequest, Mapping[str, Array], Mapping[str, object] | None]


class Exchange(Protocol[T_co]):
    """Reads one request and writes its response, in a transport's own format.

    The calls that end in `at_once` spare a small one a coroutine. They give None for any other.
    """

    is_alone: bool  # the server has no other request in hand

    def read_at_once(self) -> InferRequest | None: ...

    async def read(self, call: Call) -> InferRequest: ...

    async def read_image(self, call: Call) -> bytearray | None:
        """Reads the body, if it is declared to be an image. Otherwise nothing is read."""

    async def find_sequence_id(self) -> SequenceId:
        """Returns the id that a request which couldn't be read or decoded names, or zero."""

    def require_admin(self) -> None:
        """Raises unless the caller may load models, which using shared memory takes too."""

    def write_at_once(self, result: Result, size_bytes: int) -> T_co | None: ...

    async def write(self, result: Result, size_bytes: int) -> T_co: ...


async def infer(
    call: Call,
    name: str,
    version: str | None,
    exchange: Exchange[T_co],
    emit: Callable[[T_co | TrtserveError], Awaitable[None]] | None = None,
) -> T_co:
    """Reads a request, has the core run it, and returns the encoded response.

    With `emit`, the model may be decoupled, and that is given each response before its last.
    """
    with call:
        request = placed = None
        try:
            config = call.open(name, version)
            if config.images:
                request = await _read_image(call, exchange)
            request = request or exchange.read_at_once() or await exchange.read(call)
            call.memory.grow(request.size_bytes)
            if request.shared:
                await read_inputs(call, request, exchange.require_admin)
            if config.images and has_files(request):
                placed = await decode_files(call, config, request)

            if call.forwarded:
                add_headers(request, call.forwarded)
            extras = request.extras
            if request.id or emit:
                extras = Extras(request.id, *extras[1:4], emit is not None)
            if extras.correlation_id:
                if call.authorization:
                    extras = extras._replace(owner=owner_of(call.authorization))
                call.sequence = extras
            call.answer = answer = await call.submit(
                CoreRequest(
                    name,
                    request.inputs,
                    version,
                    request.outputs,
                    request.timeout_us * 1000,
                    request.priority,
                    request.size_bytes,
                    exchange.is_alone,
                    extras,
                ),
                emit and partial(_emit_part, call, request, exchange, emit),
            )
            if not (request.outputs or request.explain or answer.view.changes_outputs):
                size_bytes = (
                    0  # most answers are small and need no change, so they skip a coroutine
                )
                for array in answer.outputs.values():
                    size_bytes += sys.maxsize if array.dtype.hasobject else array.nbytes
                result = name, answer.version, request, answer.outputs, answer.parameters or placed
                if size_bytes <= call.intake.max_response_bytes and (
                    response := exchange.write_at_once(result, size_bytes)
                ):
                    return response
            return await _encoded(call, request, answer, exchange, placed)
        except (Exception, asyncio.CancelledError) as error:
            await report_loss(call, name, version, request, exchange.find_sequence_id, error)
            raise


async def _emit_part(
    call: Call,
    request: InferRequest,
    exchange: Exchange[T_co],
    emit: Callable[[T_co | TrtserveError], Awaitable[None]],
    outcome: Answer | TrtserveError,
) -> None:
    if isinstance(outcome, TrtserveError):
        await emit(outcome.of_model(call.name))
        return
    held_bytes = call.memory.size_bytes
    await emit(await _encoded(call, request, outcome, exchange, None))
    call.memory.release(max(call.memory.size_bytes - held_bytes, 0))


async def _encoded(
    call: Call,
    request: InferRequest,
    answer: Answer,
    exchange: Exchange[T_co],
    placed: Parameters | None,
) -> T_co:
    outputs, view, server = answer.outputs, answer.view, call.client.core.config
    if request.outputs or view.changes_outputs:
        outputs = view.outputs_for_client(outputs, request.outputs)
    if request.classes:
        classes_bytes = _classes_bytes(view, outputs, request.classes)
        if classes_bytes > server.max_response_bytes:
            raise InvalidRequestError.of_outputs(server.max_response_bytes)
        _hold_response(call, classes_bytes)
        outputs = await _classified(view, outputs, request.classes)
    size_bytes = 0
    for array in outputs.values():
        size_bytes += array.nbytes
        if array.dtype.hasobject:  # of which those are only the pointers
            size_bytes += await call.intake.pace(_content_bytes(array))
    if size_bytes > server.max_response_bytes:
        raise InvalidRequestError.of_outputs(server.max_response_bytes)
    if request.shared:
        size_bytes -= await _write_shared(call, request.shared, outputs)
    parameters = answer.parameters or placed
    if request.explain:
        parameters = _explain(answer) | {**(parameters or {})}
    result = call.name, answer.version, request, outputs, parameters
    if (response := exchange.write_at_once(result, size_bytes)) is None:
        _hold_response(call, size_bytes + _text_bytes(request, size_bytes, server))
        response = await exchange.write(result, size_bytes)
    return response


async def _write_shared(call: Call, shared: SharedTensors, outputs: Mapping[str, Array]) -> int:
    """Writes the outputs that are wanted in shared memory, and returns their size."""
    wanted = {name: array for name, array in outputs.items() if name in shared.outputs}
    size_bytes = sum(array.nbytes for array in wanted.values())
    for array in wanted.values():
        if array.dtype.hasobject:
            size_bytes += await call.intake.pace(_content_bytes(array))
    if size_bytes > STEP_BYTES:  # they are held while their steps wait
        _hold_response(call, size_bytes)
    await write_outputs(call, shared, wanted, size_bytes)
    return size_bytes


def _hold_response(call: Call, size_bytes: int) -> None:
    """Reserves for a response. A short request can ask for a long one, so this may refuse it."""
    call.memory.grow(size_bytes, call.intake.responding_bytes)


async def _read_image(call: Call, exchange: Exchange[object]) -> InferRequest | None:
    """Reads a body that is one bare file. None for any other, which is left unread."""
    if (content := await exchange.read_image(call)) is None:
        return None
    with HostReservation(call.intake.reading) as memory:
        memory.adopt(len(content))
        return request_of_file(content, await view_of(call))


async def decode_files(call: Call, config: ModelConfig, request: InferRequest) -> Parameters:
    """Replaces a request's files by tensors, within its timeout, which is then what is left."""
    limits_ns = (request.timeout_us * 1000, config.queue.terms(request.priority)[1])
    timeout_ns, started_ns = min(filter(None, limits_ns), default=0), time.monotonic_ns()
    try:
        async with asyncio.timeout(min(timeout_ns, MAX_WAIT_NS) / 1e9 or None):
            parameters = await _decode_images(call, request)
    except TimeoutError:
        raise QueueTimeoutError(
            f"Request timeout expired after {timeout_ns / 1e6:g} ms, before its images were decoded"
        ) from None
    if timeout_ns:
        request.timeout_us = max((started_ns + timeout_ns - time.monotonic_ns()) // 1000, 1)
    return parameters


async def _decode_images(call: Call, request: InferRequest) -> Parameters:
    """Replaces the request's files by tensors. Whatever would refuse those is asked first."""
    core, files = call.client.core, Files(request.inputs, await view_of(call))
    if not files:
        return {}
    outlines = await files.outline(core.config.max_request_bytes, call.watch)
    core.validate(call.name, call.version, request.inputs | outlines, request.outputs)
    tensors_bytes = sum(each.nbytes for each in outlines.values())
    request.size_bytes += tensors_bytes
    require_room = partial(core.require_room, call.name, call.version, request.size_bytes)
    require_room()
    call.memory.grow(tensors_bytes)
    tensors, parameters = await files.decode(call.intake.decoding, call.watch, require_room)
    request.inputs |= tensors
    return parameters


async def view_of(call: Call) -> View:
    try:
        return await call.client.core.view(call.name, call.version)
    except ConfigError as error:  # of a model that loads on demand
        raise UnavailableError(f"'{call.name}' failed to load: {error}") from None


def _text_bytes(request: InferRequest, size_bytes: int, config: ServerConfig) -> int:
    """Estimates what encoding its outputs takes. Those in binary over HTTP aren't copied."""
    if all(request.outputs.values()) if request.outputs else request.all_binary:
        return 0
    return min(size_bytes * _TEXT_FACTOR, config.max_response_bytes)


def _classes_bytes(view: View, outputs: Mapping[str, Array], classes: Mapping[str, int]) -> int:
    """Estimates the memory that the classes which a request asks for take as text."""
    total = 0
    for name, count in classes.items():
        if (array := outputs.get(name)) is not None:
            rows = len(array) if view.max_batch_size and array.ndim else 1
            total += min(rows * count, array.size)
    return total * _CLASS_BYTES


async def _classified(
    view: View, outputs: Mapping[str, Array], classes: Mapping[str, int]
) -> dict[str, Array]:
    by_row = view.max_batch_size > 0

    def classified(name: str, count: int) -> Array:
        array = outputs[name]
        labels = view.outputs[name].labels_for(array.shape[1:] if by_row else array.shape)
        return classify(name, array, count, labels, by_row=by_row)

    def classify_all() -> dict[str, Array]:
        wanted = {name: classified(name, x) for name, x in classes.items() if name in outputs}
        return {**outputs, **wanted}

    if sum(array.size for array in outputs.values()) <= _CLASSIFIED_ON_THE_LOOP:
        return classify_all()
    return await asyncio.to_thread(classify_all)


def _content_bytes(strings: Array) -> Steps[int]:
    size_bytes, flat = 0, strings.reshape(-1)
    for start in range(0, flat.size, STEP_STRINGS):
        if start:
            yield
        size_bytes += sum(map(len, flat[start : start + STEP_STRINGS]))
    return size_bytes


def _explain(answer: Answer) -> dict[str, object]:
    profile = answer.profile
    return {
        **({"profile": profile.name, "strategy": profile.strategy} if profile else {}),
        "batch_rows": answer.batch_rows,
        "queue_us": answer.queue_ns // 1000,
        "compute_us": answer.compute_ns // 1000,
    }

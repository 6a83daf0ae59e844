"""An inference request's way through the server, over HTTP and gRPC alike. On the event loop."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from trtserve.api.image_inference import read_with_images
from trtserve.api.intake import Intake
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.executor.instance import Model
from trtserve.protocol.classification import classify
from trtserve.protocol.request import InferRequest
from trtserve.protocol.steps import STEP_STRINGS, Steps
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry
from trtserve.scheduler.requests import Answer, Request
from trtserve.spec.tensors import Array

logger = logging.getLogger(__name__)

T_co = TypeVar("T_co", covariant=True)

_CLASSIFIED_ON_THE_LOOP = 1 << 12  # values
_LARGE_BYTES = 1 << 17
_TEXT_FACTOR = 5  # about the most that a value grows by in JSON, or in gRPC's copies of a message
_CLASS_BYTES = 160  # of Python objects, while a class is made into text


# The arguments of a transport's encoder: the model's name and version, the request, the outputs
# that it wants in their order, and the response's parameters.
Result = tuple[str, str, InferRequest, Mapping[str, Array], Mapping[str, object] | None]


class Exchange(Protocol[T_co]):
    """One request and its response, as a transport has them.

    The calls that end in `at_once` spare a small one a coroutine. They give None for any other.
    """

    is_alone: bool  # the server has no other request in hand

    def read_at_once(self) -> InferRequest | None: ...

    async def read(self, entry: Entry, version: str | None) -> InferRequest: ...

    async def read_image(self, entry: Entry, version: str | None) -> bytearray | None:
        """The body, if it is declared to be an image. Otherwise nothing is read."""

    def watch(self, reply: asyncio.Future[Any]) -> None:
        """Sees to it that this is cancelled if the caller leaves."""

    def write_at_once(self, result: Result, size_bytes: int) -> T_co | None: ...

    async def write(self, result: Result, size_bytes: int) -> T_co: ...

    def has_expired(self) -> bool:
        """Whether it is the caller's deadline that has cancelled it."""


class Job(Protocol):
    """A call that the server has already let in, and that makes its own requests of the model."""

    started_ns: int

    def start(self, entry: Entry) -> Request:
        """What stands for them all. They are withdrawn when its reply is done."""


async def infer(
    repository: Repository,
    intake: Intake,
    name: str,
    version: str | None,
    exchange: Exchange[T_co],
    job: Job | None = None,
) -> T_co:
    """It raises only TrtserveError, or on being cancelled. Each call counts as one outcome."""
    started_ns, queued, held_bytes = job.started_ns if job else time.monotonic_ns(), None, 0
    stats, is_its_own, pending = repository.unknown_stats, False, intake.pending
    intake.call_count += 1
    try:
        entry = repository.find(name)
        stats = entry.stats[(source := entry.source(version)).version]
        if intake.refusal and not job:
            raise intake.refusal.again()
        entry.require_available(version)
        is_its_own = True
        if source.config.images:
            request, placed = await read_with_images(repository, intake, entry, version, exchange)
        else:
            request, placed = exchange.read_at_once() or await exchange.read(entry, version), None
            pending.require(request.size_bytes)
        if intake.is_given_up and intake.refusal:
            raise intake.refusal.again()

        timeout_ns, held_bytes = request.timeout_us * 1000, request.size_bytes
        pending.held_bytes += held_bytes
        if held_bytes > _LARGE_BYTES:
            intake.large_count += 1
        queued = (
            job.start(entry)
            if job
            else repository.infer(
                entry,
                request.inputs,
                version,
                request.outputs,
                timeout_ns,
                request.priority,
                held_bytes,
                exchange.is_alone,
            )
        )
        intake.replies.add(queued.reply)
        exchange.watch(queued.reply)
        answer = await queued.reply

        model, outputs = queued.model, answer.outputs
        assert model is not None
        if request.outputs or model.view.changes_outputs:
            outputs = model.view.outputs_for_client(outputs, request.outputs)
        if request.classes:
            classes_bytes = _classes_bytes(model, outputs, request.classes)
            if classes_bytes > repository.config.max_response_bytes:
                raise InvalidRequestError.of_outputs(repository.config.max_response_bytes)
            intake.hold_response(classes_bytes, held_bytes)
            held_bytes += classes_bytes
            outputs = await _classified(model, outputs, request.classes)
        size_bytes = 0
        for array in outputs.values():
            size_bytes += array.nbytes
            if array.dtype.hasobject:  # of which those are only the pointers
                size_bytes += await intake.pace(_content_bytes(array))
        if size_bytes > repository.config.max_response_bytes:
            raise InvalidRequestError.of_outputs(repository.config.max_response_bytes)
        parameters = _explain(answer) | (placed or {}) if request.explain else placed
        result = model.name, model.version, request, outputs, parameters
        if (response := exchange.write_at_once(result, size_bytes)) is None:
            response_bytes = size_bytes + _text_bytes(request, size_bytes, repository.config)
            intake.hold_response(response_bytes, held_bytes)
            held_bytes += response_bytes
            response = await exchange.write(result, size_bytes)
    except asyncio.CancelledError:
        if queued:
            entry.abandon(queued)
        outcome = "timeout" if exchange.has_expired() else "cancelled"
        stats.record_failure(outcome, time.monotonic_ns() - started_ns, was_queued=bool(queued))
        raise
    except TrtserveError as error:
        if queued and intake.is_given_up:
            entry.abandon(queued)
        failure = error.within(f"model '{name}'") if is_its_own else error.again()
    except Exception:
        logger.exception("model %r: a request failed", name)
        failure = TrtserveError("the request failed; the server's log has the cause")
    else:
        request_ns = time.monotonic_ns() - started_ns
        model.stats.record_success(request_ns, answer.queue_ns, answer.compute_ns)
        return response
    finally:
        intake.call_count -= 1
        pending.held_bytes -= held_bytes
        if queued:
            intake.replies.discard(queued.reply)
    stats.record_failure(failure.outcome, time.monotonic_ns() - started_ns, was_queued=bool(queued))
    # A failed reply refers to this frame, whose tensors would wait for the cycle collector.
    request = queued = None  # type: ignore[assignment]
    raise failure.again()


def _text_bytes(request: InferRequest, size_bytes: int, config: ServerConfig) -> int:
    """Estimates what encoding its outputs takes. Those in binary over HTTP aren't copied."""
    if all(request.outputs.values()) if request.outputs else request.all_binary:
        return 0
    return min(size_bytes * _TEXT_FACTOR, config.max_response_bytes)


def _classes_bytes(model: Model, outputs: Mapping[str, Array], classes: Mapping[str, int]) -> int:
    """Estimates the memory that the classes which a request asks for take as text."""
    total = 0
    for name, count in classes.items():
        if (array := outputs.get(name)) is not None:
            rows = len(array) if model.view.max_batch_size and array.ndim else 1
            total += min(rows * count, array.size)
    return total * _CLASS_BYTES


async def _classified(
    model: Model, outputs: Mapping[str, Array], classes: Mapping[str, int]
) -> dict[str, Array]:
    view, by_row = model.view, model.view.max_batch_size > 0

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
    return {
        "profile": answer.profile.name,
        "strategy": answer.profile.strategy,
        "batch_rows": answer.batch_rows,
        "queue_us": answer.queue_ns // 1000,
        "compute_us": answer.compute_ns // 1000,
    }

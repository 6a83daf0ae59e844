"""An inference request's way through the server, over HTTP and gRPC alike. On the event loop."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Protocol, TypeVar

from trtserve.errors import TrtserveError
from trtserve.protocol.classification import classify
from trtserve.protocol.request import InferRequest
from trtserve.repository.entry import Entry
from trtserve.repository.repository import Repository
from trtserve.scheduling.model import Model
from trtserve.scheduling.queue import Answer
from trtserve.tensors import Array

logger = logging.getLogger(__name__)

T_co = TypeVar("T_co", covariant=True)


class Exchange(Protocol[T_co]):
    """One request and its response, as a transport has them."""

    async def read(self, entry: Entry, version: str | None) -> InferRequest: ...

    def write(
        self,
        model: Model,
        request: InferRequest,
        outputs: Mapping[str, Array],
        parameters: Mapping[str, object] | None,
    ) -> T_co: ...

    def has_expired(self) -> bool:
        """Whether it is the caller's deadline that has cancelled it."""


async def infer(
    repository: Repository, name: str, version: str | None, exchange: Exchange[T_co]
) -> T_co:
    """It raises only TrtserveError, or on being cancelled. Each call counts as one outcome."""
    started_ns, queued = time.monotonic_ns(), None
    stats, is_its_own = repository.unknown_stats, False
    try:
        entry = repository.find(name)
        stats = entry.stats[entry.source(version).version]
        entry.require_available(version)
        is_its_own = True
        request = await exchange.read(entry, version)
        queued = repository.infer(
            entry,
            request.inputs,
            version,
            request.outputs,
            request.timeout_us * 1000,
            request.priority,
        )
        answer = await queued.reply
        model, outputs = queued.model, answer.outputs
        assert model is not None
        if model.view.changes_outputs:
            outputs = model.view.outputs_for_client(outputs, request.outputs)
        if request.classes:
            outputs = _classified(model, outputs, request.classes)
        response = exchange.write(
            model, request, outputs, _explain(answer) if request.explain else None
        )
    except asyncio.CancelledError:
        if queued:
            entry.withdraw(queued)
        outcome = "timeout" if exchange.has_expired() else "cancelled"
        stats.record_failure(outcome, time.monotonic_ns() - started_ns)
        raise
    except TrtserveError as error:
        failure = error.within(f"model '{name}'") if is_its_own else error.with_traceback(None)
    except Exception:
        logger.exception("model %r: a request failed", name)
        failure = TrtserveError("the request failed; the server's log has the cause")
    else:
        model.stats.record_success(
            time.monotonic_ns() - started_ns, answer.queue_ns, answer.compute_ns
        )
        return response
    stats.record_failure(failure.outcome, time.monotonic_ns() - started_ns)
    try:
        raise failure
    finally:
        del failure  # or this frame and its tensors would wait for the cycle collector


def _classified(
    model: Model, outputs: Mapping[str, Array], classes: Mapping[str, int]
) -> dict[str, Array]:
    view, by_row = model.view, model.view.max_batch_size > 0
    return {
        name: classify(name, array, classes[name], view.outputs[name].labels, by_row=by_row)
        if name in classes
        else array
        for name, array in outputs.items()
    }


def _explain(answer: Answer) -> dict[str, object]:
    return {
        "profile": answer.profile.name,
        "strategy": answer.profile.strategy,
        "batch_rows": answer.batch_rows,
        "queue_us": answer.queue_ns // 1000,
        "compute_us": answer.compute_ns // 1000,
    }

"""Keeps each sequence in one process of a Python model, whose code may hold its state."""

import time
from collections.abc import Sequence

from trtserve.scheduler.requests import Request
from trtserve.spec.messages import CoreRequest, Extras
from trtserve.spec.sequences import SequenceTensors


def process_of(request: Request, process_count: int) -> int | None:
    """Returns the process that a request must run in, or None if any will do."""
    return request.chunk.slot % process_count if request.chunk else None


def in_their_places(
    requests: Sequence[Request], process_count: int, tensors: SequenceTensors
) -> list[Request]:
    """Lays chunks out as Triton's `direct` does: each sequence always has the same index.

    An earlier slot with no chunk gets a request that isn't ready, whose answer is dropped.
    """
    by_place = {x.chunk.slot // process_count: x for x in requests if x.chunk}
    if not by_place:
        return list(requests)
    return [by_place.get(x) or _filler(requests[0], tensors) for x in range(max(by_place) + 1)]


def _filler(like: Request, tensors: SequenceTensors) -> Request:
    inputs = {**like.inputs, **tensors.for_empty_slot()}
    # A state that has grown has another shape than the first one, which the filler gets.
    shapes = tuple(
        (name, inputs[name].shape if name in tensors.inputs else shape)
        for name, shape in like.fit.shapes
    )
    return Request(
        inputs,
        time.monotonic_ns(),
        CoreRequest("", {}).id,
        outputs=like.outputs,
        extras=Extras(is_streamed=like.extras.is_streamed),
        fit=like.fit._replace(shapes=shapes),
    )

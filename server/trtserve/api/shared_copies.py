"""Copies a request's inputs out of its regions, and its outputs into them.

An input is copied once, before anything looks at it. A model can't be given the mapping itself,
whose owner could shrink it, or change a value that has been checked. The copies are made on the
event loop, in steps, so none can go on after its call has ended.
"""

import asyncio
import ctypes
import math
from collections.abc import Callable, Mapping

import numpy as np

from trtserve.api.intake import Call
from trtserve.api.shared_memory.region import Region
from trtserve.errors import InvalidRequestError, TooLargeError, TrtserveError
from trtserve.protocol import binary_data
from trtserve.protocol.json_data import show
from trtserve.protocol.request import InferRequest
from trtserve.protocol.shared_tensors import Place, SharedInput, SharedTensors
from trtserve.protocol.steps import STEP_BYTES, Steps
from trtserve.spec.tensors import DATATYPES, DTYPES, Array

_COPY_STEP_BYTES = 1 << 23
_LARGE_BYTES = 1 << 20
_yield_core = ctypes.CDLL(None).sched_yield  # `os.sched_yield` would keep the GIL


async def read_inputs(call: Call, request: InferRequest, require_admin: Callable[[], None]) -> None:
    """Checks the caller's rights and all the request's places, and then reads its inputs.

    The call holds the regions from here to its end.
    """
    shared, core = request.shared, call.client.core
    assert shared is not None
    call.intake.regions.require_on()
    require_admin()
    _acquire(call, shared)
    for name, each in shared.inputs.items():
        _require_size(call.name, name, each)
    size_bytes = sum(each.place.size_bytes for each in shared.inputs.values())
    if size_bytes > (max_bytes := core.config.max_request_bytes):
        raise TooLargeError(
            f"its inputs in shared memory take {size_bytes} bytes, which exceeds the maximum "
            f"allowed, {max_bytes}. Send less at once, or raise --max-request-size"
        )
    request.size_bytes += size_bytes
    core.require_room(call.name, call.version, request.size_bytes)
    # Strings are held twice while they are cut out of their copy.
    spare_bytes = sum(x.place.size_bytes for x in shared.inputs.values() if x.datatype == "BYTES")
    call.memory.grow(size_bytes + spare_bytes)
    await _copy(call, _read_all(call, shared, request.inputs), size_bytes, is_watched=True)
    call.memory.release(spare_bytes)


async def write_outputs(
    call: Call, shared: SharedTensors, outputs: Mapping[str, Array], size_bytes: int
) -> None:
    """Writes those outputs, of that size in all. If any doesn't fit its place, none is written."""
    steps = _write_all(call, shared, outputs)
    # Until the answer has come, this is a part's task, which is cancelled with the answer's future.
    await _copy(call, steps, size_bytes, is_watched=call.answer is not None)


def _acquire(call: Call, shared: SharedTensors) -> None:
    regions = call.regions = {}
    for place in (*(each.place for each in shared.inputs.values()), *shared.outputs.values()):
        if place.region not in regions:
            regions[place.region] = call.intake.regions.acquire(place.region)
        regions[place.region].require_within(place.offset, place.size_bytes)


def _require_size(model: str, name: str, given: SharedInput) -> None:
    expected_bytes = math.prod(given.shape) * DTYPES[given.datatype].itemsize
    if given.datatype != "BYTES" and given.place.size_bytes != expected_bytes:
        raise InvalidRequestError(  # in Triton's words
            f"input byte size mismatch for input {show(name)} for model '{model}'. Expected "
            f"{expected_bytes}, got {given.place.size_bytes}"
        )


async def _copy(call: Call, steps: Steps[None], size_bytes: int, *, is_watched: bool) -> None:
    """Takes the steps, and stops before the next one if the caller has left."""
    # Only the caller's leaving, or the server's giving up, ends this future.
    end = asyncio.get_running_loop().create_future()

    def guarded() -> Steps[None]:
        if size_bytes > STEP_BYTES:
            yield  # a short message can ask for a long copy, so even the first step takes its turn
        while not end.done():
            if call.regions is None:  # a part's task can outlast its call by a few turns
                raise asyncio.CancelledError
            if next(steps, True):
                return
            yield
        end.result()

    if is_watched:
        call.watch(end)
    await call.intake.pace(guarded())


def _read_all(call: Call, shared: SharedTensors, inputs: dict[str, Array]) -> Steps[None]:
    unpaused_bytes = 0
    for name, (place, datatype, shape) in shared.inputs.items():
        if unpaused_bytes > STEP_BYTES:
            unpaused_bytes = 0
            yield
        if place.size_bytes >= _LARGE_BYTES:
            # A stream that shares this core can then run the last input while that is in the cache.
            _yield_core()
        content, count = np.empty(place.size_bytes, np.uint8).data, math.prod(shape)
        try:
            yield from _in_steps(_region(call, place).read, place.offset, content)
            if datatype == "BYTES":
                flat = np.empty(count, dtype=object)
                yield from binary_data.fill_strings(flat, count, content)
            else:
                flat = binary_data.decode(content, datatype, count)
        except TrtserveError as error:
            raise error.within(f"input {show(name)}") from None
        inputs[name] = flat.reshape(shape)
        unpaused_bytes += place.size_bytes


def _write_all(call: Call, shared: SharedTensors, outputs: Mapping[str, Array]) -> Steps[None]:
    encoded = {}
    for name, array in outputs.items():
        if name in shared.written:
            raise InvalidRequestError(
                f"output '{name}' is in shared memory, where this response would overwrite an "
                "earlier one. Ask for it in the response"
            )
        encoded[name] = yield from binary_data.encode_in_steps(array, DATATYPES[array.dtype])
        given_bytes, size_bytes = shared.outputs[name].size_bytes, sum(map(len, encoded[name]))
        if size_bytes > given_bytes:
            raise InvalidRequestError(  # in Triton's words
                f"shared memory size specified with the request for output '{name}' "
                f"({given_bytes} bytes) should be at least {size_bytes} bytes to hold the results"
            )
    shared.written.update(outputs)
    unpaused_bytes = 0
    for name, parts in encoded.items():
        place = shared.outputs[name]
        offset = place.offset
        for part in parts:
            if unpaused_bytes > STEP_BYTES:
                unpaused_bytes = 0
                yield
            yield from _in_steps(_region(call, place).write, offset, memoryview(part))
            offset += len(part)
            unpaused_bytes += len(part)


def _region(call: Call, place: Place) -> Region:
    assert call.regions is not None
    return call.regions[place.region]


def _in_steps(copy: Callable[[int, memoryview], None], offset: int, own: memoryview) -> Steps[None]:
    for start in range(0, len(own), _COPY_STEP_BYTES):
        if start:
            yield
        copy(offset + start, own[start : start + _COPY_STEP_BYTES])

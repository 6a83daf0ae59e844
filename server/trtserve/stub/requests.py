"""`InferenceRequest`: one that the model is given, or one that it sends to another model."""

from __future__ import annotations

import json
import operator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from trtserve.stub.calls import Call, ResponseIterator, awaitable
from trtserve.stub.errors import TritonModelException, as_text, require_type
from trtserve.stub.responses import InferenceResponseSender, Outlet, checked_parameters
from trtserve.stub.tensor import Tensor, require_tensors

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Sequence

RELEASE_ALL = 1
RELEASE_RESCHEDULE = 2


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """Is accepted, and has no effect: every tensor that a model is given is in host memory."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        require_type("preferred_memory_type", preferred_memory_type, MemoryType)


class InferenceTrace:
    def get_context(self) -> None:
        """Returns nothing, as in Triton with tracing off."""


class InferenceRequest:
    # The defaults, so that the usual request is quick to make.
    _id = ""
    _correlation_id: int | str = 0
    _flags = _timeout_us = 0
    _parameters = "{}"
    _model = ""
    _version = -1
    _outlet: Outlet | None = None
    _sender: InferenceResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Sequence[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if not (
            type(model_name) is type(request_id) is str and type(requested_output_names) is list
        ):
            request_id = as_text("request_id", request_id)
            model_name = as_text("model_name", model_name)
            kinds = list, tuple, set, np.ndarray
            require_type("requested_output_names", requested_output_names, *kinds)
        assert requested_output_names is not None
        self._inputs = require_tensors("inputs", inputs)
        self._wanted = [
            name if type(name) is str else as_text("a requested output's name", name)
            for name in requested_output_names
        ]
        self._id, self._model, self._version = request_id, model_name, operator.index(model_version)
        if flags != 0 or timeout != 0:
            self._flags, self._timeout_us = _unsigned("flags", flags), _unsigned("timeout", timeout)
        if isinstance(correlation_id, str):
            self._correlation_id = correlation_id
        elif correlation_id != 0:
            self._correlation_id = _unsigned("correlation_id", correlation_id)
        if parameters is not None:
            self._parameters = json.dumps(checked_parameters(parameters))

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._wanted)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = _unsigned("flags", flags)

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return self._parameters

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._outlet is not None and self._outlet.check_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._outlet is None:
            raise TritonModelException("only a request that was given to execute has a sender")
        self._sender = self._sender or InferenceResponseSender(self._outlet)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != RELEASE_ALL:
            raise TritonModelException("a request can't be rescheduled, which needs sequences")

    def exec(self, decoupled: bool = False) -> Any:
        """Sends it, and returns the response, or an iterator of them."""
        call = self._send("stream" if decoupled else "wait")
        return ResponseIterator(call) if decoupled else call.only_response()

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        import asyncio  # most models do without its memory

        loop = asyncio.get_running_loop()
        return awaitable(self._send("stream" if decoupled else "await"), loop)

    def _send(self, mode: str) -> Call:
        fields = [self._version, self._wanted, self._timeout_us]
        fields += [self._id, self._parameters, self._correlation_id, self._flags]
        return Call(self._model, fields, self._inputs, mode)


def received(outlet: Outlet, inputs: list[Tensor], extras: list[Any] | None) -> InferenceRequest:
    """Makes a request that has come from the server."""
    request = InferenceRequest.__new__(InferenceRequest)
    request._inputs, request._wanted, request._outlet = inputs, outlet.wanted, outlet
    if extras:
        request._timeout_us, request._id, request._parameters = extras[:3]
        request._correlation_id, request._flags = extras[3:]
    return request


def _unsigned(name: str, value: Any) -> int:
    if not 0 <= (number := operator.index(value)) < 1 << 64:
        raise TypeError(f"{name} is {number}, expected an unsigned number of 64 bits")
    return number

"""`InferenceResponse`, and the sender that takes a request's responses to the server."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from trtserve.stub.errors import ErrorCode, TritonError, TritonModelException, require_type
from trtserve.stub.link import handles, link
from trtserve.stub.tensor import Tensor, pack, require_tensors, unpack
from trtserve.transport import Window

if TYPE_CHECKING:
    from collections.abc import Sequence

    from trtserve.transport import Channel, Frame

COMPLETE_FINAL = 1

_open: dict[int, Outlet] = {}  # by request


def checked_parameters(parameters: Any) -> dict[str, Any]:
    """Returns a copy of them. The errors are in Triton's words."""
    if not isinstance(parameters, dict):
        raise TritonModelException(f"parameters is {type(parameters).__name__}, expected a dict")
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if not isinstance(value, (bool, int, float, str)):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)}"
            )
    return dict(parameters)


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if error is not None:
            require_type("error", error, TritonError)
        self._tensors = require_tensors("output_tensors", output_tensors)
        self._error = error
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


def failure(message: str, code: ErrorCode = ErrorCode.INTERNAL) -> InferenceResponse:
    """Makes a response of an error that isn't the model's own."""
    error = TritonError(message, code)
    error._is_models_own = False
    return InferenceResponse(error=error)


def unpack_response(frame: Frame, tensors: Any, parameters: Any, error: Any) -> InferenceResponse:
    if error:
        return InferenceResponse(error=TritonError(error[1], ErrorCode[error[0]]))
    return InferenceResponse(unpack(frame, tensors or []), None, parameters)


class Outlet:
    """The state of one request's answer. It outlives the objects that the model is given."""

    __slots__ = ("has_sender", "is_cancelled", "number", "wanted", "window")

    def __init__(self, number: int, wanted: list[str], window: Window | None) -> None:
        self.number = number
        self.wanted = wanted
        self.window = window  # only a decoupled model's has one
        self.is_cancelled = self.has_sender = False
        _open[number] = self

    @property
    def is_open(self) -> bool:
        return self.number in _open

    def check_cancelled(self) -> bool:
        return link.wait_for(lambda: self.is_cancelled, 0)

    def post(self, channel: Channel, response: InferenceResponse | None, is_final: bool) -> None:
        """Posts a response, unless the request has had its last. None is no more than that flag."""
        if self.number not in _open:
            return
        tensors = parameters = error = None
        if response is not None and not self.is_cancelled:
            if given := response._error:
                error = given.code().name, given.message(), given._is_models_own
            else:
                tensors = pack(channel, [x for x in response._tensors if x._name in self.wanted])
                parameters = response._parameters
        if is_final:
            del _open[self.number]
        elif self.is_cancelled:
            return
        elif self.window:
            with link.lock:
                self.window.add(Window.size_of(tensors, parameters, error))
        channel.outbox.append(("response", self.number, tensors, parameters, error, is_final))


class InferenceResponseSender:
    stall_limit_s: float | None = None  # for which a reader may hold a sender back
    loop_thread_id = 0  # of an async model, all of whose requests share that thread

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._is_closed = self._has_sent = False
        outlet.has_sender = True

    def is_cancelled(self) -> bool:
        return self._outlet.check_cancelled()

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends a response. It waits while the reader is a window's worth behind."""
        outlet, is_final = self._outlet, flags == COMPLETE_FINAL
        if response is not None:
            require_type("response", response, InferenceResponse)
        if fault := self._fault(response, flags):
            raise TritonModelException(f"Unable to send response. {fault}")
        self._has_sent, self._is_closed = True, is_final
        if (window := outlet.window) and not is_final and not self._await_reader(window):
            response = failure("its reader took no response for too long", ErrorCode.UNAVAILABLE)
            with link as channel:
                outlet.post(channel, response, True)
            outlet.is_cancelled = True
        with link as channel:
            outlet.post(channel, response, is_final or window is None)

    def _await_reader(self, window: Window) -> bool:
        outlet = self._outlet
        holds_others = threading.get_ident() == self.loop_thread_id and len(_open) > 1
        stretch = Window.MAX_STRETCH if holds_others else 1
        return link.wait_for(
            lambda: not window.is_full(stretch) or outlet.is_cancelled or not outlet.is_open,
            self.stall_limit_s,
        )

    def _fault(self, response: InferenceResponse | None, flags: int) -> str | None:
        """Says what is wrong with a call, in Triton's words."""
        if flags not in (0, COMPLETE_FINAL):
            return "Unsupported flag provided."
        if response is None and not flags:
            return "Give a response, or the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL."
        if self._outlet.window is None and response is not None and self._has_sent:
            return "Non-decoupled model cannot send more than one response."
        if self._outlet.window is None and response is None and not self._has_sent:
            return "Non-decoupled model cannot send complete final before sending a response."
        return "Response sender has been closed." if self._is_closed else None

    def __del__(self) -> None:
        """Fails a request that can no longer be finished. Its responses may be incomplete."""
        if _open.pop(self._outlet.number, None):
            text = "the model dropped the request without TRITONSERVER_RESPONSE_COMPLETE_FINAL"
            error = "INTERNAL", text, False
            link.send_soon("response", self._outlet.number, None, None, error, True)


@handles("cancel")
def _cancel(frame: Frame, number: int) -> None:
    if outlet := _open.get(number):
        outlet.is_cancelled = True


@handles("taken")
def _note_taken(frame: Frame, number: int, count: int) -> None:
    if (outlet := _open.get(number)) and outlet.window:
        outlet.window.take(count)

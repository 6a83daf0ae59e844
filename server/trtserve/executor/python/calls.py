"""Answers what one process asks of the server: other models' answers, loads, and its metrics.

Only the runtime's loop uses it.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from trtserve.errors import CallerLeftError, InvalidRequestError, TrtserveError
from trtserve.executor.python.metrics import Family, Series
from trtserve.executor.python.process import Process
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.protocol.request import checked_shape
from trtserve.spec.messages import Answer, CoreRequest, Extras
from trtserve.spec.tensors import DATATYPES, Array
from trtserve.transport import Frame, Window

logger = logging.getLogger(__name__)

_call_ids = itertools.count(1)


@dataclass(eq=False, slots=True)
class Call:
    """A request that the process has sent to another model."""

    number: int  # the process's own
    model: str
    outputs: list[str]
    blocks_model: bool  # the thread that runs `execute` waits for it
    started_s: float
    id: int
    working_s: float = -math.inf  # when that thread was last seen doing something else
    answer: asyncio.Future[Answer] | None = None
    window: Window | None = None  # once it has had a response before its last
    has_room: asyncio.Event | None = None  # while its window is full


def unpack(frame: Frame, entries: list[Any]) -> tuple[dict[str, Array], int]:
    """Returns the tensors of a message by name, and their size."""
    tensors, size_bytes = {}, 0
    for entry in entries:
        if type(name := entry[0]) is not str:
            raise TypeError("a tensor has no name")
        tensors[name] = array = frame.tensor(entry)
        if not array.size:
            checked_shape(array.shape)
        size_bytes += entry[-1] if entry[1] == "BYTES" else array.nbytes
    return tensors, size_bytes


def pack(process: Process, tensors: Mapping[str, Array]) -> list[Any]:
    add = process.channel.pack
    return [add(name, DATATYPES[array.dtype], array) for name, array in tensors.items()]


class Calls:
    def __init__(
        self,
        model: str,
        process: Process,
        runtime: PythonRuntime,
        owner_of: Callable[[int | str], str],  # of the sequence that a call's id names
    ) -> None:
        self.open: dict[int, Call] = {}  # by number
        self.is_serving = False  # it has been initialized
        self._model = model
        self._owner_of = owner_of
        self._process = process
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._metrics: dict[int, Family | Series] = {}  # by the process's handle
        self._tasks: set[asyncio.Task[None]] = set()
        process.on_end.append(self._close)
        process.handlers |= {
            "infer": self._infer,
            "cancel": self._cancel,
            "blocks": self._note_blocking,
            "works_beside": self._note_working,
            "taken": self._note_taken,
            "ask": self._ask,
            "metric": self._change_metric,
        }

    # Other models' answers

    def _infer(
        self,
        frame: Frame,
        number: int,
        blocks_model: bool,
        is_streamed: bool,
        model: str,
        entries: list[Any],
        fields: list[Any],
    ) -> None:
        version, outputs, timeout_us, request_id, parameters, correlation_id, flags = fields
        call = self.open[number] = Call(
            number, model, outputs, blocks_model, time.monotonic(), next(_call_ids)
        )
        self._runtime.call_count += 1
        try:
            inputs, size_bytes = unpack(frame, entries)
            if len(inputs) < len(entries):
                raise InvalidRequestError("two of its inputs have the same name")
            extras = Extras(request_id, parameters, correlation_id, flags, is_streamed, call.id)
            if correlation_id:
                extras = extras._replace(owner=self._owner_of(correlation_id))
            request = CoreRequest(
                model,
                inputs,
                None if version < 0 else str(version),
                outputs,
                timeout_us * 1000,
                0,
                size_bytes + len(parameters),
                self._runtime.call_count == 1,
                extras,
            )
            consume = partial(self._pass_on, call) if is_streamed else None
            settle = partial(self._settle, call)
            call.answer = self._runtime.services.infer(request, consume, settle)
        except TrtserveError as error:
            self._end(call, error)

    def _settle(self, call: Call, answer: asyncio.Future[Answer]) -> None:
        if answer.cancelled():
            self._end(call, CallerLeftError("the call was cancelled"))
        elif (error := answer.exception()) is None or isinstance(error, TrtserveError):
            self._end(call, error or answer.result())
        else:
            logger.error("model '%s': a call to %r failed", self._model, call.model, exc_info=error)
            self._end(call, TrtserveError("the call failed; the server's log has the cause"))

    def _end(self, call: Call, outcome: Answer | TrtserveError) -> None:
        if self.open.pop(call.number, None):
            self._runtime.call_count -= 1
            self._send(call, outcome, is_final=True)

    async def _pass_on(self, call: Call, outcome: Answer | TrtserveError) -> None:
        call.window = call.window or Window()
        while call.window.is_full():
            call.has_room = asyncio.Event()
            await call.has_room.wait()
        call.window.add(self._send(call, outcome, is_final=False))

    def _send(self, call: Call, outcome: Answer | TrtserveError, *, is_final: bool) -> int:
        """Sends a response. Returns its size, if more are to come."""
        if not (self._process.is_open and (is_final or call.number in self.open)):
            return 0
        entries, parameters, failure = [], None, None
        try:
            if isinstance(outcome, TrtserveError):
                raise outcome.again()
            outputs, view = outcome.outputs, outcome.view
            if view.changes_outputs or (call.outputs and [*outputs] != call.outputs):
                outputs = view.outputs_for_client(outputs, call.outputs)
            entries, parameters = pack(self._process, outputs), outcome.parameters
        except TrtserveError as error:
            text = self._runtime.services.public_text(error.of_model(call.model))
            failure = error.triton_code, text
        self._process.send("response", call.number, entries, parameters, failure, is_final)
        return 0 if is_final else Window.size_of(entries, parameters, failure)

    def _cancel(self, frame: Frame, number: int) -> None:
        if (call := self.open.get(number)) and call.answer:
            call.answer.cancel()

    def fail(self, call_id: int, error: TrtserveError) -> None:
        for call in [each for each in self.open.values() if each.id == call_id]:
            self._end(call, error)
            if call.answer:
                call.answer.cancel()

    def _note_blocking(self, frame: Frame, number: int, blocks_model: bool) -> None:
        if call := self.open.get(number):
            call.blocks_model = blocks_model

    def _note_working(self, frame: Frame, number: int) -> None:
        if call := self.open.get(number):
            call.working_s = time.monotonic()

    def _note_taken(self, frame: Frame, number: int, count: int) -> None:
        if (call := self.open.get(number)) and call.window:
            call.window.take(count)
            if call.has_room:
                call.has_room.set()

    # Everything else

    def _ask(self, frame: Frame, number: int, subject: str, *arguments: Any) -> None:
        subjects: dict[str, Callable[..., Awaitable[object]]] = {
            "load_model": self._load,
            "unload_model": self._unload,
            "is_model_ready": self._is_ready,
            "add_family": self._add_family,
            "add_metric": self._add_series,
        }
        if subject == "metric_value":  # at once, so that no later change comes first
            self._process.send("reply", number, self._series(arguments[0]).value, None)
            return
        self._tasks.add(
            task := self._loop.create_task(self._reply(number, subjects[subject](*arguments)))
        )
        task.add_done_callback(self._tasks.discard)

    async def _reply(self, number: int, work: Awaitable[object]) -> None:
        try:
            result, refusal = await work, None
        except TrtserveError as error:
            result, refusal = None, str(error)
        except Exception:
            logger.exception("model '%s': a call to the server failed", self._model)
            result, refusal = None, "the call failed; the server's log has the cause"
        self._process.send("reply", number, result, refusal)

    @property
    def awaits_server(self) -> bool:
        """Whether it waits for something besides answers, such as a load."""
        return bool(self._tasks)

    async def _load(self, name: str, triton_json: str) -> None:
        awaited, key = self._runtime.awaited_loads, object()
        behind = {name}
        while more := {b for a, b in awaited.values() if a in behind} - behind:
            behind |= more
        if not self.is_serving:
            if self._model in behind:
                raise InvalidRequestError(f"the load of {name!r} would wait for this model's own")
            awaited[key] = self._model, name
        try:
            await self._runtime.services.load_model(name, triton_json or None)
        finally:
            awaited.pop(key, None)

    async def _unload(self, name: str, with_steps: bool) -> None:
        await self._runtime.services.unload_model(name, with_steps=with_steps)

    async def _is_ready(self, name: str, version: str) -> bool:
        return await self._runtime.services.is_model_ready(name, version or None)

    async def _add_family(self, handle: int, name: str, description: str, kind: str) -> None:
        self._metrics[handle] = self._runtime.metrics.hold_family(name, description, kind)

    async def _add_series(self, handle: int, name: str, labels: Any, bounds: list[float]) -> None:
        self._metrics[handle] = self._runtime.metrics.hold_series(name, labels, bounds)

    def _change_metric(self, frame: Frame, action: str, handle: int, value: float) -> None:
        if action != "drop":
            self._series(handle).change(action, float(value))
        elif held := self._metrics.pop(handle, None):
            self._runtime.metrics.release(held)

    def _series(self, handle: int) -> Series:
        if not isinstance(series := self._metrics[handle], Series):
            raise TypeError("a family has no value")
        return series

    def _close(self) -> None:
        for call in list(self.open.values()):
            if call.answer:
                call.answer.cancel()
            self._end(call, CallerLeftError("its process has ended"))
        for task in self._tasks:
            task.cancel()
        while self._metrics:
            self._runtime.metrics.release(self._metrics.popitem()[1])

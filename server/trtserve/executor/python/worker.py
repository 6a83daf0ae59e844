"""A worker: one place for a Python model's process, which is started again when it ends.

Only the runtime's loop uses it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trtserve import events
from trtserve.errors import BY_CODE, InvalidRequestError, TrtserveError
from trtserve.executor.declared import DeclaredInstance
from trtserve.executor.python.calls import Call, Calls, unpack
from trtserve.executor.python.deadlocks import ProcessWaits
from trtserve.executor.python.process import Interpreter, Process
from trtserve.executor.python.runtime import TICK_S, PythonRuntime
from trtserve.scheduler.requests import Batch, Request
from trtserve.spec.messages import NO_EXTRAS, Answer, Part, Response
from trtserve.spec.tensors import DATATYPES
from trtserve.transport import Frame, Window
from trtserve.units import format_duration

logger = logging.getLogger(__name__)

_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 10.0
_FINALIZE_S = 10.0
_TIDY_TICKS = 20
_COLLECT_TICKS = 100
# A decoupled model needn't finish a request to take more. Past this, the rest wait in its queue.
_MAX_RUNNING = 4096
_MAX_UNTAKEN = 2 * Window.MAX_STRETCH * Window.MAX_COUNT
# A call from another thread, or one that is awaited, may not be what `execute` is waiting for.
_DOUBTFUL_CALL_S = 0.5


class Launch(NamedTuple):
    """All that it takes to start a model's process."""

    model: str
    interpreter: Interpreter
    script: Path
    folder: Path  # the model's
    version_folder: Path
    config_json: str  # before the model's own code has completed it
    completes: bool
    timeout_s: float | None  # for a restart


class Owner(NamedTuple):
    """A worker's instance, and how it is told of events."""

    instance: DeclaredInstance
    # With the responses that have come, and how many requests those have ended.
    on_progress: Callable[[list[Response], int], None]


@dataclass(eq=False, slots=True)
class _Running:
    request: Request
    started_ns: int
    batch_rows: int
    untaken_count: int = 0  # of its responses
    cancelled_s: float | None = None


class Worker:
    def __init__(self, launch: Launch, runtime: PythonRuntime) -> None:
        self.name = launch.model
        self.process: Process | None = None
        self.failure: str | None = None  # why its last restart has failed
        self.checks_readiness = False
        self.start_count = 0  # of its processes
        self._launch = launch
        self._runtime = runtime
        self._calls: Calls | None = None
        self._owner: Owner | None = None
        self._args: Mapping[str, str] = {}
        self._is_serving = self._is_async = False
        self._running: dict[int, _Running] = {}  # by request
        self._has_responded = False  # since garbage was last due to be collected
        self._batch: list[Request] | None = None  # that `execute` has. Empty: a mere sign of life.
        self._batch_ns = self._batch_rows = self._failed_count = 0
        self._batch_s = self._silent_s = 0.0
        self._responses: list[Response] = []
        self._ended_count = self._tick_count = 0
        self._delay_s = _FIRST_DELAY_S
        self._keeping: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._batch is None and self._is_serving and len(self._running) < _MAX_RUNNING

    @property
    def is_serving(self) -> bool:
        return self._is_serving

    @property
    def load(self) -> int:
        return len(self._running)

    @property
    def own_calls(self) -> list[Call]:
        """Any thread may ask."""
        return list(self._calls.open.values()) if self._calls else []

    @property
    def served_call_ids(self) -> frozenset[int]:
        return frozenset(each.request.extras.call_id for each in self._running.values())

    def _owner_of(self, sequence_id: int | str) -> str:
        """A call that passes a request's id on acts for that request's key."""
        served = (each.request.extras for each in self._running.values())
        owners = {each.owner for each in served if each.correlation_id == sequence_id}
        if len(owners) > 1:
            raise InvalidRequestError(f"two keys' requests have the sequence id {sequence_id}")
        return next(iter(owners), "")

    @property
    def _is_full(self) -> bool:
        return len(self._running) >= _MAX_RUNNING

    # Its life

    async def import_model(self) -> str | None:
        """Starts a process. Returns the config, if the model's own code has completed it."""
        launch = self._launch
        environ = {"TRITON_MODEL_DIR": str(launch.version_folder), "ORT_DISABLE_TELEMETRY": "1"}
        self.process = process = Process(launch.model, launch.interpreter, environ)
        self._calls = Calls(launch.model, process, self._runtime, self._owner_of)
        paths = str(launch.script), str(launch.folder)
        completed = await self._ask("import", *paths, launch.config_json, launch.completes)
        return None if completed is None else str(completed)

    async def start(self, owner: Owner, args: Mapping[str, str]) -> None:
        """Initializes the model, and from then on keeps a process running."""
        self._owner, self._args, self.name = owner, args, args["model_instance_name"]
        await self._initialize()
        self._keeping = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        """Has the model finalize, if it soon can, and ends its process."""
        if self._keeping:
            self._keeping.cancel()
        if (process := self.process) is None:
            return
        was_serving, self._is_serving = self._is_serving, False
        self._fail_running(TrtserveError("it was stopped before it had answered"))
        if was_serving:
            with suppress(TrtserveError, TimeoutError):  # which has been logged
                await asyncio.wait_for(self._ask("finalize"), _FINALIZE_S)
        process.end("was stopped")
        await asyncio.shield(process.ended)

    async def ask_readiness(self) -> bool:
        assert self.process is not None
        return bool(await self.process.ask("is_ready"))

    async def _ask(self, kind: str, *arguments: object) -> Any:
        """Gives an order. If the wait is called off, the log gets the place where it is stuck."""
        process = self.process
        assert process is not None
        try:
            return await process.ask(kind, *arguments)
        except asyncio.CancelledError:
            process.end(f"was stopped during {kind}", with_traceback=True)
            raise

    async def _initialize(self) -> None:
        if self.process is None or not self.process.is_open:
            await self.import_model()
        process, calls = self.process, self._calls
        assert process is not None
        assert calls is not None
        found = await self._ask("initialize", self._args, self._runtime.run_timeout_s)
        self._is_async, self.checks_readiness = found["is_async"], found["checks_readiness"]
        process.handlers |= {"response": self._take_response, "done": self._end_batch}
        process.on_end.append(self._stop_serving)
        self.start_count += 1
        self._is_serving = calls.is_serving = process.is_open

    def _stop_serving(self) -> None:
        self._is_serving, self._batch = False, None

    async def _keep_running(self) -> None:
        assert self._owner is not None
        while True:
            assert self.process is not None
            cause = await asyncio.shield(self.process.ended)
            if self.failure is None:
                self._fail_running(TrtserveError(f"its process {cause}; the server's log has more"))
            what = f"its restart failed: {self.failure}" if self.failure else f"its process {cause}"
            delay_s, self._delay_s = self._delay_s, min(2 * self._delay_s, _MAX_DELAY_S)
            name = self._launch.model
            text = f"model '{name}': {what}. It restarts in {delay_s:g} s"
            events.record(events.Kind.RESTART, name, text)
            await asyncio.sleep(delay_s)
            self._owner.instance.stats.restarts += 1
            try:
                await asyncio.wait_for(self._initialize(), self._launch.timeout_s)
                self.failure = None
            except (TrtserveError, OSError) as error:
                self.failure = str(error) or "it took longer than --load-timeout"
                self.process.end("has failed to start")
            self._owner.on_progress([], 0)

    # Its requests

    def execute(self, batch: Batch, now_ns: int) -> None:
        assert self.process is not None
        entries, pack = [], self.process.channel.pack
        for request in batch.requests:
            self._running[request.id] = _Running(request, now_ns, batch.rows)
            tensors, extras = [], request.extras
            for name, shape in request.fit.shapes:
                array = request.inputs[name]
                array = array if array.shape == shape else array.reshape(shape)
                tensors.append(pack(name, DATATYPES[array.dtype], array))
            has_extras = extras is not NO_EXTRAS or request.timeout_ns
            shown = [request.timeout_ns // 1000, *extras[:4]] if has_extras else None
            entries.append((request.id, tensors, [*request.outputs], shown))
        self._batch_ns, self._batch_rows, self._failed_count = now_ns, batch.rows, 0
        self._send_batch(batch.requests, entries)

    def cancel(self, request_id: int) -> None:
        """Tells the model that a request's caller has left. It no longer counts as in flight."""
        running = self._running.get(request_id)
        if running and running.cancelled_s is None and self.process:
            running.cancelled_s, running.untaken_count = time.monotonic(), 0
            self._ended_count += 1
            self.process.send("cancel", request_id)
            self._report()

    def acknowledge(self, request_id: int, count: int) -> None:
        running = self._running.get(request_id)
        if running and running.cancelled_s is None and self.process:
            running.untaken_count -= count
            self.process.send("taken", request_id, count)

    def fail_call(self, call_id: int, error: TrtserveError) -> None:
        if self._calls:
            self._calls.fail(call_id, error)

    def _send_batch(self, requests: list[Request], entries: list[Any]) -> None:
        assert self.process is not None
        self._batch, self._batch_s, self._silent_s = requests, time.monotonic(), 0
        self.process.send("execute", entries)

    def _take_response(
        self,
        frame: Frame,
        request_id: int,
        entries: Any,
        parameters: Any,
        error: Any,
        is_final: bool,
    ) -> None:
        if (running := self._running.get(request_id)) is None:
            return
        assert self.process is not None
        self.process.after_reading = self._report
        outcome: Answer | TrtserveError
        self._silent_s, self._has_responded = 0, True
        if error:
            code, text, is_own = error
            outcome = BY_CODE[code](str(text))
            outcome.is_verbatim = bool(is_own and text)  # an empty one would pass for success
            self._failed_count += 1
        else:
            assert self._owner is not None
            instance, started_ns = self._owner.instance, running.started_ns
            outputs, _ = unpack(frame, entries or [])
            view = instance.view
            if (others := outputs.keys() - view.outputs.keys()) and not (
                view.sequence and others.issubset(view.sequence.outputs)
            ):
                raise ValueError("a response has an output that isn't declared")
            outcome = Answer(
                outputs,
                instance.version,
                instance.revision,
                instance.view,
                None,
                running.batch_rows,
                started_ns - running.request.arrived_ns,
                time.monotonic_ns() - started_ns,
                None,
                entries is None,
            )
            self._delay_s = _FIRST_DELAY_S
            if parameters:
                outcome = _with_parameters(outcome, parameters)
        if is_final:
            del self._running[request_id]
        if running.cancelled_s is not None:
            return
        if is_final:
            self._ended_count += 1
            self._responses.append((request_id, outcome))
        elif not running.request.extras.is_streamed or running.untaken_count > _MAX_UNTAKEN:
            raise ValueError("a request has more responses than it may")
        else:
            running.untaken_count += 1
            size_bytes = Window.size_of(entries, parameters, error)
            self._responses.append((request_id, Part(outcome, size_bytes)))

    def _end_batch(self, frame: Frame) -> None:
        assert self._owner is not None
        assert self.process is not None
        self.process.after_reading = self._report
        instance, count, self._batch = self._owner.instance, len(self._batch or ()), None
        if count:
            instance.last_used_s = now_s = time.time()
            if count > self._failed_count:
                steps_ns = 0, time.monotonic_ns() - self._batch_ns, 0
                instance.stats.batch_rows.observe(self._batch_rows)
                instance.stats.record_batch(
                    self._batch_rows, count - self._failed_count, steps_ns, now_s
                )

    def _fail_running(self, error: TrtserveError) -> None:
        waited = [key for key, each in self._running.items() if each.cancelled_s is None]
        self._responses += [(request_id, error) for request_id in waited]
        self._ended_count += len(waited)
        self._running = {}
        self._report()

    def _report(self) -> None:
        if self._owner:
            responses, count = self._responses, self._ended_count
            self._responses, self._ended_count = [], 0
            self._owner.on_progress(responses, count)

    # What the runtime looks at in each tick

    def waits(self) -> ProcessWaits:
        since_s = time.monotonic() - _DOUBTFUL_CALL_S
        blocking = (x.id for x in self._holding_calls() if x.blocks_model or x.started_s < since_s)
        # A decoupled model's own threads go on while `execute` waits. Its coroutines may not.
        held = [x.request for x in self._running.values()] if self._is_async else self._batch or []
        if self._is_async and not any(each.blocks_model for each in self.own_calls):
            held = held if self._is_full or self._batch else []
        serving = (each.extras.call_id for each in held if each.id in self._running)
        return ProcessWaits(frozenset(blocking), frozenset(serving))

    def watch(self) -> None:
        """Ends a process that hangs, and frees what is no longer used."""
        if not (self._is_serving and (process := self.process)):
            return
        process.check_alive()
        limit_s, self._tick_count = self._runtime.run_timeout_s or math.inf, self._tick_count + 1
        if self._batch is not None and not self._is_excused():
            self._silent_s += TICK_S
            if self._silent_s > limit_s:
                limit = format_duration(round(limit_s * 1e9))
                cause = f"was ended, since execute took longer than the run_timeout of {limit}"
                process.end(cause, with_traceback=True)
        if self._tick_count % _TIDY_TICKS or not process.is_open:
            return
        if process.channel.has_blocks:
            process.channel.tidy()
            process.send("tidy")
        if not self._tick_count % _COLLECT_TICKS:
            if self._running and self._batch is None and not self._has_responded:
                process.send("collect")  # a sender that was dropped may be kept by a cycle
            self._has_responded = False
        since_s = time.monotonic() - limit_s  # a model needn't finish what has been cancelled
        self._running = {
            key: x for key, x in self._running.items() if (x.cancelled_s or math.inf) > since_s
        }
        if self._is_async and self._running and self._batch is None:
            self._send_batch([], [])
        self._report()

    def _holding_calls(self) -> list[Call]:
        """Returns the calls that may be what keeps it from taking a batch."""
        is_full = self._is_serving and self._is_full
        start_s = math.inf if self._batch is None else self._batch_s
        since_s = time.monotonic() - _DOUBTFUL_CALL_S
        return [
            x
            for x in self.own_calls
            if x.blocks_model or is_full or (x.started_s >= start_s and x.working_s < since_s)
        ]

    def _is_excused(self) -> bool:
        """Says whether it may be waiting for another model, or for a reader, which have limits."""
        assert self._calls is not None
        is_held_back = any(each.untaken_count for each in self._running.values())
        return is_held_back or self._calls.awaits_server or bool(self._holding_calls())


def _with_parameters(answer: Answer, parameters: dict[str, Any]) -> Answer | TrtserveError:
    """Adds a response's parameters, if every transport can carry them."""
    for key, value in parameters.items():
        try:
            f"{key}{value}".encode()
            is_valid = isinstance(value, str | float) or -(1 << 63) <= value < 1 << 63
        except UnicodeEncodeError:
            is_valid = False
        if not is_valid:
            return TrtserveError(f"its parameter {key!a:.120} is no valid text or 64-bit number")
    answer.parameters = parameters
    return answer

"""Runs a `TritonPythonModel` on the main thread, as the server orders."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from collections import deque
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from trtserve.stub.backend_utils import Logger
from trtserve.stub.calls import Call
from trtserve.stub.errors import TritonModelException
from trtserve.stub.importing import import_model
from trtserve.stub.link import link
from trtserve.stub.model_config import ModelConfig
from trtserve.stub.requests import InferenceRequest, received
from trtserve.stub.responses import InferenceResponse, InferenceResponseSender, Outlet, failure
from trtserve.stub.tensor import unpack
from trtserve.transport import Window

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Awaitable, Callable

    from trtserve.transport import Frame

_MAX_ERROR_CHARACTERS = 8000
_exit = os._exit


class Host:
    def __init__(self) -> None:
        self._orders: deque[Callable[[], object]] = deque()
        self._model: Any = None
        self._class: Any = None
        self._outputs: list[str] = []
        self._is_decoupled = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_looping = False  # the loop runs for good, and takes the orders
        self._tasks: set[asyncio.Future[None]] = set()
        link.handlers.update(
            {
                "import": partial(self._order, self._import),
                "initialize": partial(self._order, self._initialize),
                "finalize": lambda *order: self._queue(partial(self._leave_loop, *order)),
                "execute": self._take_batch,
                "is_ready": self._check_readiness,
                "tidy": lambda _: self._queue(_tidy),
                "collect": lambda _: self._queue(gc.collect),
            }
        )

    def run(self) -> None:
        orders = self._orders
        while True:
            if self._is_looping:
                link.keep_reading()
                self._event_loop().run_forever()
            link.wait_for(orders.__len__)
            orders.popleft()()

    def _queue(self, order: Callable[[], object]) -> None:
        if self._is_looping:
            self._event_loop().call_soon_threadsafe(order)
        else:
            self._orders.append(order)

    def _order(self, step: Callable[..., Any], frame: Frame, number: int, *arguments: Any) -> None:
        self._queue(partial(self._reply, number, step, *arguments))

    def _reply(self, number: int, step: Callable[..., Any], *arguments: Any) -> None:
        try:
            result, refusal = step(*arguments), None
        except BaseException as error:
            result, refusal = None, _report(step.__name__.strip("_"), error)
        link.send("reply", number, result, refusal)

    def _import(self, path: str, folder: str, config: str, completes: bool) -> str | None:
        """Imports the model. Returns its config, if its own code has completed that."""
        module = import_model(Path(path), Path(folder))
        if not hasattr(module, "TritonPythonModel"):
            raise TritonModelException(f"{path} has no class TritonPythonModel")
        self._class = module.TritonPythonModel
        if not hasattr(self._class, "execute"):
            raise TritonModelException(f"TritonPythonModel in {path} has no method execute")
        if not (completes and hasattr(self._class, "auto_complete_config")):
            return None
        completed = self._class.auto_complete_config(ModelConfig(config))
        if not isinstance(completed, ModelConfig):
            raise TritonModelException(
                f"auto_complete_config returned {type(completed).__name__}, expected the "
                "ModelConfig that it was given"
            )
        return json.dumps(completed.as_dict())

    def _initialize(self, args: dict[str, str], stall_limit_s: float | None) -> dict[str, bool]:
        config = json.loads(args["model_config"])
        self._outputs = [each["name"] for each in config["output"]]
        self._is_decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        InferenceResponseSender.stall_limit_s = stall_limit_s
        self._model = model = self._class()
        if hasattr(model, "initialize"):
            self._finished(model.initialize(args))
        if checks_readiness := callable(getattr(model, "is_ready", None)):
            link.keep_reading()
        is_async = inspect.iscoroutinefunction(model.execute)
        if is_async:
            self._event_loop()
            InferenceResponseSender.loop_thread_id = threading.get_ident()
        with link.lock:
            self._is_looping, Call.is_allowed = is_async, True
        return {"is_async": is_async, "checks_readiness": checks_readiness}

    def _leave_loop(self, frame: Frame, number: int) -> None:
        """Has `finalize` called outside the loop, since it may well start one of its own."""
        with link.lock:
            if self._is_looping:
                self._event_loop().stop()
            self._is_looping = False
            self._order(self._finalize, frame, number)

    def _finalize(self) -> None:
        Call.is_allowed = False
        if hasattr(self._model, "finalize"):
            self._finished(self._model.finalize())
        self._model = None
        atexit._run_exitfuncs()  # it is killed next, so that no thread of its own can keep it

    def _take_batch(self, frame: Frame, entries: list[Any]) -> None:
        """Makes the requests at once, since their cancellations may be right behind them."""
        requests = []
        for number, tensors, wanted, extras in entries:
            window = Window() if self._is_decoupled else None
            outlet = Outlet(number, wanted or self._outputs, window)
            requests.append(request := received(outlet, unpack(frame, tensors), extras))
            if window:
                request.get_response_sender()  # whose end tells that the model has dropped it
        self._queue(partial(self._execute, requests))

    def _execute(self, requests: list[Any]) -> None:
        outlets = [each._outlet for each in requests]
        try:
            # An empty batch only asks whether the main thread still runs.
            returned: Any = self._model.execute(list(requests)) if requests else None
            if self._is_looping and requests:
                self._await_batch(returned, requests, outlets)
                return
            if type(returned) is not list:
                returned = self._finished(returned)
            responses = self._checked(returned, len(outlets))
        except BaseException as error:
            responses = [failure(_report("execute", error))] * len(outlets)
        _respond(outlets, responses, is_done=True)

    def _await_batch(
        self, running: Awaitable[Any], requests: list[Any], outlets: list[Any]
    ) -> None:
        """Runs `async def execute`. A decoupled model takes its next batch while this one waits."""

        async def finish(kept: list[InferenceRequest]) -> None:
            try:
                responses = self._checked(await running, len(outlets))
            except BaseException as error:
                responses = [failure(_report("execute", error))] * len(outlets)
            _respond(outlets, responses, is_done=not self._is_decoupled)

        loop = self._event_loop()
        # The requests are kept, so that an exception is reported before their senders' end is.
        self._tasks.add(task := loop.create_task(finish(requests)))
        task.add_done_callback(self._tasks.discard)
        if self._is_decoupled:
            loop.call_soon(link.send, "done")

    def _checked(self, returned: Any, count: int) -> list[Any]:
        """Returns a response or None for each request. The errors begin with Triton's words."""
        if returned is None:
            return [None] * count
        if self._is_decoupled:
            raise TritonModelException(
                "it is using the decoupled mode and the execute function must return None"
            )
        if not isinstance(returned, list):
            raise TritonModelException(
                f"Expected a list in the execute return, found type {type(returned).__name__}"
            )
        if len(returned) != count:
            raise TritonModelException(
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects: got {len(returned)}, expected {count}"
            )
        for each in returned:
            if not (each is None or isinstance(each, InferenceResponse)):
                raise TritonModelException(
                    "Expected an 'InferenceResponse' object in the execute function return list, "
                    f"found type {type(each).__name__}"
                )
        return returned

    def _check_readiness(self, frame: Frame, number: int) -> None:
        """Asks the model on a thread of its own, since the main one may be busy for long."""

        def is_ready() -> bool:
            import asyncio

            result = self._model.is_ready()
            if inspect.iscoroutine(result) and self._is_looping:
                result = asyncio.run_coroutine_threadsafe(result, self._event_loop()).result()
            elif inspect.iscoroutine(result):
                result = asyncio.run(result)
            if not isinstance(result, bool):
                raise TritonModelException(f"it returned {type(result).__name__}, expected a bool")
            return result

        threading.Thread(target=self._reply, args=(number, is_ready), daemon=True).start()

    def _finished(self, result: Any) -> Any:
        """Returns a method's result, after running it if it is a coroutine."""
        is_pending = inspect.iscoroutine(result)
        return self._event_loop().run_until_complete(result) if is_pending else result

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop


def _respond(outlets: list[Outlet], responses: list[Any], *, is_done: bool) -> None:
    with link as channel:
        for outlet, response in zip(outlets, responses):
            if response is None and outlet.has_sender:
                continue
            try:
                outlet.post(channel, response or failure("execute gave it no response"), True)
            except Exception as error:
                outlet.post(channel, failure(f"its response can't be sent: {error!r}"), True)
        if is_done:
            channel.outbox.append(("done",))


def _tidy() -> None:
    with link as channel:
        channel.tidy()


def _report(step: str, error: BaseException) -> str:
    """Logs the model's part of a traceback, and returns the error's own line for the caller."""
    own = str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    line = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
    if all(each.filename.startswith((own, "<frozen")) for each in frames):
        if isinstance(error, TritonModelException):
            line = str(error)
        Logger.log_error(f"{step} failed: {line}")
    else:
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        kept = (x for x in lines if not x.startswith((f'  File "{own}', '  File "<frozen')))
        Logger.log_error(f"{step} failed:\n{''.join(kept).rstrip()}")
    return line


def _exit_aloud(status: int) -> NoReturn:
    """Stands in for `os._exit`, so that the log says who has called it."""
    if link.is_open and sys._getframe(1).f_globals["__name__"] != link.__module__:
        print(f"os._exit({status}) was called at:", file=sys.stderr)
        traceback.print_stack(sys._getframe(1))
    _exit(status)


def main(descriptor: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # which the server sends before it ends a hang
    os._exit = _exit_aloud
    link.open(descriptor)
    Host().run()

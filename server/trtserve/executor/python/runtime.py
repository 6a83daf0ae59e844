"""The event loop that all Python models' processes share, on a thread of its own.

It is apart from the front end's, so that a model that copies or prints much delays no port.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from uvicorn.loops.auto import auto_loop_factory

from trtserve import cancellation
from trtserve.errors import TrtserveError, UnavailableError
from trtserve.executor.executor import Queues, Respond
from trtserve.executor.python import deadlocks
from trtserve.executor.python.metrics import CustomMetrics
from trtserve.spec.messages import Answer, CoreRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")

TICK_S = 0.1


class Services(Protocol):
    """What a model's code may ask of the server. It is called on the runtime's loop."""

    def infer(
        self,
        request: CoreRequest,
        consume: Callable[[Answer | TrtserveError], Awaitable[None]] | None,
        on_end: Callable[[asyncio.Future[Answer]], None],
    ) -> asyncio.Future[Answer]:
        """Sends a request, which cancelling the future aborts. Raises if it is refused at once."""

    def public_text(self, error: TrtserveError) -> str:
        """Returns an error's message in a form that the model may pass on to its caller."""

    async def load_model(self, name: str, triton_json: str | None) -> None: ...

    async def unload_model(self, name: str, *, with_steps: bool) -> None: ...

    async def is_model_ready(self, name: str, version: str | None) -> bool: ...


class Hosted(Queues, Protocol):
    """What the runtime needs of an instance. It calls all this on its loop."""

    executor_id: str
    awaited_call_ids: frozenset[int]

    def watch(self) -> None: ...

    def waits(self) -> deadlocks.Waits: ...

    def acknowledge(self, request_id: int, count: int) -> None: ...

    def fail_queued(self, request_id: int, error: TrtserveError) -> None: ...

    def fail_call(self, call_id: int, error: TrtserveError) -> None: ...

    async def stop(self) -> None: ...


class PythonRuntime:
    """Owns that loop, which starts with the first Python model. Any thread may call it."""

    def __init__(self, respond: Respond, queues: dict[str, Queues], run_timeout_ns: int) -> None:
        """`queues` is where requests are looked for. Each instance is there while it lives."""
        self.respond = respond
        # It is told the id of each chunk that a decoupled model has been given.
        self.note_taken: Callable[[int], None] = lambda _: None
        self.run_timeout_s = run_timeout_ns / 1e9 or None
        self.metrics = CustomMetrics()
        self.open_services: Callable[[], Services] | None = None  # the core sets it
        self.call_count = 0  # of the calls to other models that are under way
        self.awaited_loads: dict[object, tuple[str, str]] = {}  # who asks for whose, in a load
        self.is_closing = False
        self.thread_id = 0
        self._queues = queues
        self._instances: dict[str, Hosted] = {}
        self._services: Services | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="python", daemon=True)
        self._lock = threading.Lock()
        self._is_ticking = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = auto_loop_factory()()
                self._thread.start()
            return self._loop

    @property
    def services(self) -> Services:
        if self._services is None:
            if self.open_services is None:
                raise UnavailableError("no other model can be reached outside a server")
            self._services = self.open_services()
        return self._services

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Does work on the loop, and waits. If the thread's load is cancelled, so is the work."""
        future = self.submit(work)
        try:
            return cancellation.result_of(future)
        finally:
            future.cancel()

    def acknowledge(self, executor_id: str, request_id: int, count: int) -> None:
        """Tells a decoupled model that so many of a request's responses have been taken."""
        if instance := self._instances.get(executor_id):
            self.loop.call_soon_threadsafe(instance.acknowledge, request_id, count)

    def add(self, instance: Hosted) -> None:
        """Takes an instance under its watch. This and `remove` are for the loop."""
        self._instances[instance.executor_id] = self._queues[instance.executor_id] = instance
        if not self._is_ticking:
            self._tick()

    def remove(self, instance: Hosted) -> None:
        self._instances.pop(instance.executor_id, None)
        self._queues.pop(instance.executor_id, None)

    def stop_all(self) -> None:
        """Ends every process, all at once, whatever they have in hand."""

        async def stop() -> None:
            await asyncio.gather(*(each.stop() for each in list(self._instances.values())))

        self.is_closing = True
        if self._loop:
            self.submit(stop()).result()

    def close(self) -> None:
        if self._loop and self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _run(self) -> None:
        self.thread_id, loop = threading.get_ident(), self.loop
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    def _tick(self) -> None:
        instances = list(self._instances.values())
        self._is_ticking = bool(instances)
        if instances:
            self.loop.call_later(TICK_S, self._tick)
        for instance in instances:
            instance.watch()
        waits = [each.waits() for each in instances] if self.call_count else []
        awaited = deadlocks.awaited_calls(waits) or [frozenset[int]()] * len(instances)
        for instance, call_ids in zip(instances, awaited, strict=True):
            instance.awaited_call_ids = call_ids
        if deadlock := deadlocks.find(waits):
            error = TrtserveError(
                "the call can never be answered: every process that could take it is waiting for "
                f"another, among {', '.join(map(repr, deadlock.models))}. Don't call in a circle, "
                "or give these models more instances"
            )
            logger.warning("model '%s': %s", waits[deadlock.instance].model, error)
            instance = instances[deadlock.instance]
            fail = instance.fail_queued if deadlock.is_queued else instance.fail_call
            fail(deadlock.id, error)

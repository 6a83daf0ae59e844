"""Runs one device: a thread for each stream, which asks the scheduler what to do and does it.

The streams, the event loop and the loads share the scheduler under one lock. That lock is held only
for deciding. Allocating, freeing, copying and running all happen outside it.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Literal, Protocol

from trtserve import crash_marks, events
from trtserve.backends.contract import Backend, ShortOfMemoryError
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceError, DeviceFullError, DeviceLostError, OutOfMemoryError
from trtserve.executor.activity import Activity
from trtserve.executor.instance import ModelInstance
from trtserve.executor.limits import MAX_TRIES, Limits, Pressure, limits_of
from trtserve.executor.run import BatchResult
from trtserve.memory.budget import Budget, Reservation
from trtserve.memory.ledger import Account
from trtserve.scheduler.decisions import Decision, Free, Job, Refusal
from trtserve.scheduler.requests import Request
from trtserve.scheduler.scheduler import Scheduler
from trtserve.spec.messages import MAX_WAIT_NS, Response
from trtserve.units import format_duration

logger = logging.getLogger(__name__)


class Respond(Protocol):
    def __call__(self, responses: Sequence[Response], is_idle: bool = False, /) -> None:
        """Delivers responses, from any thread. `is_idle`: that thread is about to sleep."""


class Queues(Protocol):
    """Wherever requests wait for their runs: a device, or a Python model's instance."""

    def withdraw(self, request: Request, *, has_expired: bool = False) -> bool: ...

    def delay(self, request: Request) -> None: ...


@contextmanager
def open_devices(
    backends: Sequence[Backend], config: ServerConfig
) -> Iterator[list["DeviceExecutor"]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                closing(DeviceExecutor(x, config, limits_of(x, config, backends[0])))
            )
            for x in backends
        ]


class DeviceExecutor:
    """Owns a device's budget, scheduler and streams.

    Streams belong to the device, so a thousand models cost no more threads than one.
    """

    def __init__(
        self, backend: Backend, config: ServerConfig, limits: Limits | None = None
    ) -> None:
        budget_bytes, pool_bytes = limits or limits_of(backend, config, backend)
        self.backend = backend
        self.info = backend.device
        self.budget = Budget(budget_bytes, backend.allocator)
        self.pressure = Pressure(self.budget, backend.gauges, self.fail)
        self.scheduler = Scheduler(
            self.budget,
            self.info.stream_count,
            config.device.kernel_cache_size,
            pool_bytes,
            shrinks_batches=config.device.dynamic_batch_sizing,
            has_express=config.device.enable_express_stream,
        )
        self.failure: DeviceLostError | None = None  # whoever sees one ends the server
        self.builds = Activity()
        self.overlaps = Activity()  # loads that have gone ahead without their turn
        self.load_turn = threading.Lock()
        # The repository sets these three, which are called on a stream's thread.
        self.respond: Respond = lambda *_: None
        # It is offered a request that doesn't fit. If it takes it, it sees to its response.
        self.take_refused: Callable[[ModelInstance, Request, Exception], bool] = lambda *_: False
        # It is told of an instance on which the device keeps failing a request.
        self.report_suspect: Callable[[ModelInstance], None] = lambda _: None
        self._instances: dict[int, ModelInstance] = {}  # that have had a request, until they retire
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)  # for loads and unloads to wait on
        # A stream sleeps until something is put in its own.
        thread_count = self.info.stream_count + config.device.enable_express_stream
        self._alarms = [SimpleQueue[None]() for _ in range(thread_count)]
        # The stream that ran last is woken first, so light traffic grows only one pool block.
        self._sleepers: list[int] = []
        self._waking: int | None = None
        # The express stream isn't among those. It is `watching` while a model is shut out.
        self._express_state: Literal["asleep", "watching", "awake"] = "awake"
        self._waiting_loads = 0
        self._refusals_in_hand = 0  # out of their queues, and not yet answered or taken back
        self._is_closing = False
        self._used_ns: int | None = None  # None: its pools are as the last idle trim left them
        self._streams = [
            threading.Thread(target=self._run_stream, args=(x,), name=f"stream-{x}", daemon=True)
            for x in range(thread_count)
        ]
        for thread in self._streams:
            thread.start()

    def submit(
        self,
        instance: ModelInstance,
        request: Request,
        *,
        is_accepted: bool = False,
        is_alone: bool = False,
    ) -> bool:
        """Queues a request that has been validated. Returns False if the instance is retiring.

        `is_alone`: the caller has nothing else to do. A run as short as the last one is then made
        at once on the caller's thread, in a sleeping stream's name.
        """
        with self._lock:
            if not instance.takes_requests:
                return False
            scheduler, work = self.scheduler, None
            is_inline = (
                is_alone
                and request.fit.shapes == instance.short_shapes
                and not (scheduler.turns or scheduler.jobs)
                and self._waking is None
            )
            scheduler.submit(instance, request, is_accepted=is_accepted)
            self._instances[instance.id], request.executor_id = instance, self.info.id
            if is_inline and self._sleepers:
                work = self._take_work(self._sleepers[-1])
            if work is None:
                if self._waking is None:
                    self._wake_a_stream()
                return True
        if responses := self._carry_out(work):
            self.respond(responses)
        if scheduler.turns:  # a retry, or what a load has queued meanwhile
            with self._lock:
                self._wake_a_stream()
        return True

    def withdraw(self, request: Request, *, has_expired: bool = False) -> bool:
        """Takes a request out of its queue. Returns False if it isn't waiting there."""
        with self._lock:
            instance = self._instances.get(request.model_id)
            if not (instance and self.scheduler.withdraw(instance, request)):
                return False
            instance.queue.note_gone(request, time.monotonic_ns(), has_expired=has_expired)
            self._note_progress()  # others may have been waiting behind it
            return True

    def delay(self, request: Request) -> None:
        """Puts a request behind the others of its priority."""
        with self._lock:
            instance = self._instances.get(request.model_id)
            is_waiting = instance and self.scheduler.withdraw(instance, request)
            request.is_delayed = True
            if instance and is_waiting:
                self.scheduler.submit(instance, request, is_accepted=True)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Lets the calling thread load models on this device, beside the traffic."""
        try:
            with self.backend.stream():
                yield
        finally:
            with self._lock:
                self._note_progress()  # a batch may have been waiting for what the load held

    @contextmanager
    def building(self) -> Iterator[None]:
        """Notes a build for this device, whose process may take some of its memory."""
        try:
            with self.builds.under_way():
                yield
        finally:
            with self._lock:
                self._note_progress()

    def room_bytes(self) -> int:
        """Returns the room for a load, which leaves a margin on a device that has run out."""
        with self._lock:
            return self.scheduler.memory.room_bytes() - self.pressure.margin_bytes

    def survey(self, accounts: Iterable[Account]) -> tuple[int, dict[Account, int]]:
        """Returns the room for a load, and what each account keeps that can't give way.

        No job starts or ends between the two.
        """
        with self._lock:
            memory = self.scheduler.memory
            yielding = Counter({x.account: n for x, n in memory.yielding_bytes_by_model().items()})
            kept = {each: each.kept_committed.now - yielding[each] for each in accounts}
            return memory.room_bytes() - self.pressure.margin_bytes, kept

    def reserve(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int = 0
    ) -> Reservation:
        """Reserves memory for a load, inside `loading`. It waits for runs, and evicts nothing."""
        with self._lock:
            self._waiting_loads += 1  # no job starts meanwhile, so traffic can't starve the load
        try:
            while True:
                with self._lock:
                    ask = owner, purpose, least_bytes, wanted_bytes
                    while not (outcome := self.scheduler.reserve_for_load(*ask)):
                        self._progress.wait()
                if isinstance(outcome, Reservation):
                    return outcome
                self._free(outcome)
        finally:
            with self._lock:
                self._waiting_loads -= 1
                self._wake_a_stream()

    def count_refusal(self, model: str, error: Exception) -> None:
        """Notes that a request or a load can't fit. The device's lock must not be held."""
        with self._lock:
            self.scheduler.memory_refusals += 1
        size_bytes = error.needed_bytes if isinstance(error, OutOfMemoryError) else 0
        text, device = f"model '{model}' is refused memory: {error}", self.info.id
        events.record(
            events.Kind.REFUSAL, model, text, size_bytes=size_bytes or None, device=device
        )

    def note_full(self, earlier_tries: int) -> None:
        """Shrinks the budget, since the device has run out though the budget had room."""
        if earlier_tries:
            with suppress(DeviceLostError, DeviceError):  # the next try meets it again
                self.trim()
        self.pressure.note_full(earlier_tries)

    def flush(self, instance: ModelInstance) -> None:
        """Has an instance's batches run at once from now on, without waiting to fill."""
        with self._lock:
            instance.is_draining = True
            self._wake_a_stream()

    def drain(self, instance: ModelInstance) -> None:
        """Waits until an instance has no work. The caller must have nothing reserved."""
        self.flush(instance)
        with self._lock:
            self._progress.wait_for(lambda: not (instance.in_flight or self._refusals_in_hand))

    def retire(self, instance: ModelInstance) -> None:
        """Takes no more requests for an instance, drains it and closes it."""
        with self._lock:
            instance.takes_requests = False
        self.drain(instance)
        with self.loading():
            with self._lock:
                self._instances.pop(instance.id, None)
                frees = self.scheduler.forget(instance)
            self._free(frees)
            with self._lock:  # a stream may be closing one of its contexts
                self._progress.wait_for(lambda: not self.scheduler.memory.is_freeing(instance))
            instance.close()

    def trim(self) -> int:
        """Frees all that is idle and can give way. Returns how much that was."""
        with self.backend.stream():
            with self._lock:
                frees = self.scheduler.trim()
            self._free(frees)
        return sum(each.size_bytes for each in frees)

    def trim_if_idle(self, idle_ns: int) -> None:
        with self._lock:
            used_ns = self._used_ns
            if self.scheduler.jobs or used_ns is None or time.monotonic_ns() - used_ns < idle_ns:
                return
            self._used_ns = None
        self.trim()

    def preallocate(self, lease_bytes: int, io_bytes: int) -> None:
        """Grows an idle stream's blocks ahead of a run, with memory that is free."""
        memory = self.scheduler.memory
        with self._lock:
            self._used_ns = time.monotonic_ns()
            if (planned := memory.plan_preallocation(lease_bytes, io_bytes)) is None:
                return
        try:
            with self.backend.stream(), planned.reservation as room:
                memory.buffers.block(planned.stream, planned.io_bytes, room)
                if planned.lease_bytes:
                    memory.pool.block(planned.stream, planned.lease_bytes, room)
        except (OutOfMemoryError, DeviceFullError):
            return  # its first run will allocate them
        finally:
            with self._lock:
                memory.finish(planned)
                self._note_progress()

    def watch(self, run_timeout_ns: int, watchdog_ns: int) -> None:
        """Stops long runs, and gives the device up if one doesn't end. Called now and then."""
        now_ns = time.monotonic_ns()
        for stream, job in self.scheduler.jobs.copy().items():
            if not job.started_ns:
                continue
            if 0 < watchdog_ns < now_ns - job.started_ns:
                self.fail(
                    DeviceLostError(
                        f"a run of model '{job.model.name}' on {self.info.id} has exceeded the "
                        f"watchdog's limit of {format_duration(watchdog_ns)}, so the server stops"
                    )
                )
            elif 0 < run_timeout_ns < now_ns - job.started_ns and not job.is_interrupted:
                with self._lock:
                    if self.scheduler.jobs.get(stream) is job and (context := job.slot.context):
                        job.is_interrupted = True
                        context.interrupt()

    def fail(self, error: DeviceLostError) -> None:
        if crash_marks.board:
            crash_marks.board.freeze()
        self.failure = self.failure or error

    def close(self) -> None:
        """Lets running jobs end, and frees the pools. Queued requests get no answer."""
        with self._lock:
            self._is_closing = True
            for alarm in self._alarms:
                alarm.put(None)
        for thread in self._streams:
            thread.join()
        self.trim()
        self.budget.withhold(0)

    def _note_progress(self) -> None:
        self._wake_a_stream()
        self._progress.notify_all()

    def _wake_a_stream(self) -> None:
        """Wakes one, if there is work. A stream that finds work wakes the next."""
        scheduler = self.scheduler
        if self._waking is not None or not scheduler.turns:
            return
        if self._sleepers:
            self._waking = self._sleepers[-1]
            self._alarms[self._waking].put(None)
        elif (
            len(self._instances) > 1
            and self._express_state != "awake"
            and scheduler.is_anyone_shut_out()
            # While runs are short it looks by its own timer, and not at every request.
            and (self._express_state == "asleep" or scheduler.blocked_ns(time.monotonic_ns()))
        ):
            self._express_state = "awake"
            self._alarms[-1].put(None)

    def _run_stream(self, stream: int) -> None:
        """Runs a stream. It takes its next work before it responds: a caller may be right back."""
        alarm = self._alarms[stream]
        responses: Sequence[Response] = ()
        with self.backend.stream():
            while True:
                work, sleep_s = self._find_work(stream)
                if responses:
                    self.respond(responses, work is None)
                responses = ()  # or a sleeping stream would keep the last request's tensors
                if work:
                    responses = self._carry_out(work)
                elif self._is_closing:
                    return
                else:
                    try:
                        alarm.get(timeout=sleep_s)
                    except Empty:
                        continue

    def _find_work(self, stream: int) -> tuple[Decision | None, float | None]:
        """Returns work, or else how long to sleep. The stream then counts as asleep already."""
        with self._lock:
            if stream in self._sleepers:
                self._sleepers.remove(stream)
            if self._waking == stream:
                self._waking = None
            work, due_ns = self._take_work(stream), self.scheduler.due_ns
            if stream == self.scheduler.express_stream:
                self._express_state = "awake" if work else "watching" if due_ns else "asleep"
            elif not work:
                self._sleepers.append(stream)
            # What the express stream has given back may be what another is waiting for.
            if work or (stream == self.scheduler.express_stream and self._sleepers):
                self._wake_a_stream()
            if work:
                return work, None
            if due_ns is None:
                return None, None
            return None, max(min(due_ns - time.monotonic_ns(), MAX_WAIT_NS), 0) / 1e9

    def _take_work(self, stream: int) -> Decision | None:
        scheduler = self.scheduler
        scheduler.due_ns = None
        is_held = self._waiting_loads or self._is_closing
        if not scheduler.turns or stream in scheduler.jobs or is_held:
            return None
        work = scheduler.schedule(stream, time.monotonic_ns())
        if isinstance(work, Refusal):
            self._refusals_in_hand += 1
            if isinstance(work.error, OutOfMemoryError) and (request := work.request).needed_bytes:
                # Admission counts all of a model's contexts, even one that must be made again.
                unheld_bytes = self._unheld_bytes(self._instances[work.model.id])
                request.needed_bytes = max(request.needed_bytes - unheld_bytes, 1)
        return work

    def _unheld_bytes(self, instance: ModelInstance) -> int:
        """Returns how much of what a model was admitted with is gone, or can give way."""
        yielding_bytes = self.scheduler.memory.yielding_bytes_by_model()[instance]
        held_bytes = instance.account.kept_committed.now - yielding_bytes
        return max(instance.footprint.kept_bytes - held_bytes, 0)

    def _carry_out(self, work: Decision) -> Sequence[Response]:
        if isinstance(work, Job):
            if crash_marks.board is None:
                return self._run_job(work)
            with crash_marks.board.marking(work.model.name):
                return self._run_job(work)
        if isinstance(work, Refusal):
            return self._refuse(work)
        self._free([work])
        return ()

    def _free(self, frees: Sequence[Free]) -> None:
        """Gives memory back. A device on which that fails can't be trusted with more work."""
        for free in frees:
            try:
                if free.block:
                    free.block.free()
                elif free.context:
                    free.context.close()
            except Exception as error:
                self.fail(DeviceLostError(f"a free on {self.info.id} failed: {error}"))
            finally:
                with self._lock:
                    self.scheduler.memory.finish(free)
                    self._note_progress()

    def _refuse(self, refusal: Refusal) -> Sequence[Response]:
        """Fails a request, unless room for it has come back or the repository can make some."""
        request, error, instance = refusal.request, refusal.error, self._instances[refusal.model.id]
        is_full = isinstance(error, DeviceFullError)
        is_too_large = is_full or isinstance(error, OutOfMemoryError)
        has_room = is_too_large and not is_full and self._has_regained_room(request)
        is_taken = is_too_large and not has_room and self.take_refused(instance, request, error)
        tries_again = has_room or (is_full and not is_taken)
        with self._lock:
            self._refusals_in_hand -= 1
            if tries_again and not request.is_abandoned:
                self.scheduler.submit(instance, request, is_accepted=True)
            self._progress.notify_all()
        if is_too_large and not (is_taken or tries_again):
            self.count_refusal(instance.name, error)
        return () if is_taken or tries_again else [(request.id, error)]

    def _has_regained_room(self, request: Request) -> bool:
        """Says whether another process has given back enough of the device's memory."""
        if not (withheld_bytes := self.budget.withheld_bytes):
            return False
        self.pressure.refresh()
        with self._lock:
            fits = 0 < request.needed_bytes <= self.scheduler.memory.room_bytes()
        return fits and self.budget.withheld_bytes < withheld_bytes

    def _run_job(self, job: Job) -> Sequence[Response]:
        """Returns a response for each request, or none if they are back in their queue."""
        scheduler, instance, batch = self.scheduler, self._instances[job.model.id], job.batch
        if job.free:
            self._free([job.free])
        run = BatchResult(job, instance)
        if self.failure:
            with job.reservation:
                run.error = self.failure
        else:
            run.compute(self.budget.ledger, scheduler.memory)
        error = run.error
        if isinstance(error, DeviceLostError):
            self.fail(error)
        elif isinstance(error, DeviceError | DeviceFullError):
            return self._after_device_failure(job, run, error)
        with self._lock:
            spoilt, is_retried = self._release(job, run), True
            if isinstance(error, ShortOfMemoryError):
                scheduler.retry(job, error)
            elif error and len(batch.requests) > 1 and not isinstance(error, DeviceLostError):
                scheduler.retry_apart(instance, batch)
            else:
                is_retried = False
        if spoilt:
            self._free([spoilt])
        return () if is_retried else run.responses()

    def _release(self, job: Job, run: BatchResult) -> Free | None:
        now_s, self._used_ns = time.time(), run.started_ns + run.compute_ns
        run.record(now_s)
        job.run_ns = run.compute_ns or time.monotonic_ns() - run.started_ns
        if self._waiting_loads or job.model.is_draining:
            self._progress.notify_all()
        return self.scheduler.release(job, run.result, now_s)

    def _after_device_failure(
        self, job: Job, run: BatchResult, error: DeviceError | DeviceFullError
    ) -> Sequence[Response]:
        """Gives the batch another try on a new context, and then each request one of its own.

        On a full device a request gets several, each after more room has been made.
        """
        scheduler, instance, batch = self.scheduler, self._instances[job.model.id], job.batch
        is_full, refusal, is_new_suspect = isinstance(error, DeviceFullError), None, False
        earlier_tries = max(each.count_failure(is_full=is_full) for each in batch.requests)
        is_last = len(batch.requests) == 1 and earlier_tries >= (MAX_TRIES - 1 if is_full else 1)
        level = logging.ERROR if is_last else logging.WARNING
        logger.log(level, "model '%s': %s", instance.name, error)
        if is_full and is_last:
            self.pressure.give_up()
            self.count_refusal(instance.name, error)
        elif is_full:
            self.note_full(earlier_tries)
        with self._lock:
            spoilt = self._release(job, run)
            if is_last:
                is_new_suspect, instance.is_suspect = not instance.is_suspect, True
            elif not earlier_tries:
                scheduler.retry(job)
            elif len(batch.requests) > 1:
                scheduler.retry_apart(instance, batch)
            elif isinstance(error, DeviceFullError):  # only an eviction can help now
                (request,) = batch.requests
                request.least, request.needed_bytes = batch.least, job.sizes.whole_bytes
                refusal = Refusal(request, instance, error)
                self._refusals_in_hand += 1
        self._free([spoilt] if spoilt else [])
        if is_new_suspect:
            self.report_suspect(instance)
        if refusal:
            return self._refuse(refusal)
        return run.responses() if is_last else ()

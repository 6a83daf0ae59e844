"""A device: its streams, and the lock under which they and the event loop share the dispatcher.

The lock is held for deciding, and for the frees of a trim. Allocating, copying and running happen
outside it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue

from trtserve.backends.contract import Backend, RunResult, ShortOfMemoryError
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    DeviceError,
    DeviceFullError,
    DeviceLostError,
    OutOfMemoryError,
    TrtserveError,
)
from trtserve.executor import shortcut
from trtserve.executor.instance import Model
from trtserve.executor.limits import Limits, limits_of
from trtserve.executor.outcomes import RUN_FAILED, UNSPLITTABLE, Ending
from trtserve.executor.pieces import Pieces
from trtserve.executor.pressure import MAX_TRIES, Pressure
from trtserve.executor.replies import Outcomes, Reply, reply, settle
from trtserve.executor.run import execute
from trtserve.memory.budget import Budget, Reservation
from trtserve.memory.ledger import Account
from trtserve.scheduler.holdings import Holdings
from trtserve.scheduler.jobs import Job, Refusal
from trtserve.scheduler.requests import Request
from trtserve.scheduler.scheduler import Dispatcher
from trtserve.units import format_duration

logger = logging.getLogger(__name__)

MAX_WAIT_NS = 7 * 86400 * 10**9  # the platform's timers overflow on what a caller can ask for


@contextmanager
def open_devices(backends: Sequence[Backend], config: ServerConfig) -> Iterator[list["Device"]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(Device(each, config, limits_of(each, config, backends[0]))))
            for each in backends
        ]


class Device:
    """Streams belong to the device, so a thousand models cost no more threads than one."""

    def __init__(
        self, backend: Backend, config: ServerConfig, limits: Limits | None = None
    ) -> None:
        budget_bytes, pool_bytes = limits or limits_of(backend, config, backend)
        self.backend = backend
        self.info = backend.device
        self.budget = Budget(budget_bytes, backend.allocator)
        self.pressure = Pressure(self.budget, backend.gauges, self.fail)
        self.dispatcher = Dispatcher(
            self.budget,
            self.info.stream_count,
            config.device.kernel_cache_size,
            pool_bytes,
            shrinks_batches=config.device.dynamic_batch_sizing,
        )
        self.failure: DeviceLostError | None = None  # whoever sees one ends the server
        # Offered a request that doesn't fit, on a stream's thread. If it takes it, it answers it.
        self.take_refused: Callable[[Request], bool] = lambda _: False
        # Told of a model on which the device keeps failing a request, on a stream's thread.
        self.report_suspect: Callable[[Model], None] = lambda _: None
        self.reply_when_idle: Reply = reply  # for a stream that is about to sleep
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)  # only the loader waits on it
        # A stream sleeps until something is put in its own.
        self._alarms = [SimpleQueue[None]() for _ in range(self.info.stream_count)]
        # The stream that ran last is woken first, so light traffic grows only one pool block.
        self._sleepers: list[int] = []
        self._waking: int | None = None
        self._is_load_waiting = False
        self._refusals_in_hand = 0  # out of their queues, and not yet answered or taken back
        self._is_closing = False
        self._used_ns: int | None = None  # None: its pools are as the last idle trim left them
        self._streams = [
            threading.Thread(
                target=self._run_stream, args=(stream,), name=f"stream-{stream}", daemon=True
            )
            for stream in range(self.info.stream_count)
        ]
        for thread in self._streams:
            thread.start()

    def submit(
        self, model: Model, request: Request, *, is_accepted: bool = False, is_alone: bool = False
    ) -> bool:
        """False if the model is being retired. Raises if the request doesn't suit it.

        `is_alone`: the caller is the event loop, with nothing else to do. A short run is then made
        at once, in a sleeping stream's name.
        """
        if request.outputs:
            model.fitter.check_outputs(request.outputs)
        if request.pieces is None:
            request.fit = model.fit(request.inputs)
        elif request.model is not model:  # a reload has come between, so it starts again
            request.timeout_ns *= not request.has_begun
            request.inputs, request.pieces = request.pieces.inputs, None
            request.fit = model.fit(request.inputs)
        if request.fit.piece_rows:
            request.pieces = Pieces(model, request.inputs, request.fit)
            request.pieces.cut_next(request)
        with self._lock:
            if not model.takes_requests:
                return False
            dispatcher, work = self.dispatcher, None
            is_alone = is_alone and request.fit.shapes == model.short_shapes and not request.pieces
            is_idle = (
                is_alone and not (dispatcher.turns or dispatcher.jobs) and self._waking is None
            )
            dispatcher.submit(model, request, is_accepted=is_accepted)
            if is_idle and self._sleepers:
                work = self._take_work(self._sleepers[-1])
            if work is None:
                self._wake_a_stream()
                return True
        self._work_on_the_loop(work)
        return True

    def withdraw(self, model: Model, request: Request) -> bool:
        with self._lock:
            is_withdrawn = self.dispatcher.withdraw(model, request)
            self._wake_a_stream()  # others may have been waiting behind it
            self._progress.notify()
            return is_withdrawn

    def delay(self, model: Model, request: Request) -> None:
        with self._lock:
            is_waiting = self.dispatcher.withdraw(model, request)
            request.is_delayed = True
            if is_waiting:
                self.dispatcher.submit(model, request, is_accepted=True)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Lets the calling thread load models beside the traffic. One thread at a time."""
        try:
            with self.backend.stream():
                yield
        finally:
            with self._lock:
                self._wake_a_stream()  # a batch may have been waiting for what the load held

    @contextmanager
    def still(self) -> Iterator[Holdings]:
        """No job starts or ends meanwhile, so be brief."""
        with self._lock:
            yield self.dispatcher.holdings

    def room_bytes(self) -> int:
        """For a load, which leaves a margin on a device that has run out."""
        with self._lock:
            return self.dispatcher.holdings.room_bytes() - self.pressure.margin_bytes

    def note_full(self, earlier_tries: int) -> None:
        """The device has run out, though the budget had room. Called with no lock held."""
        if earlier_tries:
            with suppress(DeviceLostError, DeviceError):  # the next try meets it again
                self.trim()
        self.pressure.note_full(earlier_tries)

    def refuse(self, purpose: str, needed_bytes: int, free_bytes: int) -> OutOfMemoryError:
        with self._lock:
            self.dispatcher.memory_refusals += 1
        return self.budget.refusal(purpose, needed_bytes, free_bytes)

    def hurry(self, model: Model) -> None:
        with self._lock:
            model.is_draining = True
            self._wake_a_stream()

    def drain(self, model: Model) -> None:
        """On the loader's thread, with nothing reserved: waits until it has no work."""
        self.hurry(model)
        with self._lock:
            self._progress.wait_for(lambda: not (model.in_flight or self._refusals_in_hand))

    def retire(self, model: Model) -> None:
        """Takes no more requests for it, drains it and closes it."""
        with self._lock:
            model.takes_requests = False
        self.drain(model)
        with self.loading():
            with self._lock:
                self.dispatcher.forget(model)
            model.close()

    def trim(self) -> int:
        """Returns how much it gave back."""
        with self.backend.stream(), self._lock:
            return self.dispatcher.trim()

    def trim_if_idle(self, idle_ns: int) -> None:
        with self._lock:
            used_ns = self._used_ns
            if self.dispatcher.jobs or used_ns is None or time.monotonic_ns() - used_ns < idle_ns:
                return
            self._used_ns = None
        self.trim()

    def provide(self, lease_bytes: int, io_bytes: int) -> None:
        with self.backend.stream(), self._lock, suppress(OutOfMemoryError, DeviceFullError):
            self._used_ns = time.monotonic_ns()
            self.dispatcher.supply.provide(lease_bytes, io_bytes)

    def watch(self, run_timeout_ns: int, watchdog_ns: int) -> None:
        """Called now and then. It stops long runs, and gives the device up if one doesn't end."""
        now_ns = time.monotonic_ns()
        for stream, job in self.dispatcher.jobs.copy().items():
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
                    if self.dispatcher.jobs.get(stream) is job and (context := job.slot.context):
                        job.is_interrupted = True
                        context.interrupt()

    def fail(self, error: DeviceLostError) -> None:
        self.failure = self.failure or error

    def close(self) -> None:
        """Lets running jobs end, and frees the pools. Queued requests get no answer."""
        with self._lock:
            self._is_closing = True
            for stream in self._sleepers:
                self._alarms[stream].put(None)
        for thread in self._streams:
            thread.join()
        self.trim()
        self.budget.withhold(0)

    def reserve(
        self, owner: Account, purpose: str, least_bytes: int, wanted_bytes: int = 0
    ) -> Reservation:
        """Inside `loading`. It evicts nothing."""
        with self._lock:
            # No new job starts meanwhile, so steady traffic can't starve the load.
            self._is_load_waiting = True
            try:
                while not (
                    reservation := self.dispatcher.reserve_for_load(
                        owner, purpose, least_bytes, wanted_bytes
                    )
                ):
                    self._progress.wait()
            finally:
                self._is_load_waiting = False
                self._wake_a_stream()
            return reservation

    def _wake_a_stream(self) -> None:
        """One at a time: a stream that finds work wakes the next if there is more."""
        if self._waking is None and self._sleepers and self.dispatcher.turns:
            self._waking = self._sleepers[-1]
            self._alarms[self._waking].put(None)

    def _run_stream(self, stream: int) -> None:
        """It has its next work, or is asleep, before it answers: a caller may be straight back."""
        alarm = self._alarms[stream]
        answered: tuple[Sequence[Request], Outcomes] | None = None
        with self.backend.stream():
            while True:
                work, sleep_s = self._find_work(stream)
                if answered and answered[1]:
                    (reply if work else self.reply_when_idle)(*answered)
                answered = None  # or a sleeping stream would keep the last request's tensors
                if isinstance(work, Job):
                    answered = work.batch.requests, self._run_job(work)
                elif work:
                    self._refuse(work)
                elif self._is_closing:
                    return
                else:
                    try:
                        alarm.get(timeout=sleep_s)
                    except Empty:
                        continue

    def _find_work(self, stream: int) -> tuple[Job | Refusal | None, float | None]:
        """With none, it counts as asleep from here on, for at most that many seconds."""
        with self._lock:
            if stream in self._sleepers:
                self._sleepers.remove(stream)
            if self._waking == stream:
                self._waking = None
            if work := self._take_work(stream):
                self._wake_a_stream()
                return work, None
            self._sleepers.append(stream)
            if (due_ns := self.dispatcher.due_ns) is None:
                return None, None
            return None, max(min(due_ns - time.monotonic_ns(), MAX_WAIT_NS), 0) / 1e9

    def _take_work(self, stream: int) -> Job | Refusal | None:
        dispatcher = self.dispatcher
        dispatcher.due_ns = None
        if (
            not dispatcher.turns
            or stream in dispatcher.jobs
            or self._is_load_waiting
            or self._is_closing
        ):
            return None
        work = dispatcher.next_job(stream, time.monotonic_ns())
        self._refusals_in_hand += isinstance(work, Refusal)
        return work

    def _work_on_the_loop(self, work: Job | Refusal) -> None:
        if isinstance(work, Refusal):
            self._refuse(work)
        elif outcomes := self._run_job(work):
            settle(work.batch.requests, outcomes)
        if self.dispatcher.turns:  # a retry, or what the loader has queued meanwhile
            with self._lock:
                self._wake_a_stream()

    def _refuse(self, refusal: Refusal) -> None:
        request, is_full = refusal.request, isinstance(refusal.error, DeviceFullError)
        is_too_large = is_full or isinstance(refusal.error, OutOfMemoryError)
        has_room = is_too_large and not is_full and self._has_regained_room(request)
        is_taken = is_too_large and not has_room and self.take_refused(request)
        tries_again = has_room or (is_full and not is_taken)
        with self._lock:
            self._refusals_in_hand -= 1
            if tries_again and request.model and not request.is_abandoned:
                self.dispatcher.submit(request.model, request, is_accepted=True)
            self.dispatcher.memory_refusals += is_too_large and not (is_taken or tries_again)
            self._progress.notify()
        if not (is_taken or tries_again):
            reply([request], [refusal.error])

    def _has_regained_room(self, request: Request) -> bool:
        """Whoever took the device's memory may have given it back."""
        if not (withheld_bytes := self.budget.withheld_bytes):
            return False
        self.pressure.refresh()
        with self.still() as holdings:
            fits = 0 < request.needed_bytes <= holdings.room_bytes()
        return fits and self.budget.withheld_bytes < withheld_bytes

    def _run_job(self, job: Job) -> Outcomes:
        """One for each of its requests, or none if they are back in their queue."""
        dispatcher, model, batch = self.dispatcher, job.model, job.batch
        started_ns = time.monotonic_ns()
        ending = Ending(job, self._try(job), started_ns)
        result, error, shares = ending.result, ending.error, ending.shares
        if isinstance(error, DeviceLostError):
            self.fail(error)
        elif isinstance(error, DeviceError | DeviceFullError):
            return self._after_device_failure(job, ending, error)
        with self._lock:
            if job.is_interrupted:
                job.slot.close()
            dispatcher.release(job, result, time.time())
            self._used_ns = started_ns + ending.compute_ns
            if model.may_take_shortcut:
                is_short = result and shortcut.is_short(result, ending.compute_ns)
                model.short_shapes = batch.shapes if is_short else None
            if self._is_load_waiting or model.is_draining:
                self._progress.notify()
            if shares:
                count = len(shares) - ending.goes_on
                model.stats.record_batch(batch.rows, count, ending.steps_ns, model.last_used_s)
            elif ending.is_unsplittable:
                model.stop_batching(UNSPLITTABLE)
            if isinstance(error, ShortOfMemoryError):
                dispatcher.retry(job, error)
                return ()
            if error and len(batch.requests) > 1 and not isinstance(error, DeviceLostError):
                dispatcher.retry_apart(model, batch)
                return ()
            if ending.goes_on:
                dispatcher.continue_with(model, batch.requests[0])
                return ()
        return ending.outcomes()

    def _after_device_failure(
        self, job: Job, ending: Ending, error: DeviceError | DeviceFullError
    ) -> Outcomes:
        """The batch gets another try on a new context, and then each request one of its own.

        On a full device a request gets several, each after more room has been made.
        """
        dispatcher, model, requests = self.dispatcher, job.model, job.batch.requests
        is_full, refusal = isinstance(error, DeviceFullError), None
        earlier_tries = max(each.count_failure(is_full=is_full) for each in requests)
        is_last = len(requests) == 1 and earlier_tries >= (MAX_TRIES - 1 if is_full else 1)
        logger.log(
            logging.ERROR if is_last else logging.WARNING, "model '%s': %s", model.name, error
        )
        if is_full and is_last:
            self.pressure.give_up()
        elif is_full:
            self.note_full(earlier_tries)
        with self._lock:
            dispatcher.release(job, None, time.time())
            self._progress.notify()
            if is_last:
                dispatcher.memory_refusals += is_full
                is_new_suspect, model.is_suspect = not model.is_suspect, True
            elif not earlier_tries:
                dispatcher.retry_as_it_was(model, job.batch)
            elif len(requests) > 1:
                dispatcher.retry_apart(model, job.batch)
            elif isinstance(error, DeviceFullError):  # only an eviction can help now
                requests[0].least, requests[0].needed_bytes = job.batch.least, job.sizes.whole_bytes
                refusal = Refusal(requests[0], error)
                self._refusals_in_hand += 1
        if refusal:
            self._refuse(refusal)
        if not is_last:
            return ()
        if is_new_suspect:
            self.report_suspect(model)
        return ending.outcomes()

    def _try(self, job: Job) -> RunResult | ShortOfMemoryError | TrtserveError:
        """A stream outlives any failure of its job."""
        if self.failure:
            with job.reservation:
                return self.failure
        try:
            return execute(job, self.budget.ledger, self.dispatcher.pool, self.dispatcher.buffers)
        except (ShortOfMemoryError, TrtserveError) as error:
            return error.with_traceback(None)
        except Exception:
            logger.exception("model '%s': a run failed", job.model.name)
            return TrtserveError(RUN_FAILED)

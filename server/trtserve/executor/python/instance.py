"""A Python model's instance: one version on one device, with its queue and its workers."""

import asyncio
import itertools
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from trtserve.backends.contract import DeviceInfo
from trtserve.errors import TrtserveError, UnavailableError
from trtserve.executor.declared import Declaration, DeclaredInstance, ProcessId
from trtserve.executor.python.deadlocks import Waits
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.executor.python.slots import in_their_places, process_of
from trtserve.executor.python.worker import Owner, Worker
from trtserve.executor.stats import ModelStats
from trtserve.memory.budget import Block
from trtserve.memory.ledger import Account
from trtserve.scheduler.requests import Batch, Request, shed
from trtserve.spec.messages import MAX_WAIT_NS, Answer, Part, Response

_READINESS_S = 5.0
_PROCESS_LOST = "the process that had its earlier chunks has gone, by a reload or a restart"

_LOAD = attrgetter("load")
_numbers = itertools.count(1)


class PythonInstance(DeclaredInstance):
    """Batches requests for its workers. Any thread may queue one, and the loop does the rest.

    Its lock guards the queue, and comes after a servable's.
    """

    def __init__(
        self,
        declared: Declaration,
        device_info: DeviceInfo,
        account: Account,
        stats: ModelStats,
        runtime: PythonRuntime,
        workers: Sequence[Worker],
        block: Block | None,
    ) -> None:
        """Takes over the workers, and the block that stands for the memory that it declares."""
        super().__init__(declared, device_info, account, stats)
        self.executor_id = f"python-{next(_numbers)}"
        self.awaited_call_ids: frozenset[int] = frozenset()  # as of the runtime's last tick
        self._runtime = runtime
        self._loop = runtime.loop
        self._workers = workers
        self._block = block
        self._lock = threading.Lock()
        self._drained = threading.Condition(self._lock)
        self._takes_requests = True
        self._is_draining = False
        # A worker is idle, and no dispatch is on its way, so a new request must ask for one.
        self._needs_waking = False
        self._timer: asyncio.TimerHandle | None = None
        self._respond = runtime.respond
        self._readiness: asyncio.Future[list[bool]] | None = None
        self._stopping: asyncio.Future[None] | None = None

    @property
    def processes(self) -> list[ProcessId]:
        running = ((each.name, each.process) for each in self._workers)
        return [ProcessId(name, each.pid) for name, each in running if each and each.is_open]

    @property
    def why_not_ready(self) -> str | None:
        if all(failures := [each.failure for each in self._workers]):
            return f"its process has ended, and can't be started again: {failures[0]}"
        return None

    async def start(self, args: Sequence[Mapping[str, str]]) -> None:
        """Initializes each worker with its arguments, all at once."""
        self._runtime.add(self)
        owner = Owner(self, self._note_progress)
        pairs = zip(self._workers, args, strict=True)
        starts = [asyncio.create_task(worker.start(owner, own)) for worker, own in pairs]
        try:
            await asyncio.gather(*starts)
        finally:
            for each in starts:
                each.cancel()
        self._dispatch()

    async def warm_up(self, request: Request) -> None:
        """Runs a request before it serves, and raises the first error that comes of it."""
        outcomes: asyncio.Queue[object] = asyncio.Queue()

        def collect(responses: Sequence[Response], is_idle: bool = False, /) -> None:
            for _, outcome in responses:
                outcomes.put_nowait(outcome)

        self._respond, self._is_draining = collect, True
        try:
            self.validate(request)
            self.submit(request, is_accepted=True)
            while isinstance(outcome := await outcomes.get(), Part):
                if isinstance(outcome.outcome, TrtserveError):
                    raise outcome.outcome
                self.acknowledge(request.id, 1)
            if isinstance(outcome, TrtserveError):
                raise outcome
        finally:
            self._respond, self._is_draining = self._runtime.respond, False

    def submit(self, request: Request, *, is_accepted: bool) -> bool:
        if self._workers[0].failure and (reason := self.why_not_ready):
            raise UnavailableError(reason)
        with self._lock:
            if not self._takes_requests:
                return False
            if request.chunk and len(self._workers) > 1:  # no batch has chunks for two processes
                own = process_of(request, len(self._workers)), request.fit.key
                request.fit = request.fit._replace(key=own)
            self.queue.add(request, is_accepted=is_accepted)
            request.executor_id = self.executor_id
            needs_waking, self._needs_waking = self._needs_waking, False
        if needs_waking:
            self._wake()
        return True

    def withdraw(self, request: Request, *, has_expired: bool = False) -> bool:
        """Takes a request out of the queue. If it is running and abandoned, the model is told."""
        with self._lock:
            if is_waiting := self.queue.withdraw(request):
                self.queue.note_gone(request, time.monotonic_ns(), has_expired=has_expired)
                self._drained.notify_all()
        if request.is_abandoned and not is_waiting:
            for worker in self._workers:
                self._loop.call_soon_threadsafe(worker.cancel, request.id)
        return is_waiting

    def delay(self, request: Request) -> None:
        with self._lock:
            is_waiting, request.is_delayed = self.queue.withdraw(request), True
            if is_waiting:
                self.queue.add(request, is_accepted=True)

    async def ask_readiness(self) -> str | None:
        if self.why_not_ready or not self._workers[0].checks_readiness:
            return self.why_not_ready
        return await asyncio.wrap_future(self._runtime.submit(self._ask_workers()))

    def waits_for(self, call_ids: Collection[int]) -> bool:
        own = (call.id for worker in self._workers for call in worker.own_calls)
        return not self.awaited_call_ids.union(own).isdisjoint(call_ids)

    def flush(self) -> None:
        if not self._is_draining:
            self._is_draining = True
            self._wake()

    def drain(self) -> None:
        self.flush()
        with self._lock:
            self._drained.wait_for(lambda: not self.in_flight)

    def retire(self) -> None:
        with self._lock:
            self._takes_requests = False
        self.drain()
        self.close()

    def close(self) -> None:
        """Ends its processes, and only then gives back their memory."""
        if self._stopping is None or not self._stopping.done():
            self._runtime.submit(self.stop()).result()
        block, self._block = self._block, None
        if block:
            block.free()

    # The rest is for the runtime's loop.

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.ensure_future(self._stop())
        await asyncio.shield(self._stopping)

    def watch(self) -> None:
        for worker in self._workers:
            worker.watch()

    def waits(self) -> Waits:
        with self._lock:
            waiting = self.queue.waiting()
        return Waits(
            self.name,
            [each.waits() for each in self._workers if not each.failure],
            {each.id: each.extras.call_id for each in waiting if each.extras.call_id},
            frozenset(call.id for each in self._workers for call in each.own_calls),
            frozenset[int]().union(*(each.served_call_ids for each in self._workers)),
        )

    def acknowledge(self, request_id: int, count: int) -> None:
        for worker in self._workers:
            worker.acknowledge(request_id, count)

    def fail_call(self, call_id: int, error: TrtserveError) -> None:
        for worker in self._workers:
            worker.fail_call(call_id, error)

    def fail_queued(self, request_id: int | None, error: TrtserveError) -> None:
        """Fails that request if it still waits. With no id, it fails all that do."""
        with self._lock:
            failed = [each for each in self.queue.waiting() if request_id in (None, each.id)]
            for request in failed:
                self.queue.withdraw(request)
            self._drained.notify_all()
        self._respond([(each.id, error) for each in failed], True)

    async def _stop(self) -> None:
        self.fail_queued(None, UnavailableError("it was stopped before its turn"))
        await asyncio.gather(*(each.stop() for each in self._workers))
        self.fail_queued(None, UnavailableError("it was stopped before its turn"))
        self._runtime.remove(self)

    async def _ask_workers(self) -> str | None:
        """Asks each process's `is_ready`. Callers share a check, which may hang."""
        if self._readiness is None or self._readiness.done():
            asked = (each.ask_readiness() for each in self._workers if each.is_serving)
            self._readiness = asyncio.gather(*asked)
        try:
            answers = await asyncio.wait_for(asyncio.shield(self._readiness), _READINESS_S)
        except TimeoutError:
            return f"its is_ready took longer than {_READINESS_S:g} s"
        except TrtserveError as error:
            return str(error)
        return None if all(answers) else "its is_ready returned False"

    def _wake(self) -> None:
        if threading.get_ident() == self._runtime.thread_id:
            self._dispatch()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._dispatch)

    def _note_progress(self, responses: list[Response], ended_count: int) -> None:
        """Gives the workers their next batches before it responds, so that they wait the least."""
        if ended_count:
            with self._lock:
                self.running_count -= ended_count
                if self._is_draining:
                    self._drained.notify_all()
        if responses and isinstance(last := responses[-1][1], Answer):
            self.queue.run_ns = last.compute_ns
        self._dispatch()
        if responses:
            self._respond(responses, True)
        elif reason := self.why_not_ready:
            self.fail_queued(None, UnavailableError(reason))

    def _dispatch(self) -> None:
        """Gives each idle worker a batch, those with the fewest open requests first."""
        workers = self._workers
        if self.view.sequence:
            self._dispatch_chunks()
            return
        for worker in workers if len(workers) == 1 else sorted(workers, key=_LOAD):
            if worker.is_idle:
                now_ns = time.monotonic_ns()
                with self._lock:
                    batch = self._take_batch(now_ns) if self.queue.depth else None
                    self._needs_waking = batch is None
                if batch is None:
                    return
                worker.execute(batch, now_ns)

    def _dispatch_chunks(self) -> None:
        """Gives each idle worker a batch of its own sequences, or fails them if it can't start."""
        with self._lock:
            self._needs_waking = False
        for index, worker in enumerate(self._workers):
            while worker.is_idle or worker.failure:
                now_ns = time.monotonic_ns()
                with self._lock:
                    batch = self._take_batch(now_ns, index) if self.queue.depth else None
                    self._needs_waking |= batch is None
                if batch is None:
                    break
                self._execute_chunks(worker, batch, now_ns)

    def _execute_chunks(self, worker: Worker, batch: Batch, now_ns: int) -> None:
        tensors, config = self.view.sequence, self.declared.config
        assert tensors is not None
        assert config.sequences is not None
        chunks, failures = list[Request](), list[Response]()
        for request in batch.requests:
            try:
                # The slot of one that is abandoned may be another sequence's by now.
                if worker.failure or request.is_abandoned:
                    raise UnavailableError(f"its process can't be started again: {worker.failure}")
                if request.chunk:
                    request.chunk.enter((self.executor_id, worker.start_count), _PROCESS_LOST)
                chunks.append(request)
            except TrtserveError as error:
                failures.append((request.id, error.with_traceback(None)))
        laid_out = chunks
        if config.sequences.strategy == "direct":
            laid_out = in_their_places(chunks, len(self._workers), tensors)
        with self._lock:
            self.running_count += len(laid_out) - len(batch.requests)
            self._drained.notify_all()
        if laid_out:
            worker.execute(replace(batch, requests=laid_out), now_ns)
        if failures:
            self._respond(failures, True)
        # A decoupled model may keep a chunk open until a later one comes, which now goes after it.
        for request in laid_out if self.declared.is_decoupled else ():
            if request.chunk:
                request.chunk.is_taken = True
                self._runtime.note_taken(request.id)
            elif request not in chunks:
                worker.cancel(request.id)

    def _take_batch(self, now_ns: int, process: int | None = None) -> Batch | None:
        """Takes the most urgent batch that is due, and whose callers will wait for its answer."""
        queue = self.queue
        while batch := self._first_due(now_ns, process):
            if leaving := queue.next_to_shed(batch, now_ns):
                queue.withdraw(leaving)
                self._drained.notify_all()
                self._loop.call_soon(self._respond, [(leaving.id, shed(leaving, now_ns))], True)
            elif not queue.defer_late(batch, now_ns):
                self.running_count += len(batch.requests)  # first, for those who take no lock
                queue.take(batch)
                return batch
        return None

    def _first_due(self, now_ns: int, process: int | None) -> Batch | None:
        """Returns the most urgent batch that is due. If none is yet, it comes back when one is."""
        due_ns = now_ns + MAX_WAIT_NS
        for batch in self.queue.candidates(self.batching.enabled):
            if process is not None and process_of(batch.requests[0], len(self._workers)) not in (
                None,
                process,
            ):
                # The timer is shared, so it must not forget another process's batch.
                due_ns = min(due_ns, batch.due_ns) if batch.due_ns > now_ns else due_ns
                continue
            if batch.due_ns > now_ns and not self._is_draining:
                due_ns = min(due_ns, batch.due_ns)
            else:
                return batch
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later((due_ns - now_ns) / 1e9, self._dispatch)
        return None

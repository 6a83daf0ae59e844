"""Carries out one job with no lock held: the run itself, and each request's share of the result."""

import logging
import time
from collections.abc import Collection, Mapping

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import (
    DeviceError,
    DeviceFullError,
    InvalidRequestError,
    OutOfMemoryError,
    TrtserveError,
)
from trtserve.executor.instance import ModelInstance, close_context
from trtserve.memory.budget import Block, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.scheduler.decisions import Job
from trtserve.scheduler.memory_plan import MemoryPlan
from trtserve.scheduler.requests import Batch
from trtserve.spec.messages import Answer, Response
from trtserve.spec.padding import Padding
from trtserve.spec.tensors import Array

logger = logging.getLogger(__name__)

UNSPLITTABLE = "under traffic, an output's rows or length weren't the batch's"
_RUN_FAILED = "the run failed; the server's log has the cause"
_INTERRUPTED = "its run took longer than the server's run_timeout, and was stopped"
# Under both of these, handing a run to a stream takes as long as making it.
_MAX_SHORT_RUN_NS = 250_000
_MAX_SHORT_RUN_BYTES = 1 << 16


class BatchResult:
    """What has come of a job: `shares`, one for each request, or else an `error`."""

    def __init__(self, job: Job, instance: ModelInstance) -> None:
        self._job, self._instance, self.started_ns = job, instance, time.monotonic_ns()
        self.result: RunResult | None = None
        self.error: ShortOfMemoryError | TrtserveError | None = None
        self.shares: list[Mapping[str, Array]] | None = None
        self.is_unsplittable = False
        self.compute_ns = 0
        self._steps_ns = 0, 0, 0

    def compute(self, ledger: Ledger, memory: MemoryPlan) -> None:
        """Makes the run. It never raises, since a stream outlives any failure of its job."""
        job, instance = self._job, self._instance
        try:
            self.result = result = execute(job, instance, ledger, memory)
            ended_ns, started_ns = time.monotonic_ns(), self.started_ns
            self.compute_ns = ended_ns - started_ns
            if instance.first_run.is_due:
                instance.first_run.look_at(result)
            self.shares = split_outputs(job.batch, result.outputs, instance.padding)
            if self.shares is None:
                self.is_unsplittable = True
                logger.warning("model '%s': batching is now off: %s", instance.name, UNSPLITTABLE)
                raise TrtserveError(f"it had to be split or padded, but {UNSPLITTABLE}")
            ready_ns, now_ns = job.ready_ns, time.monotonic_ns()
            self._steps_ns = ready_ns - started_ns, ended_ns - ready_ns, now_ns - ended_ns
        except (ShortOfMemoryError, TrtserveError) as error:
            self.error = error.with_traceback(None)
        except Exception:
            logger.exception("model '%s': a run failed", instance.name)
            self.error = TrtserveError(_RUN_FAILED)

    def record(self, now_s: float) -> None:
        """Adds the run to its model's counts, under the device's lock."""
        job, instance, result = self._job, self._instance, self.result
        batch, stats, instance.last_used_s = job.batch, instance.stats, now_s
        if job.switches_profile:
            stats.profile_switches += 1
        if result:
            profile = instance.profiles[batch.profile]
            stats.runs[instance.device_info.id, profile.name, profile.strategy] += 1
            stats.batch_rows.observe(batch.rows)
        if self.shares:
            count = 0 if batch.requests[0].is_continuation else len(self.shares)
            stats.record_batch(batch.rows, count, self._steps_ns, now_s)
            instance.note_time(batch, self._steps_ns[1])
        elif self.is_unsplittable:
            instance.stop_batching(UNSPLITTABLE)
        if instance.may_run_inline:
            is_short = (
                result
                and self.compute_ns < _MAX_SHORT_RUN_NS
                and result.need.block_bytes + result.need.io_bytes < _MAX_SHORT_RUN_BYTES
            )
            instance.short_shapes = batch.shapes if is_short else None

    def responses(self) -> list[Response]:
        instance, batch, error = self._instance, self._job.batch, self.error
        if self.shares is None:
            assert isinstance(error, TrtserveError)
            if self._job.is_interrupted and isinstance(error, InvalidRequestError):
                error = InvalidRequestError(_INTERRUPTED)
            return [(each.id, error) for each in batch.requests]
        version, revision, view = instance.version, instance.revision, instance.view
        profile, rows, compute_ns = instance.profiles[batch.profile], batch.rows, self.compute_ns
        responses: list[Response] = []
        for request, share in zip(batch.requests, self.shares, strict=True):
            queue_ns = self.started_ns - request.arrived_ns
            answer = Answer(share, version, revision, view, profile, rows, queue_ns, compute_ns)
            responses.append((request.id, answer))
        return responses


def execute(job: Job, instance: ModelInstance, ledger: Ledger, memory: MemoryPlan) -> RunResult:
    """Runs a job. Whether it returns or raises, its reservation and leases have been given back."""
    sizes, pool, buffers = job.sizes, memory.pool, memory.buffers
    pools = buffers.account, pool.account
    with job.reservation as reservation:
        # A run may use the whole of its stream's blocks, so that fewer runs outgrow them.
        io = buffers.block(job.stream, whole_pages(sizes.io_bytes), reservation)
        if sizes.passing_lease_bytes:
            with reservation.allocate(
                sizes.passing_lease_bytes, Kind.ACTIVATION, kept=False
            ) as own:
                return _run(job, instance, io, own, ledger, pools)
        lease = (
            pool.block(job.stream, sizes.lease_bytes, reservation) if sizes.lease_bytes else None
        )
        return _run(job, instance, io, lease, ledger, pools)


def _run(
    job: Job,
    instance: ModelInstance,
    io: Block,
    lease: Block | None,
    ledger: Ledger,
    pools: tuple[Account, Account],
) -> RunResult:
    batch, sizes, slot = job.batch, job.sizes, job.slot
    instance.prepare(slot, batch.profile, sizes.own_block_bytes, job.reservation)
    assert slot.context is not None
    parts, account = _gather(batch, instance.padding), instance.profile_accounts[batch.profile]
    # A context's own block may come only with the run itself.
    block_bytes = (
        sizes.lease_bytes
        or sizes.passing_lease_bytes
        or max(slot.held_bytes - instance.engine.context_state_bytes, 0)
    )
    io_bytes, lease_bytes = sizes.io_bytes, sizes.lease_bytes
    live_bytes, is_spoilt = min(sizes.live_bytes, block_bytes), False
    wanted: Collection[str] = ()
    if (
        batch.requests[0].outputs or instance.view.changes_outputs
    ) and not instance.first_run.is_due:
        wanted = {name for each in batch.requests for name in each.outputs or instance.view.outputs}
    ledger.lend(account, pools, io_bytes, lease_bytes, live_bytes)
    try:
        job.ready_ns = time.monotonic_ns()
        result = slot.context.run(batch.shapes, parts, io, lease, job.reservation, wanted)
        # New shapes have no figures until they have run, so the marks get them now.
        need = result.need
        if (
            need.io_bytes > io_bytes
            or result.live_bytes > live_bytes
            or 0 < lease_bytes < need.block_bytes
        ):
            more_io = max(need.io_bytes - io_bytes, 0)
            more_lease = max(whole_pages(need.block_bytes) - lease_bytes, 0) if lease_bytes else 0
            more_live = max(result.live_bytes - live_bytes, 0)
            ledger.lend(account, pools, more_io, more_lease, more_live)
            ledger.lend(account, pools, -more_io, -more_lease, -more_live)
        return result
    except ShortOfMemoryError as shortage:
        is_spoilt = bool(shortage.missing_bytes) or (
            job.switches_profile and not instance.has_slow_setup
        )
        raise
    except (OutOfMemoryError, DeviceFullError, DeviceError):
        is_spoilt = True  # there is no telling what a failed call has left of its context
        raise
    finally:
        ledger.lend(account, pools, -io_bytes, -lease_bytes, -live_bytes)
        if is_spoilt:
            close_context(slot)


def _gather(batch: Batch, padding: Padding | None) -> dict[str, list[Array]]:
    parts = {}
    for name, _ in batch.shapes:
        parts[name] = [each.inputs[name] for each in batch.requests]
    if padding is None:
        return parts
    for index, request in enumerate(batch.requests):
        if 0 < request.fit.length < batch.length:
            for name, shape in batch.shapes:
                parts[name][index] = padding.pad(
                    name, parts[name][index], shape, request.fit.length
                )
    return parts


def split_outputs(
    batch: Batch, outputs: Mapping[str, Array], padding: Padding | None
) -> list[Mapping[str, Array]] | None:
    """Cuts out each request's rows, at its own length. None if an output lacks the batch's."""
    requests, shares = batch.requests, [outputs]
    if len(requests) > 1 or requests[0].is_slice:
        if any(array.shape[:1] != (batch.rows,) for array in outputs.values()):
            return None
        shares, start = [], 0
        for request in requests:
            end = start + request.fit.rows
            shares.append(share := {})
            for name, array in outputs.items():
                share[name] = array[start:end]
            start = end
    if padding and any(0 < each.fit.length < batch.length for each in requests):
        if not padding.can_trim(outputs, batch.length):
            return None
        pairs = zip(shares, requests, strict=True)
        return [padding.trim(each, request.fit.length) for each, request in pairs]
    return shares

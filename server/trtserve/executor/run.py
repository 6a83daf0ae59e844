"""Carries out a job on its stream's thread, with no lock held."""

import time
from collections.abc import Collection

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import DeviceError, DeviceFullError, OutOfMemoryError
from trtserve.memory.budget import Block, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.memory.pool import Pool
from trtserve.scheduler.jobs import Job
from trtserve.scheduler.requests import Batch
from trtserve.spec.padding import Padding
from trtserve.spec.tensors import Array


def execute(job: Job, ledger: Ledger, pool: Pool, buffers: Pool) -> RunResult:
    """Whether it returns or raises, the reservation and the leases have been given back."""
    sizes = job.sizes
    with job.reservation as reservation:
        # A run may use the whole of its stream's blocks, so that fewer runs outgrow them.
        io = buffers.block(job.stream, whole_pages(sizes.io_bytes), reservation)
        if sizes.passing_lease_bytes:
            with reservation.allocate(
                sizes.passing_lease_bytes, Kind.ACTIVATION, kept=False
            ) as own:
                return _run(job, io, own, ledger, (buffers.account, pool.account))
        lease = (
            pool.block(job.stream, sizes.lease_bytes, reservation) if sizes.lease_bytes else None
        )
        return _run(job, io, lease, ledger, (buffers.account, pool.account))


def _run(
    job: Job, io: Block, lease: Block | None, ledger: Ledger, pools: tuple[Account, Account]
) -> RunResult:
    model, batch, sizes, slot = job.model, job.batch, job.sizes, job.slot
    model.prepare(slot, batch.profile, sizes.own_block_bytes, job.reservation)
    assert slot.context is not None
    parts, account = _gather(batch, model.padding), model.profile_accounts[batch.profile]
    # A context's own block may come only with the run itself.
    block_bytes = (
        sizes.lease_bytes
        or sizes.passing_lease_bytes
        or max(slot.held_bytes - model.engine.context_state_bytes, 0)
    )
    io_bytes, lease_bytes = sizes.io_bytes, sizes.lease_bytes
    live_bytes, is_spoilt = min(sizes.live_bytes, block_bytes), False
    wanted: Collection[str] = ()
    if (batch.requests[0].outputs or model.view.changes_outputs) and not model.first_run.is_due:
        wanted = {name for each in batch.requests for name in each.outputs or model.view.outputs}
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
            job.switches_profile and not model.has_slow_setup
        )
        raise
    except (OutOfMemoryError, DeviceFullError, DeviceError):
        is_spoilt = True  # there is no telling what a failed call has left of its context
        raise
    finally:
        ledger.lend(account, pools, -io_bytes, -lease_bytes, -live_bytes)
        if is_spoilt:
            slot.close()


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

"""Carries out a job on its lane's thread, with no lock held."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Block, whole_pages
from trtserve.memory.ledger import Kind, Ledger
from trtserve.memory.pool import Pool
from trtserve.padding import Padding
from trtserve.scheduling.jobs import Job
from trtserve.scheduling.requests import Batch
from trtserve.tensors import Array

_NO_LEASE = nullcontext()


def execute(job: Job, ledger: Ledger, pool: Pool, buffers: Pool) -> RunResult:
    """Whether it returns or raises, the reservation and the leases have been given back."""
    model, batch, sizes = job.model, job.batch, job.sizes
    account = model.profile_accounts[batch.profile]
    io_bytes = lent_bytes = live_bytes = 0

    def enter(new_io_bytes: int, new_lent_bytes: int, new_live_bytes: int) -> None:
        """In the order that keeps requested within committed, up or down."""
        nonlocal io_bytes, lent_bytes, live_bytes
        requested_bytes = new_io_bytes + new_live_bytes - io_bytes - live_bytes
        if requested_bytes < 0:
            ledger.request(account, requested_bytes)
        if new_io_bytes != io_bytes:
            ledger.lend(buffers.account, account, Kind.IO, new_io_bytes - io_bytes)
        if new_lent_bytes != lent_bytes:
            ledger.lend(pool.account, account, Kind.ACTIVATION, new_lent_bytes - lent_bytes)
        if requested_bytes > 0:
            ledger.request(account, requested_bytes)
        io_bytes, lent_bytes, live_bytes = new_io_bytes, new_lent_bytes, new_live_bytes

    with job.reservation as reservation, _passing_lease(job) as own_lease:
        parts = _gather(batch, model.padding)
        # The run may use all of the lane's blocks, which no one else can: fewer runs outgrow them.
        io = buffers.block(job.lane, whole_pages(sizes.io_bytes), reservation)
        lease = (
            pool.block(job.lane, sizes.lease_bytes, reservation) if sizes.lease_bytes else own_lease
        )
        model.prepare(job.slot, batch.profile, sizes.own_block_bytes, reservation)
        assert job.slot.context is not None
        # A context's own block may come only with the run itself.
        block_bytes = (
            sizes.lease_bytes
            or sizes.passing_lease_bytes
            or job.slot.held_bytes - model.engine.context_state_bytes
        )
        enter(sizes.io_bytes, sizes.lease_bytes, max(min(sizes.live_bytes, block_bytes), 0))
        try:
            job.ready_ns = time.monotonic_ns()
            result = job.slot.context.run(batch.shapes, parts, io, lease, reservation)
            # New shapes have no figures until they have run, so the marks get them now.
            enter(
                max(io_bytes, result.need.io_bytes),
                max(lent_bytes, whole_pages(result.need.block_bytes)) if sizes.lease_bytes else 0,
                max(live_bytes, result.live_bytes),
            )
            return result
        except (ShortOfMemoryError, OutOfMemoryError) as error:
            if isinstance(error, OutOfMemoryError) or error.missing_bytes or job.switches_profile:
                enter(0, 0, 0)
                job.slot.close()  # there is no telling what a refused allocation has left of it
            raise
        finally:
            enter(0, 0, 0)


def _passing_lease(job: Job) -> AbstractContextManager[Block | None]:
    if not (size_bytes := job.sizes.passing_lease_bytes):
        return _NO_LEASE
    return job.reservation.allocate(size_bytes, Kind.ACTIVATION, kept=False)


def _gather(batch: Batch, padding: Padding | None) -> dict[str, list[Array]]:
    parts = {name: [each.inputs[name] for each in batch.requests] for name, _ in batch.shapes}
    for index, request in enumerate(batch.requests if padding else ()):
        if padding and 0 < request.fit.length < batch.length:
            for name, shape in batch.shapes:
                parts[name][index] = padding.pad(
                    name, parts[name][index], shape, request.fit.length
                )
    return parts


def split_outputs(
    batch: Batch, outputs: Mapping[str, Array], padding: Padding | None
) -> list[Mapping[str, Array]] | None:
    """Each request's rows, at its own length. None if an output doesn't have the batch's."""
    requests, shares = batch.requests, [outputs]
    if len(requests) > 1 or requests[0].pieces:
        if any(array.shape[:1] != (batch.rows,) for array in outputs.values()):
            return None
        shares, start = [], 0
        for request in requests:
            end = start + request.fit.rows
            shares.append({name: array[start:end] for name, array in outputs.items()})
            start = end
    if padding and any(0 < each.fit.length < batch.length for each in requests):
        if not padding.can_trim(outputs, batch.length):
            return None
        pairs = zip(shares, requests, strict=True)
        return [padding.trim(share, request.fit.length) for share, request in pairs]
    return shares

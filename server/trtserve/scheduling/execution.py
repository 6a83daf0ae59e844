"""Carries out a job on its lane's thread, with no lock held."""

from collections.abc import Mapping

from trtserve.backends.contract import RunResult
from trtserve.memory.budget import whole_pages
from trtserve.memory.ledger import Kind, Ledger
from trtserve.memory.pool import Pool
from trtserve.scheduling.dispatcher import Job
from trtserve.scheduling.queue import Batch
from trtserve.tensors import Array


def execute(job: Job, ledger: Ledger, pool: Pool, buffers: Pool) -> RunResult:
    """Whether it returns or raises, the reservation and the leases have been given back."""
    model, batch, sizes = job.model, job.batch, job.sizes
    with job.reservation as reservation:
        io = buffers.block(job.lane, whole_pages(sizes.io_bytes), reservation)
        # The run may use all of the lane's block, which no one else can: fewer runs outgrow it.
        lease = pool.block(job.lane, sizes.lease_bytes, reservation) if sizes.lease_bytes else None
        model.prepare(job.slot, batch.profile, sizes.own_block_bytes, reservation)
    assert job.slot.context is not None
    parts = {name: [each.inputs[name] for each in batch.requests] for name, _ in batch.shapes}

    account = model.profile_accounts[batch.profile]
    lent_bytes, live_bytes = sizes.lease_bytes, sizes.live_bytes
    ledger.lend(buffers.account, account, Kind.IO, sizes.io_bytes)
    ledger.lend(pool.account, account, Kind.ACTIVATION, lent_bytes)
    ledger.request(account, sizes.io_bytes + live_bytes)
    try:
        result = job.slot.context.run(batch.shapes, parts, io, lease)
        # New shapes have no figures until they have run, so the marks get them now.
        if lease and result.needed_bytes > lent_bytes:
            more_bytes = whole_pages(result.needed_bytes) - lent_bytes
            ledger.lend(pool.account, account, Kind.ACTIVATION, more_bytes)
            lent_bytes += more_bytes
        if result.live_bytes > live_bytes:
            ledger.request(account, result.live_bytes - live_bytes)
            live_bytes = result.live_bytes
        return result
    finally:
        ledger.request(account, -sizes.io_bytes - live_bytes)
        ledger.lend(pool.account, account, Kind.ACTIVATION, -lent_bytes)
        ledger.lend(buffers.account, account, Kind.IO, -sizes.io_bytes)


def split_outputs(batch: Batch, outputs: Mapping[str, Array]) -> list[Mapping[str, Array]] | None:
    """Each request's rows. None if an output doesn't have one row for each input row."""
    if len(batch.requests) == 1:
        return [outputs]
    if any(array.shape[:1] != (batch.rows,) for array in outputs.values()):
        return None
    shares: list[Mapping[str, Array]] = []
    start = 0
    for request in batch.requests:
        end = start + request.fit.rows
        shares.append({name: array[start:end] for name, array in outputs.items()})
        start = end
    return shares

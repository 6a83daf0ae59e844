"""What the front end does for sequences: it names their owners, and reports the chunks it loses.

A chunk that fails here never reaches the core, which would go on with its sequence one chunk short.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

from trtserve.api.intake import Call
from trtserve.errors import TrtserveError
from trtserve.protocol.request import InferRequest
from trtserve.spec.messages import Extras
from trtserve.spec.sequences import END, START, SequenceId


def owner_of(authorization: bytes | None) -> str:
    """Returns what stands for a call's key. With keys off, all callers are one."""
    if not authorization:
        return ""
    return hashlib.sha256(authorization.strip().partition(b" ")[2].strip()).hexdigest()


def sequence_header(chunk: Extras) -> tuple[bytes, bytes]:
    """Says which sequence an answer is of, and whether it starts it, for a fleet's proxy."""
    digest = hashlib.sha256(ascii((chunk.owner, chunk.correlation_id)).encode()).hexdigest()
    return b"trtserve-sequence", digest[:32].encode() + b";start" * bool(chunk.flags & START)


async def report_loss(
    call: Call,
    name: str,
    version: str | None,
    request: InferRequest | None,
    find_sequence_id: Callable[[], Awaitable[SequenceId]],
    error: BaseException,
) -> None:
    """Ends the sequence of a call that has failed, unless the core has seen to that."""
    core, reply = call.client.core, call.reply
    if not core.has_sequences(name):
        return
    if reply is not None:
        # After a run that has succeeded, the caller might send the chunk again.
        has_run = reply.done() and not reply.cancelled() and reply.exception() is None
        if not has_run or (request and request.extras.flags & END):
            return
    sequence_id = request.extras.correlation_id if request else await find_sequence_id()
    if sequence_id:
        cause = error if isinstance(error, TrtserveError) else TrtserveError(str(error))
        core.lose_chunk(
            name,
            version,
            Extras(correlation_id=sequence_id, owner=owner_of(call.authorization)),
            None if isinstance(error, asyncio.CancelledError) else cause,
        )

"""What a run comes to for each of its requests. Worked out with no lock held."""

import logging
import time
from collections.abc import Mapping

from trtserve.backends.contract import RunResult, ShortOfMemoryError
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.executor.replies import Outcomes
from trtserve.scheduler.jobs import Job
from trtserve.scheduler.requests import Answer, Batch
from trtserve.spec.padding import Padding
from trtserve.spec.tensors import Array

logger = logging.getLogger(__name__)

UNSPLITTABLE = "under traffic, an output's rows or length weren't the batch's"
RUN_FAILED = "the run failed; the server's log has the cause"
_INTERRUPTED = "its run took longer than the server's run_timeout, and was stopped"


class Ending:
    """It has `shares`, one for each request, or else an `error`."""

    def __init__(
        self, job: Job, outcome: RunResult | ShortOfMemoryError | TrtserveError, started_ns: int
    ) -> None:
        ended_ns, model = time.monotonic_ns(), job.model
        self._job, self._started_ns, self.compute_ns = job, started_ns, ended_ns - started_ns
        self.result: RunResult | None = None
        self.error: ShortOfMemoryError | TrtserveError | None = None
        self.shares: list[Mapping[str, Array]] | None = None
        self.is_unsplittable = False
        self.goes_on = False  # it was a piece of a request, and not the last
        if not isinstance(outcome, RunResult):
            self.error = outcome
            return
        self.result = outcome
        try:
            if model.first_run.is_due:
                model.first_run.look_at(outcome)
            self.shares = self._share_out(outcome.outputs, ended_ns)
        except TrtserveError as error:
            self.error = error.with_traceback(None)
        except Exception:  # a stream outlives any failure of its job
            logger.exception("model '%s': sharing out a run's outputs failed", model.name)
            self.error = TrtserveError(RUN_FAILED)
        ready_ns = job.ready_ns
        self.steps_ns = ready_ns - started_ns, ended_ns - ready_ns, time.monotonic_ns() - ended_ns

    def outcomes(self) -> Outcomes:
        job, batch, error = self._job, self._job.batch, self.error
        if self.shares is None:
            assert isinstance(error, TrtserveError)
            if job.is_interrupted and isinstance(error, InvalidRequestError):
                error = InvalidRequestError(_INTERRUPTED)
            return [error] * len(batch.requests)
        profile, first = job.model.profiles[batch.profile], batch.requests[0]
        if pieces := first.pieces:
            queue_ns = pieces.started_ns - first.arrived_ns
            return [Answer(pieces.outputs, profile, pieces.piece_rows, queue_ns, pieces.compute_ns)]
        return [
            Answer(share, profile, batch.rows, self._started_ns - each.arrived_ns, self.compute_ns)
            for each, share in zip(batch.requests, self.shares, strict=True)
        ]

    def _share_out(self, outputs: Mapping[str, Array], ended_ns: int) -> list[Mapping[str, Array]]:
        model, batch = self._job.model, self._job.batch
        if (shares := split_outputs(batch, outputs, model.padding)) is None:
            self.is_unsplittable = True
            logger.warning("model '%s': batching is now off: %s", model.name, UNSPLITTABLE)
            raise TrtserveError(f"it had to be split or padded, but {UNSPLITTABLE}")
        if pieces := batch.requests[0].pieces:
            pieces.add(batch.requests[0], shares[0], range(self._started_ns, ended_ns))
            self.goes_on = not pieces.is_done
        return shares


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

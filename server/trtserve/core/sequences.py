"""Passes the chunks of sequences through their models' sequence batchers, and keeps their states.

The states are in host memory, and belong to no instance, so an engine may be evicted between two
chunks. Any thread may call. One lock guards all batchers, and nothing else is taken under it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from trtserve.errors import InvalidRequestError, ServerFullError, TrtserveError
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.servable import Servable
from trtserve.scheduler.requests import Request
from trtserve.scheduler.sequences import NO_STATES, Limits, Moves, SequenceBatcher, lost, verbatim
from trtserve.spec.messages import Answer
from trtserve.spec.sequences import END, START, SequenceId
from trtserve.spec.tensors import DATATYPES, Array
from trtserve.units import format_size

_MAX_ID_CHARACTERS = 128  # as in Triton
_STRING_OBJECT_BYTES = 41

# For each model: a servable, and what is to be done for it.
_Work = deque[tuple[Servable, Moves]]


class Sequences:
    def __init__(
        self,
        servables: Callable[[], Mapping[str, Servable]],
        max_state_bytes: int,
        enqueue: Callable[[Servable, Request, bool], None],
        fail: Callable[[Sequence[tuple[Request, TrtserveError]]], None],
    ) -> None:
        """`enqueue` queues a chunk whose turn has come, or raises. `fail` answers with errors."""
        self._servables = servables
        self._max_state_bytes = max_state_bytes
        self._enqueue = enqueue
        self._fail = fail
        self._active: dict[SequenceBatcher, Servable] = {}  # those that have sequences
        # Those of ensembles, which their steps have yet to hear of.
        self._losses: list[tuple[Servable, SequenceId, str, str]] = []
        self._lock = threading.Lock()

    def takes(self, source: ModelSource, sequence_id: SequenceId) -> bool:
        """Says whether a request is a chunk. One to an ensemble is, if it will be to a step."""
        return source.config.sequences is not None or (
            bool(sequence_id) and self.has_stateful_steps(source)
        )

    def has_stateful_steps(self, source: ModelSource) -> bool:
        return source.config.ensemble is not None and any(self._stateful_steps(source))

    def add(
        self, servable: Servable, source: ModelSource, request: Request, is_alone: bool
    ) -> None:
        """Takes a chunk, whose response may come first. Raises if it is refused at the door."""
        sequence_id, extras = request.extras.correlation_id, request.extras
        if servable.is_ready and self._resume(servable, source, request):
            try:
                self._enqueue(servable, request, is_alone)
            except TrtserveError as error:
                self._work_off(_Work([(servable, self._refused(request, error))]))
            return
        _require_id(servable.name, sequence_id)
        try:
            servable.require_available(request.version)
        except TrtserveError as error:
            self.lose(servable, request.version, sequence_id, extras.owner, lost(error))
            raise
        moves = Moves()
        with self._lock:
            version = request.version or source.version
            if not (request.version or extras.flags & START):
                version = _version_of(servable, sequence_id, extras.owner) or version
            elif not request.version:
                for key, each in servable.sequences.items():
                    if key != version and each.limits and each.has(sequence_id, extras.owner):
                        why = "it was started again on another version"
                        each.lose(sequence_id, extras.owner, why, time.monotonic_ns(), moves)
            request.version = version  # a sequence stays with the version that it began with
            batcher = self._batcher(servable, servable.sources.get(version), version)
            request.sequences = batcher
            batcher.add(request, time.monotonic_ns(), moves)
            self._active[batcher] = servable
        self._carry_out(servable, moves, request if is_alone else None)

    def settle(
        self, servable: Servable, request: Request, outcome: Answer | TrtserveError
    ) -> Answer | TrtserveError:
        """Notes how a chunk's run has ended, and returns what its caller is to be told."""
        states, size_bytes = NO_STATES, 0
        if isinstance(outcome, Answer) and (own := outcome.view.sequence) and own.states:
            try:
                states, size_bytes = _next_states(servable, request, outcome)
                outcome.outputs = _asked_for(request, outcome)
            except TrtserveError as error:
                outcome = error.with_traceback(None)
        if isinstance(outcome, TrtserveError):
            return self.end(servable, request, lost(outcome)) or outcome
        with self._lock:
            if _batcher_of(request).rest(request, states, size_bytes, time.monotonic_ns()):
                return outcome
        return self.end(servable, request, None, states, size_bytes) or outcome

    def end(
        self,
        servable: Servable,
        request: Request,
        loss: str | None,
        states: Mapping[str, Array] = NO_STATES,
        size_bytes: int = 0,
    ) -> TrtserveError | None:
        """Ends a chunk's turn. Returns an error if it has succeeded, but its state has no room."""
        batcher, moves, refusal = _batcher_of(request), Moves(), None
        with self._lock:
            now_ns, extras = time.monotonic_ns(), request.extras
            if loss is None and batcher.is_running(request):
                growth_bytes = size_bytes - batcher.state_bytes_of(request)
                if refusal := self._lack_of_room(growth_bytes):
                    batcher.drop(request, lost(refusal), now_ns, moves)
                else:
                    batcher.finish(request, states, size_bytes, now_ns, moves)
            elif loss and not batcher.drop(request, loss, now_ns, moves) and _is_passed(request):
                batcher.lose(extras.correlation_id, extras.owner, loss, now_ns, moves)
        self._carry_out(servable, moves)
        return refusal

    def lose(
        self,
        servable: Servable,
        version: str | None,
        sequence_id: SequenceId,
        owner: str,
        loss: str,
    ) -> None:
        """Ends a sequence, after the chunks that have come, since the next one is lost."""
        work = _Work()
        with self._lock:
            self._lose(servable, version, sequence_id, owner, loss, work)
        self._work_off(work)

    def expire(self) -> None:
        """Ends idle sequences. It must be called several times a second."""
        work = _Work()
        with self._lock:
            for batcher, servable in list(self._active.items()):
                work.append((servable, moves := Moves()))
                batcher.expire(time.monotonic_ns(), moves)
                if not batcher:
                    del self._active[batcher]
        self._work_off(work)

    def _resume(self, servable: Servable, source: ModelSource, request: Request) -> bool:
        """Takes the usual chunk, to a model with one version, in far fewer steps than `add`."""
        if len(servable.sequences) != 1 or not (batcher := servable.sequences.get(source.version)):
            return False
        with self._lock:
            if is_resumed := batcher.config is source.config and batcher.resume(
                request, time.monotonic_ns()
            ):
                request.version = source.version
        return is_resumed

    def _refused(self, request: Request, error: TrtserveError) -> Moves:
        """Drops a chunk whose turn has come, and which its model's queue won't take."""
        moves = Moves(failed=[(request, error.with_traceback(None))])
        with self._lock:
            _batcher_of(request).drop(request, lost(error), time.monotonic_ns(), moves)
        return moves

    def _batcher(
        self, servable: Servable, source: ModelSource | None, version: str
    ) -> SequenceBatcher:
        """Returns a version's batcher, with the limits of its present config."""
        batcher = servable.sequences.get(version)
        if batcher is not None and source is None:
            return batcher  # the version has gone, which its chunks will hear
        assert source is not None
        config, limits = source.config, None
        if config.sequences:
            queue = config.queue
            limits = Limits(
                config.slot_count, config.sequences.idle_timeout_ns, queue.max_size, queue.max_bytes
            )
        if batcher is None or (batcher.limits is None) != (limits is None):
            on_loss = None if limits else partial(self._note_ensembles_loss, servable)
            batcher = SequenceBatcher(servable.name, limits, on_loss)
            kept = {key: x for key, x in servable.sequences.items() if x or key in servable.sources}
            servable.sequences = kept | {version: batcher}
        batcher.limits, batcher.config = limits, config
        return batcher

    def _note_ensembles_loss(
        self, servable: Servable, sequence_id: SequenceId, owner: str, loss: str
    ) -> None:
        self._losses.append((servable, sequence_id, owner, loss))

    def _lose(
        self,
        servable: Servable,
        version: str | None,
        sequence_id: SequenceId,
        owner: str,
        loss: str,
        work: _Work,
    ) -> None:
        version = (
            version
            or _version_of(servable, sequence_id, owner)
            or next(reversed(servable.sources), "")
        )
        source = servable.sources.get(version)
        if version in servable.sequences or (source and self.takes(source, sequence_id)):
            work.append((servable, moves := Moves()))
            self._batcher(servable, source, version).lose(
                sequence_id, owner, loss, time.monotonic_ns(), moves
            )

    def _stateful_steps(
        self, source: ModelSource, outer: tuple[str, ...] = ()
    ) -> Iterator[tuple[Servable, str | None]]:
        """Yields an ensemble's steps that have sequences, with those of the ensembles in it."""
        for step in source.config.ensemble.steps if source.config.ensemble else ():
            version = None if step.version is None else str(step.version)
            if (servable := self._servables().get(step.model)) and step.model not in outer:
                sources = servable.sources
                if (own := sources.get(version or next(reversed(sources), ""))) is None:
                    continue
                if own.config.sequences:
                    yield servable, version
                yield from self._stateful_steps(own, (*outer, source.name))

    def _lack_of_room(self, growth_bytes: int) -> TrtserveError | None:
        if growth_bytes <= 0:
            return None
        if sum(each.state_bytes for each in self._active) + growth_bytes <= self._max_state_bytes:
            return None
        return ServerFullError(
            f"the server is full: it may hold {format_size(self._max_state_bytes)} of sequences' "
            "states. End some, or raise max_total_state_size"
        )

    def _carry_out(self, servable: Servable, moves: Moves, lone: Request | None = None) -> None:
        if moves.started or moves.failed or self._losses:
            self._work_off(_Work([(servable, moves)]), lone)

    def _work_off(self, work: _Work, lone: Request | None = None) -> None:
        """Carries out moves, and those that follow from them, in a loop: a backlog may be long."""
        while work or self._losses:
            if self._losses:  # first, so that a step hears of it before the next chunk comes
                with self._lock:
                    losses, self._losses = self._losses, []
                    for ensemble, sequence_id, owner, loss in losses:
                        for source in ensemble.sources.values():
                            for step, version in self._stateful_steps(source):
                                self._lose(step, version, sequence_id, owner, loss, work)
                continue
            servable, moves = work.popleft()
            for request in moves.started:
                try:
                    self._enqueue(servable, request, request is lone)
                except TrtserveError as error:
                    work.append((servable, self._refused(request, error)))
            if moves.failed:
                self._fail(moves.failed)


def _batcher_of(request: Request) -> SequenceBatcher:
    assert isinstance(request.sequences, SequenceBatcher)
    return request.sequences


def _is_passed(request: Request) -> bool:
    """Says whether its sequence has gone on without waiting for its end, as if decoupled."""
    return bool(request.chunk and request.chunk.is_taken) and not request.extras.flags & END


def _version_of(servable: Servable, sequence_id: SequenceId, owner: str) -> str | None:
    """Returns the highest version that has such a sequence, or remembers one."""
    batchers = servable.sequences.items()
    known = [key for key, each in batchers if each.has(sequence_id, owner)] or [
        key for key, each in batchers if each.remembers(sequence_id, owner)
    ]
    return max(known, key=int, default=None)


def _require_id(name: str, sequence_id: SequenceId) -> None:
    text = None
    if not sequence_id:  # in Triton's words
        text = "must specify a non-zero or non-empty correlation ID"
    elif isinstance(sequence_id, str):
        if len(sequence_id) > _MAX_ID_CHARACTERS or not sequence_id.isprintable():
            text = (
                f"must have a correlation ID of at most {_MAX_ID_CHARACTERS} printable characters"
            )
    elif not 0 < sequence_id < 1 << 64:
        text = "must have a correlation ID that is a string, or an unsigned 64-bit number"
    if text:
        raise verbatim(f"inference request to model '{name}' {text}")


def _next_states(
    servable: Servable, request: Request, answer: Answer
) -> tuple[dict[str, Array], int]:
    """Returns a copy of the states in an answer, whose arrays are parts of a whole batch's."""
    assert answer.view.sequence is not None
    assert request.chunk is not None
    if request.extras.flags & END:
        return {}, 0
    given, size_bytes = {}, 0
    for spec, output, _ in answer.view.sequence.states:
        # As in Triton, a state that a Python model leaves out stays as it was.
        array = given[spec.name] = answer.outputs.get(output, request.inputs[spec.name])
        if DATATYPES[array.dtype] != spec.datatype or not spec.admits(array.shape):
            raise TrtserveError(
                f"its state '{output}' is {DATATYPES[array.dtype]} {list(array.shape)}, and the "
                f"input '{spec.name}' takes {spec.datatype} {spec.wire_shape}"
            )
        size_bytes += array.nbytes
        if array.dtype.hasobject:
            size_bytes += sum(len(each) + _STRING_OBJECT_BYTES for each in array.flat)
    source = servable.sources.get(answer.version)
    if source and (own := source.config.sequences) and size_bytes > own.max_state_bytes:
        raise InvalidRequestError(
            f"the sequence's state has grown to {format_size(size_bytes)}, which is over its "
            f"max_state_size, {format_size(own.max_state_bytes)}. End it sooner, or raise that"
        )
    return {name: np.array(array) for name, array in given.items()}, size_bytes


def _asked_for(request: Request, answer: Answer) -> Mapping[str, Array]:
    assert request.chunk is not None
    wanted = request.chunk.outputs or answer.view.outputs
    return {name: array for name, array in answer.outputs.items() if name in wanted}

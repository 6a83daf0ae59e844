"""The sequence batcher: it lets a sequence's chunks go one at a time, with its slot and state.

A chunk that it lets go is an ordinary request, which the dynamic batcher merges with others. It has
no clock, thread or device: each call gives the time, and returns what its caller must then do.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.scheduler.requests import Chunk, Request, queue_full
from trtserve.spec.messages import Extras
from trtserve.spec.sequences import END, START, SequenceId
from trtserve.spec.tensors import Array
from trtserve.spec.views import View

NO_STATES: Mapping[str, Array] = {}
_MAX_REASONS = 4096  # beyond which an ended sequence is only unknown
_IDLE = "it had no chunk for longer than its idle timeout"


class Limits(NamedTuple):
    slot_count: int
    idle_ns: int
    max_held_count: int  # of chunks that wait for their turn, or for a slot
    max_held_bytes: int


@dataclass(slots=True)
class Moves:
    """What the caller must do, with no lock held."""

    started: list[Request] = field(default_factory=list)  # queue each for a run
    failed: list[tuple[Request, TrtserveError]] = field(default_factory=list)  # answer each so


@dataclass(slots=True, eq=False)
class _Sequence:
    """All that goes by one id: an open sequence, and the chunks of it and of any that follow."""

    id: SequenceId
    owner: str
    # Each a chunk that waits, or in its place the reason why it will never run.
    line: list[Request | str] = field(default_factory=list)
    running: Request | None = None
    takes_more: bool = False  # the last chunk that came wasn't an end
    is_open: bool = False  # its first chunk has been let go, and no end or loss has come since
    slot: int | None = None
    states: Mapping[str, Array] = field(default_factory=dict)
    state_bytes: int = 0
    home: Hashable = None


class SequenceBatcher:
    """Keeps one version's sequences.

    With no limits it only keeps each id's requests in order, which is all that an ensemble needs.
    """

    def __init__(
        self,
        name: str,
        limits: Limits | None,
        on_loss: Callable[[SequenceId, str, str], None] | None = None,
    ) -> None:
        """`on_loss` is told of each chunk that fails, in its turn: the id, the owner and why."""
        self.limits = limits
        self.config: object = None  # that those came from
        self.state_bytes = self.held_count = self.open_count = 0
        self._name = name
        self._on_loss = on_loss
        self._sequences: dict[Hashable, _Sequence] = {}
        self._idle: OrderedDict[_Sequence, int] = OrderedDict()  # since when, the longest first
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()
        self._reasons: OrderedDict[tuple[SequenceId, str], str] = OrderedDict()  # why each ended
        self._free_slots: list[int] = []  # a heap, of those below `open_count` plus its length
        self._held_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._sequences)

    @property
    def backlog_count(self) -> int:
        return len(self._backlog)

    def has(self, sequence_id: SequenceId, owner: str) -> bool:
        sequence = self._sequences.get(self._key(sequence_id, owner))
        return sequence is not None and sequence.owner == owner

    def remembers(self, sequence_id: SequenceId, owner: str) -> bool:
        return (sequence_id, owner) in self._reasons

    def add(self, request: Request, now_ns: int, moves: Moves) -> None:
        """Takes a chunk, or fails it. One that is refused for want of room is a loss like any."""
        sequence_id, flags, owner = _terms(request)
        self.expire(now_ns, moves)
        sequence = self._sequences.get(self._of(request))
        if sequence and sequence.owner != owner and flags & START:
            text = f"{self._lead(sequence_id)} is refused: another key has a sequence of that id"
            moves.failed.append((request, verbatim(text)))
            return
        is_going_on = sequence and sequence.owner == owner and sequence.takes_more
        if self.limits and not (flags & START or is_going_on):
            moves.failed.append((request, self._not_started(sequence_id, owner)))
            return
        if sequence is None:
            sequence = self._sequences[self._of(request)] = _Sequence(sequence_id, owner)
        sequence.takes_more = not flags & END
        if refusal := self._lack_of_room(sequence, request):
            moves.failed.append((request, refusal))
            sequence.line.append(lost(refusal))
        else:
            sequence.line.append(request)
            self.held_count += 1
            self._held_bytes += request.size_bytes
        self._advance(sequence, now_ns, moves)

    def resume(self, request: Request, now_ns: int) -> bool:
        """Lets the usual chunk go, whose sequence is waiting for it. Any other is for `add`."""
        extras, limits = request.extras, self.limits
        sequence = self._sequences.get(extras.correlation_id)
        if limits is None or sequence is None or extras.flags or sequence.owner != extras.owner:
            return False
        since_ns = self._idle.get(sequence)
        if since_ns is None or now_ns - since_ns > limits.idle_ns:
            return False
        del self._idle[sequence]
        assert sequence.slot is not None
        sequence.running, request.sequences = request, self
        request.chunk = Chunk(
            request.inputs, request.outputs, sequence.slot, sequence.states, sequence.home
        )
        return True

    def rest(
        self, request: Request, states: Mapping[str, Array], size_bytes: int, now_ns: int
    ) -> bool:
        """Finishes the usual chunk, which has none behind it and leaves its state's size as it is.

        Any other is for `finish`.
        """
        sequence = self._sequences.get(request.extras.correlation_id)
        if sequence is None or sequence.running is not request or request.extras.flags & END:
            return False
        if sequence.line or sequence.state_bytes != size_bytes or request.chunk is None:
            return False
        sequence.running, sequence.home, sequence.states = None, request.chunk.home, states
        self._idle[sequence] = now_ns
        return True

    def finish(
        self,
        request: Request,
        states: Mapping[str, Array],
        size_bytes: int,
        now_ns: int,
        moves: Moves,
    ) -> None:
        """Notes that a running chunk has succeeded. Only this advances a sequence's state."""
        flags = request.extras.flags
        sequence = self._sequences[self._of(request)]
        assert sequence.running is request
        assert request.chunk is not None
        sequence.running, sequence.home = None, request.chunk.home
        self._keep(sequence, states, size_bytes)
        if flags & END or not self.limits:
            self._close(sequence)
        self._advance(sequence, now_ns, moves)

    def drop(self, request: Request, reason: str, now_ns: int, moves: Moves) -> bool:
        """Notes that a chunk has failed or been given up. False if it was no longer here."""
        if (sequence := self._sequences.get(self._of(request))) is None:
            return False
        if sequence.running is request:
            sequence.running = None
            sequence.line.insert(0, reason)
        elif request in sequence.line:
            sequence.line[sequence.line.index(request)] = reason
            self._let_go(request)
        else:
            return False
        self._advance(sequence, now_ns, moves)
        return True

    def lose(
        self, sequence_id: SequenceId, owner: str, reason: str, now_ns: int, moves: Moves
    ) -> None:
        """Notes that a chunk has failed on its way here, after those that have come."""
        if (sequence := self._sequences.get(self._key(sequence_id, owner))) is None:
            self._note_loss(sequence_id, owner, reason)
        elif sequence.owner == owner and not (sequence.line and type(sequence.line[-1]) is str):
            sequence.line.append(reason)
            self._advance(sequence, now_ns, moves)

    def is_running(self, request: Request) -> bool:
        sequence = self._sequences.get(self._of(request))
        return sequence is not None and sequence.running is request

    def state_bytes_of(self, request: Request) -> int:
        return self._sequences[self._of(request)].state_bytes

    def expire(self, now_ns: int, moves: Moves) -> None:
        """Ends the sequences that have been idle for too long."""
        while self._idle and self.limits:
            sequence, since_ns = next(iter(self._idle.items()))
            if now_ns - since_ns <= self.limits.idle_ns:
                return
            sequence.line.append(_IDLE)
            self._advance(sequence, now_ns, moves)

    def _key(self, sequence_id: SequenceId, owner: str) -> Hashable:
        """Two keys may share an id only in an ensemble, since a model may keep state by id."""
        return sequence_id if self.limits else (sequence_id, owner)

    def _of(self, request: Request) -> Hashable:
        return self._key(request.extras.correlation_id, request.extras.owner)

    def _advance(self, sequence: _Sequence, now_ns: int, moves: Moves) -> None:
        """Lets a sequence go as far as it can, and then those that have waited for a slot."""
        self._idle.pop(sequence, None)
        self._step(sequence, now_ns, moves)
        while self._backlog and self._has_free_slot():
            self._step(next(iter(self._backlog)), now_ns, moves)

    def _step(self, sequence: _Sequence, now_ns: int, moves: Moves) -> None:
        while sequence.line and sequence.running is None:
            if isinstance(first := sequence.line[0], str):
                self._close(sequence)
                self._note_loss(sequence.id, sequence.owner, first)
            elif self.limits and not (sequence.is_open or first.extras.flags & START):
                self._let_go(first)
                moves.failed.append((first, self._not_started(sequence.id, sequence.owner)))
            elif sequence.slot is not None or self._take_slot(sequence):
                self._start(sequence, first)
                moves.started.append(first)
            else:
                self._backlog.setdefault(sequence)
                return
            del sequence.line[0]
        if sequence.running is None and sequence.is_open:
            self._idle[sequence] = now_ns
        elif sequence.running is None:
            self._backlog.pop(sequence, None)
            del self._sequences[self._key(sequence.id, sequence.owner)]

    def _start(self, sequence: _Sequence, request: Request) -> None:
        self._let_go(request)
        if request.extras.flags & START:  # which also replaces a sequence that was never ended
            self._keep(sequence, NO_STATES, 0)
            self._reasons.pop((sequence.id, sequence.owner), None)
            sequence.home = None
        assert sequence.slot is not None
        sequence.running, sequence.is_open = request, True
        request.chunk = Chunk(
            request.inputs, request.outputs, sequence.slot, sequence.states, sequence.home
        )

    def _close(self, sequence: _Sequence) -> None:
        sequence.is_open = False
        self._keep(sequence, NO_STATES, 0)
        if sequence.slot is not None:
            heapq.heappush(self._free_slots, sequence.slot)
            self.open_count -= 1
            sequence.slot = None

    def _has_free_slot(self) -> bool:
        return self.limits is None or self.open_count < self.limits.slot_count

    def _take_slot(self, sequence: _Sequence) -> bool:
        """Gives it the lowest free slot, unless another has waited longer."""
        if not self._has_free_slot() or [*islice(self._backlog, 1)] not in ([], [sequence]):
            return False
        self._backlog.pop(sequence, None)
        sequence.slot = heapq.heappop(self._free_slots) if self._free_slots else self.open_count
        self.open_count += 1
        return True

    def _keep(self, sequence: _Sequence, states: Mapping[str, Array], size_bytes: int) -> None:
        self.state_bytes += size_bytes - sequence.state_bytes
        sequence.states, sequence.state_bytes = states, size_bytes

    def _let_go(self, request: Request) -> None:
        self.held_count -= 1
        self._held_bytes -= request.size_bytes

    def _lack_of_room(self, sequence: _Sequence, request: Request) -> TrtserveError | None:
        limits = self.limits
        goes_at_once = not (sequence.line or sequence.running) and (
            sequence.slot is not None or self._has_free_slot()
        )
        if goes_at_once or limits is None or not self.held_count:
            return None
        if self.held_count >= limits.max_held_count:
            return queue_full(limits.max_held_count)
        if self._held_bytes + request.size_bytes > limits.max_held_bytes:
            return queue_full(limits.max_held_bytes, "bytes")
        return None

    def _note_loss(self, sequence_id: SequenceId, owner: str, reason: str) -> None:
        if self._on_loss:
            self._on_loss(sequence_id, owner, reason)
            return
        self._reasons.setdefault((sequence_id, owner), reason)
        if len(self._reasons) > _MAX_REASONS:
            self._reasons.popitem(last=False)

    def _not_started(self, sequence_id: SequenceId, owner: str) -> TrtserveError:
        """Triton's words, which clients match on, and then the cause if it is known."""
        text = self._lead(sequence_id)
        text += " must specify the START flag on the first request of the sequence"
        if reason := self._reasons.get((sequence_id, owner)):
            text += f". That sequence has ended, since {reason}"
        return verbatim(text)

    def _lead(self, sequence_id: SequenceId) -> str:
        return f"inference request for sequence {sequence_id} to model '{self._name}'"


def as_chunk(
    name: str, view: View, chunk: Chunk, extras: Extras
) -> tuple[Mapping[str, Array], Collection[str]]:
    """Returns the inputs that a chunk runs with, and the outputs that are wanted of that run."""
    tensors = view.sequence
    assert tensors is not None
    for key, array in chunk.inputs.items():
        if key in tensors.inputs:
            raise InvalidRequestError(f"unexpected inference input '{key}': the server fills it in")
        if view.max_batch_size and key in view.inputs and array.shape[:1] > (1,):
            raise verbatim(
                f"inference request to model '{name}' must specify batch-size 1 due to "
                "requirements of sequence batcher"
            )
    if not tensors.inputs:
        return chunk.inputs, chunk.outputs
    added = tensors.for_chunk(extras.correlation_id, extras.flags, chunk.states)
    outputs = (
        {*(chunk.outputs or view.outputs), *tensors.outputs} if tensors.states else chunk.outputs
    )
    return {**chunk.inputs, **added}, outputs


def lost(error: TrtserveError | None) -> str:
    """Says why a sequence ends, given a chunk's error. With none, its caller has left."""
    words = {"cancelled": "was cancelled", "timeout": "timed out", "error": "failed"}
    what = words.get(error.outcome if error else "cancelled", "was refused")
    return f"an earlier chunk {what}, and it would be one chunk short"


def _terms(request: Request) -> tuple[SequenceId, int, str]:
    return request.extras.correlation_id, request.extras.flags, request.extras.owner


def verbatim(text: str) -> TrtserveError:
    """Makes an error in Triton's words, which clients match from their start."""
    error = InvalidRequestError(text)
    error.is_verbatim = True
    return error

"""Rebuilds a model whose profiles are `auto`, when its traffic falls outside them or has moved.

Three things bound what a caller can cause. Ranges only grow, by half at a time, up to a share of
the budget. Each rebuild doubles the pause before the next. And a shape is tried on the CPU first,
so one that the model can't run costs no build.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from trtserve import events
from trtserve.compiler.validation import with_rows
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    InvalidRequestError,
    LoadCancelledError,
    OutOfMemoryError,
    OutsideProfilesError,
    TrtserveError,
    UnavailableError,
)
from trtserve.executor.executor import Respond
from trtserve.repository.artifact import Artifact
from trtserve.repository.manager import FILES_CHANGED, Manager
from trtserve.repository.rooms import room_on
from trtserve.repository.servable import Artifacts, Servable
from trtserve.repository.workers import Workers
from trtserve.scheduler.requests import Request, queue_full
from trtserve.spec.tensors import InputShapes, describe
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.automatic import AutoModel, Learned, fitted
from trtserve.tuner.room import Room
from trtserve.tuner.subject import Subject, in_model_shapes
from trtserve.units import format_apart

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
_FAILED = "no profile takes its shapes, and a rebuild failed"
_LONGEST_HOLD_S = 30.0  # before a rebuild starts. If it must wait longer, its requests get a 503.
_MAX_REMEMBERED = 256
_LEAST_RECENT_REQUESTS = 1000  # from which it is judged whether the traffic has moved
_MAX_SHAPES_AT_ONCE = 12  # so that probing tries every one
_FAILURE_KEPT_S = 600.0
_QUIET_PAUSES = 20  # after so many pauses with nothing to do, they are short again


@dataclass
class _Pace:
    """Lets a few things happen at once, and then leaves ever longer pauses between them."""

    free_count: int
    pause_s: float
    max_pause_s: float
    due_s: float = 0.0
    _count: int = 0

    def count(self) -> None:
        now_s = time.monotonic()
        if now_s - self.due_s > _QUIET_PAUSES * max(self._pause_s, _LONGEST_HOLD_S):
            self._count = 0
        self._count += 1
        self.due_s = now_s + self._pause_s

    @property
    def _pause_s(self) -> float:
        if (excess := self._count - self.free_count) < 0:
            return 0.0
        return float(min(self.pause_s * 2 ** min(excess, 32), self.max_pause_s))


@dataclass
class _State:
    held: dict[Request, InputShapes] = field(default_factory=dict)
    # By the artifact's revision and the shapes, with when each lapses. The oldest comes first.
    refusals: dict[tuple[int, InputShapes], tuple[TrtserveError, float]] = field(
        default_factory=dict
    )
    is_working: bool = False
    probes: _Pace = field(default_factory=partial(_Pace, 4, 2.0, _LONGEST_HOLD_S))
    builds: _Pace = field(default_factory=partial(_Pace, 4, 60.0, 6 * 3600.0))
    moves: _Pace = field(default_factory=partial(_Pace, 1, 600.0, 7 * 86400.0))

    @property
    def due_s(self) -> float:
        return max(self.probes.due_s, self.builds.due_s)


class _NothingNewError(TrtserveError):
    """The proposal serves none of the requests that wait, so it isn't built."""


class Rebuilds:
    """Holds the requests that no profile takes, and gets them one. Any thread may call."""

    def __init__(
        self,
        config: ServerConfig,
        manager: Manager,
        workers: Workers,
        respond: Respond,
        resubmit: Callable[[Servable, Request], None],
    ) -> None:
        self._config = config
        self._manager = manager
        self._workers = workers
        self._respond = respond
        self._resubmit = resubmit
        self._states: WeakKeyDictionary[Servable, _State] = WeakKeyDictionary()
        self._lock = threading.Lock()  # the event loop takes it, so nothing slow happens under it

    def hold(self, servable: Servable, request: Request, error: OutsideProfilesError) -> None:
        """Keeps a request until a rebuild has ended, or raises what it is to be answered with."""
        artifact = servable.artifact(servable.source(request.version).version)
        if not (artifact and isinstance(model := artifact.compiled, AutoModel)) or request.is_slice:
            raise error
        shapes, queue = error.shapes, artifact.source.config.queue
        instance, rows = servable.loaded(request.version), {x[:1] for _, x in shapes}
        if instance and instance.batching.enabled and len(rows) == 1 and rows != {(0,)}:
            shapes = with_rows(shapes, 1)  # once one row runs, the server slices the rest
        is_covered = _admits(model, shapes)  # by a rebuild that has ended since
        if not is_covered and (refusal := self._refusal(model.subject, model, shapes)):
            raise refusal
        with self._lock:
            state = self._states.setdefault(servable, _State())
            known, until_s = state.refusals.get((artifact.revision, shapes), (error, 0.0))
            if time.monotonic() < until_s:
                raise known.again()
            if (wait_s := state.due_s - time.monotonic()) > _LONGEST_HOLD_S and not is_covered:
                raise _too_soon(shapes, wait_s)
            if len(state.held) >= queue.max_size:
                raise queue_full(queue.max_size)
            if state.held and sum(x.size_bytes for x in (request, *state.held)) > queue.max_bytes:
                raise queue_full(queue.max_bytes, "bytes")
            state.held[request] = shapes
        self._start_if_due(servable, state)

    def withdraw(self, servable: Servable, request: Request) -> bool:
        with self._lock:
            state = self._states.get(servable)
            return state is not None and state.held.pop(request, None) is not None

    def look(self, servables: Iterable[Servable]) -> None:
        """Starts the work that has become due. It is called every `PERIOD_S`."""
        for servable in servables:
            if servable.learns_profiles:
                with self._lock:
                    self._states.setdefault(servable, _State())
        with self._lock:
            states = list(self._states.items())
        for servable, state in states:
            self._start_if_due(servable, state)

    def _start_if_due(self, servable: Servable, state: _State) -> None:
        now_s, work = time.monotonic(), self._serve_held
        if not state.held:
            recent_count = servable.shapes.recent_count if now_s >= state.moves.due_s else 0
            if recent_count < _LEAST_RECENT_REQUESTS or not servable.is_ready:
                return
            work = self._follow_traffic
        with self._lock:
            if state.is_working:
                return
            state.is_working = True
        # That is no model's name, so the model's own loads and unloads don't wait behind it.
        self._workers.submit(f"{servable.name}/rebuild", partial(self._work, servable, state, work))

    def _work(
        self, servable: Servable, state: _State, work: Callable[[Servable, _State], None]
    ) -> None:
        try:
            work(servable, state)
        except Exception:
            logger.exception("model '%s': its rebuild failed", servable.name)
            state.builds.count()
            failure = TrtserveError("its rebuild failed; the server's log has the cause")
            self._respond([(each.id, failure) for each in self._take(state, state.held.copy())])
        finally:
            state.is_working = False

    def _serve_held(self, servable: Servable, state: _State) -> None:
        """Sees to the requests of one version. Each is run or refused, or its rebuild isn't due."""
        artifact, wanted = self._release(servable, state)
        if not (artifact and wanted):
            return
        if (wait_s := state.due_s - time.monotonic()) > _LONGEST_HOLD_S:
            late = self._take(state, wanted)
            self._respond([(each.id, _too_soon(wanted[each], wait_s)) for each in late])
        if wait_s > 0:
            return
        shapes = list(dict.fromkeys(wanted.values()))[:_MAX_SHAPES_AT_ONCE]
        answers = self._grow(servable, state, artifact, shapes)
        # After a rebuild or a reload it is the new copy that judges them.
        if servable.artifact(artifact.source.version) is artifact:
            for request in self._take(state, [x for x in wanted if wanted[x] in answers]):
                self._respond([(request.id, answers[wanted[request]].again())])
        self._release(servable, state)

    def _grow(
        self, servable: Servable, state: _State, artifact: Artifact, shapes: list[InputShapes]
    ) -> dict[InputShapes, TrtserveError]:
        """Rebuilds for those of the shapes that can be served. Returns an error for each other."""
        model, answers, revision = artifact.compiled, {}, artifact.revision
        assert isinstance(model, AutoModel)
        if not artifact.is_current():
            return dict.fromkeys(shapes, UnavailableError(f"{_FAILED}: {FILES_CHANGED}"))
        state.probes.count()
        try:
            subject = self._probe(servable, artifact, [ShapeCount(dict(x), 1, 1) for x in shapes])
            refusals = ((x, self._refusal(subject, model, x, is_probed=True)) for x in shapes)
            answers = {own: refusal for own, refusal in refusals if refusal}
            if wanted := [each for each in shapes if each not in answers]:
                reason = f"no profile takes {describe(wanted[0])}"
                rebuilt = self._rebuild(servable, artifact, subject, state.builds, reason, wanted)
                model, revision = _model_of(rebuilt), next(iter(rebuilt.values())).revision
        except _NothingNewError:
            pass
        except TrtserveError as error:
            _record(servable, f"keeps its profiles: {error}", logging.ERROR)
            failure = UnavailableError(f"{_FAILED}: {error}")
            answers = dict.fromkeys(shapes, failure) | answers
            if isinstance(error, LoadCancelledError):  # which says nothing of these shapes
                return answers
        for each in shapes:
            if not _admits(model, each):
                answer = answers.setdefault(each, _too_large(each, "its profile would not fit"))
                kept_s = math.inf if isinstance(answer, InvalidRequestError) else _FAILURE_KEPT_S
                state.refusals[revision, each] = answer, time.monotonic() + kept_s
        state.refusals = dict(list(state.refusals.items())[-_MAX_REMEMBERED:])
        return answers

    def _release(
        self, servable: Servable, state: _State
    ) -> tuple[Artifact | None, dict[Request, InputShapes]]:
        """Sends on the requests that need no rebuild. Returns the rest, of one version."""
        first, wanted = None, {}
        for request, shapes in state.held.copy().items():
            version = request.version or next(reversed(servable.sources), "")
            artifact = servable.artifact(version) if version in servable.sources else None
            model = artifact.compiled if artifact else None
            if (
                servable.is_in_service
                and isinstance(model, AutoModel)
                and not _admits(model, shapes)
            ):
                if artifact is (first := first or artifact):
                    wanted[request] = shapes
            elif self._take(state, [request]):
                self._resubmit(servable, request)
        return first, wanted

    def _take(self, state: _State, requests: Iterable[Request]) -> list[Request]:
        with self._lock:
            return [each for each in requests if state.held.pop(each, None) is not None]

    def _follow_traffic(self, servable: Servable, state: _State) -> None:
        artifact = servable.artifact(servable.source(None).version)
        if artifact and isinstance(model := artifact.compiled, AutoModel):
            answered = _recently_answered(servable, model)
            if model.has_moved(answered, model.device(self._config, model.subject)):
                try:
                    subject = self._probe(servable, artifact, [])
                    self._rebuild(servable, artifact, subject, state.moves, "its traffic has moved")
                except TrtserveError as error:
                    state.moves.count()
                    _record(servable, f"keeps its profiles: {error}", logging.WARNING)
        servable.shapes.forget_recent()

    def _probe(self, servable: Servable, artifact: Artifact, asked: list[ShapeCount]) -> Subject:
        model = artifact.compiled
        assert isinstance(model, AutoModel)
        old = model.subject
        traffic = [*asked, *_recently_answered(servable, model), *model.learned.past]

        def probe() -> Subject:
            found = Subject.probed(old.prober, traffic, old.text_length, self._config)
            return found.after_trying([each.inputs for each in asked])

        subject = self._manager.read(servable.name, probe).rescaled(old.survey.costs.scale)
        splits_rows = bool(artifact.measured and artifact.measured.batching.enabled)
        is_shared = len(list(self._manager.admission.servables())) > 1
        why_pooled = "other models may need the room" * is_shared or subject.why_pooled
        return replace(subject, splits_rows=splits_rows, why_pooled=why_pooled)

    def _rebuild(
        self,
        servable: Servable,
        old: Artifact,
        subject: Subject,
        pace: _Pace,
        reason: str,
        wanted: Sequence[InputShapes] = (),
    ) -> Artifacts:
        """Builds new profiles beside the model as it serves, and then swaps it."""
        model, has_built = old.compiled, False
        assert isinstance(model, AutoModel)

        def build(learned: Learned) -> Artifacts:
            nonlocal has_built
            if not all(map(learned.covers, model.learned.ends)):
                raise OutOfMemoryError("the budget has no room for more than it serves now")
            if wanted and not any(learned.covers(dict(each)) for each in wanted):
                raise _NothingNewError
            if not has_built:
                _record(servable, f"is rebuilt in the background: {reason}", logging.INFO)
                pace.count()
            has_built = True
            return self._manager.rebuild(servable, old, learned)

        device = model.device(self._config, subject, self._room_now(servable, old))
        work = partial(fitted, subject, device, model.learned.file_name, build, _model_of)
        rebuilt = self._manager.read(servable.name, work)
        swap = partial(self._manager.swap, servable, old, rebuilt)
        self._workers.submit(servable.name, swap).result()
        _model_of(rebuilt).save()
        servable.shapes.forget_recent()
        return rebuilt

    def _room_now(self, servable: Servable, artifact: Artifact) -> Room:
        """Counts what the other models really keep, if that is more than their files show."""
        admission, source = self._manager.admission, artifact.source
        devices = list(servable.copies) or self._manager.devices_of(source)
        device = min(devices, key=lambda each: admission.most_room_bytes(each, servable))
        room = room_on(device, admission.servables, self._config, source)
        kept_bytes = device.budget.limit_bytes - admission.most_room_bytes(device, servable)
        return replace(room, others_bytes=max(room.others_bytes, kept_bytes))

    def _refusal(
        self, subject: Subject, model: AutoModel, shapes: InputShapes, *, is_probed: bool = False
    ) -> TrtserveError | None:
        """Returns the error for shapes that no rebuild will serve, as far as that is known."""
        given, lead = dict(shapes), f"{describe(shapes)} can't be run"
        if not subject.prober.template.fits(given):
            return InvalidRequestError(f"{lead}: the model's config fixes another size")
        if (is_probed or subject.is_past_limit(given)) and (why := subject.why_refused(given)):
            return InvalidRequestError(f"{lead}: {why}")
        size_bytes = subject.run_bytes(subject.space.nearest_point(given))
        if size_bytes > (most_bytes := model.device(self._config, subject).max_run_bytes or 0):
            size, most = format_apart(size_bytes, most_bytes)
            return _too_large(shapes, f"its run would need about {size}, and one may have {most}")
        return None


def _admits(model: AutoModel, shapes: InputShapes) -> bool:
    return any(each.admits(shapes) for each in model.recipe.profiles)


def _recently_answered(servable: Servable, model: AutoModel) -> list[ShapeCount]:
    recent = in_model_shapes(model.subject.prober, servable.shapes.counts(recent=True))
    return [each for each in recent if each.was_answered]


def _record(servable: Servable, text: str, level: int) -> None:
    name = servable.name
    events.record(events.Kind.REBUILD, name, f"model '{name}' {text}", level=level)


def _model_of(artifacts: Artifacts) -> AutoModel:
    """Returns the build with the largest run, where there is one for each model of GPU."""
    models = (x.compiled for x in artifacts.values() if isinstance(x.compiled, AutoModel))
    return max(models, key=lambda each: each.learned.run_bytes)


def _too_large(shapes: InputShapes, why: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"no profile takes {describe(shapes)}, and none is built for it: {why}. Send less at once, "
        "raise --memory-budget, or write the model's `profiles`"
    )


def _too_soon(shapes: InputShapes, wait_s: float) -> UnavailableError:
    error = UnavailableError(
        f"no profile takes {describe(shapes)} yet. The model has been rebuilt several times, so "
        f"the next rebuild must wait {math.ceil(wait_s)} s"
    )
    error.retry_after_s = math.ceil(wait_s)
    return error

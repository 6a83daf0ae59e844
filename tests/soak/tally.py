"""Makes each request's own question, judges its answer, and counts what has happened."""

import itertools
import random
import time
from collections import Counter, defaultdict

import numpy as np

from tests.soak.models import HELD, LONG, MAX_ROWS, ROWS, SHORT

ANSWER_LIMIT_S = 30  # after which an answer counts as lost
_SHAPES = [(1, 4), (1, 4), (1, 4), (2, 4), (3, SHORT), (1, SHORT + 1), (2, LONG)]
_SPLIT = [(2 * MAX_ROWS + 1, 4)]
_POOL = np.random.default_rng(0).integers(0, ROWS, 1 << 20, dtype=np.int32)
_serials = itertools.count()


class Question:
    """Its values are a random stretch of a pool, so no two that are under way are alike."""

    __slots__ = ("id", "loaded", "model", "phase", "shape", "timeout_us", "values", "version")

    def __init__(self, model, shape=None, timeout_us=0):
        self.id = str(next(_serials))
        self.model, self.loaded, self.phase = model, model.loaded, model.phase
        self.version = random.choice(("", *model.versions))
        self.shape = rows, length = shape or random.choice(_SHAPES + _SPLIT * model.splits)
        start = random.randrange(len(_POOL) - rows * length)
        self.values = _POOL[start : start + rows * length]
        self.timeout_us = timeout_us

    @property
    def may_be_unloaded(self):
        return self.phase % 4 != 0 or self.phase != self.model.phase

    @property
    def must_be_unloaded(self):
        return self.phase % 4 == 2 and self.phase == self.model.phase

    def flaw(self, id_, name, version, shape, values):
        """What is wrong with that answer, if anything. `values` is a flat array."""
        model = self.model
        expected = self.id, model.name, self.version or model.versions[-1], self.shape
        if (found := (id_, name, version, tuple(shape))) != expected:
            return f"it answers {found}, expected {expected}"
        if self.must_be_unloaded:
            return "an unloaded model has answered"
        for revision in range(self.loaded, model.written + 1):
            right = (self.values + ROWS * model.tag(version, revision)).astype(np.float32)
            if values.tobytes() == right.tobytes():
                return None
        return f"{expected} has {values[:4]} for {self.values[:4]}, expected {right[:4]}"

    def excuse(self, status, message):
        """The outcome that the server must count for that refusal. None: it had no cause."""
        if status == 503 and self.timeout_us and "timeout expired" in message:
            return "timeout"
        if status == 503 and self.model is HELD and "maximum queue size" in message:
            return "rejected"
        if self.may_be_unloaded and "Request for unknown model" in message:
            return {(404, False): "invalid", (503, True): "rejected"}.get(
                (status, bool(self.version))
            )
        return None


class Tally:
    def __init__(self):
        self.request_count = 0
        self.kinds = Counter()
        self.outcomes = Counter()  # by model and outcome, as the server should count them
        self.abandoned = Counter()  # by model
        self.calls = Counter()  # that change what is loaded
        self.faults = defaultdict(list)  # by wrong, lost, extra and status
        self.is_over = False
        self.started_s = time.monotonic()

    def count(self, kind, name=None, outcome=None):
        self.request_count += 1
        self.kinds[kind] += 1
        if outcome:
            self.outcomes[name, outcome] += 1

    def fault(self, sort, kind, text):
        self.faults[sort].append(f"at {time.monotonic() - self.started_s:.0f} s, {kind}: {text}")

    def stray(self, response):
        self.fault("extra", "no request", response)

    def abandon(self, kind, question):
        self.count(kind)
        self.abandoned[question.model.name] += 1

    def answered(self, kind, question, *answer):
        self.count(kind, question.model.name, "success")
        if flaw := question.flaw(*answer):
            self.fault("wrong", kind, flaw)

    def refused(self, kind, question, status, message):
        outcome = question.excuse(status, message)
        self.count(kind, question.model.name, outcome)
        if outcome is None:
            self.fault("status", kind, f"{status} {message}")

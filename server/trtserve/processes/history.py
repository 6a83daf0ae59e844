"""What a restarted core must know: the loads and unloads so far, and which models crash it."""

import pickle
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from trtserve.config.server import ServerConfig
from trtserve.crash_marks import Mark
from trtserve.repository.catalog import Catalog, Found
from trtserve.repository.repository import Repository

MAX_CRASHES = 3
CRASH_WINDOW_S = 600.0


class History:
    """The supervisor keeps it, and each core gets the copy that its fork makes."""

    def __init__(self) -> None:
        self.is_restart = False
        self._found: dict[str, bytes] = {}  # each model's sources or fault, pickled by a core
        self._served: dict[str, bool] = {}  # and whether it was only as an ensemble's step
        self._unloaded: set[str] = set()
        self._set_aside: dict[str, str] = {}  # with why
        self._crashes: deque[tuple[float, dict[str, float]]] = deque()  # when, and whose blame

    def note_found(self, found: Mapping[str, bytes]) -> None:
        self._found |= found

    def note_loaded(self, name: str, sources: bytes, is_only_a_step: bool) -> None:
        self._served[name] = is_only_a_step
        self.note_reread(name, sources)

    def note_reread(self, name: str, sources: bytes) -> None:
        self._found[name] = sources
        self._unloaded.discard(name)
        self._set_aside.pop(name, None)

    def note_unloaded(self, name: str) -> None:
        self._served.pop(name, None)
        self._unloaded.add(name)

    def note_crash(
        self, marks: Sequence[Mark], thread_id: int | None, now_s: float
    ) -> tuple[list[str], str | None]:
        """Returns the models that may have caused a crash, and the one that is now set aside.

        A signal names its thread. A GPU's fault names none, so the models at work share the blame,
        and one that has had many runs without harm gets little of it.
        """
        suspects = [each for each in marks if each.thread_id == thread_id] or marks
        weights = {each.model: 1 / (1 + each.done_count) for each in suspects}
        self._crashes.append((now_s, {k: x / sum(weights.values()) for k, x in weights.items()}))
        while now_s - self._crashes[0][0] > CRASH_WINDOW_S:
            self._crashes.popleft()
        counts = Counter(name for _, blame in self._crashes for name in blame)
        totals = {x: sum(blame.get(x, 0) for _, blame in self._crashes) for x in sorted(weights)}
        worst = max(totals, key=totals.__getitem__, default=None)
        if worst is None or counts[worst] < MAX_CRASHES:
            return list(totals), None
        self._set_aside[worst] = (
            f"it was set aside, since the server's core crashed {counts[worst]} times while it was "
            "loading or running. Load it again once it is mended"
        )
        self._crashes = deque(each for each in self._crashes if worst not in each[1])
        return list(totals), worst

    def recall(self, catalog: Catalog, config: ServerConfig) -> tuple[Found, ServerConfig]:
        """Returns the models as the last core had them, so that a restart deploys nothing new.

        One that now fails takes no other along.
        """
        if config.poll_interval_ns:
            models = catalog.read_each()
        else:
            models = {name: pickle.loads(each) for name, each in self._found.items()}
        # With peers it would read the sources again, for load calls that it can't have missed.
        changes = {"exit_on_error": False, "preload": (*config.preload, *self._served), "peers": ()}
        return models, config.model_copy(update=changes)

    def restore(self, repository: Repository) -> None:
        """Prepares a restarted core's repository, before its start-up."""
        for name in self._unloaded:
            repository.hold_out(name, "unloaded", has_failed=False)
        for name, reason in self._set_aside.items():
            repository.hold_out(name, reason, has_failed=True)
        for name in filter(repository.startup.is_due, repository.servables):
            servable = repository.servables[name]
            servable.is_coming_back, servable.is_only_a_step = True, self._served.get(name, False)

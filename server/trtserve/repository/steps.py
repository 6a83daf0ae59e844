"""Keeps ensembles and their steps together: it loads the steps, and says when one is missing."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from trtserve import cancellation
from trtserve.errors import ConfigError, TrtserveError
from trtserve.executor.declared import DeclaredInstance
from trtserve.repository.catalog import CALLER_ORIGIN, Catalog
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.ensembles import EnsembleResolver, unknown_model
from trtserve.repository.servable import Servable
from trtserve.repository.workers import Workers


class Steps:
    """Any thread may call it."""

    def __init__(
        self,
        servables: Callable[[], Mapping[str, Servable]],
        catalog: Catalog | None,
        workers: Workers,
    ) -> None:
        self._servables = servables
        self._catalog = catalog
        self._workers = workers
        self._awaited: dict[str, list[str]] = {}  # by ensemble: the steps that its load waits for
        self._lock = threading.Lock()

    def sources_of(self, name: str) -> Sequence[ModelSource]:
        """Returns a model's versions as they were last read, or raises ConfigError."""
        if (servable := self._servables().get(name)) is None:
            raise unknown_model(name, list(self._servables()))
        if not servable.sources:
            raise ConfigError(servable.status.reason or "it hasn't been loaded")
        return list(servable.sources.values())

    def read_again(self, name: str) -> Sequence[ModelSource]:
        """Reads a step's folder, unless it serves with a load call's config, which that lacks."""
        servable = self._servables().get(name)
        triton = servable.source(None).triton if servable and servable.copies else None
        is_overridden = triton is not None and triton.origin == CALLER_ORIGIN
        if self._catalog and not is_overridden and name in self._catalog.names():
            return self._catalog.read(name)
        return self.sources_of(name)

    def load(
        self,
        ensemble: ModelSource,
        load: Callable[[str, list[ModelSource]], None],
        *,
        rereads: bool,
    ) -> None:
        """Has `load` called for each step, side by side and each in its model's turn, and waits.

        A cycle is refused first, since its loads would wait for each other.
        """
        sources_of = self.read_again if rereads else self.sources_of

        def load_step(name: str) -> None:
            load(name, list(sources_of(name)))

        EnsembleResolver(sources_of).models_of(ensemble)
        # The wait has no limit, since each load has its own.
        with self._awaiting(ensemble), cancellation.waiting(None):
            loads = {
                name: self._workers.submit(name, partial(load_step, name))
                for name in ensemble.config.step_models
            }
            for name, each in loads.items():
                try:
                    cancellation.result_of(each)
                except TrtserveError as error:  # in Triton's words
                    lead = f"ensemble '{ensemble.name}' depends on '{name}', which has failed"
                    raise error.within(lead) from None

    def is_awaiting(self, name: str) -> bool:
        """Says whether that ensemble's load is waiting for its steps, and has yet to check them."""
        return name in self._awaited

    @contextmanager
    def _awaiting(self, ensemble: ModelSource) -> Iterator[None]:
        """Refuses a cycle among loads under way, whose new configs nobody else can see yet."""
        name, steps = ensemble.name, ensemble.config.step_models
        with self._lock:
            behind = set(steps)
            while more := {y for x in behind for y in self._awaited.get(x, ())} - behind:
                behind |= more
            if name in behind:
                raise ConfigError(
                    f"circular dependency between ensembles: one that is loading needs '{name}'"
                )
            self._awaited[name] = steps
        try:
            yield
        finally:
            with self._lock:
                if self._awaited.get(name) is steps:  # a cancelled load may end after its successor
                    del self._awaited[name]

    def callers_of(self, name: str) -> list[Servable]:
        return [each for each in self._servables().values() if name in each.step_models]

    def left_over(self, names: Sequence[str]) -> list[str]:
        """Returns those that were loaded only for ensembles, of which none is still loaded."""
        steps = filter(None, map(self._servables().get, names))
        unused = (x for x in steps if not any(each.copies for each in self.callers_of(x.name)))
        return [each.name for each in unused if each.is_only_a_step]

    def why_not_serving(self, servable: Servable, outer: tuple[str, ...] = ()) -> str | None:
        """Says what keeps an available model from answering: its processes, or one of its steps."""
        for each in servable.instances if servable.described else ():
            if isinstance(each, DeclaredInstance) and (reason := each.why_not_ready):
                return reason
        for name in servable.step_models if servable.name not in outer else ():
            try:
                self.sources_of(name)
                (step := self._servables()[name]).require_available(None)
                reason = self.why_not_serving(step, (*outer, servable.name))
            except TrtserveError as error:
                reason = str(error)
            if reason:
                return f"its step '{name}' is not ready: {reason}"
        return None

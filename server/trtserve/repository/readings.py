"""Finds out what a model's tensors are without loading it, for its metadata and for ensembles."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from trtserve import cancellation
from trtserve.backends.contract import Recipe
from trtserve.compiler.resolve.declared import Interface
from trtserve.config.server import ServerConfig
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.repository.artifact import Artifact, read_recipe
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.manager import Manager
from trtserve.repository.placement import compilers_for
from trtserve.repository.servable import Servable
from trtserve.repository.workers import Workers

T = TypeVar("T")


class Readings:
    """Reads models, even while they load. Any thread may call, and callers share one reading."""

    def __init__(
        self,
        config: ServerConfig,
        devices: Sequence[DeviceExecutor],
        python: PythonRuntime,
        workers: Workers,
        manager: Manager,
    ) -> None:
        self._config = config
        self._backends = [each.backend for each in devices]
        self._python = python
        self._workers = workers
        self._manager = manager
        self._under_way: dict[str, tuple[ModelSource, Future[Any]]] = {}

    def recipe(self, source: ModelSource) -> Future[Recipe | None]:
        """Reads an engine's recipe. A plan has none until it has been compiled."""
        compiler = compilers_for(source, self._backends)[0]
        return self._read(source, partial(read_recipe, source, compiler, self._config))

    def compile(self, servable: Servable, source: ModelSource) -> Future[Artifact]:
        return self._workers.submit(source.name, partial(self._manager.compile, servable, source))

    def describe(self, servable: Servable, source: ModelSource) -> Future[Described]:
        """Finds a Python model's tensors, which may take running its code."""

        def describe() -> Described:
            from trtserve.repository.python.loader import describe_python

            if (known := servable.described.get(source.version)) and known.source == source:
                return known
            found = describe_python(source, self._config, self._python)
            servable.remember(found)
            return found

        return self._read(source, describe)

    def interface(self, servable: Servable, source: ModelSource) -> Interface:
        """Returns what an ensemble must know of a step. It waits, as part of that one's load."""
        if source.config.backend:
            return cancellation.result_of(self.describe(servable, source)).interface
        artifact = servable.artifact(source.version)
        if not artifact and (recipe := cancellation.result_of(self.recipe(source))):
            return Interface(recipe.view)
        artifact = artifact or cancellation.result_of(self.compile(servable, source))
        return Interface(artifact.compiled.recipe.view)

    def _read(self, source: ModelSource, read: Callable[[], T]) -> Future[T]:
        key = f"{source.name}/{source.version}"  # which is no model's name, so a worker of its own
        if (under_way := self._under_way.get(key)) and under_way[0] is source:
            return under_way[1]
        reading = self._workers.submit(key, partial(self._manager.read, source.name, read))
        self._under_way[key] = source, reading
        reading.add_done_callback(lambda _: self._under_way.pop(key, None))
        return reading

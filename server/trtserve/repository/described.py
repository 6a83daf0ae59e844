"""What is known of a Python model or an ensemble once its config is complete."""

from dataclasses import dataclass, field
from pathlib import Path

from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.compiler.resolve.declared import Interface, declared_view
from trtserve.executor.declared import Declaration
from trtserve.repository.discovery.python_files import own_files
from trtserve.repository.discovery.sources import ModelSource
from trtserve.spec.ensemble import Graph


@dataclass(frozen=True)
class Described:
    """It stands where an engine has its artifact."""

    source: ModelSource  # as it was read
    completed: ModelSource  # with what the model's own code has added to its config
    declaration: Declaration
    graph: Graph | None = None
    file_stamps: Stamps = field(default_factory=dict)
    changed_files: frozenset[Path] = frozenset()  # during its load

    @classmethod
    def of(
        cls,
        source: ModelSource,
        completed: ModelSource,
        file_stamps: Stamps,
        graph: Graph | None = None,
    ) -> "Described":
        config = completed.config
        with completed.locating_faults():
            view = declared_view(config)
        revision = hash((source.version, repr(config), frozenset(file_stamps.items())))
        is_decoupled = graph.is_decoupled if graph else config.decoupled
        declaration = Declaration(source.name, source.version, revision, config, view, is_decoupled)
        return cls(source, completed, declaration, graph, file_stamps)

    @property
    def interface(self) -> Interface:
        return Interface(self.declaration.view, self.declaration.is_decoupled)

    def is_loadable(self) -> bool:
        """Says whether its code is still as it was loaded. The build cache has no copy of that."""
        own = self.source.location
        code = {x: stamp for x, stamp in self.file_stamps.items() if x.suffix == ".py" or x == own}
        return stamps(code) == code

    def is_current(self) -> bool:
        """Says whether its files are unchanged. An ensemble's steps may always have changed."""
        return not self.graph and stamps(own_files(self.source)) == self.file_stamps

"""A compiled model, with all that loading it again needs, so that its files aren't read again."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from weakref import ref

from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.precision.accuracy import Check
from trtserve.compiler.samples import read_samples
from trtserve.profiler.engine import FirstRunCheck
from trtserve.profiler.measured import Measured
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text.files import tokenizer_paths
from trtserve.repository.text.model import TextModel
from trtserve.spec.tensors import Sample


@dataclass(eq=False)
class Prepared:
    source: ModelSource
    compiled: CompiledModel
    source_stamps: Stamps
    first_run: FirstRunCheck
    measured_path: Path
    measured: Measured | None
    has_been_loaded: bool = False
    has_stopped_running: bool = False  # once, so no later load may skip its runs
    overhead_bytes: int = 0  # at its last load. It depends on the process, so it isn't stored.
    text: ref[TextModel] | None = None  # it lives while it is loaded, or a call holds it

    @property
    def check(self) -> Check | None:
        """With the device's own deviation, once that has been measured."""
        check = self.compiled.check
        return (
            replace(check, deviation=self.measured.deviation) if check and self.measured else check
        )

    @cached_property
    def smallest_sample(self) -> Sample | None:
        """Kept, since an evicted model comes back without its files being read again."""
        samples = read_samples(self.compiled.recipe)
        return min(samples, key=lambda each: each.size_bytes, default=None)

    def is_loadable(self) -> bool:
        """Whether its compiled files have their content, even if they have been written again."""
        return self.compiled.files.are_intact()

    def can_come_back(self) -> bool:
        """As it was. Its tokenizer may have to be read again, and a new one wouldn't suit it."""
        if self.measured is None:  # its checks will read the source's files
            return self.is_current()
        return self.is_loadable() and (
            bool(self.text and self.text())
            or stamps(tokenizer_paths(self.source)).items() <= self.source_stamps.items()
        )

    def is_current(self) -> bool:
        return self.is_loadable() and stamps(self.source_stamps) == self.source_stamps

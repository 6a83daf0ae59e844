"""What is derived from a source before it is compiled, each made in a child and kept in the cache.

That is its edited graph, the cases that it is checked on, and its copies in lower precision.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from trtserve.backends.contract import Compiler, MakeRoom, ModelFile, Recipe
from trtserve.backends.onnx_file import require_operators
from trtserve.child import call_in_child
from trtserve.errors import UnsupportedModelError
from trtserve.runtime import made_up
from trtserve.runtime.accuracy import Deviation
from trtserve.runtime.cache import BuildCache, content_key
from trtserve.runtime.materializers import Materializer
from trtserve.runtime.pooling import plan_embedding
from trtserve.tensors import Sample

logger = logging.getLogger(__name__)

# Raise it when an edit, the cases or the measure of deviation changes.
_METHOD_VERSION = 1
_MAX_CONVERTED_BYTES = 2 * 10**9  # just short of protobuf's limit
_MODEL_NAME = "model.onnx"
_DEVIATION_NAME = "deviation.json"
_DEVIATION = TypeAdapter(Deviation)
# Estimates, without the activations of the runs, which nothing here bounds.
_HOST_BYTES_PER_SOURCE_BYTE = {"edit": 3, "record_cases": 3, "convert": 8}


class Derivation:
    """One model's. `served` is its recipe, with the source's path and the clients' signature."""

    def __init__(
        self,
        source: ModelFile,
        served: Recipe,
        samples: Sequence[Sample],
        compiler: Compiler,
        cache: BuildCache,
        make_room: MakeRoom,
    ) -> None:
        self._source = source
        self._served = served
        self._samples = samples
        self._compiler = compiler
        self._cache = cache
        self._make_room = make_room
        self._has_checked_operators = False

    @cached_property
    def exact(self) -> ModelFile:
        """In its own precision: the source itself, unless its config edits it."""
        options, inputs = self._served.config.options, self._served.signature.inputs
        steps = options.fuse_preprocess
        changed = [spec for spec in inputs if spec.name in steps]
        if options.const_shape:
            changed = [spec for spec in inputs if not spec.optional]
        _, pooling = plan_embedding(self._source.signature, self._served.config, is_plan=False)
        if not (changed or pooling):
            return self._served.file

        def build(folder: Path) -> None:
            self._call("edit", self._source, steps, changed, pooling, folder / _MODEL_NAME)

        edits = [(name, step.model_dump()) for name, step in steps.items()]
        method = f"edit {_METHOD_VERSION} {edits} {changed}"
        if pooling:  # only then, so that stored keys stay valid
            method += f" {pooling}"
        key = content_key(self._source.paths, method)
        return self._file_in(self._cache.folder(key, build))

    @cached_property
    def cases(self) -> Path:
        """The samples, or else synthetic inputs, with the outputs of `exact`, unoptimised."""
        served, paths = self._served, self.exact.paths
        if served.config.samples:
            paths = [*paths, served.config.samples]
            choices = [[sample.inputs for sample in self._samples]]
        else:
            choices = made_up.cases(served.signature.required_inputs, served.profiles)
        shapes = [served.signature.shapes_of(inputs) for inputs in choices[0]]
        libraries = version("onnx"), version("onnxruntime")

        def build(folder: Path) -> None:
            self._call("record_cases", self.exact.path, choices, folder)

        key = content_key(paths, f"cases {_METHOD_VERSION} {libraries} {shapes}")
        return self._cache.folder(key, build)

    def converted(self, materializer: Materializer) -> tuple[ModelFile | None, Deviation]:
        """As checked on the CPU. No file if no tolerance covers it. A failure is kept too."""
        if self._source.size_bytes > _MAX_CONVERTED_BYTES:
            return None, Deviation(None, "it is over 2 GB, which is more than the converters take")
        cases = self.cases

        def build(folder: Path) -> None:
            logger.info("converting %s to %s", self._source.path, materializer.name)
            target = folder / _MODEL_NAME
            deviation = self._call("convert", self.exact, materializer.converter, cases, target)
            assert isinstance(deviation, Deviation)
            (folder / _DEVIATION_NAME).write_bytes(_DEVIATION.dump_json(deviation))

        key = content_key([], f"{materializer.name} {materializer.version} {cases.parent.name}")
        folder = self._cache.folder(key, build)
        deviation = _DEVIATION.validate_json((folder / _DEVIATION_NAME).read_bytes())
        return (None if deviation.error is None else self._file_in(folder)), deviation

    def _file_in(self, folder: Path) -> ModelFile:
        file = self._compiler.inspect(folder / _MODEL_NAME)
        return replace(file, signature=self._served.signature)

    def _call(self, function: str, *arguments: object) -> object:
        if not self._has_checked_operators:
            require_operators(self._compiler, self._served)
            self._has_checked_operators = True
        # The child's memory is the host's, which only a CPU's budget covers.
        is_budgeted = self._compiler.capabilities.device_kind == "cpu"
        least_bytes = self._source.size_bytes * _HOST_BYTES_PER_SOURCE_BYTE[function]
        with self._make_room(least_bytes, False) if is_budgeted else nullcontext():
            try:
                return call_in_child(
                    f"trtserve.runtime.rewriting:{function}",
                    *arguments,
                    activity=f"{self._source.path}: rewriting or checking it",
                )
            except UnsupportedModelError as error:
                raise error.within(str(self._source.path)) from None

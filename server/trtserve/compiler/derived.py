"""Derives files from a source before it is compiled, each in a child and through the cache.

That is its edited graph, the cases that it is checked on, and its copies in lower precision.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version

from pydantic import TypeAdapter

from trtserve.backends.contract import Compiler, MakeRoom, ModelFile, Recipe
from trtserve.backends.hashed_files import HashedFiles
from trtserve.backends.onnx.file import require_operators
from trtserve.child import call_in_child
from trtserve.child_memory import Allowance
from trtserve.compiler import synthetic
from trtserve.compiler.cache.store import BuildCache, CacheEntry, Staging, key_of
from trtserve.compiler.edits.pooling import plan_embedding
from trtserve.compiler.precision.accuracy import Deviation, Tensors
from trtserve.compiler.precision.materializers import Materializer
from trtserve.compiler.samples import read_samples
from trtserve.errors import UnsupportedModelError
from trtserve.spec.tensors import Sample

logger = logging.getLogger(__name__)

# Raise it when an edit, the cases or the measure of deviation changes.
_METHOD_VERSION = 1
_MAX_CONVERTED_BYTES = 2 * 10**9  # just short of protobuf's limit
_MODEL_NAME = "model.onnx"
_DEVIATION_NAME = "deviation.json"
_DEVIATION = TypeAdapter(Deviation)
# Estimates, without the activations of the runs, which are reserved as they come.
_HOST_BYTES_PER_SOURCE_BYTE = {"edit": 3, "record_cases": 3, "convert": 8}
_CHILD_OWN_BYTES = 160 << 20
_VERIFYING_DISCOUNT = 16


def room_for(staging: Staging, compiler: Compiler, make_room: MakeRoom) -> MakeRoom:
    """Returns how a build gets its memory.

    Confirming an entry that was built ahead must not fail in a budget that is enough to serve it.
    So on the CPU it is charged only a share of what it takes, and the host's limit caps the rest.
    """
    if staging.unverified is None or compiler.capabilities.device_kind != "cpu":
        return make_room

    @contextmanager
    def discounted(least_bytes: int, takes_more: bool) -> Iterator[int | None]:
        with make_room(-(-least_bytes // _VERIFYING_DISCOUNT), takes_more) as size_bytes:
            yield size_bytes and size_bytes * _VERIFYING_DISCOUNT

    return discounted


class Derivation:
    """Makes one model's derived files, as they are asked for.

    `served` is its recipe, with the source's path and the clients' signature.
    """

    def __init__(
        self,
        source: ModelFile,
        served: Recipe,
        samples: Sequence[Sample],
        samples_file: HashedFiles,
        compiler: Compiler,
        cache: BuildCache,
        make_room: MakeRoom,
    ) -> None:
        self.entries: list[CacheEntry] = []  # all that it has used
        self._source = source
        self._served = served
        self._samples = samples
        self._samples_file = samples_file
        self._compiler = compiler
        self._cache = cache
        self._make_room = make_room
        self._has_checked_operators = False

    @cached_property
    def exact(self) -> ModelFile:
        """The model in its own precision: the source itself, unless its config edits it."""
        options, inputs = self._served.config.options, self._served.signature.inputs
        steps = options.fuse_preprocess
        changed = [spec for spec in inputs if spec.name in steps]
        if options.const_shape:
            changed = [spec for spec in inputs if not spec.optional]
        _, pooling = plan_embedding(self._source.signature, self._served.config, is_plan=False)
        if not (changed or pooling):
            return self._served.file

        def build(staging: Staging) -> None:
            source, target = self._source.copied_to(staging.scratch), staging.folder / _MODEL_NAME
            self._call(staging, "edit", source, steps, changed, pooling, target)

        edits = [(name, step.model_dump()) for name, step in steps.items()]
        method = f"edit {_METHOD_VERSION} {edits} {changed}"
        if pooling:  # only then, so that stored keys stay valid
            method += f" {pooling}"
        return self._file_in(
            self._entry(key_of(self._source.digests, method), build, is_copied=True)
        )

    @cached_property
    def cases(self) -> CacheEntry:
        """The entry with the samples or synthetic inputs, and their unoptimised outputs."""
        served = self._served
        if served.config.samples:
            choices = [[sample.inputs for sample in self._samples]]
        else:
            choices = synthetic.cases(served.signature.required_inputs, served.profiles)
        shapes = [served.signature.shapes_of(inputs) for inputs in choices[0]]
        libraries = version("onnx"), version("onnxruntime")

        def build(staging: Staging) -> None:
            own = [self._hashed_inputs(staging)] if served.config.samples else choices
            exact = self.exact.copied_to(staging.scratch / "model")
            self._call(staging, "record_cases", exact, own, staging.folder)

        digests = [*self.exact.digests, *self._samples_file.digests.values()]
        return self._entry(key_of(digests, f"cases {_METHOD_VERSION} {libraries} {shapes}"), build)

    def converted(self, materializer: Materializer) -> tuple[ModelFile | None, Deviation]:
        """Returns the model in a lower precision, and how far its answers move on the CPU.

        There is no file if no tolerance covers that. A failure is cached too.
        """
        if self._source.size_bytes > _MAX_CONVERTED_BYTES:
            return None, Deviation(None, "it is over 2 GB, which is more than the converters take")
        cases = self.cases

        def build(staging: Staging) -> None:
            logger.info("converting %s to %s", self._source.path, materializer.name)
            exact, target = self.exact.copied_to(staging.scratch), staging.folder / _MODEL_NAME
            with cases.files.reading():
                deviation = self._call(
                    staging, "convert", exact, materializer.converter, cases.folder, target
                )
            assert isinstance(deviation, Deviation)
            (staging.folder / _DEVIATION_NAME).write_bytes(_DEVIATION.dump_json(deviation))

        key = key_of([], f"{materializer.name} {materializer.version} {cases.key}")
        entry = self._entry(key, build)
        with entry.files.reading():
            deviation = _DEVIATION.validate_json((entry.folder / _DEVIATION_NAME).read_bytes())
        return (None if deviation.error is None else self._file_in(entry)), deviation

    def _entry(
        self, key: str, build: Callable[[Staging], None], *, is_copied: bool = False
    ) -> CacheEntry:
        self.entries.append(entry := self._cache.entry(key, build, is_copied=is_copied))
        return entry

    def _file_in(self, entry: CacheEntry) -> ModelFile:
        file = entry.inspect(entry.folder / _MODEL_NAME, self._compiler)
        return replace(file, signature=self._served.signature)

    def _hashed_inputs(self, staging: Staging) -> list[Tensors]:
        """Reads the samples again, from the very bytes that are in the key."""
        (path,) = self._samples_file.digests
        self._samples_file.copy(path, copy := staging.scratch / "samples" / path.name)
        config = self._served.config.model_copy(update={"samples": copy})
        return [each.inputs for each in read_samples(replace(self._served, config=config))]

    def _call(self, staging: Staging, function: str, *arguments: object) -> object:
        if not self._has_checked_operators:
            require_operators(self._compiler, self._served)
            self._has_checked_operators = True
        allowance = None
        # The child's memory is the host's, which only a CPU's budget covers.
        if self._compiler.capabilities.device_kind == "cpu":
            copy_count = _HOST_BYTES_PER_SOURCE_BYTE[function]
            expected_bytes = self._source.size_bytes * copy_count
            if function == "edit":
                expected_bytes = self._source.working_bytes(copy_count)
            make_room = room_for(staging, self._compiler, self._make_room)
            allowance = Allowance(make_room, expected_bytes, _CHILD_OWN_BYTES)
        try:
            return call_in_child(
                f"trtserve.compiler.rewriting:{function}",
                *arguments,
                activity=f"{self._source.path}: rewriting or checking it",
                allowance=allowance,
            )
        except UnsupportedModelError as error:
            raise error.within(str(self._source.path)) from None

"""Runs an ONNX file on the CPU with made-up input, to learn its limits. Only a child imports it.

The graph runs unoptimised, which needs no compile. So its memory is only a guide to any device's.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from trtserve.backends.contract import Recipe, ShortOfMemoryError, Use
from trtserve.backends.onnx import locale
from trtserve.backends.onnxruntime.c_api import OrtError
from trtserve.backends.onnxruntime.engine import OnnxRuntimeEngine
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.backends.onnxruntime.host import HostAllocator
from trtserve.compiler import synthetic
from trtserve.compiler.samples import read_samples
from trtserve.errors import InvalidRequestError, UnsupportedModelError
from trtserve.host_limits import free_memory_bytes
from trtserve.memory.budget import Budget, whole_pages
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES, Array, TensorSpec
from trtserve.tuner.search import NothingRunsError, Outcome, Refusal, Search, Survey, Template
from trtserve.tuner.space import Shapes, Variable, elements

_MAX_RUN_BYTES = 2 << 30
_MAX_RUN_S = 20.0
_MAX_SAMPLES_RUN = 8
_SOME_ID = 5  # past the usual special tokens

Maker = Callable[[Shapes], dict[str, Array]]


class _Runner:
    def __init__(self, recipe: Recipe) -> None:
        file, env, allocator = recipe.file, Environment(), HostAllocator(is_lazy=True)
        if file.copy:
            locale.use_portable_locale(file.copy)
        try:
            session = env.create_session(file.read_path, prepacks=False)
        except OrtError as error:
            raise UnsupportedModelError(f"ONNX Runtime can't load it: {error}") from None
        self.samples = sorted(read_samples(recipe), key=lambda each: each.size_bytes)
        self._signature = recipe.signature
        self._sizing = file.sizing_inputs
        self._specs = recipe.signature.required_inputs
        self._makers: list[Maker] = synthetic.makers(self._specs, next(iter(self.samples), None))
        self._max_bytes = whole_pages(min(_MAX_RUN_BYTES, free_memory_bytes() // 4))
        budget = Budget(2 * self._max_bytes, allocator)
        room = budget.reserve(budget.limit_bytes, budget.ledger.device)
        assert room is not None
        self._room = room
        self._io = room.allocate(self._max_bytes, Kind.IO)
        self._block = room.allocate(self._max_bytes, Kind.ACTIVATION)
        self._engine = OnnxRuntimeEngine(
            env, allocator, session, recipe, room.adopt(0, Kind.WEIGHTS)
        )

    def run(self, shapes: Shapes) -> Outcome:
        """Runs a sample of those shapes, or else made-up input, filled as has worked before."""
        for sample in self.samples:
            if all(sample.inputs[name].shape == shape for name, shape in shapes.items()):
                return self.run_inputs(sample.inputs)
        sizes = (
            elements({x.name: shapes[x.name]}) * DTYPES[x.datatype].itemsize for x in self._specs
        )
        if sum(sizes) > self._max_bytes // 4:
            return Outcome()
        first = None
        for make in self._makers:
            outcome = self.run_inputs(make(shapes))
            if outcome.size_bytes and len(self._makers) > 1:
                self._makers = [self._more_lifelike(make, shapes)]
            if not outcome.failure:
                return outcome
            first = first or outcome
        return first or Outcome()

    def _more_lifelike(self, make: Maker, shapes: Shapes) -> Maker:
        """Gives ids and positions real values, as far as the model takes them.

        RoBERTa and MPNet count 1 as padding, so a row of ones would never outgrow their positions.
        """
        for spec in self._specs:
            is_ids = spec.datatype in ("INT32", "INT64") and len(shapes[spec.name]) > 1
            if is_ids and "mask" not in spec.name.lower() and spec.name not in self._sizing:
                other = partial(_with_ids, make, spec)
                make = other if self.run_inputs(other(shapes)).size_bytes else make
        return make

    def run_inputs(self, inputs: Mapping[str, Array]) -> Outcome:
        context = self._engine.create_context(Strategy.USER_MANAGED, 0, 0, self._room, Use.TRIAL)
        timer = threading.Timer(_MAX_RUN_S, context.interrupt)
        parts = {name: [np.ascontiguousarray(array)] for name, array in inputs.items()}
        shapes = self._signature.shapes_of(inputs)
        timer.start()
        try:
            outputs, need, *_ = context.run(shapes, parts, self._io, self._block, self._room)
        except ShortOfMemoryError:
            return Outcome()
        except InvalidRequestError as error:
            if "terminate flag" in str(error):
                return Outcome()
            return Outcome(failure=" ".join(str(error).partition("]: ")[2].split()) or str(error))
        finally:
            timer.cancel()
            context.close()
        io_bytes = need.io_bytes + sum(each.nbytes for each in outputs.values())
        return Outcome(max(need.block_bytes + need.io_bytes, 1), io_bytes=io_bytes)

    def real_runs(self) -> Iterator[tuple[Shapes, int]]:
        """Runs some of the samples, from the largest down."""
        for sample in self.samples[:: -(len(self.samples) // _MAX_SAMPLES_RUN + 1)]:
            shapes = {spec.name: sample.inputs[spec.name].shape for spec in self._specs}
            yield shapes, self.run_inputs(sample.inputs).size_bytes


def _with_ids(make: Maker, spec: TensorSpec, shapes: Shapes) -> dict[str, Array]:
    shape = shapes[spec.name]
    values = np.arange(shape[-1]) if "position" in spec.name.lower() else np.array(_SOME_ID)
    return make(shapes) | {spec.name: np.broadcast_to(values.astype(DTYPES[spec.datatype]), shape)}


def survey(
    recipe: Recipe, template: Template, known: Sequence[Shapes], doubtful: Sequence[Shapes]
) -> Survey:
    runner = _Runner(recipe)
    try:
        return Search(template, runner.run, known).survey(doubtful, list(runner.real_runs()))
    except NothingRunsError as error:
        raise _nothing_runs(error) from None


def failures(recipe: Recipe, shapes: Sequence[Shapes]) -> list[str]:
    """Returns, for each of these, how the model fails on it, or nothing."""
    runner = _Runner(recipe)
    return [runner.run(each).failure for each in shapes]


def refusals(
    recipe: Recipe, template: Template, corners: Sequence[Sequence[Shapes]], usual: Sequence[Shapes]
) -> list[Refusal | None]:
    """Tries each profile's corners. Raises if no shape runs, since a failure then shows nothing."""
    runner, found = _Runner(recipe), list[Refusal | None]()
    search, space = Search(template, runner.run), None
    has_run = any(runner.run(each).size_bytes for each in usual)
    try:
        if not has_run and not any(size for _, size in runner.real_runs()):
            search.find_base(usual)
        for own in corners:
            tried = ((shapes, runner.run(shapes).failure) for shapes in own[:-1])
            failed = next((each for each in tried if each[1]), None)
            # The last has the final word, since what was taken for rows may be another axis.
            if failed is None or runner.run(own[-1]).size_bytes:
                found.append(None)
                continue
            space = space or search.survey([*usual, *own]).space
            point, nearest = space.nearest_point(failed[0]), []
            for rounded in (Variable.at_most, Variable.at_least):
                near = space.shapes_at(tuple(map(rounded, space.variables, point)))
                nearest += [near] * (near not in nearest and not runner.run(near).failure)
            found.append(Refusal(dict(failed[0]), failed[1], nearest))
    except NothingRunsError as error:
        raise _nothing_runs(error) from None
    return found


def _nothing_runs(error: NothingRunsError) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"it fails on made-up input of every shape that was tried: {error}"
    )

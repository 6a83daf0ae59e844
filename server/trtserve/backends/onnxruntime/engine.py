"""An ONNX Runtime session as an engine. A context is little more than a block to run in."""

import functools
import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from ctypes import Array as CArray
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

from trtserve.backends.contract import Need, Recipe, RunResult, ShortOfMemoryError, Use
from trtserve.backends.onnx.analysis import STRING_BYTES
from trtserve.backends.onnxruntime import c_api, values
from trtserve.backends.onnxruntime.c_api import OrtError, pointer_from
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.backends.onnxruntime.host import HostAllocator
from trtserve.backends.onnxruntime.values import Inputs, OutputArrays, c_strings, lay_out
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.heap import release_freed_heap
from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array, InputShapes, TensorSpec, describe

logger = logging.getLogger(__name__)

_MAX_CACHED_SHAPES = 256
_LEAST_ROOM_BYTES = 1024


class _RunOptions(NamedTuple):
    """What a context brings to each of its runs."""

    handle: int
    inputs: Inputs
    max_output_bytes: int | None  # for each request, of each output: its copy is outside the budget


class OnnxRuntimeEngine:
    context_state_bytes = 0
    replays = False

    def __init__(
        self,
        env: Environment,
        allocator: HostAllocator,
        session: int,
        recipe: Recipe,
        weights: Block,
        *,
        uses_threads: bool = False,
        adds_skips: bool = False,
    ) -> None:
        """`adds_skips`: the graph has a kernel that crashes on adding an empty tensor to others."""
        signature, options = recipe.signature, recipe.config.options
        self._path = recipe.file.path
        self._max_output_bytes = recipe.max_output_bytes
        self._repeats_strings = recipe.file.repeats_strings
        self._constant_bytes = recipe.file.repeated_constant_bytes
        self._arrays = OutputArrays(
            signature.outputs, is_on=options.force_output_use_user_specified_memory
        )
        self._env = env
        self._allocator = allocator
        self._session = session
        self._running = env.threads.running if env.threads else set()
        self._threads = env.threads if uses_threads else None
        self._weights = weights
        specs = {spec.name: spec for spec in signature.inputs}
        self._specs_to_agree = specs if adds_skips else None
        self._layout = functools.lru_cache(_MAX_CACHED_SHAPES)(functools.partial(lay_out, specs))
        self._outputs = signature.outputs
        self._output_names = c_strings([spec.name for spec in signature.outputs])

    def creation_bytes(self, strategy: Strategy, profile: int) -> int:
        return 0

    def activation_bytes(self, profile: int) -> None:
        return None

    def io_bytes(self, shapes: InputShapes) -> int:
        """Returns the bytes of the inputs alone: outputs are made inside the activation block."""
        return self._layout(shapes).io_bytes

    def create_context(
        self, strategy: Strategy, profile: int, block_bytes: int, reservation: Reservation, use: Use
    ) -> "OnnxRuntimeContext":
        held = [reservation.allocate(block_bytes, Kind.ACTIVATION)] if block_bytes else []
        is_trial = use in (Use.TRIAL, Use.CHECKING)  # which must reach a profile's largest shapes
        return OnnxRuntimeContext(
            self, self._env, held, None if is_trial else self._max_output_bytes
        )

    def save_kernels(self) -> None:
        """Does nothing, since it compiles no kernels at run time."""

    def close(self) -> None:
        self._env.api.release_session(self._session)
        release_freed_heap()
        self._weights.free()

    def run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        block: Block,
        run_options: _RunOptions,
        wanted: Collection[str],
    ) -> RunResult:
        """Runs the session in that block.

        It makes every output, wanted or not, so that a run's block depends only on its shapes.
        """
        if self._specs_to_agree and any(0 in shape for _, shape in shapes):
            _require_empty_together(self._specs_to_agree, shapes)
        if not self._arrays.is_on:
            return self._run(shapes, parts, io, block, run_options, {}, wanted)
        if arrays := self._arrays.make(shapes):
            # It refuses an array of the wrong shape. If a plain run fails too, it was the input.
            with suppress(InvalidRequestError):
                return self._run(shapes, parts, io, block, run_options, arrays)
        result = self._run(shapes, parts, io, block, run_options, {})
        self._arrays.remember(shapes, result.outputs)
        if arrays:
            self._arrays.is_on = False
            logger.warning(
                "%s: its outputs' shapes depend on the data, so they are allocated while it runs",
                self._path,
            )
        return result

    def _run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        block: Block,
        run_options: _RunOptions,
        arrays: Mapping[str, Array],
        wanted: Collection[str] = (),
    ) -> RunResult:
        layout, inputs, failure = self._layout(shapes), run_options.inputs, None
        assert io.address is not None
        room_bytes, most_bytes = block.size_bytes, None
        if (self._repeats_strings or self._constant_bytes) and run_options.max_output_bytes:
            longest = max(self._constant_bytes, _longest(parts) if self._repeats_strings else 0, 1)
            copy_count = run_options.max_output_bytes // longest
            most_bytes = max(copy_count * STRING_BYTES, _LEAST_ROOM_BYTES)
            room_bytes = min(most_bytes, room_bytes)
        try:
            self._running.add(inputs)
            if self._threads:
                self._threads.adjust()
            c_api.begin_block(block.address, room_bytes)
            inputs.gather(layout, parts, self._allocator.mapping(io.address), io.address)
            request_count = len(parts[shapes[0][0]]) if shapes else 1
            outputs = self._run_session(layout.names, run_options, arrays, request_count, wanted)
        except OrtError as error:
            failure = str(error)
        finally:
            if layout.has_text or inputs.is_lent:
                inputs.release()
            usage = c_api.end_block()
            self._running.discard(inputs)

        if (needed_bytes := usage.needed_bytes) > room_bytes:
            if most_bytes and needed_bytes > most_bytes:
                raise InvalidRequestError(
                    "the copies that the model makes of its strings could take more than "
                    f"{run_options.max_output_bytes} bytes. Send shorter or fewer strings, or "
                    "raise max_response_size"
                )
            raise ShortOfMemoryError(needed_bytes)
        if usage.bad_divisions:
            failure = "an integer division overflowed, or was by zero"
        if failure is not None:
            # The session loaded, so what is left to go wrong is the values and their shapes.
            raise InvalidRequestError(f"the run failed on {describe(shapes)}: {failure}")
        if usage.live_bytes:
            raise TrtserveError("an operator kept activation memory after its run")
        return RunResult(outputs, Need(needed_bytes, layout.io_bytes), usage.peak_live_bytes)

    def _run_session(
        self,
        names: "CArray[c_char_p]",
        run_options: _RunOptions,
        arrays: Mapping[str, Array],
        request_count: int,
        wanted: Collection[str],
    ) -> dict[str, Array]:
        api, results = self._env.api, (c_void_p * len(self._outputs))()
        try:
            for index, spec in enumerate(self._outputs) if arrays else ():
                if (array := arrays.get(spec.name)) is not None:
                    results[index] = values.tensor_at(
                        self._env, array.ctypes.data, values.form_of(spec.datatype, array.shape)
                    )
            api.run(
                self._session,
                run_options.handle,
                names,
                run_options.inputs.values,
                len(names),
                self._output_names,
                len(results),
                results,
            )
            outputs, max_bytes = {}, run_options.max_output_bytes
            for index, spec in enumerate(self._outputs):
                if wanted and spec.name not in wanted:
                    continue
                if (array := arrays.get(spec.name)) is None:
                    array = values.copy_out(api, results[index], spec, max_bytes, request_count)
                if array is not None:
                    outputs[spec.name] = array
            return outputs
        finally:
            # They lie in the block, so they must go before it ends.
            for value in results[:]:
                api.release_value(value)


def _require_empty_together(specs: Mapping[str, TensorSpec], shapes: InputShapes) -> None:
    """Raises if an axis is empty in one input and not in another: the first, or one of a name."""
    is_empty: dict[str | int, bool] = {}
    for name, shape in shapes:
        axes = specs[name].axes
        sizes: list[tuple[str | int, int]] = []
        if shape and (not axes or axes[0].size is None):
            sizes.append((0, shape[0]))
        sizes += ((x.name, size) for x, size in zip(axes or (), shape, strict=False) if x.name)
        for key, size in sizes:
            if is_empty.setdefault(key, not size) != (not size):
                raise InvalidRequestError(
                    f"it can't run {describe(shapes)}: axis {key!r} is empty in only some inputs"
                )


def _longest(parts: Mapping[str, Sequence[Array]]) -> int:
    texts = (array for arrays in parts.values() for array in arrays if array.dtype.hasobject)
    return max((max(map(len, array.flat), default=0) for array in texts), default=0)


class OnnxRuntimeContext:
    def __init__(
        self,
        engine: OnnxRuntimeEngine,
        env: Environment,
        held: list[Block],
        max_output_bytes: int | None,
    ) -> None:
        self.blocks = held
        self.block_bytes = sum(block.size_bytes for block in held)
        self._engine = engine
        self._api = api = env.api
        self._run_options = _RunOptions(
            pointer_from(api.create_run_options), Inputs(env), max_output_bytes
        )
        self._closing = threading.Lock()  # another thread may interrupt it meanwhile
        self._is_closed = False

    def select_profile(self, profile: int, block_bytes: int, reservation: Reservation) -> None:
        if block_bytes != self.block_bytes:
            self._free_blocks()
            self.blocks = [reservation.allocate(block_bytes, Kind.ACTIVATION)]
            self.block_bytes = block_bytes

    def run(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        lease: Block | None,
        reservation: Reservation,
        wanted: Collection[str] = (),
    ) -> RunResult:
        block = lease or self.blocks[0]
        return self._engine.run(shapes, parts, io, block, self._run_options, wanted)

    def query(self, shapes: InputShapes, reservation: Reservation) -> None:
        return None

    def interrupt(self) -> None:
        with self._closing:
            if not self._is_closed:
                self._api.terminate_run(self._run_options.handle)

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._api.release_run_options(self._run_options.handle)
        self._run_options.inputs.release()
        self._free_blocks()

    def _free_blocks(self) -> None:
        held, self.blocks = self.blocks, []
        for block in held:
            block.free()

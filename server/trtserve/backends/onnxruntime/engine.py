"""One session as an engine. A context is little more than the block in which the session runs."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import Array as CArray
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

from trtserve.backends.contract import Need, Recipe, RunResult, ShortOfMemoryError, Use
from trtserve.backends.onnxruntime import blocks, values
from trtserve.backends.onnxruntime.c_api import Api, OrtError, pointer_from
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.backends.onnxruntime.host import HostAllocator, release_freed_heap
from trtserve.backends.onnxruntime.outputs import OutputArrays
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.memory.budget import Block, Reservation
from trtserve.memory.ledger import Kind
from trtserve.profiles import Strategy
from trtserve.tensors import DTYPES, Array, InputShapes, Shape, describe

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 64


class _RunOptions(NamedTuple):
    handle: int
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
    ) -> None:
        signature, options = recipe.signature, recipe.config.options
        self._path = recipe.file.path
        self._max_output_bytes = recipe.max_output_bytes
        self._arrays = OutputArrays(
            signature.outputs, is_on=options.force_output_use_user_specified_memory
        )
        self._env = env
        self._allocator = allocator
        self._session = session
        self._weights = weights
        self._inputs = {spec.name: spec for spec in signature.inputs}
        self._outputs = signature.outputs
        self._output_names = _c_strings([spec.name for spec in signature.outputs])

    def creation_bytes(self, strategy: Strategy, profile: int) -> int:
        return 0

    def activation_bytes(self, profile: int) -> None:
        return None

    def io_bytes(self, shapes: InputShapes) -> int:
        """Inputs only: outputs are made inside the activation block."""
        return sum(self._slot_bytes(name, shape) for name, shape in shapes)

    def create_context(
        self, strategy: Strategy, profile: int, block_bytes: int, reservation: Reservation, use: Use
    ) -> "OnnxRuntimeContext":
        held = [reservation.allocate(block_bytes, Kind.ACTIVATION)] if block_bytes else []
        is_trial = use in (Use.TRIAL, Use.CHECKING)  # which must reach a profile's largest shapes
        return OnnxRuntimeContext(
            self, self._env.api, held, None if is_trial else self._max_output_bytes
        )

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
    ) -> RunResult:
        if not self._arrays.is_on:
            return self._run(shapes, parts, io, block, run_options, {})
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
    ) -> RunResult:
        inputs = (c_void_p * len(shapes))()
        failure = None
        blocks.begin(block.address, block.size_bytes)
        try:
            io_bytes = self._gather(shapes, parts, io, inputs)
            names, request_count = (
                [name for name, _ in shapes],
                max(map(len, parts.values()), default=1),
            )
            outputs = self._run_session(names, inputs, run_options, arrays, request_count)
        except OrtError as error:
            failure = str(error)
        finally:
            for value in inputs:
                self._env.api.release_value(value)
            usage = blocks.end()

        if usage.needed_bytes > block.size_bytes:
            raise ShortOfMemoryError(usage.needed_bytes)
        if usage.bad_divisions:
            failure = "an integer division overflowed, or was by zero"
        if failure is not None:
            # The session loaded, so what is left to go wrong is the values and their shapes.
            raise InvalidRequestError(f"the run failed on {describe(shapes)}: {failure}")
        if usage.live_bytes:
            raise TrtserveError("an operator kept activation memory after its run")
        return RunResult(outputs, Need(usage.needed_bytes, io_bytes), usage.peak_live_bytes)

    def _gather(
        self,
        shapes: InputShapes,
        parts: Mapping[str, Sequence[Array]],
        io: Block,
        inputs: "CArray[c_void_p]",
    ) -> int:
        """Returns how much of the block it has used."""
        assert io.address is not None
        mapping, offset = self._allocator.mapping(io.address), 0
        for index, (name, sizes) in enumerate(shapes):
            datatype, shape = self._inputs[name].datatype, self._inputs[name].shape_of(sizes)
            if datatype == "BYTES":
                inputs[index] = values.string_tensor(self._env, shape, parts[name])
                continue
            mapping.seek(offset)
            size_bytes = sum(values.write(mapping, io.address, part) for part in parts[name])
            inputs[index] = values.tensor_at(
                self._env, io.address + offset, size_bytes, datatype, shape
            )
            offset += self._slot_bytes(name, sizes)
        return offset

    def _run_session(
        self,
        names: list[str],
        inputs: "CArray[c_void_p]",
        run_options: _RunOptions,
        arrays: Mapping[str, Array],
        request_count: int,
    ) -> dict[str, Array]:
        api, results = self._env.api, (c_void_p * len(self._outputs))()
        try:
            for index, spec in enumerate(self._outputs if arrays else ()):
                if (array := arrays.get(spec.name)) is not None:
                    results[index] = values.tensor_at(
                        self._env, array.ctypes.data, array.nbytes, spec.datatype, array.shape
                    )
            api.run(
                self._session,
                run_options.handle,
                _c_strings(names),
                inputs,
                len(inputs),
                self._output_names,
                len(results),
                results,
            )
            return {
                spec.name: array
                for spec, value in zip(self._outputs, results, strict=True)
                if (array := arrays.get(spec.name)) is not None
                or (
                    array := values.copy_out(
                        api, value, spec, run_options.max_output_bytes, request_count
                    )
                )
                is not None
            }
        finally:
            # They lie in the block, so they must go before it ends.
            for value in results:
                api.release_value(value)

    def _slot_bytes(self, name: str, sizes: Shape) -> int:
        spec = self._inputs[name]
        if spec.datatype == "BYTES":  # ONNX Runtime keeps strings on the heap
            return 0
        size_bytes = math.prod(spec.shape_of(sizes)) * DTYPES[spec.datatype].itemsize
        return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class OnnxRuntimeContext:
    def __init__(
        self, engine: OnnxRuntimeEngine, api: Api, held: list[Block], max_output_bytes: int | None
    ) -> None:
        self.blocks = held
        self.block_bytes = sum(block.size_bytes for block in held)
        self._engine = engine
        self._api = api
        self._run_options = _RunOptions(pointer_from(api.create_run_options), max_output_bytes)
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
    ) -> RunResult:
        return self._engine.run(shapes, parts, io, lease or self.blocks[0], self._run_options)

    def foresee(self, shapes: InputShapes, reservation: Reservation) -> None:
        return None

    def interrupt(self) -> None:
        with self._closing:
            if not self._is_closed:
                self._api.terminate_run(self._run_options.handle)

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._api.release_run_options(self._run_options.handle)
        self._free_blocks()

    def _free_blocks(self) -> None:
        held, self.blocks = self.blocks, []
        for block in held:
            block.free()


def _c_strings(names: list[str]) -> "CArray[c_char_p]":
    return (c_char_p * len(names))(*map(str.encode, names))

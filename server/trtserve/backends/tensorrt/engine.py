"""One model's runtime, allocator and engine, which all its contexts share."""

import logging
import traceback
from pathlib import Path

from trtserve.backends.contract import Description, Recipe, Use
from trtserve.backends.tensorrt import plans
from trtserve.backends.tensorrt.allocator import Draw, Held, LedgerAllocator
from trtserve.backends.tensorrt.bindings import Library, trt
from trtserve.backends.tensorrt.calls import Calls
from trtserve.backends.tensorrt.context import EngineState, TensorRtContext
from trtserve.backends.tensorrt.cuda import Cuda
from trtserve.backends.tensorrt.driver import GATE, Gpu
from trtserve.backends.tensorrt.transfer import padded_bytes, tensor_bytes
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.memory.budget import Reservation
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import InputShapes, Signature
from trtserve.units import parse_share_bytes

logger = logging.getLogger(__name__)

_STRATEGIES = {
    Strategy.STATIC: trt.ExecutionContextAllocationStrategy.STATIC,
    Strategy.ON_PROFILE_CHANGE: trt.ExecutionContextAllocationStrategy.ON_PROFILE_CHANGE,
    Strategy.USER_MANAGED: trt.ExecutionContextAllocationStrategy.USER_MANAGED,
}


class TensorRtEngine:
    """A loaded plan.

    TensorRT frees an object with its last reference, so each has just one: an attribute.
    """

    def __init__(
        self,
        library: Library,
        gpu: Gpu,
        cuda: Cuda,
        path: Path,
        recipe: Recipe,
        reservation: Reservation,
        *,
        is_stepwise: bool,
        kernels_path: Path,
    ) -> None:
        file, config = recipe.file, recipe.config
        plan = plans.read_hashed_plan(file) if file.is_prebuilt else plans.read_plan(path)
        self._weights: Held = {}
        self._allocator = LedgerAllocator(reservation, self._weights)
        self._rtx = None
        self._engine: trt.ICudaEngine | None = None
        self._runtime: trt.Runtime | None = None
        try:
            draw = Draw(reservation, self._weights, Kind.WEIGHTS)
            with GATE.disturbing(), Calls(self._allocator, draw) as calls:
                self._runtime = plans.create_runtime(config)
                self._runtime.gpu_allocator = self._allocator
                self._engine = self._runtime.deserialize_cuda_engine(plan)
                if self._engine is None:
                    calls.raise_if_device_failed("to load a plan")
                    raise plans.refusal(path, calls.reports, library, gpu)
                is_streaming = _budget_weights(self._engine, config, calls)
                # After that, since a streaming context needs scratch memory too.
                description = plans.describe_engine(self._engine, path)
                _require_same(description, recipe, path)
            self._shared = _share(self._engine, cuda, self._allocator, recipe, description)
            self._shared.is_stepwise = is_stepwise
            if is_streaming:
                self._shared.stop_capturing("its weights are streamed")
            if library.is_rtx:
                from trtserve.backends.tensorrt import rtx

                specializes = not config.options.no_profiling_on_shape_change
                self._rtx = rtx.ContextFactory(self._engine, kernels_path, specializes=specializes)
                self._shared.can_capture = rtx.can_capture
        except BaseException as error:
            cause: BaseException | None = error
            while cause:  # their frames would keep the engine alive
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            self.close()
            raise

    @property
    def replays(self) -> bool:
        return self._shared.captures

    @property
    def context_state_bytes(self) -> int:
        return self._shared.state_bytes

    def creation_bytes(self, strategy: Strategy, profile: int) -> int:
        """Returns the bytes to reserve for a new context.

        A new context starts on profile 0, and may hold that block until it has its own.
        """
        has_detour = strategy is Strategy.ON_PROFILE_CHANGE and profile != 0
        return self._shared.state_bytes + (self.activation_bytes(0) if has_detour else 0)

    def activation_bytes(self, profile: int) -> int:
        return self._shared.profile_bytes[profile]

    def io_bytes(self, shapes: InputShapes) -> int:
        """Returns the bytes of the inputs alone: only a context can tell the outputs' shapes."""
        tensors = self._shared.device_inputs(shapes)
        return sum(padded_bytes(tensor_bytes(spec, shape)) for spec, shape in tensors)

    def create_context(
        self, strategy: Strategy, profile: int, block_bytes: int, reservation: Reservation, use: Use
    ) -> TensorRtContext:
        def create() -> trt.IExecutionContext | None:
            assert self._engine is not None
            if self._rtx:
                return self._rtx.create(_STRATEGIES[strategy], use)
            return self._engine.create_execution_context(_STRATEGIES[strategy])

        context = TensorRtContext(self._shared, strategy, use)
        try:
            context.open(create, reservation)
            context.select_profile(profile, block_bytes, reservation)
        except BaseException:
            context.close()
            raise
        return context

    def save_kernels(self) -> None:
        if self._rtx:
            self._rtx.save_kernels()

    def close(self) -> None:
        self.save_kernels()  # traffic may have brought more
        with GATE.disturbing():
            if self._rtx:
                self._rtx.close()
            self._rtx = None
            self._engine = None
            self._runtime = None


def _budget_weights(engine: trt.ICudaEngine, config: ModelConfig, calls: Calls) -> bool:
    """Sets the budget for weight streaming, and returns whether some weights stay on the host.

    It can be set only before any context is made.
    """
    streamable_bytes = engine.streamable_weights_size
    if not streamable_bytes:
        if config.weight_streaming is not None:
            logger.warning(
                "weight_streaming does nothing: the plan has no streamable weights. A prebuilt one "
                "needs `trtexec --allowWeightStreaming`"
            )
        return False
    # Even when all stay: this is the call that brings them to the GPU.
    share = config.weight_streaming or "100%"
    resident_bytes = min(parse_share_bytes(share, streamable_bytes), streamable_bytes)
    is_streaming: bool = resident_bytes < streamable_bytes
    calls.pass_on()
    engine.weight_streaming_budget_v2 = resident_bytes
    # The setter's own result is lost in the binding.
    is_taken = (engine.weight_streaming_budget_v2 < streamable_bytes) == is_streaming
    calls.check(is_taken and not calls.draw.missing_bytes, "placing the weights")
    return is_streaming


def _require_same(description: Description, recipe: Recipe, path: Path) -> None:
    """Refuses an engine whose tensors or profiles aren't the recipe's.

    Requests are checked against the recipe, and then copied without another look.
    """

    def types(signature: Signature) -> set[tuple[str, str]]:
        return {(spec.name, spec.datatype) for spec in (*signature.inputs, *signature.outputs)}

    found, expected = types(description.signature), types(recipe.signature)
    if found != expected:
        listed = ", ".join(f"'{name}' {datatype}" for name, datatype in sorted(found ^ expected))
        raise UnsupportedModelError(
            f"{recipe.file.path}: the model and its engine differ in these tensors: {listed}. "
            "Export it again with the types that its operators really give"
        )
    if len(description.ranges) != len(recipe.profiles):
        raise ConfigError(
            f"{path}: has {len(description.ranges)} profiles, expected {len(recipe.profiles)}. "
            "A model with only fixed shapes needs no more than one"
        )


def _share(
    engine: trt.ICudaEngine,
    cuda: Cuda,
    allocator: LedgerAllocator,
    recipe: Recipe,
    description: Description,
) -> EngineState:
    signature = description.signature
    on_host = {
        spec.name: spec
        for spec in (*signature.inputs, *signature.outputs)
        if engine.get_tensor_location(spec.name) == trt.TensorLocation.HOST
    }
    shared = EngineState(
        name=str(recipe.file.path),
        cuda=cuda,
        allocator=allocator,
        inputs={spec.name: spec for spec in recipe.signature.inputs},
        outputs=recipe.signature.outputs,
        on_host=on_host,
        dynamic_inputs=frozenset(
            spec.name
            for spec in recipe.signature.inputs
            if -1 in spec.wire_shape and spec.name not in on_host
        ),
        profile_bytes=[size_bytes or 0 for size_bytes in description.activation_bytes],
        static_bytes=engine.device_memory_size_v2,
        has_one_stream=engine.num_aux_streams == 0,
        captures=recipe.config.options.cuda_graphs,
        allocates_outputs=recipe.config.options.force_output_dynamic_alloc,
    )
    if shared.allocates_outputs:
        shared.stop_capturing("force_output_dynamic_alloc is on")
    if any(spec.name in on_host for spec in signature.outputs):
        shared.stop_capturing("an output is computed on the host")
    return shared

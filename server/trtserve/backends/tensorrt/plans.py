"""Plan files: reading one, making an engine of it, and reading that engine's description."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trtserve.backends.contract import Description, ModelFile
from trtserve.backends.hashed_files import FileChangedError
from trtserve.backends.tensorrt.bindings import Library, trt
from trtserve.backends.tensorrt.diagnosis import device_failure
from trtserve.backends.tensorrt.driver import Gpu, find_gpu, total_and_free_bytes
from trtserve.backends.tensorrt.logs import LOGGER, RECORDER, Report, collecting
from trtserve.backends.tensorrt.plugins import load_plugins
from trtserve.backends.tensorrt.task import Task
from trtserve.config.document import refuse_lfs_pointer
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.spec.profiles import AxisRange
from trtserve.spec.tensors import Axis, Shape, Signature, TensorSpec

# By protocol name: all that both TensorRT and the protocol have.
DATATYPES = {
    trt.DataType.BOOL: "BOOL",
    trt.DataType.UINT8: "UINT8",
    trt.DataType.INT8: "INT8",
    trt.DataType.INT32: "INT32",
    trt.DataType.INT64: "INT64",
    trt.DataType.HALF: "FP16",
    trt.DataType.BF16: "BF16",
    trt.DataType.FLOAT: "FP32",
}
_LENGTH_BYTES = 4


def read_plan(path: Path) -> bytes:
    with _opened(path) as (_, file):
        return _checked(file.read(), path)


def read_hashed_plan(plan_file: ModelFile) -> bytes:
    """Reads a prebuilt plan. Raises FileChangedError unless it has the bytes that were hashed."""
    path = plan_file.path
    with _opened(path) as (_, file):
        prefix_bytes = file.tell()
        file.seek(0)
        digest = hashlib.sha256(file.read(prefix_bytes))
        digest.update(plan := file.read())
    if plan_file.hashed and [digest.digest()] != plan_file.digests:
        raise FileChangedError.of(path)
    return _checked(plan, path)


def _checked(plan: bytes, path: Path) -> bytes:
    refuse_lfs_pointer(plan, path, "a plan")
    if not plan:
        raise ConfigError(f"{path}: is empty. Copy or build the plan again")
    return plan


def read_prefix(path: Path) -> dict[str, object]:
    with _opened(path) as (prefix, _):
        return prefix


@contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, object], BinaryIO]]:
    """Opens a plan. Gives the JSON that Ultralytics may put first, and the file just after it."""
    try:
        with path.open("rb") as file:
            length, prefix = int.from_bytes(file.read(_LENGTH_BYTES), "little"), None
            if length < path.stat().st_size and file.peek(1)[:1] == b"{":
                with suppress(ValueError, RecursionError):
                    prefix = json.loads(file.read(length))
            if prefix is None:
                file.seek(0)
            yield prefix or {}, file
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None


def create_runtime(config: ModelConfig) -> trt.Runtime:
    """Creates a runtime, with the config's plugins.

    Call it only where `find_gpu` has succeeded: with no driver, its first use crashes the process.
    """
    load_plugins(LOGGER, config.plugins)
    runtime = trt.Runtime(LOGGER)
    runtime.error_recorder = RECORDER
    runtime.engine_host_code_allowed = config.allow_host_code
    return runtime


def refusal(
    path: Path, reports: Sequence[Report], library: Library, gpu: Gpu
) -> UnsupportedModelError:
    """Returns the error for a plan that didn't load. Only TensorRT's words can tell why."""
    said = " ".join(report.text for report in reports).lower()
    if "hostcodeallowed" in said:
        remedy = (
            "It carries code that would run on this host. If you trust it, put "
            "`allow_host_code: true` in its config"
        )
    elif "find plugin" in said or "deserialize plugin" in said:
        remedy = "It needs a plugin that isn't loaded. List its library under `plugins:`"
    else:
        remedy = (
            "A plan loads only if it is whole, on the TensorRT version and the kind of GPU that "
            "built it. Rebuild it here (`trtexec --onnx=model.onnx --saveEngine=model.plan`), or "
            "serve the ONNX file, which trtserve builds itself"
        )
    cause = reports[0].text if reports else "nothing"
    return UnsupportedModelError(
        f"{path}: {library.name} {trt.__version__} on {gpu} can't load this plan. {remedy}. "
        f"TensorRT says: {cause}"
    )


def describe_in_child(task: Task) -> None:
    """Writes a prebuilt plan's description into the task's folder."""
    # This raises if no context can be made. A runtime without one crashes at its first use.
    total_and_free_bytes(find_gpu(0))
    describe_plan(task).write(task.folder)


def describe_plan(task: Task) -> Description:
    """Loads a prebuilt plan for as long as it takes to read its description."""
    assert task.gpu is not None
    path = task.recipe.file.path
    with collecting() as reports:
        runtime = create_runtime(task.recipe.config)
        engine = runtime.deserialize_cuda_engine(read_hashed_plan(task.recipe.file))
        if engine is None:
            failure = device_failure(f"{path}: can't be read", [each.text for each in reports])
            raise failure or refusal(path, reports, task.library, task.gpu)
        try:
            return describe_engine(engine, path)
        finally:
            del engine  # before its runtime, and whatever a traceback keeps


def describe_engine(engine: trt.ICudaEngine, path: Path) -> Description:
    """Reads an engine's signature, profiles and sizes.

    Raises UnsupportedModelError if the protocol can't carry one of its tensors.
    """
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    for name in names:
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        try:
            (inputs if is_input else outputs).append(_spec(engine, name, is_input))
        except UnsupportedModelError as error:
            raise error.within(f"{path}: {'input' if is_input else 'output'} '{name}'") from None
    profiles = range(engine.num_optimization_profiles)
    return Description(
        Signature(tuple(inputs), tuple(outputs)),
        tuple({spec.name: _ranges(engine, spec, index) for spec in inputs} for index in profiles),
        tuple(engine.get_device_memory_size_for_profile_v2(index) for index in profiles),
    )


def shape_of(dims: trt.Dims) -> Shape:
    """Copies dimensions into a tuple, since TensorRT may reuse the original."""
    return tuple(dims[axis] for axis in range(len(dims)))


def _spec(engine: trt.ICudaEngine, name: str, is_input: bool) -> TensorSpec:
    dtype = engine.get_tensor_dtype(name)
    if dtype not in DATATYPES:
        raise UnsupportedModelError(
            f"holds {dtype.name}, for which the protocol has no datatype. Cast it inside the model"
        )
    for profile in range(engine.num_optimization_profiles):
        # By its description, since the lean runtime has no TensorFormat.
        layout = engine.get_tensor_format_desc(name, profile)
        is_linear = "linear" in layout.lower() and "dla" not in layout.lower()
        if (layout and not is_linear) or engine.get_tensor_vectorized_dim(name, profile) != -1:
            raise UnsupportedModelError(
                f"is laid out as '{layout}'. Build the plan with linear inputs and outputs"
            )
    shape = shape_of(engine.get_tensor_shape(name))
    if -1 in shape and engine.get_tensor_location(name) == trt.TensorLocation.HOST:
        raise UnsupportedModelError("lies on the host, where only a fixed shape is served")
    axes = tuple(Axis(None if size == -1 else size) for size in shape)
    is_shape = is_input and engine.is_shape_inference_io(name)
    return TensorSpec(name, DATATYPES[dtype], axes, is_shape=is_shape)


def _ranges(engine: trt.ICudaEngine, spec: TensorSpec, profile: int) -> tuple[AxisRange, ...]:
    points: Sequence[Sequence[int]]
    if spec.is_shape:
        # By position: the binding's keywords are swapped.
        points = engine.get_tensor_profile_values(profile, spec.name)
    elif -1 in spec.wire_shape:
        points = [shape_of(dims) for dims in engine.get_tensor_profile_shape(spec.name, profile)]
    else:
        points = [spec.wire_shape] * 3
    return tuple(AxisRange(*sizes) for sizes in zip(*points, strict=True))

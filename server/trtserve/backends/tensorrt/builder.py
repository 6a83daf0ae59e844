"""Builds a plan from an ONNX file. It mostly runs in the compiler's child process.

The file is first given to TensorRT as it is. Only a graph that is refused is edited, step by step.
"""

import logging
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import onnx
from tqdm import tqdm

from trtserve.backends.contract import Description, Recipe
from trtserve.backends.onnx.axis_names import fixed_sizes, with_served_axes
from trtserve.backends.onnx.edits import Editor
from trtserve.backends.onnx.graph import all_graphs
from trtserve.backends.tensorrt import diagnosis
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.diagnosis import Fault, cause_in
from trtserve.backends.tensorrt.logs import BuildLog
from trtserve.backends.tensorrt.plugins import load_plugins, plugin_names
from trtserve.backends.tensorrt.refusal import located, refusal
from trtserve.backends.tensorrt.task import (
    CRASHING_OPERATORS,
    PLAN_NAME,
    STEP_PREFIX,
    TRACE_NAME,
    Task,
)
from trtserve.errors import (
    ConfigError,
    DeviceError,
    DeviceFullError,
    NeedsRangesError,
    TrtserveError,
    UnsupportedModelError,
)
from trtserve.spec.profiles import AxisRange, Profile
from trtserve.spec.tensors import Signature
from trtserve.units import format_size

logger = logging.getLogger(__name__)

# Some parsers deny these and take them all the same. The last names its plugin in an attribute.
_UNANNOUNCED_OPERATORS = frozenset({"NonMaxSuppression", "NonZero", "RoiAlign", "TRT_PluginV2"})


class _RefusedError(Exception):
    """TensorRT refuses the graph as it stands."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__()
        self.faults = faults


class _Attempts:
    """Gives one model to TensorRT, with more edits after each refusal."""

    def __init__(self, recipe: Recipe, log: BuildLog) -> None:
        self._recipe = recipe
        self._log = log
        self._editor: Editor | None = None
        self._replaced: dict[str, Fault] = {}  # by operator, why its nodes were replaced
        self.is_edited = False

    @property
    def model(self) -> onnx.ModelProto:
        """The model as it was last refused. It is empty if it is too malformed to edit."""
        return self._editor.model if self._editor else onnx.ModelProto()

    def avoid(self, operators: Collection[str]) -> None:
        self._edit(Editor.simplify)
        self._replace(operators)

    def until_taken(self, attempt: Callable[[bytes], None]) -> None:
        """Makes attempts until one succeeds. Raises the last _RefusedError once no edit is left."""
        while True:
            try:
                if self._editor and self.is_edited:
                    return attempt(self._editor.serialized())
                return attempt(with_served_axes(self._recipe).SerializeToString())
            except _RefusedError as error:
                faults = error.faults  # and its frames, which hold the weights, are let go
            if self._edit(Editor.simplify):
                continue
            faults = [located(each, self.model) for each in faults]
            if not self._replace({each.operator for each in faults}):
                raise _RefusedError(faults)
            self._replaced = {each.operator: each for each in faults} | self._replaced

    def _replace(self, operators: Collection[str]) -> bool:
        return self._edit(lambda editor: editor.replace(operators))

    def _edit(self, step: Callable[[Editor], bool]) -> bool:
        self._log.begin("editing its graph")
        try:
            if self._editor is None:
                self._editor = Editor(with_served_axes(self._recipe), fixed_sizes(self._recipe))
            is_changed = step(self._editor)
        except MemoryError:
            raise
        except Exception:  # a malformed graph raises all kinds, and TensorRT has said what is wrong
            logger.debug("%s: can't be edited", self._recipe.file.path, exc_info=True)
            return False
        self.is_edited |= is_changed
        return is_changed

    def error(self, lead: str, faults: Sequence[Fault]) -> TrtserveError:
        if all(each.is_internal for each in faults):
            cause = cause_in(faults[0].said)
            return DeviceError(
                f"{lead}: the library failed with an internal error, which is no verdict on the "
                "model. Try another version of it, or use --device cpu"
                + (f". TensorRT says: {cause}" if cause else "")
            )
        has_ranges = any(x.is_shape or -1 in x.wire_shape for x in self._recipe.signature.inputs)
        origins = self._editor.origins if self._editor else {}
        return refusal(lead, faults, self.model, origins, self._replaced, has_ranges=has_ranges)


class _Progress(trt.IProgressMonitor):
    """Shows a bar for each phase of a build, on a terminal.

    To cancel, the parent ends this process.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, tqdm[NoReturn]] = {}

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._bars[phase_name] = tqdm(desc=phase_name, total=num_steps, leave=False, disable=None)

    def step_complete(self, phase_name: str, step: int) -> bool:
        if (bar := self._bars.get(phase_name)) is not None:
            bar.update(step + 1 - bar.n)
        return True

    def phase_finish(self, phase_name: str) -> None:
        if (bar := self._bars.pop(phase_name, None)) is not None:
            bar.close()


def build_in_child(task: Task) -> None:
    """Builds the plan, and keeps a trace of its steps that will tell where a crash came."""
    with _tracing(task.folder / TRACE_NAME) as note_step:
        description = build(task, BuildLog(note_step))
    description.write(task.folder)


@contextmanager
def _tracing(path: Path) -> Iterator[Callable[[str], None]]:
    """Sends what C++ code prints to that file for good. Python's own output stays where it was."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    with path.open("wb", buffering=0) as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

        def note_step(step: str) -> None:
            file.write(f"{STEP_PREFIX}{step}\n".encode())

        try:
            yield note_step
        finally:
            for line in path.read_text(errors="replace").splitlines():
                if not line.startswith(STEP_PREFIX):
                    logger.debug("TensorRT: %s", line)
            path.unlink()


def build(task: Task, log: BuildLog) -> Description:
    recipe, attempts = task.recipe, _Attempts(task.recipe, log)
    _require_distinct_names(task)
    if task.avoids_crashes:
        attempts.avoid(CRASHING_OPERATORS)
    try:
        attempts.until_taken(lambda model: _build_plan(task, model, log))
    except _RefusedError as error:
        raise attempts.error(_lead(task), error.faults) from None
    if attempts.is_edited:
        logger.info("%s: built after edits to its graph that keep its answers", recipe.file.path)
    activations, weights = log.sizes_bytes("Activation"), log.sizes_bytes("Weights")
    is_known = len(activations) == len(recipe.profiles)
    return Description(
        recipe.signature,
        tuple(_bounded(profile) for profile in recipe.profiles),
        tuple(activations) if is_known else (None,) * len(recipe.profiles),
        weights[-1] if weights else None,
    )


def missing_operators(recipe: Recipe) -> list[str]:
    """Lists the operators that the parser lacks, and that no edit removes. It runs in a child."""
    log = BuildLog()

    def parse(model: bytes) -> None:
        _builder, network = _start(recipe, log)  # the builder must outlive its network
        _parse(trt.OnnxParser(network, log.logger), model, recipe.file.read_path, log)

    _builder, network = _start(recipe, log)
    parser, attempts = trt.OnnxParser(network, log.logger), _Attempts(recipe, log)
    others = recipe.file.operators.keys() - _UNANNOUNCED_OPERATORS - plugin_names()
    if missing := {name for name in others if not parser.supports_operator(name)}:
        try:
            attempts.until_taken(parse)
        except _RefusedError:
            # An edit may have removed some, and no parser sees a function that nothing calls.
            graphs = all_graphs(attempts.model.graph)
            return sorted(missing & {node.op_type for each in graphs for node in each.node})
    return []


def _build_plan(task: Task, model: bytes, log: BuildLog) -> None:
    recipe = task.recipe
    builder, network = _start(recipe, log)
    parser = trt.OnnxParser(network, log.logger)  # it holds the weights until the build has ended
    try:
        _parse(parser, model, recipe.file.read_path, log)
    except _RefusedError:
        _raise_if_device_failed(task, log)
        raise
    _require_known_inputs(network, task)
    _require_value_ranges(network, recipe.signature)

    warnings = log.warnings
    log.begin("setting the builder up")
    config = _configure(builder, task, log)
    for profile in recipe.profiles:
        _add_profile(builder, config, network, task, profile, log)
    timings = _load_timings(config, task.timings_path) if task.timings_path else None
    log.begin("building it")
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        errors = _raise_if_device_failed(task, log)
        # A tactic that is skipped is reported as an error too, before the one that ends the build.
        errors = [text for text in errors if "Skipping tactic" not in text] or errors
        raise _RefusedError([Fault(errors[0] if errors else "")])
    # Only now: beside a refusal they would hide its cause. Every INT64 tensor draws one.
    for text in dict.fromkeys([*warnings, *log.warnings]):
        if "Int64 binding" not in text:
            logger.warning("TensorRT: %s", text)
    with (task.folder / PLAN_NAME).open("wb") as file:
        file.write(plan)
    if task.timings_path and timings is not None:
        _save_timings(timings, task.timings_path)


def _start(recipe: Recipe, log: BuildLog) -> tuple[trt.Builder, trt.INetworkDefinition]:
    log.begin("starting the builder")
    load_plugins(log.logger, recipe.config.plugins)
    try:
        builder = trt.Builder(log.logger)
    except TypeError:  # the binding's way of saying that it got a null pointer
        lead = "TensorRT's builder doesn't start"
        failure = diagnosis.device_failure(lead, log.errors)
        raise failure or DeviceError(f"{lead}: {log.cause}") from None
    # Precision comes from the file. That is the only mode from version 11 on.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def _parse(parser: trt.OnnxParser, model: bytes, path: Path, log: BuildLog) -> None:
    log.begin("parsing it")
    if parser.parse(model, str(path)):
        return
    faults: dict[tuple[int, str], Fault] = {}  # by node: the first says most
    for index in range(parser.num_errors):
        error = parser.get_error(index)
        said, fault = error.desc().strip(), Fault(error.desc().strip(), node=log.last_node)
        if error.node() >= 0:
            # A rank of -1 only follows from an error that the library has logged.
            if " -1" in said and log.errors and "Error Code" in log.errors[0]:
                said = log.errors[0]
            fault = Fault(said, error.node_operator(), error.node_name())
        faults.setdefault((error.node(), fault.node), fault)
    raise _RefusedError(list(faults.values()) or [Fault(log.errors[0] if log.errors else "")])


def _lead(task: Task) -> str:
    return f"{task.recipe.file.path}: {task.library.name} {trt.__version__} can't build it"


def _raise_if_device_failed(task: Task, log: BuildLog) -> list[str]:
    """Raises if the device or its memory failed the build, or else returns the model's errors."""
    has_gpu = task.gpu is not None
    errors = log.errors if has_gpu else diagnosis.without_driver_noise(log.errors)
    if not has_gpu and diagnosis.plugin_lacks_gpu(errors):
        operator = log.last_operator or "a node"
        raise DeviceError(
            f"{_lead(task)} without a GPU, which the plugin for {operator} needs. Build it where "
            "there is one"
        )
    said, limit_bytes = [*errors, *log.warnings, *log.last_notes], task.workspace_bytes
    is_refused = bool(errors) and diagnosis.blames_model(errors[0])
    if limit_bytes and not is_refused and diagnosis.is_short_of_workspace(said, limit_bytes):
        lead = f"{_lead(task)} in a workspace of {format_size(limit_bytes)}"
        if task.is_gpu_fuller:
            raise DeviceFullError(
                f"{lead}, which is all that the GPU has free. See who holds the rest with "
                "`nvidia-smi`, or lower the profiles' max"
            )
        raise TrtserveError(
            f"{lead}. Raise --memory-budget, lower the profiles' max, or run `trtserve build` first"
        )
    if failure := diagnosis.device_failure(_lead(task), errors, log.warnings, has_gpu=has_gpu):
        raise failure
    return errors


def _require_distinct_names(task: Task) -> None:
    signature = task.recipe.signature
    outputs = {spec.name for spec in signature.outputs}
    if both := [spec.name for spec in signature.inputs if spec.name in outputs]:
        raise UnsupportedModelError(
            f"{_lead(task)}: '{both[0]}' is both an input and an output, and an engine's tensors "
            "need names of their own. Export it with another name for that output"
        )


def _require_known_inputs(network: trt.INetworkDefinition, task: Task) -> None:
    known = {spec.name for spec in task.recipe.signature.inputs}
    for index in range(network.num_inputs):
        if (name := network.get_input(index).name) not in known:
            raise UnsupportedModelError(
                f"{_lead(task)}: its parser takes '{name}' for an input of the model, which it "
                "does to a variable of a Loop that it can't follow. Use --device cpu"
            )


def _require_value_ranges(network: trt.INetworkDefinition, signature: Signature) -> None:
    """Raises NeedsRangesError if a shape tensor has no ranges. Only the parser can tell one."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    names = {tensor.name for tensor in tensors if tensor.is_shape_tensor}
    if specs := [spec for spec in signature.inputs if spec.name in names and not spec.is_shape]:
        listed = ", ".join(f"'{spec.name}'" for spec in specs)
        error = NeedsRangesError(
            f"the values of {listed} decide the shapes of other tensors, so TensorRT needs their "
            "ranges"
        )
        error.shape_tensors = {spec.name: abs(math.prod(spec.wire_shape)) for spec in specs}
        raise error


def _configure(builder: trt.Builder, task: Task, log: BuildLog) -> trt.IBuilderConfig:
    config = builder.create_builder_config()
    config.progress_monitor = _Progress()
    config.builder_optimization_level = task.tuning.optimization_level
    if not task.tuning.allows_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if task.tuning.max_aux_streams is not None:
        config.max_aux_streams = task.tuning.max_aux_streams
    if task.workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, task.workspace_bytes)
        power_of_two = 1 << task.workspace_bytes.bit_length() - 1  # no other size is taken
        config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_DRAM, power_of_two)
    # With it, a run of small shapes needs less of its layers' scratch memory too.
    if (resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)) is not None:
        config.set_preview_feature(resize, True)
    if task.recipe.config.weight_streaming is not None:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    if task.library.is_rtx and not task.is_portable:
        from trtserve.backends.tensorrt import rtx

        rtx.target_this_gpu(config)
    if log.errors:
        _raise_if_device_failed(task, log)
        raise DeviceError(f"TensorRT refused the builder's settings: {log.cause}")
    return config


def _add_profile(
    builder: trt.Builder,
    config: trt.IBuilderConfig,
    network: trt.INetworkDefinition,
    task: Task,
    profile: Profile,
    log: BuildLog,
) -> None:
    specs = {spec.name: spec for spec in task.recipe.signature.inputs}
    ranges, added = _bounded(profile), builder.create_optimization_profile()
    lead = f"{task.recipe.file.path}: profile '{profile.name}'"
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        spec = specs[tensor.name]
        least, usual, most = ([bounds[point] for bounds in ranges[spec.name]] for point in range(3))
        try:
            if tensor.is_shape_tensor:
                added.set_shape_input(spec.name, least, usual, most)
            elif -1 in spec.wire_shape:
                added.set_shape(spec.name, trt.Dims(least), trt.Dims(usual), trt.Dims(most))
        except RuntimeError:
            raise ConfigError(
                f"{lead}: TensorRT refuses the range of '{spec.name}'. Lower its max of {most}"
            ) from None
    if config.add_optimization_profile(added) < 0 or log.errors:
        raise ConfigError(f"{lead}: TensorRT refuses it: {log.cause}")


def _bounded(profile: Profile) -> dict[str, tuple[AxisRange, ...]]:
    """Returns a profile's ranges, of which none is open-ended by now."""
    return {name: tuple(filter(None, axes or ())) for name, axes in profile.ranges.items()}


def _load_timings(config: trt.IBuilderConfig, path: Path) -> trt.ITimingCache | None:
    """Gives the builder the stored timing cache, or a new one if that is damaged or foreign."""
    stored = b""
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
    for content in (stored, b""):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


def _save_timings(timings: trt.ITimingCache, path: Path) -> None:
    if (content := timings.serialize()) is not None:
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(content)
        partial.replace(path)

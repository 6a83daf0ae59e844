"""Builds a plan from an ONNX file. It runs in the compiler's child process."""

import logging
import math
import re
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from trtserve.backends.contract import Recipe
from trtserve.backends.description import Description
from trtserve.backends.onnx_file import without_useless_axis_names
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.plugins import load_plugins, plugin_names
from trtserve.backends.tensorrt.task import PLAN_NAME, Task
from trtserve.errors import ConfigError, NeedsRangesError, TrtserveError, UnsupportedModelError
from trtserve.profiles import AxisRange, Profile
from trtserve.tensors import Signature
from trtserve.units import format_size

logger = logging.getLogger(__name__)

_MAX_LISTED_NODES = 5
# Some parsers deny these and take them all the same. The last names its plugin in an attribute.
_UNANNOUNCED_OPERATORS = frozenset({"NonMaxSuppression", "NonZero", "RoiAlign", "TRT_PluginV2"})


class _Log(trt.ILogger):
    """For all the builder's threads."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.notes: list[str] = []

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(msg)
        elif severity == trt.ILogger.Severity.INFO:
            self.notes.append(msg)
        # The parser warns of every INT64 tensor, which is served as it is.
        elif severity == trt.ILogger.Severity.WARNING and "Int64 binding" not in msg:
            logger.warning("TensorRT: %s", msg)

    @property
    def cause(self) -> str:
        """The first error. With no driver, a line about that follows most of them."""
        return self.errors[0] if self.errors else "nothing"

    def sizes_bytes(self, title: str) -> list[int]:
        """With no GPU to load the plan on, the log is the only source of its sizes."""
        found = (re.match(rf"Total {title} Memory: (\d+)", note) for note in self.notes)
        return [int(match[1]) for match in found if match]


class _Progress(trt.IProgressMonitor):
    """A bar for each phase under way, on a terminal. To cancel, the parent ends this process."""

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


_LOG = _Log()  # TensorRT keeps it for the life of the process


def build(task: Task) -> Description:
    recipe = task.recipe
    builder, network = _start(recipe)
    parser = trt.OnnxParser(network, _LOG)  # it holds the weights until the build has ended
    if not _parse(parser, recipe.file.path):
        raise _unparsable(task, parser)
    _require_value_ranges(network, recipe.signature)

    _LOG.errors.clear()
    config = _configure(builder, task)
    for profile in recipe.profiles:
        _add_profile(builder, config, network, task, profile)
    timings = _load_timings(config, task.timings_path) if task.timings_path else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _unbuildable(task)
    with (task.folder / PLAN_NAME).open("wb") as file:
        file.write(plan)
    if task.timings_path and timings is not None:
        _save_timings(timings, task.timings_path)

    activations, weights = _LOG.sizes_bytes("Activation"), _LOG.sizes_bytes("Weights")
    is_known = len(activations) == len(recipe.profiles)
    return Description(
        recipe.signature,
        tuple(_bounded(profile) for profile in recipe.profiles),
        tuple(activations) if is_known else (None,) * len(recipe.profiles),
        weights[-1] if weights else None,
    )


def missing_operators(recipe: Recipe) -> list[str]:
    _builder, network = _start(recipe)  # the builder must outlive its network
    parser = trt.OnnxParser(network, _LOG)
    others = recipe.file.operators.keys() - _UNANNOUNCED_OPERATORS - plugin_names()
    missing = sorted(name for name in others if not parser.supports_operator(name))
    # The parser has the last word: it never sees a node in a function that nothing calls.
    return missing if missing and not _parse(parser, recipe.file.path) else []


def _start(recipe: Recipe) -> tuple[trt.Builder, trt.INetworkDefinition]:
    load_plugins(_LOG, recipe.config.plugins)
    try:
        builder = trt.Builder(_LOG)
    except TypeError:  # the binding's way of saying that it got a null pointer
        raise TrtserveError(f"TensorRT's builder doesn't start: {_LOG.cause}") from None
    # Precision comes from the file. That is the only mode from version 11 on.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def _parse(parser: trt.OnnxParser, path: Path) -> bool:
    # The parser makes axes with the same name equal, even if that name is "?". Renaming them
    # afterwards trips an assertion in the builder.
    return bool(parser.parse(without_useless_axis_names(path), str(path)))


def _unparsable(task: Task, parser: trt.OnnxParser) -> UnsupportedModelError:
    faults: dict[int, str] = {}  # by node: the first says most
    for index in range(parser.num_errors):
        error = parser.get_error(index)
        fault = error.desc().strip()
        if error.node() >= 0:
            node = f"'{error.node_name()}'" if error.node_name() else f"number {error.node()}"
            fault = f"node {node} ({error.node_operator()}): {fault}"
        faults.setdefault(error.node(), fault)
    listed = list(faults.values())[:_MAX_LISTED_NODES] or [_LOG.cause]
    if len(faults) > len(listed):
        listed.append(f"and {len(faults) - len(listed)} more nodes")
    return UnsupportedModelError(
        f"{task.recipe.file.path}: {task.library.name} {trt.__version__} can't parse it. If it is "
        "whole, export it with operators that TensorRT has, list a library under `plugins:`, or "
        "use --device cpu:" + "".join(f"\n    {fault}" for fault in listed)
    )


def _unbuildable(task: Task) -> TrtserveError:
    lead = f"{task.recipe.file.path}: {task.library.name} {trt.__version__} can't build it"
    said = " ".join(_LOG.errors + _LOG.notes[-20:]).lower()
    if task.workspace_bytes and ("insufficient workspace" in said or "outofmemory" in said):
        return TrtserveError(
            f"{lead} in a workspace of {format_size(task.workspace_bytes)}. Raise --memory-budget, "
            f"lower the profiles' max, or run `trtserve build` first. TensorRT says: {_LOG.cause}"
        )
    return UnsupportedModelError(
        f"{lead}. Check that the model takes the min, opt and max shapes of every profile. "
        f"TensorRT says: {_LOG.cause}"
    )


def _require_value_ranges(network: trt.INetworkDefinition, signature: Signature) -> None:
    """Only the parser can tell which inputs are shape tensors."""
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


def _configure(builder: trt.Builder, task: Task) -> trt.IBuilderConfig:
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
    if _LOG.errors:
        raise TrtserveError(f"TensorRT refused the builder's settings: {_LOG.cause}")
    return config


def _add_profile(
    builder: trt.Builder,
    config: trt.IBuilderConfig,
    network: trt.INetworkDefinition,
    task: Task,
    profile: Profile,
) -> None:
    specs = {spec.name: spec for spec in task.recipe.signature.inputs}
    ranges, added = _bounded(profile), builder.create_optimization_profile()
    lead = f"{task.recipe.file.path}: profile '{profile.name}'"
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        if (spec := specs.get(tensor.name)) is None:
            raise UnsupportedModelError(f"{lead}: TensorRT has no optional inputs: '{tensor.name}'")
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
    if config.add_optimization_profile(added) < 0 or _LOG.errors:
        raise ConfigError(f"{lead}: TensorRT refuses it: {_LOG.cause}")


def _bounded(profile: Profile) -> dict[str, tuple[AxisRange, ...]]:
    """None of its ranges is open-ended by now."""
    return {name: tuple(filter(None, axes or ())) for name, axes in profile.ranges.items()}


def _load_timings(config: trt.IBuilderConfig, path: Path) -> trt.ITimingCache | None:
    """Timings only save time, so those that are damaged or foreign are started afresh."""
    for content in (path.read_bytes() if path.exists() else b"", b""):
        timings = config.create_timing_cache(content)
        is_taken = timings is not None and config.set_timing_cache(timings, False)
        _LOG.errors.clear()
        if is_taken:
            return timings
    return None


def _save_timings(timings: trt.ITimingCache, path: Path) -> None:
    if (content := timings.serialize()) is not None:
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(content)
        partial.replace(path)

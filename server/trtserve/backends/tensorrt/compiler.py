"""Builds a plan from an ONNX file, or describes a prebuilt one. It needs no pycuda.

Both happen in a child process. The builder would keep its libraries and their device memory in
the server for good, and a plan that isn't sound can crash whoever reads it. The exception is a GPU
in exclusive-process mode, which no child can open while the server holds it.
"""

import hashlib
import json
import logging
import os
import signal
import sysconfig
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtserve.backends.contract import BuildSite, Capabilities, DeviceGauges, ModelFile, Recipe
from trtserve.backends.hashed_files import stamps
from trtserve.backends.onnx.axis_names import unties_axes
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.backends.tensorrt.bindings import Library, trt
from trtserve.backends.tensorrt.diagnosis import device_failure
from trtserve.backends.tensorrt.driver import GATE, Gpu, raise_if_lost
from trtserve.backends.tensorrt.gauges import Gauges
from trtserve.backends.tensorrt.logs import BuildLog, collecting
from trtserve.backends.tensorrt.plans import DATATYPES, describe_plan, read_prefix
from trtserve.backends.tensorrt.support import support_of
from trtserve.backends.tensorrt.task import (
    CRASHING_OPERATORS,
    STEP_PREFIX,
    TRACE_NAME,
    Task,
    Tuning,
)
from trtserve.backends.ultralytics import as_literal
from trtserve.child import call_in_child
from trtserve.config.device import DeviceSettings
from trtserve.errors import (
    ConfigError,
    DeviceError,
    OutOfMemoryError,
    TrtserveError,
    UnsupportedModelError,
)
from trtserve.locks import locked
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Signature

logger = logging.getLogger(__name__)

_PLAN_SUFFIXES = frozenset({".plan", ".engine"})
# TensorRT-RTX builds one plan for all of these by default, and needs no GPU for it.
_RTX_PORTABLE_CAPABILITIES = frozenset({(8, 0), (8, 6), (8, 9), (12, 0), (12, 1)})
# A build holds the weights, and their copies in the layouts that it tries.
_BUILD_BYTES_PER_SOURCE_BYTE = 2
_LEAST_WORKSPACE_BYTES = 16 << 20
_LOAD_SLACK_BYTES = 64 << 20


class TensorRtCompiler:
    def __init__(
        self,
        library: Library,
        gpu: Gpu | None,
        settings: DeviceSettings,
        *,
        holds_context: bool = False,
    ) -> None:
        """Sets up a compiler for one TensorRT library, and for its GPU if there is one.

        `holds_context` says that this process keeps a context on the GPU, as a backend does.
        """
        self._holds_context = holds_context
        self._settings = settings
        self._library = library
        self._gpu = gpu
        self._gauges = Gauges(gpu) if gpu else None
        self.capabilities = Capabilities(
            name=library.name,
            version=trt.__version__,
            platform="tensorrt_plan",
            file_suffixes=_PLAN_SUFFIXES | ({".onnx"} if library.has_builder else set()),
            datatypes=frozenset(DATATYPES.values()),
            strategies=frozenset(Strategy),
            device_kind="cuda",
            options=support_of(library),
            needs_ranges=True,
            checks_values=False,
            knows_needs=True,
            switch_holds_both=True,
            load_slack_bytes=_LOAD_SLACK_BYTES,
            has_slow_setup=True,
        )

    def gauges(self) -> DeviceGauges | None:
        return self._gauges.read() if self._gauges else None

    def inspect(self, path: Path, suffix: str = "") -> ModelFile:
        if (suffix or path.suffix.lower()) in _PLAN_SUFFIXES:
            if self._gpu is None:
                raise UnsupportedModelError(f"{path}: a plan can be read only where there is a GPU")
            stamp, metadata = stamps([path])[path], as_literal(read_prefix(path))
            empty = Signature((), ())
            return ModelFile(path, empty, (), {}, is_prebuilt=True, metadata=metadata, stamp=stamp)
        file = read_onnx_file(path)
        # To TensorRT an input that has a default is a weight, which no request can replace.
        inputs = file.signature.required_inputs
        return replace(file, signature=Signature(inputs, file.signature.outputs))

    def missing_operators(self, recipe: Recipe) -> list[str]:
        """Lists the model's operators that TensorRT lacks, by asking its parser in a child.

        It times nothing and holds no weights on the GPU, so it needs no lock and no room.
        """
        if not (recipe.file.operators and self._library.has_builder):
            return []
        if self._is_child_shut_out:
            return []  # the build will name them
        activity = f"{recipe.file.path}: looking up its operators"
        missing: list[str] = self._call_in_child("builder:missing_operators", recipe, activity)
        return missing

    def build_key(self, recipe: Recipe) -> str:
        """Describes all that shapes a plan, which the profiles' names and strategies don't."""
        inputs, config = recipe.signature.inputs, recipe.config
        # Present only then, so that stored keys stay valid.
        untied = {"untied": True} if not recipe.file.is_prebuilt and unties_axes(recipe) else {}
        return json.dumps(
            {
                "target": self._target(recipe),
                "axes": [[axis.name for axis in spec.axes or ()] for spec in inputs],
                "shape_tensors": [spec.name for spec in inputs if spec.is_shape],
                "ranges": [profile.ranges for profile in recipe.profiles],
                "tuning": None if recipe.file.is_prebuilt else self._tuning(recipe),
                "weight_streaming": config.weight_streaming is not None,
                "allow_host_code": config.allow_host_code,
                "plugins": [_digest(_read_plugin(path)) for path in config.plugins],
            }
            | untied
        )

    def compile(self, recipe: Recipe, site: BuildSite) -> None:
        file = recipe.file
        weights_bytes = file.size_bytes
        if recipe.config.weight_streaming is not None:
            weights_bytes = 0  # they stay on the host
        is_build = not file.is_prebuilt
        least_bytes = weights_bytes
        if is_build:
            least_bytes = weights_bytes * _BUILD_BYTES_PER_SOURCE_BYTE + _LEAST_WORKSPACE_BYTES
        timings_name = f"timings-{_digest(self._target(recipe).encode())[:16]}.bin"
        # Builds that share a GPU spoil each other's timings. The lock also guards those timings.
        # TensorRT-RTX times nothing, and neither does reading a plan.
        is_alone = (is_build and not self._library.is_rtx) or self._is_child_shut_out
        lock_path = site.shared_folder / "builder.lock"
        with (
            locked(lock_path, "another build to end") if is_alone else nullcontext(),
            site.make_room(least_bytes, is_build) as room_bytes,
        ):
            wanted_bytes = room_bytes and room_bytes - weights_bytes
            workspace_bytes = wanted_bytes and self._clamped(wanted_bytes)
            task = Task(
                self._library,
                self._gpu,
                recipe,
                site.folder,
                self._tuning(recipe),
                workspace_bytes=workspace_bytes,
                is_gpu_fuller=workspace_bytes != wanted_bytes,
                is_portable=self._is_portable(recipe),
                timings_path=None if self._library.is_rtx else site.shared_folder / timings_name,
            )
            if is_build:
                logger.info("building %s with %s; it can take minutes", file.path, self._name)
            started_s = time.monotonic()
            self._carry_out(task)
        if is_build:
            logger.info("built it in %.1f s", time.monotonic() - started_s)

    def close(self) -> None:
        if self._gauges:
            self._gauges.close()

    def _carry_out(self, task: Task) -> None:
        if self._is_child_shut_out:
            # A crash here would end the server.
            may_crash = not CRASHING_OPERATORS.isdisjoint(task.recipe.file.operators)
            try:
                _carry_out_here(replace(task, avoids_crashes=may_crash and self._library.is_rtx))
            except DeviceError as error:
                raise_if_lost(str(error))
                raise
            return
        file, trace = task.recipe.file, task.folder / TRACE_NAME
        activity = f"{file.path}: {'reading' if file.is_prebuilt else 'building'} it"
        function = "plans:describe_in_child" if file.is_prebuilt else "builder:build_in_child"
        try:
            self._call_in_child(function, task, activity)
        except TrtserveError as error:
            if not trace.exists():
                raise
            failure = self._crash(task, str(error).rpartition(": ")[2], trace)
            if task.avoids_crashes or type(failure) is not DeviceError:
                raise failure from None
            logger.debug("%s. Trying again, with edits", failure)
            self._carry_out(replace(task, avoids_crashes=True))

    def _call_in_child(self, function: str, argument: object, activity: str) -> Any:
        """Calls a function of this package in a child that has our library and our GPU."""
        return call_in_child(
            f"{__package__}.bindings:call_bound",
            self._library,
            f"{__package__}.{function}",
            argument,
            activity=activity,
            environ=self._only_our_gpu(),
        )

    def _crash(self, task: Task, ending: str, trace: Path) -> TrtserveError:
        """Returns the error for a crash of the builder, from what it had written by then."""
        last = trace.read_text(errors="replace").rpartition(STEP_PREFIX)[2]
        trace.unlink()
        step, *printed = last.splitlines() or ["starting"]
        lead = f"{task.recipe.file.path}: {self._name} can't build it"
        if ending == signal.strsignal(signal.SIGKILL):
            return OutOfMemoryError(
                f"{lead}: its process was killed while {step}, as one is when the host runs out "
                "of memory. Free some, or run `trtserve build` on a larger machine"
            )
        return device_failure(lead, printed, has_gpu=task.gpu is not None) or DeviceError(
            f"{lead}: the library crashed ({ending}) while {step}. That is a fault in it or in a "
            "plugin. Try another version of it, or use --device cpu"
        )

    @property
    def _is_child_shut_out(self) -> bool:
        """Whether this process holds a GPU that only one process may open."""
        return self._gpu is not None and self._gpu.is_exclusive and self._holds_context

    @property
    def _name(self) -> str:
        return f"{self.capabilities.name} {self.capabilities.version}"

    def _tuning(self, recipe: Recipe) -> Tuning:
        return Tuning.of(self._settings, recipe.config.options)

    def _is_portable(self, recipe: Recipe) -> bool:
        fits_gpu = self._gpu is None or self._gpu.compute_capability in _RTX_PORTABLE_CAPABILITIES
        return self._library.is_rtx and fits_gpu and not recipe.file.is_prebuilt

    def _target(self, recipe: Recipe) -> str:
        """Names the library, the platform and the GPU's model, whose timings choose kernels."""
        gpu = "any" if self._is_portable(recipe) else self._gpu
        return f"{self._name} {sysconfig.get_platform()} {gpu}"

    def _clamped(self, size_bytes: int) -> int:
        """Limits a workspace to the GPU's free memory. TensorRT rejects one above its size."""
        gauges = self.gauges()
        return max(min(size_bytes, gauges.free_bytes), 1) if gauges else size_bytes

    def _only_our_gpu(self) -> dict[str, str]:
        """Returns variables that hide the other GPUs, since the builder takes the first."""
        if self._gpu is None:
            return {}
        visible, ordinal = os.environ.get("CUDA_VISIBLE_DEVICES"), self._gpu.ordinal
        return {"CUDA_VISIBLE_DEVICES": visible.split(",")[ordinal] if visible else str(ordinal)}


def _carry_out_here(task: Task) -> None:
    """Does the task in the server, on a thread that has the GPU's context current."""
    with GATE.disturbing(), collecting() as reports:
        if task.recipe.file.is_prebuilt:
            description = describe_plan(task)
        else:
            from trtserve.backends.tensorrt.builder import build  # which the lean runtime lacks

            description = build(task, BuildLog(reports=reports))
    description.write(task.folder)


def _read_plugin(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"plugins: {path} can't be read: {error.strerror}. Paths are relative to the config"
        ) from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

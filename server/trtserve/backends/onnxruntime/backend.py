"""The ONNX Runtime backend: it compiles by saving the optimised graph, and loads that."""

import functools
import os
import platform
import threading
from contextlib import AbstractContextManager
from pathlib import Path
from weakref import WeakValueDictionary

from trtserve import cancellation, heap
from trtserve.backends.contract import (
    BuildSite,
    Capabilities,
    DeviceActivity,
    DeviceGauges,
    DeviceInfo,
    ModelFile,
    Recipe,
    ShortOfMemoryError,
)
from trtserve.backends.mappings import detach_mappings
from trtserve.backends.onnx import locale
from trtserve.backends.onnx.file import read_onnx_file, read_skimmed_graph, require_operators
from trtserve.backends.onnx.graph import all_nodes
from trtserve.backends.onnxruntime import c_api, host
from trtserve.backends.onnxruntime.c_api import OrtError
from trtserve.backends.onnxruntime.engine import OnnxRuntimeEngine
from trtserve.backends.onnxruntime.environment import Tuning, environment
from trtserve.backends.onnxruntime.intra_op import may_use_threads
from trtserve.backends.support import COMMON, applied, automatic, not_applicable, unavailable
from trtserve.child import call_in_child
from trtserve.child_memory import Allowance
from trtserve.config.device import DeviceSettings
from trtserve.errors import OutOfMemoryError, TrtserveError, UnsupportedModelError
from trtserve.host_limits import HostLimits
from trtserve.memory.budget import Reservation
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES

SUPPORT = {
    **COMMON,
    **dict.fromkeys(
        (
            "device_id",
            "enable_multi_gpu",
            "preferred_gpu_ids",
            "enable_peer_access",
            "enable_unified_memory",
            "enable_async_execution",
            "kernel_cache_size",
            "enable_tensor_cores",
            "comp_node_seq_record_level",
        ),
        not_applicable("It is for a GPU."),
    ),
    "stream_count": applied(
        "Streams, with a core each under load. A preset's count is kept within the allowed cores."
    ),
    "optimization_level": applied("`debug` turns graph optimisation off; the rest turn it all on."),
    "enable_memory_compression": unavailable(
        "Weights are held as they are computed with. Use `precision: int8`."
    ),
    "weight_preprocess": applied("Prepacking: weights are laid out for the kernels at load."),
    "fake_next_exec": applied("Once the cache has each profile's need, which takes one run."),
    "var_sanity_check_first_run": applied("It warns of wrong shapes and of values not finite."),
    "const_shape": applied("The inputs' axes are fixed in the graph, so more of it is folded."),
    "force_output_dynamic_alloc": automatic("A plain run makes its outputs in its block."),
    "force_output_use_user_specified_memory": applied(
        "From a shape's second run on, outputs are written into the response's arrays."
    ),
    "no_profiling_on_shape_change": automatic("Kernels are never timed."),
    "jit_level": unavailable(
        "No code is generated. Use `graph_opt_level`, whose fusions are on by default."
    ),
    "graph_opt_level": applied("Its four levels: none, basic, extended and all."),
    "async_exec_level": unavailable(
        "Branches on other threads would allocate outside the run's block. Use "
        "`device.stream_count`, which runs batches side by side."
    ),
    "enable_nchw88": applied("The NCHWc transformer, on x86 with all optimisations on."),
    **dict.fromkeys(
        ("enable_nchw4", "enable_nchw32", "enable_nchw64"),
        unavailable("It is a layout for CUDA. Use `precision: int8`."),
    ),
}


_MODEL_NAME = "model.onnx"
_LEAST_BYTES_FOR_THREADS = 1 << 20  # of weights. A smaller model's runs are seldom long.
_ADDING_SKIPS = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
_WEIGHTS_NAME = "weights.bin"
# Building holds the parsed file, the optimised graph and what it writes. An estimate: weights
# that grow when constants are folded take more, which is reserved as they grow.
_BUILD_BYTES_PER_SOURCE_BYTE = 3
_CHILD_OWN_BYTES = 64 << 20

# Models with the same content share their files. One's mappings can't be told from the other's, and
# must not be replaced while its session is being made, so they take turns.
_opening: "WeakValueDictionary[Path, threading.Lock]" = WeakValueDictionary()
_opening_lock = threading.Lock()


class OnnxRuntimeBackend:
    def __init__(self, settings: DeviceSettings) -> None:
        self._limits = HostLimits()
        self._settings = settings
        streams = settings.stream_count
        if "stream_count" not in settings.model_fields_set:  # it is the preset's
            streams = min(streams, self._limits.cores())
        self._env = environment()
        threads = self._env.thread_count if settings.enable_intra_op_threads else 1
        self.device = DeviceInfo("cpu", platform.machine(), None, streams, threads)
        self.allocator = host.HostAllocator()
        self.capabilities = Capabilities(
            name="onnxruntime",
            version=self._env.api.version,
            platform="onnxruntime_onnx",
            file_suffixes=frozenset({".onnx"}),
            datatypes=frozenset(DTYPES),
            strategies=frozenset(Strategy),
            device_kind="cpu",
            options=SUPPORT,
            compiles_quickly=True,
        )
        heap.bound_freed_heap()
        self._resident_at_start_bytes = host.resident_bytes()

    def gauges(self) -> DeviceGauges:
        growth_bytes = max(host.resident_bytes() - self._resident_at_start_bytes, 0)
        return DeviceGauges(*self._limits.total_and_free_bytes(), observed_bytes=growth_bytes)

    def activity(self) -> DeviceActivity:
        return DeviceActivity()

    def observed_bytes_of(self, pid: int) -> None:
        return None

    def stream(self) -> AbstractContextManager[None]:
        return host.as_compute_thread()  # on the CPU a thread is its own stream

    def inspect(self, path: Path, suffix: str = "") -> ModelFile:
        return read_onnx_file(path)

    def missing_operators(self, recipe: Recipe) -> set[str]:
        return recipe.file.operators.keys() - _known_operators()

    def build_key(self, recipe: Recipe) -> str:
        """Names the library, the processor and the tuning.

        The optimised graph runs every shape, but its layouts depend on the processor.
        """
        key = f"{self.capabilities.name} {self.capabilities.version} {host.instruction_sets()}"
        if locale.OPERATOR in recipe.file.operators:
            key += " portable locale"
        tuning = self._tuning(recipe)
        return key if tuning == Tuning() else f"{key} {list(tuning)}"  # stored keys stay valid

    def compile(self, recipe: Recipe, site: BuildSite) -> None:
        """Optimises the graph in a child, which can be capped in memory and crash harmlessly."""
        file = recipe.file
        said = call_in_child(
            "trtserve.backends.onnxruntime.environment:optimize",
            file.read_path,
            site.folder / _MODEL_NAME,
            _WEIGHTS_NAME,
            self._tuning(recipe),
            file.copy is not None and locale.OPERATOR in file.operators,
            activity=f"{file.path}: compiling it",
            # It copies the weights several times, and without huge pages much of that is faults.
            environ={"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")},
            allowance=Allowance(
                site.make_room,
                file.working_bytes(_BUILD_BYTES_PER_SOURCE_BYTE),
                _CHILD_OWN_BYTES,
            ),
        )
        if said is not None:
            # It fails before any work on an unknown operator, but doesn't say in which node.
            require_operators(self, recipe)
            raise self._refusal(file, said)

    def load(self, folder: Path, recipe: Recipe, reservation: Reservation) -> OnnxRuntimeEngine:
        # The optimised graph is what a session holds. The source's size can be far from it
        # (casts of weights are folded), and our allocator sees only the prepacked weights.
        size_bytes = sum(path.stat().st_size for path in folder.iterdir())
        if recipe.file.sparse_bytes:  # which stay sparse in the file, and not in a session
            size_bytes += read_onnx_file(folder / _MODEL_NAME).sparse_bytes
        if size_bytes > reservation.left_bytes:
            raise ShortOfMemoryError(missing_bytes=size_bytes - reservation.left_bytes)
        weights = reservation.adopt(size_bytes, Kind.WEIGHTS)
        try:
            prepacks = recipe.config.options.weight_preprocess
            graph = read_skimmed_graph(folder / _MODEL_NAME)
            is_large = size_bytes >= _LEAST_BYTES_FOR_THREADS
            uses_threads = self.device.thread_count > 1 and is_large and may_use_threads(graph)
            adds_skips = any(x.op_type in _ADDING_SKIPS for x in all_nodes(graph.node))
            with _opening_lock:
                turn = _opening.setdefault(folder, threading.Lock())
            with cancellation.holding(turn):
                session = self._open_session(folder, prepacks=prepacks, uses_threads=uses_threads)
        except BaseException:
            weights.free()
            raise
        finally:
            heap.release_freed_heap()
        return OnnxRuntimeEngine(
            self._env,
            self.allocator,
            session,
            recipe,
            weights,
            uses_threads=uses_threads,
            adds_skips=adds_skips,
        )

    def close(self) -> None:
        """Does nothing: the environment belongs to the process, and stays."""

    def _open_session(self, folder: Path, *, prepacks: bool, uses_threads: bool) -> int:
        """Returns a session that no longer depends on its files.

        If they are truncated meanwhile it reads zeros, so the caller must check that they weren't.
        """
        c_api.begin_block(None, 0)  # which catches SIGBUS on this thread
        try:
            session = self._env.create_session(
                folder / _MODEL_NAME, prepacks=prepacks, uses_threads=uses_threads
            )
            try:
                detach_mappings(folder / _WEIGHTS_NAME)
            except BaseException:
                self._env.api.release_session(session)
                raise
        except OrtError as error:
            raise TrtserveError(f"ONNX Runtime can't load the compiled model: {error}") from None
        finally:
            c_api.end_block()
        return session

    def _refusal(self, file: ModelFile, said: str) -> TrtserveError:
        said = said.replace(str(file.read_path.parent), str(file.path.parent))
        if "bad_alloc" in said or "Failed to allocate" in said:
            return OutOfMemoryError(f"{file.path}: the host refused the memory to compile it")
        remedy = "Export it again with operators and an opset that it supports"
        if "construct locale" in said:
            remedy = "Install the locale that its StringNormalizer names, as with `locale-gen`"
        return UnsupportedModelError(
            f"{file.path}: ONNX Runtime {self.capabilities.version} can't load it. {remedy}. "
            f"It says: {said}"
        )

    def _tuning(self, recipe: Recipe) -> Tuning:
        options = recipe.config.options
        level = 0 if self._settings.optimization_level == "debug" else Tuning().level
        if options.graph_opt_level is not None:
            level = abs(options.graph_opt_level)
        return Tuning(level, options.enable_nchw88)


@functools.cache
def _known_operators() -> frozenset[str]:
    operators: frozenset[str] = call_in_child(
        "trtserve.backends.onnxruntime.environment:known_operators",
        activity="listing ONNX Runtime's operators",
    )
    return operators

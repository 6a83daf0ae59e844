"""ONNX Runtime's environment, and the sessions made in it.

Every compile starts a child that imports this module, so it imports little.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trtserve.backends.onnxruntime import c_api
from trtserve.backends.onnxruntime.c_api import Api, OrtError, encode_path, pointer_from

if TYPE_CHECKING:
    from trtserve.backends.onnxruntime.intra_op import IntraOpThreads

_LOG_FATAL_ONLY = 4  # errors come back as statuses; logging them too would let callers flood stderr
_LEVELS = (0, 1, 2, 99)  # none, basic, extended, all
_DEVICE_ALLOCATOR = _DEFAULT_MEMORY = 0
_EMPTY_MODEL = '<ir_version: 9, opset_import: ["": 19]> g (float x) => (float y) {y = Abs(x)}'


class Tuning(NamedTuple):
    """How a graph is optimised."""

    level: int = 3
    blocks_channels: bool = True


def create_env(api: Api, thread_count: int) -> int:
    """Returns the library's one environment. Only the first call sets its threads."""
    options = pointer_from(api.create_threading_options)
    try:
        api.set_global_intra_op_threads(options, thread_count)
        api.set_global_inter_op_threads(options, 1)
        api.set_global_spinning(options, 0)  # which would keep a core from the front end
        return pointer_from(api.create_env_with_threads, _LOG_FATAL_ONLY, b"trtserve", options)
    finally:
        api.release_threading_options(options)


class Environment:
    """The process's ONNX Runtime environment, in which every session uses our allocator."""

    def __init__(self, thread_count: int = 1) -> None:
        """`thread_count` is how many may work on one run, with its own."""
        self.thread_count = thread_count
        self.threads: IntraOpThreads | None = None
        self.api = api = Api()
        self.default_allocator = pointer_from(api.get_default_allocator)
        self.memory_info = pointer_from(
            api.create_cpu_memory_info, _DEVICE_ALLOCATOR, _DEFAULT_MEMORY
        )
        self._env = create_env(api, thread_count)
        api.disable_telemetry_events(self._env)
        api.register_allocator(self._env, c_api.create_allocator(self.default_allocator))

    def create_session(self, path: Path, *, prepacks: bool, uses_threads: bool = False) -> int:
        """Opens a session on a file from `save_optimized`, as it is.

        Optimising it again would fuse more, and answers would drift from a plain session's.
        """
        with self._session_options(uses_threads=uses_threads) as options:
            self.api.set_graph_optimization_level(options, _LEVELS[0])
            if not prepacks:
                self.api.add_session_config_entry(options, b"session.disable_prepacking", b"1")
            return pointer_from(self.api.create_session, self._env, encode_path(path), options)

    def save_optimized(self, source: Path, target: Path, weights_name: str, tuning: Tuning) -> None:
        """Optimises a graph, and saves it.

        Large weights go into a file beside `target`, which later sessions map.
        """
        api = self.api
        with self._session_options() as options:
            api.set_graph_optimization_level(options, _LEVELS[tuning.level])
            if not tuning.blocks_channels:
                api.add_session_config_entry(
                    options, b"optimization.disable_specified_optimizers", b"NchwcTransformer"
                )
            api.set_optimized_model_file_path(options, encode_path(target))
            api.add_session_config_entry(options, b"session.disable_prepacking", b"1")
            api.add_session_config_entry(
                options,
                b"session.optimized_model_external_initializers_file_name",
                weights_name.encode(),
            )
            c_api.begin_block(None, 0)  # folding constants runs their operators, which may trap
            try:
                api.release_session(
                    pointer_from(api.create_session, self._env, encode_path(source), options)
                )
            finally:
                usage = c_api.end_block()
        if usage.bad_divisions:
            raise OrtError("an integer division of constants overflowed, or was by zero")

    def open_trivial_session(self) -> int:
        """Opens a session that stays. The first registers all operators, in 8 MiB.

        Paid now, those stay out of the growth that `observed_bytes` sets beside the ledger.
        """
        import onnx  # which a child that only optimises does without

        model = onnx.parser.parse_model(_EMPTY_MODEL).SerializeToString()
        with self._session_options(uses_threads=True) as options:
            create = self.api.create_session_from_array
            return pointer_from(create, self._env, model, len(model), options)

    @contextmanager
    def _session_options(self, *, uses_threads: bool = False) -> Iterator[int]:
        api = self.api
        options = pointer_from(api.create_session_options)
        try:
            if uses_threads:
                api.disable_per_session_threads(options)
            else:
                api.set_intra_op_threads(options, 1)
            api.add_session_config_entry(options, b"session.use_env_allocators", b"1")
            # Either would keep activation memory of its own, which the ledger can't see.
            api.disable_cpu_mem_arena(options)
            api.disable_mem_pattern(options)
            yield options
        finally:
            api.release_session_options(options)


@functools.cache
def environment() -> Environment:
    from trtserve.backends.onnxruntime.intra_op import MAX_THREAD_COUNT, IntraOpThreads
    from trtserve.host_limits import HostLimits

    core_count = HostLimits().cores()
    env = Environment(min(core_count, MAX_THREAD_COUNT))
    env.threads = IntraOpThreads(env.api, env.open_trivial_session(), env.thread_count, core_count)
    return env


def optimize(
    source: Path, target: Path, weights_name: str, tuning: Tuning, edits_locale: bool
) -> str | None:
    """Optimises a graph, in a child process.

    Returns ONNX Runtime's message if it fails. With `edits_locale`, `source` is rewritten.
    """
    if edits_locale:
        from trtserve.backends.onnx.locale import use_portable_locale

        use_portable_locale(source)
    try:
        Environment().save_optimized(source, target, weights_name, tuning)
    except OrtError as error:
        return str(error)
    return None


def known_operators() -> frozenset[str]:
    """Lists ONNX Runtime's operators, in a child process: only its Python module can tell."""
    from onnxruntime.capi import _pybind_state

    return frozenset(schema.name for schema in _pybind_state.get_all_operator_schema())

"""What each device setting and engine option does on TensorRT. It needs none of its libraries."""

from trtserve.backends.support import (
    COMMON,
    Support,
    applied,
    automatic,
    not_applicable,
    unavailable,
)
from trtserve.backends.tensorrt.bindings import Library
from trtserve.config.options import BUILD_OPTIONS

_SUPPORT = {
    **COMMON,
    "device_id": applied("The CUDA device."),
    "enable_multi_gpu": applied("A model goes to the first GPU with room, or to `replicas` GPUs."),
    "preferred_gpu_ids": applied("The GPUs, and their order."),
    "enable_peer_access": unavailable("No tensor ever crosses between GPUs. Use `replicas`."),
    "enable_unified_memory": applied("All blocks are managed memory, never more than is free."),
    "stream_count": applied("Each is a thread with its own CUDA stream."),
    "batch_size": applied("Where no profile has a range for axis 0, it bounds requests too."),
    "enable_async_execution": applied(
        "Off, a stream waits after each step, so that an error points at its cause."
    ),
    "kernel_cache_size": applied("The least recently used graph goes."),
    "optimization_level": applied("Builder level 0, 3, 4 or 5."),
    "enable_tensor_cores": applied("The TF32 builder flag."),
    "enable_memory_compression": unavailable(
        "Weights are held as they are computed with. Use a model's `weight_streaming`."
    ),
    "weight_preprocess": automatic("The builder lays weights out for its kernels."),
    "fake_next_exec": applied("A context is asked for each profile's sizes."),
    "var_sanity_check_first_run": applied(
        "It refuses an unwritten output, and warns of wrong shapes and of values not finite."
    ),
    "const_shape": applied("One profile, with min = opt = max."),
    "force_output_dynamic_alloc": applied("An output allocator, which rules out CUDA graphs."),
    "force_output_use_user_specified_memory": automatic(
        "Outputs are bound to the stream's buffer, unless their shapes depend on the data."
    ),
    "no_profiling_on_shape_change": automatic("Kernels are chosen once, by the builder."),
    "jit_level": automatic("The builder fuses kernels, as far as its level allows."),
    "comp_node_seq_record_level": applied(
        "1: a CUDA graph for each shape that recurs. 2 is unavailable.",
        {2: "A CUDA graph needs its context and its engine for as long as it replays. Use 1."},
    ),
    "graph_opt_level": applied("Builder level 0, 1, 3 or 5."),
    "async_exec_level": applied("The most auxiliary streams. By default the builder decides."),
    **dict.fromkeys(
        ("enable_nchw88", "enable_nchw4", "enable_nchw32", "enable_nchw64"),
        automatic("The builder picks layouts."),
    ),
}
_ON_RTX = {
    "no_profiling_on_shape_change": applied("No kernels are compiled for particular shapes."),
    # The builder is told these all the same, in case a later version heeds them.
    **dict.fromkeys(
        ("optimization_level", "graph_opt_level"),
        automatic("The builder makes the same plan at every level."),
    ),
    "async_exec_level": automatic(
        "The builder takes it as a limit on auxiliary streams, and may use none."
    ),
}
_ON_LEAN = {
    **dict.fromkeys(
        ("optimization_level", "precision_mode", "enable_mixed_precision", "enable_tensor_cores"),
        not_applicable("The lean runtime builds nothing."),
    ),
    **dict.fromkeys(
        BUILD_OPTIONS, unavailable("The lean runtime builds nothing. Use `--backend tensorrt`.")
    ),
}


def support_of(library: Library) -> dict[str, Support]:
    return _SUPPORT | (_ON_RTX if library.is_rtx else {} if library.has_builder else _ON_LEAN)

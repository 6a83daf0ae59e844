"""What each device setting and engine option does on ONNX Runtime's CPU provider."""

from trtserve.backends.support import COMMON, applied, automatic, not_applicable, unavailable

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
        "Streams, each of which uses one core. A preset's count is kept within the allowed cores."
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
        "Other threads would allocate outside the run's block. Use `device.stream_count`, which "
        "runs batches side by side."
    ),
    "enable_nchw88": applied("The NCHWc transformer, on x86 with all optimisations on."),
    **dict.fromkeys(
        ("enable_nchw4", "enable_nchw32", "enable_nchw64"),
        unavailable("It is a layout for CUDA. Use `precision: int8`."),
    ),
}

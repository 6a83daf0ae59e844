"""Finds the fields of a Triton config that are refused, and those that have no effect."""

from collections.abc import Iterator
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from trtserve.config.model import ENSEMBLE_PLATFORM, PROCESS_PLATFORMS, SUPPORTED

# By `backend`, its `platform`.
PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}
ENVIRONMENT_PARAMETER = "EXECUTION_ENV_PATH"
CHECKSUM_AGENT = "checksum"
STRATEGY_PARAMETER = "execution_context_allocation_strategy"
# By the point of a range that each gives.
PROFILE_PARAMETERS = {point: f"trt_profile_{point}_shapes" for point in ("min", "opt", "max")}

# Serving a model without one of these would give other answers.
_LACKING = {
    "sequence_batching.iterative_sequence": "a request is never run a second time",
    "batch_input": "ragged batches aren't formed",
    "batch_output": "ragged batches aren't formed",
    "model_operations.op_library_filename": "custom operator libraries aren't loaded. For "
    "TensorRT, list them under `plugins` in config.yaml",
    "input.is_non_linear_format_io": "only linear tensors are served",
    "output.is_non_linear_format_io": "only linear tensors are served",
}
_LACKING_WITH_BATCHES = dict.fromkeys(
    ("input.is_shape_tensor", "output.is_shape_tensor"),
    "shape tensors are served only with a max_batch_size of 0",
)
_ACCELERATORS = "optimization.execution_accelerators"
_TRANSLATED = ("precision_mode", *PROFILE_PARAMETERS.values())  # of the TensorRT accelerator
_BY_LEVEL = ("dynamic_batching.default_priority_level", "dynamic_batching.priority_queue_policy")
_WITHOUT_EFFECT = (
    "cc_model_filenames",
    "dynamic_batching.preserve_ordering",
    "ensemble_scheduling.max_inflight_requests",
    "instance_group.host_policy",
    "instance_group.passive",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "model_metrics",
    "optimization.cuda.busy_wait_events",
    "optimization.cuda.graph_spec",
    "optimization.cuda.output_copy_stream",
    "optimization.eager_batching",
    f"{_ACCELERATORS}.cpu_execution_accelerator",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.graph",
    "optimization.input_pinned_memory",
    "optimization.output_pinned_memory",
    "optimization.priority",
    "response_cache.enable",
    "sequence_batching.oldest.preserve_ordering",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
)


def lacking(config: Any) -> Iterator[str]:
    """Yields a refusal for each field that would change the answers, and that we lack."""
    platforms = PLATFORMS | PROCESS_PLATFORMS
    known = {
        "backend": [*platforms, ENSEMBLE_PLATFORM],
        "platform": [*platforms.values(), ENSEMBLE_PLATFORM],
        "runtime": [f"libtriton_{backend}.so" for backend in platforms],
    }
    for field, names in known.items():
        if (value := getattr(config, field)) and value not in names:
            yield f"{field} {value!r} isn't supported: {SUPPORTED}"
    for agent in config.model_repository_agents.agents:
        if agent.name != CHECKSUM_AGENT:
            yield (
                f"model_repository_agents.agents {agent.name!r} isn't supported: only the "
                f"{CHECKSUM_AGENT} agent is"
            )
    for path, reason in (
        _LACKING | (_LACKING_WITH_BATCHES if config.max_batch_size else {})
    ).items():
        if _is_set(config, path):
            yield f"{path} isn't supported: {reason}"


def without_effect(config: Any) -> list[str]:
    """Lists the fields that are given, and only tune something that this server doesn't have."""
    paths = [path for path in _WITHOUT_EFFECT if _is_set(config, path)]
    if not config.dynamic_batching.max_queue_delay_microseconds:
        paths += filter(lambda x: _is_set(config, x), ["dynamic_batching.preferred_batch_size"])
    if not config.dynamic_batching.priority_levels:
        paths += filter(lambda x: _is_set(config, x), _BY_LEVEL)
    is_cpu = {group.kind == ModelInstanceGroup.KIND_CPU for group in config.instance_group}
    if len(is_cpu) > 1:
        paths.append("instance_group.kind (KIND_CPU beside a GPU group)")
    for each in config.optimization.execution_accelerators.gpu_execution_accelerator:
        lead = f"{_ACCELERATORS}.gpu_execution_accelerator.{each.name}"
        if each.name == "tensorrt":
            paths += (f"{lead}.{key}" for key in each.parameters if key not in _TRANSLATED)
        else:
            paths.append(lead)
    # Clients read `metadata` from the config, which is all that it is for.
    used = (STRATEGY_PARAMETER, "metadata")
    paths += (f"parameters.{key}" for key in config.parameters if key not in used)
    return sorted(set(paths))


def _is_set(message: Any, path: str) -> bool:
    """Tells whether a dotted field is set: in any element, where the path goes through a list."""
    name, _, rest = path.partition(".")
    for field, value in message.ListFields():
        if field.name == name:
            return not rest or any(
                _is_set(x, rest) for x in (value if field.is_repeated else [value])
            )
    return False

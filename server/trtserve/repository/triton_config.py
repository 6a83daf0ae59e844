"""The model configuration extension: a model as it is served, in Triton's message.

It starts from the config.pbtxt, if there is one, so the fields without effect are echoed. It needs
gRPC's libraries, so it is imported at its first use.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from trtserve.backends.contract import DeviceInfo
from trtserve.config.model import ModelConfig
from trtserve.config.queue import QueuePolicy
from trtserve.config.tensors import InputConfig, TensorConfig
from trtserve.config.triton.message import new_message, type_name
from trtserve.config.triton.review import PLATFORMS
from trtserve.config.triton.sequences import set_sequence_batching
from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.discovery.folders import CODE_NAMES
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import devices_for
from trtserve.repository.servable import Servable
from trtserve.spec.views import TensorView, View

_MAX_INT32 = (1 << 31) - 1


def served_config(
    servable: Servable, source: ModelSource, view: View, devices: Sequence[DeviceExecutor]
) -> Any:
    suited, count = devices_for(source, devices)
    if not source.config.is_engine:
        described = servable.described.get(source.version)
        message = declared_message(described.completed if described else source)
        if described and (described.declaration.is_decoupled or source.config.ensemble):
            message.model_transaction_policy.decoupled = described.declaration.is_decoupled
        if source.config.backend:
            set_processes(
                message, source.config, [x.info for x in servable.copies or suited[:count]]
            )
        return message
    message = completed(source, view, suited[0].backend.capabilities.platform)
    instance = servable.loaded(source.version)
    if instance and not instance.batching.enabled and not _asks_for_batching(source):
        message.ClearField("dynamic_batching")
    _set_instances(message, source.config, list(servable.copies) or suited[:count])
    return message


def completed(source: ModelSource, view: View, platform: str) -> Any:
    """Returns Triton's message for a model, with all that can be told without a device."""
    message, config = new_message(), source.config
    if source.triton:
        message.CopyFrom(source.triton.message)
    message.name, message.platform = source.name, platform
    message.backend = next(key for key, each in PLATFORMS.items() if each == platform)
    message.default_model_filename = config.filename or str(source.location).rpartition("/")[2]
    message.max_batch_size = min(view.max_batch_size, _MAX_INT32)
    _set_tensors(message.input, view.listed_inputs, view)
    _set_tensors(message.output, view.outputs.values(), view)
    for tensor in message.input:
        tensor.optional = view.inputs[tensor.name].spec.optional
    _set_versions(message.version_policy, config)
    if config.sequences:
        _set_sequences(message, source)
    elif _asks_for_batching(source) or (view.max_batch_size > 1 and config.batching.enabled):
        _set_batching(message.dynamic_batching, config, view.max_batch_size)
    if view.metadata and "metadata" not in message.parameters:
        message.parameters["metadata"].string_value = view.metadata
    return message


def declared_message(source: ModelSource) -> Any:
    """Returns Triton's message for a Python model or an ensemble, whose config may be partial."""
    message, config = new_message(), source.config
    if source.triton:
        message.CopyFrom(source.triton.message)
    rows = config.max_batch_size if isinstance(config.max_batch_size, int) else 0
    message.name, message.max_batch_size = source.name, min(rows, _MAX_INT32)
    _set_versions(message.version_policy, config)
    for field, tensors in ((message.input, config.inputs), (message.output, config.outputs)):
        listed = {each.name: each for each in field}
        for name, each in tensors.items():
            _declare(listed.get(name) or field.add(name=name), each)
    if config.ensemble:
        message.platform = config.own_platform
        message.ensemble_scheduling.ClearField("step")
        for step in config.ensemble.steps:
            message.ensemble_scheduling.step.add(
                model_name=step.model,
                model_version=-1 if step.version is None else min(step.version, _MAX_INT32),
                input_map=step.inputs,
                output_map=step.outputs,
            )
        return message
    message.backend = config.backend
    if config.backend != "python":  # for which Triton gives none
        message.platform = config.own_platform
    message.default_model_filename = config.filename or CODE_NAMES[message.backend]
    if config.sequences:
        _set_sequences(message, source)
    elif config.batching.enabled in (True, "by_graph"):
        _set_batching(message.dynamic_batching, config, rows)
    else:
        message.ClearField("dynamic_batching")
    if config.decoupled or message.HasField("model_transaction_policy"):
        message.model_transaction_policy.decoupled = config.decoupled
    for key, value in config.parameters.items():
        message.parameters[key].string_value = value
    return message


def set_processes(message: Any, config: ModelConfig, devices: Sequence[DeviceInfo]) -> Any:
    """Sets one instance group, which says where a Python model's processes are. Returns it."""
    name = next((x.name or f"{message.name}_0" for x in message.instance_group), message.name)
    is_own_choice = any(each.kind == each.KIND_MODEL for each in message.instance_group)
    gpus = [each.ordinal for each in devices if each.ordinal is not None and config.device != "cpu"]
    kind = "KIND_MODEL" if is_own_choice else "KIND_GPU" if gpus else "KIND_CPU"
    message.ClearField("instance_group")
    return message.instance_group.add(name=name, kind=kind, count=config.instances, gpus=gpus)


def _declare(tensor: Any, given: TensorConfig) -> None:
    if given.datatype:
        tensor.data_type = type_name(given.datatype)
    tensor.dims[:] = given.dims or ()
    if given.reshape is not None:
        tensor.reshape.SetInParent()
        tensor.reshape.shape[:] = given.reshape
    if isinstance(given, InputConfig):
        tensor.optional, tensor.allow_ragged_batch = given.optional, given.ragged


def _set_sequences(message: Any, source: ModelSource) -> None:
    is_translated = "sequences" not in source.yaml_config.model_fields_set
    set_sequence_batching(message, source.config, is_translated=is_translated)


def _asks_for_batching(source: ModelSource) -> bool:
    return bool(source.triton and source.triton.message.HasField("dynamic_batching"))


def _set_tensors(field: Any, tensors: Iterable[TensorView], view: View) -> None:
    """Fills in the tensors. Those that a config.pbtxt lists keep their order and other fields."""
    listed, start = {each.name: each for each in field}, 1 if view.max_batch_size else 0
    served = {each.spec.name: each for each in tensors}
    for name, each in served.items():
        tensor = listed.get(name) or field.add(name=name)
        tensor.data_type = type_name(each.spec.datatype)
        tensor.dims[:], tensor.is_shape_tensor = each.spec.wire_shape[start:], each.spec.is_shape
        tensor.ClearField("reshape")
        if each.model_shape is not None and (start or each.model_shape):
            tensor.reshape.SetInParent()
            tensor.reshape.shape[:] = each.model_shape[start:]
    for index in reversed(range(len(field))):
        if field[index].name not in served:
            del field[index]


def _set_versions(policy: Any, config: ModelConfig) -> None:
    policy.Clear()
    if config.versions == "all":
        policy.all.SetInParent()
    elif isinstance(config.versions, tuple):
        policy.specific.versions[:] = config.versions
    else:
        policy.latest.num_versions = min(config.latest_count, _MAX_INT32)


def _set_batching(dynamic: Any, config: ModelConfig, max_batch_size: int) -> None:
    sizes = config.batching.preferred_sizes or [max_batch_size] * bool(max_batch_size)
    dynamic.SetInParent()
    dynamic.preferred_batch_size[:] = [min(size, _MAX_INT32) for size in sizes]
    dynamic.max_queue_delay_microseconds = config.batching.max_delay_ns // 1000
    if (levels := config.queue.priority_levels or 1) > 1:
        dynamic.priority_levels, dynamic.default_priority_level = levels, config.queue.level_of(0)
    _set_policy(dynamic.default_queue_policy, config.queue)
    for level in config.queue.by_priority:
        _set_policy(dynamic.priority_queue_policy[level], config.queue.policy(level))


def _set_policy(message: Any, policy: QueuePolicy) -> None:
    """Sets what differs from the default or is there, so that an absent policy stays absent."""
    if policy.max_size != QueuePolicy().max_size or message.max_queue_size:
        message.max_queue_size = min(policy.max_size, _MAX_INT32)
    if policy.timeout_ns or message.default_timeout_microseconds:
        message.default_timeout_microseconds = policy.timeout_ns // 1000
        message.timeout_action = policy.on_timeout.upper()


def _set_instances(message: Any, config: ModelConfig, devices: Sequence[DeviceExecutor]) -> None:
    """Sets one instance group, which says where the model really runs."""
    name = next((each.name for each in message.instance_group), "") or message.name
    gpus = [each.info.ordinal for each in devices if each.info.ordinal is not None]
    message.ClearField("instance_group")
    message.instance_group.add(
        name=name,
        kind="KIND_GPU" if gpus else "KIND_CPU",
        count=min(config.contexts or devices[0].info.stream_count, _MAX_INT32),
        gpus=gpus,
        profile=map(str, config.preferred_profiles),
    )

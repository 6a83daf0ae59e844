"""The model configuration extension: a model as it is served, in Triton's message.

It starts from the config.pbtxt, if there is one, so the fields without effect are echoed. It needs
gRPC's libraries, so it is imported at its first use.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from trtserve.config.model import ModelConfig
from trtserve.config.queue import QueuePolicy
from trtserve.config.triton.message import new_message
from trtserve.config.triton.review import PLATFORMS
from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import devices_for
from trtserve.repository.servable import Servable
from trtserve.spec.views import TensorView, View

_MAX_INT32 = (1 << 31) - 1


def served_config(
    servable: Servable, source: ModelSource, view: View, devices: Sequence[DeviceExecutor]
) -> Any:
    suited, count = devices_for(source, devices)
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
    if _asks_for_batching(source) or (view.max_batch_size > 1 and config.batching.enabled):
        _set_batching(message.dynamic_batching, config, view)
    if view.metadata and "metadata" not in message.parameters:
        message.parameters["metadata"].string_value = view.metadata
    return message


def _asks_for_batching(source: ModelSource) -> bool:
    return bool(source.triton and source.triton.message.HasField("dynamic_batching"))


def _set_tensors(field: Any, tensors: Iterable[TensorView], view: View) -> None:
    """Fills in the tensors. Those that a config.pbtxt lists keep their order and other fields."""
    listed, start = {each.name: each for each in field}, 1 if view.max_batch_size else 0
    served = {each.spec.name: each for each in tensors}
    for name, each in served.items():
        tensor = listed.get(name) or field.add(name=name)
        tensor.data_type = f"TYPE_{each.spec.datatype}".replace("BYTES", "STRING")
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


def _set_batching(dynamic: Any, config: ModelConfig, view: View) -> None:
    sizes = config.batching.preferred_sizes or [view.max_batch_size] * bool(view.max_batch_size)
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
